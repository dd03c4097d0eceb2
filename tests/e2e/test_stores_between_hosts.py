"""Each real store between two hosts, over IPv6: embeddings go from b to a, and KV from a to b."""

import asyncio
import copy
import itertools
import os
import time

import pytest

from actors.transfer.remote.store_calls import Delete, Upload
from actors.transfer.remote.store_client import StoreClient
from bench.hosts.namespaces import Network
from bench.hosts.ray_cluster import RayCluster
from bench.hosts.stores import BACKENDS, Store
from npu.config.spec import read_spec
from supervisor.drill.client import open_session
from supervisor.process.auxiliary import Auxiliaries
from supervisor.runtime.clock import AwakeClock
from tests.e2e.harness import chat, idle, picture, requests, restarts, send, succeeds

pytestmark = pytest.mark.heavy

BOUND_S = 3.0
SAME = ("engine.prefix_cache=false", "prefill.max_batch_tokens=48", "model.dtype=float32")
LONG = chat(" ".join(map(str, range(400))), tokens=16)
BODIES = [LONG, *(chat("Read this.", picture(words), tokens=16) for words in ("up", "up", "down"))]
FULL = {"valkey": "OOM command not allowed", "datasystem": "Out of memory"}


async def answers(session, server):
    outcomes = await asyncio.gather(*(succeeds(session, server, body) for body in BODIES))
    return [outcome.text for outcome in outcomes]


@pytest.fixture(scope="module")
def ray():
    if obstacle := RayCluster.obstacle():
        pytest.skip(obstacle)
    with Network("a", "b", "store", ipv6=True) as network:
        nodes = copy.copy(network)
        nodes.hosts = {name: network[name] for name in "ab"}
        with RayCluster(nodes) as ray:
            yield ray, network


@pytest.fixture(scope="module")
def one_host(ray, tiny):
    async def ask():
        async with open_session() as session:
            return await answers(session, server)

    with tiny(*SAME) as server:
        return asyncio.run(ask())


@pytest.fixture(scope="module", params=BACKENDS)
def server(request, ray, one_host, tiny_model):
    if obstacle := Store.obstacle(request.param):
        pytest.skip(obstacle)
    cluster, network = ray
    model = f"model.name={tiny_model}", "model.processor.size.longest_edge=512"
    with (
        Store(request.param, network["store"], memory_mb=12) as store,
        cluster.serve(
            *model, *SAME, *store.keys, "encoder.hosts=['b']", "decode.hosts=['b']"
        ) as server,
    ):
        server.store, server.network = store, network
        yield server


async def test_images_cross_in_batches_while_their_kv_crosses_back(server, session):
    body = chat("Read these.", *(picture(f"Page {n}") for n in range(66)))  # 64 are one batch
    assert (await succeeds(session, server, body)).prompt_tokens > 66 * 64
    await idle(server)


async def fails_in_time(session, server, body):
    outcome = await send(session, server, body)
    assert (outcome.error, outcome.text) == ("transfer_failed", ""), outcome.error_message
    assert outcome.end_s < BOUND_S
    assert f"the {server.store.backend} store at {server.store.address}: " in outcome.error_message
    return outcome.error_message


async def both_kinds_fail_in_time(session, server):
    bodies = chat(), chat(None, picture())
    return await asyncio.gather(*(fails_in_time(session, server, body) for body in bodies))


async def serves_as_before(session, server, one_host):
    await succeeds(session, server, chat(None, picture()))
    assert await answers(session, server) == one_host
    await idle(server)
    assert not any(restarts(server).values()), server.log()


async def test_embeddings_and_kv_cross_the_links_and_the_answers_are_one_hosts(
    server, session, one_host, tiny_model
):
    hosts = {name: actor["host"] for name, actor in server.actors().items()}
    assert hosts["encoder-0"] == hosts["decode-0"] == "b" != hosts["prefill-0"]
    model, far = read_spec(tiny_model), server.network["b"]
    received, sent = far.traffic()
    outcome = await succeeds(session, server, chat(None, *(picture() for _ in range(8))))
    assert far.traffic()[0] - received > outcome.prompt_tokens * model.kv_bytes_per_token
    assert far.traffic()[1] - sent > 8 * 64 * model.embedding_bytes_per_token
    assert len(set(one_host)) > 1
    await serves_as_before(session, server, one_host)


async def test_kv_reaches_decodes_host_while_prefill_is_still_at_work(server, session, tiny_model):
    far = server.network["b"]
    before, early = far.traffic()[0], 0
    # So long that prefill outlasts the store's first round trips, on a fast or a busy machine too.
    request = send(session, server, chat(" ".join(map(str, range(1400))), tokens=16))
    while not request.done():
        received = far.traffic()[0] - before
        if [each["waiting_for"] for each in requests(server)] == ["its prefill"]:
            early = received
        await asyncio.sleep(0)
    assert early > (await request).prompt_tokens * read_spec(tiny_model).kv_bytes_per_token / 10


async def test_a_store_that_others_have_filled_says_so(server, session, one_host):
    os.ftruncate(fd := os.memfd_create("filler"), size := 8 << 10)
    auxiliaries = Auxiliaries("stranger", AwakeClock())
    stranger = StoreClient(server.store.conf, fd, auxiliaries)
    names = []
    try:
        for number in itertools.count():
            names.append(f"stranger-{number}")
            if await stranger.run(Upload({names[-1]: ((0, size),)})) is not None:
                break
        assert FULL[server.store.backend] in await fails_in_time(session, server, LONG)
    finally:
        for start in range(0, len(names), 200):
            assert await stranger.run(Delete(names[start : start + 200])) is None
        await auxiliaries.close()
        os.close(fd)
    await serves_as_before(session, server, one_host)


async def test_a_frozen_store_fails_requests_until_it_thaws(server, session, one_host):
    server.store.freeze()
    try:
        await both_kinds_fail_in_time(session, server)
    finally:
        server.store.thaw()
    await serves_as_before(session, server, one_host)


async def test_a_host_that_reaches_the_supervisor_and_not_the_store_fails_requests(
    server, session, one_host
):
    server.network.cut("b", "store")
    try:
        text, image = await both_kinds_fail_in_time(session, server)
    finally:
        server.network.heal()
    assert text.startswith("transfer-1: could not get") and "could not put" in image
    deadline = time.monotonic() + 10  # TCP backs off while a link is down
    while (await send(session, server, chat(None, picture()))).error:
        assert time.monotonic() < deadline
    await serves_as_before(session, server, one_host)


async def test_a_killed_store_fails_requests_until_another_is_there(server, session, one_host):
    server.store.kill()
    try:
        await both_kinds_fail_in_time(session, server)
    finally:
        server.store.start()
    await serves_as_before(session, server, one_host)
