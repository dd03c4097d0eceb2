import json
import logging
import os
import re
import subprocess
import sys
import textwrap
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from supervisor.telemetry import log_sink, logs
from supervisor.telemetry.log_sink import Sink

ANY_TEXT = st.text(st.characters() | st.sampled_from('\n\r\x1b\x85\u2028\ud800" =\\'))


def line(format, message, **about):
    extra = logs.about(**about)
    record = logs.log.makeRecord(logs.log.name, logging.INFO, "", 0, message, (), None, extra=extra)
    return logs.Lines("api-0", format).format(record)


def output_of(code, format="json"):
    start = "import logging\nfrom supervisor.telemetry import logs\n"
    start += f"logs.configure('api-0', {format!r})\n"
    command = [sys.executable, "-c", start + textwrap.dedent(code)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60).stderr.splitlines()


@settings(deadline=None)
@given(ANY_TEXT, ANY_TEXT, st.sampled_from(["text", "json"]))
def test_no_text_can_begin_a_line_or_steer_a_terminal(message, request, format):
    assert line(format, message, request=request).isprintable()


@settings(deadline=None)
@given(ANY_TEXT.filter(lambda text: "\ud800" not in text))
def test_json_keeps_a_request_id_as_it_is(request):
    assert json.loads(line("json", "finished", request=request))["request_id"] == request


def test_a_request_id_cannot_pass_for_more_fields():
    text = line("text", "finished", request='x" status=200', status=503)
    assert re.fullmatch(
        r'\S+ \S+ INFO +api-0 +finished request_id="x\\" status=200" status=503', text
    )


def test_a_line_about_another_actor_bears_that_actors_name():
    assert json.loads(line("json", "ready", actor="decode-0"))["actor"] == "decode-0"


def test_tracebacks_warnings_and_other_libraries_lines_are_one_event_each():
    code = """
        import sys, threading, warnings
        logging.getLogger("library").warning("two\\nlines")
        warnings.warn("careful")
        (thread := threading.Thread(target=lambda: 1 / 0)).start()
        thread.join()
        type("Doomed", (), {"__del__": lambda self: [][0]})()
        logs.log.info("%d", "a mistake")
        with logs.own_output_logged():
            print("\\rbar 50%\\rbar 100%", file=sys.stderr)
        raise KeyError("the end")
    """
    library, warning, thread, ignored, mistake, *bar, end = map(json.loads, output_of(code))
    assert (library["logger"], library["message"]) == ("library", "two\nlines")
    assert "UserWarning: careful" in warning["message"]
    assert thread["stack"].endswith("ZeroDivisionError: division by zero")
    assert "IndexError" in ignored["stack"]
    assert mistake["message"].startswith("cannot format '%d'")
    assert [each["message"] for each in bar] == ["bar 50%", "bar 100%"]
    assert (end["level"], end["actor"]) == ("error", "api-0")
    assert end["stack"].endswith("KeyError: 'the end'")


def test_what_is_logged_before_the_conf_is_read_takes_its_format():
    code = """
        with logs.held_back():
            logs.log.info("early")
            logs.configure("supervisor", "json")
        logs.last_line("no good")
    """
    events = map(json.loads, output_of(code, "text"))
    assert [event["message"] for event in events] == ["early", "no good"]


def test_a_relayed_process_has_its_last_unfinished_line_logged_under_its_name():
    code = """
        import os, subprocess, sys, threading
        output = logs.relay("decode-0")
        words = "import os; os.write(1, b'{}\\\\n'); os.write(2, b'bad \\\\xff'); os._exit(1)"
        subprocess.run([sys.executable, "-c", words], stdout=output, stderr=output)
        os.close(output)
        [each.join() for each in threading.enumerate() if each.daemon]
    """
    events = [(each["actor"], each["message"]) for each in map(json.loads, output_of(code))]
    assert events == [("decode-0", "{}"), ("decode-0", "bad \\xff")]


@pytest.mark.parametrize("width", [100, 10_000])
def test_a_reader_that_stalls_holds_up_no_writer_and_is_told_what_it_missed(monkeypatch, width):
    monkeypatch.setattr(log_sink, "_MOST_BACKLOG_BYTES", 100_000)
    reader, writer = os.pipe()
    sink, sent = Sink(writer, lambda count: f"lost {count}"), 2_000_000 // width
    writing = threading.Thread(
        target=lambda: [sink.write(f"{n:{width}}") for n in range(sent)], daemon=True
    )
    writing.start()
    writing.join(60)
    assert not writing.is_alive()
    with open(reader) as lines, open(writer, "w"):
        kept = []
        while not (text := lines.readline()).startswith("lost"):
            kept.append(int(text))
        assert kept == list(range(len(kept)))
        assert len(kept) + int(text.split()[1]) == sent
        sink.write("and on")
        assert lines.readline() == "and on\n"
