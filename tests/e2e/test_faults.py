"""Each kind of fault ends in an error that says why, and the tree heals."""

import asyncio
import os
import random
import signal
import urllib.error
from pathlib import Path

import pytest

from tests.e2e.harness import (
    chat,
    decoding,
    endless,
    healed,
    idle,
    inject,
    picture,
    processes,
    requests,
    restarts,
    send,
    succeeds,
    until,
)

WORKERS = ["encoder-0", "prefill-0", "decode-0"]


@pytest.fixture
async def server(tiny_server):
    await asyncio.to_thread(tiny_server.wait_ready)
    yield tiny_server
    await idle(tiny_server)


@pytest.mark.parametrize(
    ("actor", "kind"),
    [("encoder-0", "hang"), ("prefill-0", "spin"), ("decode-0", "hang"), ("decode-0", "crash")],
)
async def test_a_worker_that_stops_working_is_found_and_its_stack_is_kept(
    server, session, actor, kind
):
    before = restarts(server)
    inject(server, actor, kind)
    outcome = await send(session, server, chat(None, picture()))

    code, reason = ("actor_crashed", "crashed") if kind == "crash" else ("actor_hung", "stalled")
    assert (outcome.status, outcome.error) == (503, code)
    assert outcome.error_message.startswith(actor)
    await healed(server, before, actor)
    last_exit = server.actors()[actor]["last_exit"]
    assert last_exit["reason"] == reason
    assert "in trigger" in last_exit["stack"]
    assert any(actor in line and "in trigger" in line for line in server.log().splitlines())
    events = [(e["event"], e["actor"]) for e in server.admin("/admin/events")["events"][-3:]]
    assert events == [("verdict", actor), ("restart", actor), ("ready", actor)]
    await succeeds(session, server, chat(None, picture()))


async def test_a_hung_api_closes_its_connections_and_its_requests_are_dropped(server, session):
    before = restarts(server)
    stream = send(session, server, endless())
    await decoding(server)
    inject(server, "api-0", "hang")
    assert (await stream).error == "connection_error"
    await until(lambda: server.actors()["api-0"]["last_exit"]["reason"] == "stalled")
    await healed(server, before, "api-0")


async def test_a_connection_made_while_the_api_restarts_waits_and_is_served(server, session):
    before = restarts(server)
    os.kill(server.actors()["api-0"]["pid"], signal.SIGKILL)
    await until(lambda: restarts(server) != before)
    await succeeds(session, server)
    await healed(server, before, "api-0")


async def test_the_death_of_the_store_fails_only_the_requests_with_data_in_it(server, session):
    before = restarts(server)
    stream = send(session, server, endless())
    await decoding(server)
    prefilling = send(session, server, chat("word " * 100_000))
    await until(lambda: server.actors()["prefill-0"]["counters"]["kv_blocks_used"] > 6000)
    await until(lambda: server.actors()["prefill-0"]["in_flight"] == 1)

    inject(server, "transfer-0", "hang")
    newcomer = send(session, server, chat())

    outcome = await prefilling
    assert outcome.error == "actor_hung"
    assert outcome.error_message.startswith("transfer-0")
    assert (await newcomer).error is None
    assert not stream.done()
    stream.cancel()
    await healed(server, before, "transfer-0")

    # The dead store's memory is given back only when nobody maps it.
    maps = [Path(f"/proc/{server.actors()[name]['pid']}/maps") for name in WORKERS]
    await until(lambda: [each.read_text().count("vigil-arena") for each in maps] == [1, 1, 1])


@pytest.mark.parametrize("actor", ["api-0", "transfer-0", *WORKERS])
async def test_a_dropped_request_fails_alone_while_others_are_served(server, session, actor):
    before = restarts(server)
    bystander = send(session, server, endless())
    await decoding(server)
    inject(server, actor, "drop")

    outcome = await send(session, server, chat(None, picture()))

    assert (outcome.status, outcome.error) == (503, "request_lost")
    assert outcome.error_message.startswith(actor)
    assert not bystander.done()
    bystander.cancel()
    await succeeds(session, server, chat(None, picture()))
    assert restarts(server) == before


async def test_an_actor_that_keeps_losing_requests_is_restarted(server, session):
    before = restarts(server)
    os.kill(server.actors()["prefill-0"]["pid"], signal.SIGKILL)  # for a clean record
    await healed(server, before, "prefill-0")
    for _ in range(3):
        inject(server, "prefill-0", "drop")
        assert (await send(session, server, chat())).error == "request_lost"
    await healed(server, before, "prefill-0", "prefill-0")
    assert "lost 3 requests" in server.actors()["prefill-0"]["last_exit"]["detail"]


@pytest.mark.parametrize(
    ("actor", "kind", "images", "code", "cause"),
    [
        ("transfer-0", "corrupt", 0, "transfer_failed", "checksum"),
        ("transfer-0", "corrupt", 1, "transfer_failed", "checksum"),
        *[(actor, "nan", 1, "device_error", "NaN") for actor in WORKERS],
        *[(actor, "oom", 1, "device_error", "out of memory") for actor in WORKERS],
    ],
)
async def test_wrong_data_is_an_error_and_is_not_cached(
    server, session, actor, kind, images, code, cause
):
    before, body = restarts(server), chat(None, *[picture()] * images)
    inject(server, actor, kind)
    outcome = await send(session, server, body)
    assert outcome.error == code
    assert actor in outcome.error_message
    assert cause in outcome.error_message
    await succeeds(session, server, body)
    assert restarts(server) == before


async def test_a_request_that_kills_actors_is_quarantined_and_its_batch_mate_is_not(
    server, session
):
    poison, innocent = endless(), endless()

    async def crash_with(*bodies):
        before = restarts(server)
        inject(server, "decode-0", "slow")  # a suspect is cleared 256 tokens past its last death
        streams = [send(session, server, body) for body in bodies]
        await decoding(server, len(bodies))
        inject(server, "decode-0", "crash")
        outcomes = await asyncio.gather(*streams)
        await healed(server, before, "decode-0")
        return [outcome.error for outcome in outcomes]

    def states():
        return sorted(each["state"] for each in server.admin("/admin/quarantine")["quarantine"])

    for _ in range(2):
        assert await crash_with(poison, innocent) == ["actor_crashed"] * 2
    assert states() == ["alone", "alone"]

    # Both run alone now, so a death is the fault of exactly one, whose step it was.
    errors = await crash_with(poison, innocent)
    assert sorted(errors) == ["actor_crashed", "request_quarantined"]
    if errors[0] != "request_quarantined":
        poison, innocent = innocent, poison
    before = restarts(server)
    os.kill(server.actors()["api-0"]["pid"], signal.SIGKILL)
    await healed(server, before, "api-0")
    refused = await send(session, server, poison)
    assert (refused.status, refused.error) == (422, "request_quarantined")
    await succeeds(session, server, innocent | {"max_tokens": 4})
    assert states() == ["quarantined"]

    async with session.delete(f"{server.admin_url}/admin/quarantine") as response:
        assert await response.json() == {"quarantine": []}
    await succeeds(session, server, poison | {"max_tokens": 4})


async def test_signals_from_outside_make_no_request_a_suspect(server, session):
    bodies = [endless() for _ in range(8)]
    for number, code in [(signal.SIGKILL, "actor_crashed"), (signal.SIGSTOP, "actor_hung")] * 2:
        before, streams = restarts(server), [send(session, server, body) for body in bodies]
        await decoding(server, len(bodies))
        os.kill(server.actors()["decode-0"]["pid"], number)
        assert {outcome.error for outcome in await asyncio.gather(*streams)} == {code}
        await healed(server, before, "decode-0")
        assert server.admin("/admin/quarantine") == {"quarantine": []}


async def test_a_slow_device_and_a_paused_tree_cost_no_restart_and_no_request(server, session):
    def lengths():
        return [each["generated_tokens"] for each in requests(server)]

    def ended():
        return [stream.result() for stream in streams if stream.done()]

    before = restarts(server)
    streams = [send(session, server, endless(picture())) for _ in range(8)]  # all meet the pause
    await until(lambda: len(requests(server)) == 8)
    inject(server, "prefill-0", "slow")
    os.killpg(server.process.pid, signal.SIGSTOP)
    await asyncio.sleep(3)  # the fault itself: twice the longest time-out
    os.killpg(server.process.pid, signal.SIGCONT)
    goal = max(await until(lengths)) + 400
    await until(lambda: ended() or sum(length >= goal for length in lengths()) == 8)
    assert ended() == []
    for stream in streams:
        stream.cancel()
    assert restarts(server) == before
    os.kill(server.actors()["prefill-0"]["pid"], signal.SIGKILL)  # ends its slowness
    await healed(server, before, "prefill-0")


async def test_hundreds_of_cancellations_at_random_moments_leak_nothing(server, session):
    before, rng = restarts(server), random.Random(0)
    images = [picture() for _ in range(60)]

    async def client():
        for _ in range(20):
            chosen = rng.sample(images, rng.randrange(3))
            text = f"{rng.random()} " + "word " * rng.randrange(1500)
            request = send(session, server, chat(text, *chosen, tokens=rng.randrange(1, 40)))
            await asyncio.wait([request], timeout=rng.expovariate(8))
            if not request.cancel():
                assert request.result().error is None

    await asyncio.gather(*(client() for _ in range(15)))
    await idle(server)
    await succeeds(session, server, chat(None, *images[:3]))
    assert restarts(server) == before


async def test_losing_the_fork_servers_costs_no_actor(server, session):
    before = restarts(server)
    pids = {actor["pid"] for actor in server.actors().values()} | {server.process.pid}
    for helper in set(processes(server)) - pids:
        os.kill(helper, signal.SIGKILL)
    await succeeds(session, server)
    os.kill(server.actors()["transfer-0"]["pid"], signal.SIGKILL)
    os.kill(server.actors()["prefill-0"]["pid"], signal.SIGKILL)
    await healed(server, before, "transfer-0", "prefill-0")


def test_a_fault_that_does_not_apply_is_refused(tiny_server):
    with pytest.raises(urllib.error.HTTPError, match="400"):
        inject(tiny_server, "decode-0", "corrupt")


async def test_frozen_auxiliaries_are_named_and_replaced_and_cost_no_request(server, session):
    def auxiliaries():
        return {each["name"]: each for each in server.admin("/admin/actors")["auxiliaries"]}

    def all_ready():
        return all(each["state"] == "ready" for each in auxiliaries().values())

    await succeeds(session, server, chat(guided_regex="a+", ignore_eos=False))
    await until(all_ready)
    before, frozen = restarts(server), auxiliaries()
    assert {(each["kind"], each["owner"]) for each in frozen.values()} == {
        ("fork_server", "supervisor"),
        ("grammar_worker", "api-0"),
    }
    assert not frozen.keys() & before.keys()
    for each in frozen.values():
        os.kill(each["pid"], signal.SIGSTOP)

    await succeeds(session, server, chat(guided_regex="b+", ignore_eos=False))

    await until(
        lambda: all(auxiliaries()[k]["restarts"] > v["restarts"] for k, v in frozen.items())
    )
    await until(all_ready)
    events = server.admin("/admin/events")["events"]
    assert frozen.keys() <= {each["actor"] for each in events if each["event"] == "auxiliary_lost"}
    for name, each in auxiliaries().items():
        assert each["pid"] != frozen[name]["pid"]
        assert each["last_exit"]["reason"] == "silent"
        assert float(each["last_exit"]["detail"].split()[3]) < 3
    assert server.admin("/status.json")["auxiliaries"] == list(auxiliaries().values())
    assert restarts(server) == before
