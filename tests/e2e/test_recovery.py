"""What becomes of requests while a part of the tree is away."""

import asyncio
import os
import signal

import pytest

from tests.e2e.harness import (
    chat,
    counter,
    decoding,
    endless,
    healed,
    idle,
    inject,
    picture,
    requests,
    restarts,
    send,
    succeeds,
    until,
)


@pytest.fixture(scope="module")
def resuming(tiny):
    with tiny("router.on_failure=resume", "engine.prefix_cache=false") as server:
        yield server


@pytest.mark.parametrize(
    ("actor", "kind"),
    [
        ("decode-0", "crash"),
        ("decode-0", "hang"),
        ("prefill-0", "crash"),
        ("prefill-0", "drop"),
        ("encoder-0", "crash"),
        ("transfer-0", "corrupt"),
    ],
)
async def test_a_resumed_stream_is_what_it_would_have_been(resuming, session, actor, kind):
    before, mid_stream = restarts(resuming), actor == "decode-0"
    body = chat(None, picture(), tokens=600 if mid_stream else 20, temperature=1, seed=7)
    # A slow decode leaves time to strike it before the stream ends. Its successor is not slow.
    inject(resuming, actor, "slow" if mid_stream else kind)
    request = send(session, resuming, body)
    if mid_stream:
        await decoding(resuming)
        inject(resuming, actor, kind)

    resumed = await request

    await healed(resuming, before, *[actor] * (kind in ("crash", "hang")))
    undisturbed = await succeeds(session, resuming, body)
    assert resumed.error is None
    assert (resumed.text, resumed.output_tokens) == (undisturbed.text, body["max_tokens"])
    await idle(resuming)


async def test_a_request_is_moved_twice_at_most(resuming, session):
    before, stream = restarts(resuming), send(session, resuming, endless())
    for deaths in (1, 2, 3):
        await decoding(resuming)
        assert not stream.done()
        os.kill(resuming.actors()["decode-0"]["pid"], signal.SIGKILL)
        await healed(resuming, before, *["decode-0"] * deaths)
    assert (await stream).error == "actor_crashed"


async def test_a_failed_stage_degrades_the_tree_and_a_failed_decode_ends_it(tiny, session):
    def inject_fault(name):
        os.kill(server.actors()[name]["pid"], signal.SIGKILL)

    def failures(name):
        events = server.admin("/admin/events")["events"]
        return sum((each["event"], each["actor"]) == ("failed", name) for each in events)

    async def readiness():
        async with session.get(f"{server.url}/ready") as response:
            return response.status, (await response.json())["degraded"]

    impatient = "supervisor.max_restarts=0", "supervisor.give_up_after_s=0"
    with tiny(*impatient, "router.on_failure=resume") as server:
        assert await readiness() == (200, [])
        for count in (1, 2, 3, 4):  # until the back-off is 8 s
            await asyncio.to_thread(server.wait_ready)
            inject_fault("encoder-0")
            inject_fault("prefill-0")
            # The events stay, while a poll can miss the state during a short back-off.
            await until(lambda n=count: failures("encoder-0") == failures("prefill-0") == n)
        assert {server.actors()[name]["state"] for name in ("encoder-0", "prefill-0")} == {"failed"}

        with_image = send(session, server, chat(None, picture()))
        assert await readiness() == (200, ["encoder", "prefill"])
        await succeeds(session, server)  # text needs no encoder, and decode prefills for itself
        outcome = await with_image
        assert (outcome.status, outcome.error) == (503, "stage_unavailable")
        assert "encoder-0 crashed" in outcome.error_message

        stream = send(session, server, endless())
        await decoding(server)
        inject_fault("decode-0")
        # It would have been resumed, so it was waiting in the API when the tree gave up.
        outcome = await stream
        assert outcome.error == "shutting_down"
        assert "decode-0 died" in outcome.error_message
        assert await asyncio.to_thread(server.process.wait, 60) == 1
        assert "vigil: giving up: decode-0 died" in server.log()


async def test_on_hang_report_records_the_verdict_and_does_nothing_else(tiny, session):
    def reports():
        events = server.admin("/admin/events")["events"]
        return [event for event in events if event["event"] == "report" and event["stack"]]

    with tiny("supervisor.on_hang=report", "supervisor.drain_s=0") as server:
        before = restarts(server)
        inject(server, "prefill-0", "hang")
        request = send(session, server, chat())
        [report] = await until(reports)
        assert (report["actor"], report["reason"]) == ("prefill-0", "stalled")
        assert "in trigger" in report["stack"]
        await until(lambda: server.actors()["prefill-0"]["longest_progress_gap_s"] > 2)
        assert restarts(server) == before
        assert len(reports()) == 1
        [entry] = requests(server)
        assert (entry["stage"], entry["actor"]) == ("prefill", "prefill-0")
        assert counter(server, "prefill-0", "kv_blocks_used") > 0

        server.process.terminate()
        assert (await request).error == "shutting_down"
