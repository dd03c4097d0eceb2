"""Trees on one host whose tensors pass through a real Valkey, with a password and TLS."""

import asyncio
import os
import signal
import time
from pathlib import Path

import pytest

from bench.hosts.stores import Store
from tests.certificates import certificate
from tests.e2e.harness import (
    chat,
    healed,
    idle,
    inject,
    picture,
    processes,
    restarts,
    send,
    succeeds,
    until,
)
from tests.e2e.test_changes import change, under_load

pytestmark = pytest.mark.heavy

CAPACITY_MB = 0.25
EXACT = ("model.dtype=float32", "engine.prefix_cache=false")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    if obstacle := Store.obstacle("valkey"):
        pytest.skip(obstacle)
    with Store("valkey", tls=certificate(tmp_path_factory.mktemp("store"))) as store:
        yield store


@pytest.fixture(scope="module")
def valkey(store):
    import valkey

    conf = store.conf
    files = {
        "ssl_ca_certs": conf.tls_ca,
        "ssl_certfile": conf.tls_cert,
        "ssl_keyfile": conf.tls_key,
    }
    return valkey.Valkey(store.ip, store.port, password=conf.password, ssl=True, **files)


@pytest.fixture(scope="module")
def server(tiny, store):
    with tiny(*store.keys, *EXACT, f"transfer.capacity_mb={CAPACITY_MB}") as server:
        yield server


def burst(count=12):
    words = "the store holds less than these prompts need " * 20
    return [chat(f"{n} {words}", *[picture(f"No. {n % 3}")] * (n % 2)) for n in range(count)]


async def answers(session, server, bodies):
    outcomes = await asyncio.gather(*(succeeds(session, server, body) for body in bodies))
    return [outcome.text for outcome in outcomes]


async def test_two_trees_share_a_store_stay_within_their_room_and_leave_nothing(
    tiny, store, valkey, server, session
):
    """The same requests at the same time, under the same ids, but in opposite orders."""
    bodies = burst()
    other_shape = ("prefill.tensor_parallel=2", f"transfer.capacity_mb={CAPACITY_MB}")
    with tiny(*store.keys, *EXACT, *other_shape) as other:
        both = asyncio.gather(
            answers(session, server, bodies), answers(session, other, bodies[::-1])
        )
        before, fullest, expiries = valkey.info("stats")["total_net_input_bytes"], 0, set()
        while not both.done():
            keys = valkey.keys()
            with valkey.pipeline() as at_once:
                for key in keys:
                    at_once.strlen(key).ttl(key)
                found = at_once.execute()
            fullest, expiries = max(fullest, sum(found[::2])), expiries | set(found[1::2])
            await asyncio.sleep(0.01)
        ours, theirs = await both
        await idle(other)
        await until(lambda: valkey.dbsize() == 0)
    passed = valkey.info("stats")["total_net_input_bytes"] - before
    assert ours == theirs[::-1] and len(set(ours)) > 1
    assert 0 < fullest <= CAPACITY_MB * 2**20 < passed / 2
    assert -1 not in expiries, "a key had no expiry"
    await idle(server)


@pytest.mark.parametrize("images", [0, 1])
async def test_damage_before_the_store_is_found_and_not_kept(server, session, images):
    body = chat(None, *[picture()] * images)
    inject(server, "transfer-0", "corrupt")
    outcome = await send(session, server, body)
    assert outcome.error == "transfer_failed" and "checksum" in outcome.error_message
    await succeeds(session, server, body)


async def test_planned_restarts_lose_nothing_on_its_way_through_the_store(server, session, valkey):
    async with under_load(session, server):
        for name in ("transfer-0", "api-0", "prefill-0", "decode-0"):
            assert (await change(server, f"actors/{name}/restart"))["done"]
    await until(lambda: valkey.dbsize() == 0)


async def test_a_frozen_store_fails_a_crowd_at_once_and_restarts_nobody(store, server, session):
    before = restarts(server)
    store.freeze()
    try:
        began = time.monotonic()
        outcomes = await asyncio.gather(*(send(session, server, chat()) for _ in range(8)))
        assert time.monotonic() - began < 3
    finally:
        store.thaw()
    assert {outcome.error for outcome in outcomes} == {"transfer_failed"}
    assert all(f"the valkey store at {store.address}" in each.error_message for each in outcomes)
    await succeeds(session, server)
    await idle(server)
    assert restarts(server) == before


async def test_a_transfer_actor_restarts_while_its_store_is_away(store, server, session):
    before = restarts(server)
    store.kill()
    try:
        os.kill(server.actors()["transfer-0"]["pid"], signal.SIGKILL)
        await healed(server, before, "transfer-0")
        outcome = await send(session, server, chat())
        assert outcome.error == "transfer_failed" and "Connection refused" in outcome.error_message
    finally:
        store.start()
    await succeeds(session, server)


def test_the_password_is_in_no_command_line_no_log_and_no_admin_answer(server, store):
    lines = [Path(f"/proc/{pid}/cmdline").read_text() for pid in processes(server)]
    assert sum("store" in line for line in lines) >= 2
    answers = [server.admin(f"/admin/{topic}") for topic in ("actors", "events", "transfer")]
    assert store.conf.password not in str([lines, server.log(), answers])


def test_a_store_that_is_not_there_at_the_start_is_one_line(tiny, store):
    absent = Store("valkey")
    with tiny(*absent.keys, wait=False) as server:
        assert server.process.wait(60) == 2
    assert "Traceback" not in server.log()
    last = server.log().splitlines()[-1]
    assert f"the valkey store at {absent.address} (transfer.address) cannot be used" in last
    assert "Connection refused" in last
