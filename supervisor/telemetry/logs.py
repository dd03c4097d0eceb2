"""One line an event, as text or as JSON, from every process of the tree.

Whatever a message or a field holds is escaped here, so no caller's text can begin a line.
"""

import io
import json
import logging
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from supervisor.telemetry.log_sink import Sink

# How the format reaches the processes that this one starts.
FORMAT_VARIABLE = "_VIGIL_LOG_FORMAT"

_OURS = ("actors", "conf", "npu", "supervisor")
_BARE = re.compile(r"[\w.:/+-]+", re.ASCII)
_LONGEST_RELAYED_CHARS = 16_384

log = logging.getLogger(__name__)


def about(*, actor: str | None = None, request: str | None = None, **fields: object) -> Any:
    """For `extra=`. `actor` is for a line about another actor than the one that writes it."""
    fields = {"actor": actor, "request_id": request, **fields}
    return {"fields": {name: value for name, value in fields.items() if value is not None}}


class Lines(logging.Formatter):
    def __init__(self, actor: str, format: str) -> None:
        super().__init__()
        self._actor = actor
        self.is_json = format == "json"

    def format(self, record: logging.LogRecord) -> str:
        fields: dict[str, object] = dict(getattr(record, "fields", ()))
        actor, message = fields.pop("actor", self._actor), record.getMessage().rstrip()
        if record.name.partition(".")[0] not in _OURS:
            fields["logger"] = record.name
        if record.exc_info:
            fields["stack"] = self.formatException(record.exc_info)
        if self.is_json:
            when = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
            head = {
                "time": f"{when}.{int(record.msecs):03d}Z",
                "level": record.levelname.lower(),
                "actor": actor,
                "message": message,
            }
            return json.dumps(head | fields, default=str)
        fields.pop("event", None)  # for programs: the message begins with it
        when = f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')}.{int(record.msecs):03d}"
        pairs = "".join(f" {name}={_quoted(value)}" for name, value in fields.items())
        return printable(f"{when} {record.levelname:<7} {actor:<10} {message}{pairs}")


class _Handler(logging.Handler):
    def __init__(self, lines: Lines, fd: int) -> None:
        super().__init__()
        self.lines = lines
        self.sink = Sink(fd, self._loss)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self.lines.format(record)
        except Exception as error:  # a mistake in a call must not end its caller
            line = self._own(logging.ERROR, f"cannot format {record.msg!r}: {error!r}")
        self.sink.write(line)

    def flush(self) -> None:
        self.sink.flush()

    def _loss(self, count: int) -> str:
        return self._own(logging.WARNING, f"{count} lines were dropped: nothing read the log")

    def _own(self, level: int, message: str) -> str:
        return self.lines.format(log.makeRecord(log.name, level, "", 0, message, (), None))


def configure(actor: str, format: str | None = None, *, fd: int = 2) -> None:
    """Without a `format`, it takes that of the process that started this one."""
    format = os.environ[FORMAT_VARIABLE] = format or os.environ.get(FORMAT_VARIABLE, "text")
    handler = _Handler(Lines(actor, format), fd)
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    for package in _OURS:
        logging.getLogger(package).setLevel(logging.INFO)
    logging.captureWarnings(True)
    sys.excepthook = lambda *error: log.error("an exception ended the process", exc_info=error)
    threading.excepthook = lambda failure: _uncaught("an exception ended a thread", failure)
    sys.unraisablehook = lambda failure: _uncaught("an exception was ignored", failure)


@contextmanager
def held_back() -> Iterator[None]:
    """What is logged in the block comes out after it, when the format is known."""
    held: list[logging.LogRecord] = []
    handlers = list(logging.root.handlers)
    for handler in handlers:
        handler.addFilter(held.append)  # type: ignore[arg-type]
    try:
        yield
    finally:
        for handler in handlers:
            handler.filters.clear()
        for record in held:
            logging.root.handle(record)


def last_line(message: str) -> None:
    """Logs why the command ends."""
    if os.environ.get(FORMAT_VARIABLE) == "json":
        log.error("%s", message)
    else:
        flush()
        print(printable(f"vigil: {message}"), file=sys.stderr)


def flush() -> None:
    """Flushes before an exit without clean-up. It waits only a moment for a slow reader."""
    for handler in logging.root.handlers:
        handler.flush()


def pass_on(line: str) -> None:
    """Writes a line that a process on another host has already formatted."""
    for handler in logging.root.handlers:
        if isinstance(handler, _Handler):
            handler.sink.write(line)


def relay(actor: str) -> int:
    """A descriptor to be a process's standard output and error. The caller closes its own copy.

    Libraries write there past `logging`, native ones too. Each line is logged from this process, so
    output just before an abort is not lost with its writer.
    """
    reader, writer = os.pipe()

    def run() -> None:
        with open(reader, encoding="utf-8", errors="backslashreplace") as lines:
            while line := lines.readline(_LONGEST_RELAYED_CHARS):
                _log_output(line, actor)

    threading.Thread(target=run, name=f"output-{actor}", daemon=True).start()
    return writer


def redirect(output: int) -> None:
    """Sends this process's standard output and error to the descriptor that `relay` made."""
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)


@contextmanager
def own_output_logged() -> Iterator[None]:
    """Logs what Python libraries print in the block. A terminal keeps its progress bars."""
    stderr = sys.stderr
    if os.environ.get(FORMAT_VARIABLE) == "json" or not stderr.isatty():
        sys.stderr = _Output(stderr)
    for logger in logging.root.manager.loggerDict.values():
        for handler in list(getattr(logger, "handlers", ())):
            if getattr(handler, "stream", None) is stderr:  # as huggingface_hub's is
                assert isinstance(logger, logging.Logger)
                logger.removeHandler(handler)
                logger.propagate = True
    try:
        yield
    finally:
        sys.stderr = stderr


class _Output:
    def __init__(self, real: object) -> None:
        self._real = real
        self._unfinished = ""

    def write(self, text: str) -> int:
        *lines, self._unfinished = re.split("[\r\n]", self._unfinished + text)
        for line in lines:
            _log_output(line)
        return len(text)

    def isatty(self) -> bool:
        return False

    def __getattr__(self, name: str) -> object:
        return getattr(self._real, name)


def _log_output(line: str, actor: str | None = None) -> None:
    if line.strip():
        log.info("%s", line, extra=about(actor=actor, logger="output"))


def _uncaught(message: str, failure: Any) -> None:
    log.error(message, exc_info=(failure.exc_type, failure.exc_value, failure.exc_traceback))


def _quoted(value: object) -> str:
    text = str(value)
    return text if _BARE.fullmatch(text) else json.dumps(text, ensure_ascii=False)


def printable(text: str) -> str:
    """Escapes what would begin a line, or steer a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
