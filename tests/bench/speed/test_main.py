"""The speed benchmark's parts, against a real tree under the stand-in model."""

import asyncio
import os
import platform
import signal
from contextlib import asynccontextmanager

import pytest
from tokenizers import Tokenizer

from bench.load import LoadError
from bench.speed.__main__ import main
from bench.speed.limits import Limits, Peaks
from bench.speed.processes import cpu_s, family, summed_pss_bytes
from bench.speed.stage import TEXT_MODEL, Stage
from bench.speed.stand_in import TOKENS


@pytest.fixture(scope="module")
def served():
    with Stage(1, ()).serve(TEXT_MODEL, module="bench.speed.stand_in") as served:
        yield served


async def test_prompts_have_the_tokens_asked_for_and_cross_to_a_stand_in_that_answers(served):
    _, side = served
    report = await side.run(Stage.texts(side, 3, 128)(), 5)
    tokenizer = Tokenizer.from_file(f"{Stage.spec(TEXT_MODEL).folder}/tokenizer.json")
    expected = (128, tokenizer.decode(list(TOKENS[128:133])))
    assert [(each.prompt_tokens, each.text) for each in report.outcomes] == [expected] * 3


async def test_a_request_that_fails_voids_the_figure(served):
    _, side = served
    with pytest.raises(LoadError, match="context_length_exceeded"):
        await side.tokens_per_s(Stage.texts(side, 1, 32)(), 100_000)


async def test_the_longest_gap_is_at_least_a_pause_of_the_decoder(served, monkeypatch):
    server, side = served
    run, decode, streams = side.run, server.actors()["decode-0"]["pid"], []

    @asynccontextmanager
    async def stream(real=side._stream):
        async with real() as times_s:
            streams.append(times_s)
            yield times_s

    async def run_after_a_pause(*args):
        os.kill(decode, signal.SIGSTOP)
        try:
            # Tokens from before the stop may still be on their way, so count from the last.
            quiet = 0
            while quiet < 10:
                chunks = len(streams[0])
                await asyncio.sleep(0.05)
                quiet = quiet + 1 if len(streams[0]) == chunks else 0
        finally:
            os.kill(decode, signal.SIGCONT)
        return await run(*args)

    monkeypatch.setattr(side, "_stream", stream)
    monkeypatch.setattr(side, "run", run_after_a_pause)
    monkeypatch.setattr("bench.speed.side._STREAM_TOKENS", 8000)
    assert (await side.longest_gap_s(Stage.texts(side, 1, 32)())).figure > 0.3


def test_a_trees_use_of_the_machine_covers_all_its_actors(served):
    server, _ = served
    supervisor, *others = pids = family(server.process.pid)
    assert {actor["pid"] for actor in server.actors().values()} < set(others)
    assert 0 < cpu_s([supervisor]) < cpu_s(pids)
    assert 10e6 < summed_pss_bytes([supervisor]) < summed_pss_bytes(pids)


def test_one_stream_is_bound_by_reading_the_weights_and_a_crowd_by_arithmetic():
    limits, text = Limits(17e9, 120e9), Stage.spec(TEXT_MODEL).text
    assert limits.step_s(text, 1, 2) == pytest.approx(2 * 134.5e6 / 17e9, rel=0.01)
    assert limits.step_s(text, 64, 2) == pytest.approx(64 * 2 * 134.5e6 / 120e9, rel=0.01)
    assert limits.prefill_s(text, 1024) == pytest.approx(2.1, rel=0.02)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the peaks are x86's instructions")
def test_the_machines_limits_are_measured_for_each_width(monkeypatch):
    monkeypatch.setattr("bench.speed.limits._READ_BYTES", 16 << 20)
    monkeypatch.setattr("bench.speed.limits._ROUNDS", 1000)
    peaks = Peaks()
    assert peaks.limits(4) == peaks.limits(8) != peaks.limits(16)
    limits = [peaks.limits(bits) for bits in (16, 8)]
    assert all(0 < each.bytes_per_s < 1e13 and 0 < each.flops_per_s < 1e15 for each in limits)
    for rate, expected in ((1.0, limits[0]), (1e16, Limits(1e16, 1e16))):
        monkeypatch.setattr(peaks, "_rate", lambda _, rate=rate: rate)
        peaks.measure()
        assert peaks.limits(16) == expected


def test_a_row_without_its_peer_is_refused_before_anything_starts(capsys):
    with pytest.raises(SystemExit):
        main(["--text", "peer=http://127.0.0.1:1", "--rows", "stream", "gap"])
    assert "no peer is given for gap" in capsys.readouterr().err
