import asyncio
import logging
import threading
import time

import pytest

pytest.importorskip("opentelemetry.sdk")

from actors.api.errors import ApiError
from actors.api.lifecycle.request_state import RequestState
from actors.api.lifecycle.timeline import MOST_ATTEMPTS
from actors.api.telemetry.request_stats import Entry, RequestStats
from actors.api.telemetry.tracing import MOST_CHOICES, MOST_STAGES, Tracing
from actors.messages import Preempted
from tests.actors.api.in_memory import InMemoryApi
from tests.collector import CALLER_ID, TRACE_ID, TRACEPARENT, Collector


@pytest.fixture
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture
async def tracing(collector):
    tracing = Tracing(collector.url, "the-model")
    yield tracing
    collector.answers.set()
    await flush(tracing)


async def flush(tracing):
    """As `close`, without its limit, which a busy machine could reach."""
    await asyncio.to_thread(tracing._provider.shutdown)
    for thread in threading.enumerate():
        if thread.name == "last traces":  # left behind by `close`
            await asyncio.to_thread(thread.join)


def close(tracing, requests=(), error=None, traceparent=TRACEPARENT, **headers):
    stats = RequestStats(64, lambda *_: None)
    if tracing is not None:
        stats.trace = tracing.record
    entry = Entry("r0", "/v1/completions", requests=list(requests))
    entry.arrived_at = requests[0].timeline.arrived_at if requests else entry.arrived_at
    entry.trace_headers = headers | {"traceparent": traceparent}
    stats.close(entry, error)


async def test_each_attempt_says_how_it_ended(collector, tracing):
    api = InMemoryApi()
    decode = await api.up("decode")
    task, _ = await api.submit()
    request = await api.reserve(decode)
    api.requests[0].timeline.token(time.monotonic())  # before any Started, as after a hand-over
    await api.reply(decode, Preempted(request.id))
    await api.down(decode)
    [fault] = await asyncio.gather(task, return_exceptions=True)
    close(tracing, api.requests, fault)
    await flush(tracing)

    [root] = collector.below(CALLER_ID)
    _, preempted, crashed = collector.below(root.id)
    assert (preempted.fields["vigil.outcome"], preempted.error) == ("rerouted", "")
    _, decoding, _ = collector.below(preempted.id)
    assert (decoding.name, decoding.fields) == ("decode", {"vigil.actor": "decode-0"})
    assert crashed.fields == {
        "vigil.choice": 0,
        "vigil.attempt": 2,
        "vigil.outcome": "failed",
        "error.type": "actor_crashed",
        "vigil.actor": "decode-0",
        "vigil.verdict": "decode-0 crashed: killed by SIGKILL",
    }
    assert root.error == crashed.error == fault.message


async def test_a_clients_words_reach_neither_the_trace_nor_the_log(collector, tracing, caplog):
    with caplog.at_level(logging.DEBUG, "actors"):
        close(tracing, error=ApiError(400, "sesame is no role"), tracestate="sesame!")
    await flush(tracing)
    [root] = collector.below(CALLER_ID)
    assert (root.fields["error.type"], root.error) == ("invalid_request", "")
    assert b"sesame" not in b"".join(collector.bodies) and "sesame" not in caplog.text


async def test_a_caller_that_does_not_sample_gets_no_spans_and_a_bad_header_a_new_trace(
    collector, tracing, caplog
):
    with caplog.at_level(logging.INFO):
        close(tracing, traceparent=TRACEPARENT[:-1] + "0")
        close(tracing, traceparent="nonsense")
        close(None)
        close(None, traceparent=f"00-{'0' * 32}-{CALLER_ID}-01")
    await flush(tracing)
    unsampled, new, untraced, none = (record.fields.get("trace_id") for record in caplog.records)
    assert (unsampled, untraced, none, collector.spans()) == (TRACE_ID, TRACE_ID, None, [])
    assert [span.name for span in collector.spans(new) if not span.parent] == [
        "POST /v1/completions"
    ]


async def test_the_largest_request_has_a_bounded_trace(collector, tracing):
    requests = [RequestState("r", index, 0.0, set()) for index in range(128)]
    for state in requests:
        for _ in range(20):
            state.timeline.begin_attempt(time.monotonic())
            for phase in ("encode", "queue") * 8:
                state.timeline.enter(phase, time.monotonic())
    close(tracing, requests)
    await flush(tracing)
    assert len(collector.spans()) == 2 + MOST_CHOICES * MOST_ATTEMPTS + MOST_STAGES


async def test_a_collector_that_hangs_holds_up_nothing_and_is_warned_of_once(
    collector, tracing, caplog
):
    collector.answers.clear()
    for _ in range(1500):  # more spans than the queue holds
        close(tracing)
    await tracing.close()
    [warning] = [each for each in caplog.records if each.name == Tracing.__module__]
    assert "may be lost" in warning.message and collector.url in warning.message
    assert len(collector.bodies) <= 1  # all of this happened during its first request
