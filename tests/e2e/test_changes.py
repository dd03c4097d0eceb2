"""Planned changes to a real tree under load. Every request must get the answer of a lone one."""

import asyncio
import json
from contextlib import asynccontextmanager
from urllib.error import HTTPError

import pytest

from tests.e2e.harness import chat, endless, idle, picture, send, succeeds, until, waiting_for

DECODE = "decode-0.rank-0", "decode-0.rank-1"


@pytest.fixture(scope="module")
def server(tiny):
    settings = "decode.tensor_parallel=2", "supervisor.drain_s=0.3", "engine.kv_cache_mb=64"
    with tiny(*settings, "model.dtype=float32", "prefill.replicas=0") as server:
        yield server


async def change(server, path, **body):
    return await asyncio.to_thread(server.admin, f"/admin/{path}", body | {"wait": True})


async def refused(server, path, **body):
    with pytest.raises(HTTPError) as caught:
        await change(server, path, **body)
    return caught.value.code, json.load(caught.value)["error"]["message"]


async def readiness(session, server):
    async with session.get(f"{server.url}/ready") as response:
        return response.status, (await response.json())["degraded"]


@asynccontextmanager
async def under_load(session, server):
    """Clients that reuse their connections, and a probe. Each is served again after the block."""
    bodies = [chat(tokens=2), chat(tokens=40), chat(None, picture(), tokens=20)]
    expected = [(await succeeds(session, server, body)).text for body in bodies]
    over = False

    async def client(make, text=None):
        for _ in iter(lambda: over, True):
            outcome = await succeeds(session, server, make())
            assert text in (None, outcome.text)
        await succeeds(session, server, make())

    async def probe():
        while not over:
            assert (await readiness(session, server))[0] == 200
            await asyncio.sleep(0.02)

    async with asyncio.TaskGroup() as clients:
        for body, text in zip(bodies, expected, strict=True):
            clients.create_task(client(body.copy, text))
        clients.create_task(client(lambda: chat(None, picture())))
        clients.create_task(probe())
        yield
        over = True
    await idle(server)
    events = server.admin("/admin/events")["events"]
    assert [each for each in events if each["event"] in ("verdict", "request_lost")] == []


async def test_a_stage_is_scaled_up_from_none_and_down_under_load(session, server):
    first = list(server.actors())
    async with under_load(session, server):
        for stage, count in ("prefill", 2), ("decode", 2), ("encoder", 2):
            await change(server, "scale", stage=stage, replicas=count)
        new = {name: each for name, each in server.actors().items() if name not in first}
        assert list(new) == [
            *("encoder-1", "prefill-0", "prefill-1", "decode-1.rank-0", "decode-1.rank-1")
        ]
        before = {name: each["counters"].get("steps", 0) for name, each in new.items()}
        for name in ("prefill-0", "decode-1.rank-1"):
            await until(
                lambda name=name: server.actors()[name]["counters"].get("steps", 0) > before[name]
            )
        stages = "encoder", "prefill", "decode"
        await asyncio.gather(*(change(server, "scale", stage=each, replicas=1) for each in stages))
    assert set(server.actors()) == {*first, "prefill-0"}
    assert await readiness(session, server) == (200, [])


async def test_every_actor_but_the_keeper_is_restarted_under_load(session, server):
    await change(server, "scale", stage="prefill", replicas=1)
    before = server.actors()
    async with under_load(session, server):
        for name in ("api-0", "transfer-0", "encoder-0", "prefill-0", "decode-0.rank-1"):
            assert (await change(server, f"actors/{name}/restart"))["done"]
    after = server.actors()
    assert after.pop("keeper-0")["pid"] == before["keeper-0"]["pid"]  # it outlives its workers
    for name, actor in after.items():
        assert actor["pid"] != before[name]["pid"]
        assert actor["restarts"] == before[name]["restarts"] + 1
        assert (actor["state"], actor["last_exit"]["reason"]) == ("ready", "requested")


async def test_a_request_that_outlasts_the_drain_goes_on_at_the_successor(session, server):
    request = send(session, server, endless())
    await waiting_for(server, "its next token")
    await change(server, "actors/decode-0/restart")
    await until(lambda: server.actors()[DECODE[0]]["in_flight"] == 1)
    await waiting_for(server, "its next token")
    assert not request.done()
    request.cancel()
    await idle(server)


async def test_the_last_decode_replica_stops_only_after_its_requests_and_starts_again(
    session, server
):
    request = send(session, server, endless())
    await waiting_for(server, "its next token")
    stop = asyncio.create_task(change(server, "actors/decode-0/stop"))
    await until(lambda: server.actors()[DECODE[0]]["state"] == "draining")
    assert await refused(server, "actors/decode-0/start") == (409, "decode-0 is still draining")
    late = await send(session, server, chat())
    assert late.error == "stage_unavailable"
    assert "decode-0.rank-0 is draining" in late.error_message
    assert not request.done()  # long after drain_s, since it has nowhere to go

    request.cancel()
    await stop
    assert [server.actors()[name]["state"] for name in DECODE] == ["stopped", "stopped"]
    assert await readiness(session, server) == (503, ["decode"])
    await change(server, "actors/decode-0/start")
    await succeeds(session, server)


async def test_a_change_that_cannot_be_made_is_refused_with_the_reason(server):
    before = server.actors().keys()
    for path, body, status, words in [
        ("scale", {"stage": "decode", "replicas": 0}, 400, "decode must be >= 1, and not 0"),
        ("scale", {"stage": "prefill", "replicas": -1}, 400, "prefill must be >= 0"),
        ("scale", {"stage": "prefill", "replicas": 10**30}, 400, "prefill must be <= 1024"),
        ("scale", {"stage": "encoder", "replicas": 0}, 400, "at least 1 for a model that takes"),
        ("scale", {"stage": "api", "replicas": 2}, 400, "the stages are encoder, prefill, decode"),
        ("scale", {"stage": "decode", "replicas": "2"}, 400, "$.replicas"),
        ("actors/decode-0/restart", {"froce": True}, 400, "unknown field `froce`"),
        ("actors/decodes/restart", {}, 404, "no actor is named 'decodes'"),
        ("actors/api-0/stop", {}, 409, "clients would connect and get no answer"),
    ]:
        got = await refused(server, path, **body)
        assert got[0] == status and words in got[1], got
    assert server.actors().keys() == before
