"""Reloads with little memory, with several ranks or hosts, with TLS, and from the hub's cache."""

import asyncio
import os
import shutil
import signal
import ssl

import aiohttp
import pytest

from bench.checkpoints import builders
from bench.hosts.namespaces import Network
from bench.hosts.ray_cluster import RayCluster
from bench.hosts.stores import Store
from supervisor.drill.client import open_session
from tests.certificates import certificate
from tests.e2e.harness import chat, endless, picture, processes, send, until, waiting_for
from tests.e2e.reloading import (
    QUESTION,
    Deployment,
    answer,
    other_generation,
    pids,
    refusal,
    reload,
    under_load,
)

pytestmark = pytest.mark.heavy


def steps(server):
    events = server.admin("/admin/events")["events"]
    return [each["detail"] for each in events if each["actor"] == "reload"]


async def test_with_little_memory_replicas_change_one_at_a_time_and_the_last_needs_force(
    tmp_path, session
):
    settings = {"prefill.replicas": 0, "decode.replicas": 2, "api.max_memory_mb": 64}
    site = Deployment(tmp_path, settings=settings | {"engine.kv_cache_mb": 1000})
    # The plan has room for three decode replicas. Their caches are never touched.
    with site.serve(env={"SLURM_MEM_PER_NODE": "5500"}) as server:
        site.point(site.b)
        async with under_load(session, server) as seen:
            await reload(server)
        assert len(seen) == 2
        assert steps(server)[1:-1] == [
            "starting decode-0 of generation 2",
            "stopping decode-0 of generation 1, to make room",
            "starting decode-1 of generation 2",
            "new requests go to generation 2",
            "waiting for the requests of generation 1",
        ]

        site.point(site.a)
        site.edit({"decode.replicas": 1, "engine.kv_cache_mb": 3200, "router.stage_wait_s": 60})
        before = pids(server)
        assert (await refusal(reload(server)))[:2] == (409, "last_replica")
        assert pids(server) == before

        site.edit({"decode.env": {"PYTHONHASHSEED": "none"}}, keep=False)  # Python cannot start
        status, _, message = await refusal(reload(server, force=True))
        assert status == 503 and "the previous conf and model serve again" in message, message
        assert (await answer(session, server), pids(server).keys()) == (seen[1], before.keys())

        site.edit({})
        forced, answers = reload(server, force=True), []
        while not forced.done():
            answers.append(await answer(session, server))
        await forced
        assert [*dict.fromkeys([*answers, await answer(session, server)])] == seen[::-1]


async def test_a_tree_for_images_moves_to_other_weights_and_ranks_and_then_stops(tmp_path, session):
    site = Deployment(tmp_path, builders.qwen2_5_vl, {"prefill.replicas": 2})
    body = chat("Read this.", picture("one"), tokens=12)
    with site.serve() as server:
        await asyncio.to_thread(server.admin, "/admin/actors/prefill-1/stop", {"wait": True})
        site.point(site.b)
        site.edit({"decode.tensor_parallel": 2})
        async with under_load(session, server, body, clients=2) as seen:
            reloading = reload(server)
            await until(lambda: other_generation(server))
            scale = asyncio.to_thread(
                server.admin, "/admin/scale", {"stage": "decode", "replicas": 2}
            )
            assert (await refusal(scale))[:2] == (409, "change_under_way")
            await reloading
        assert len(seen) == 2
        actors = server.actors()
        assert (actors["decode-0.rank-1"]["state"], actors["prefill-1"]["state"]) == (
            "ready",
            "stopped",
        )

        site.point(site.a)
        request = send(session, server, endless() | {"max_tokens": 300})
        await waiting_for(server, "its next token")
        os.kill(server.process.pid, signal.SIGHUP)
        await until(lambda: other_generation(server))
        server.process.terminate()
        assert (await request).output_tokens == 300
        assert await asyncio.to_thread(server.process.wait, 60) == 0
        await until(lambda: not processes(server))


async def test_a_renewed_certificate_and_a_new_key_apply_even_to_open_connections(tmp_path):
    cert, key = certificate(tmp_path)
    settings = {"api.tls_cert": cert, "api.tls_key": key, "api.key": "old", "prefill.replicas": 0}
    site = Deployment(tmp_path, settings=settings)

    def client():
        connector = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=cert))
        return aiohttp.ClientSession(server.url.replace("http", "https"), connector=connector)

    def ask(client, secret, body=QUESTION):
        headers = {"Authorization": f"Bearer {secret}", "X-Request-Id": "mine"}
        return client.post("/v1/chat/completions", json=body, headers=headers)

    with site.serve(wait=False) as server:
        await until(lambda: "try: curl" in server.log())
        # These trust only the old certificate, so they can use only connections that are open.
        async with client() as first, client() as second, client() as busy:
            for each in (first, second):
                await (await ask(each, "old")).read()
            before, stream = pids(server), await ask(busy, "old", endless() | {"stream": True})
            os.kill(before["decode-0"], signal.SIGSTOP)  # so that the old API has work left
            certificate(tmp_path)
            site.edit({"api.key": "new"})
            reloading = reload(server)
            await until(lambda: "new requests go to the new API" in server.log())
            os.kill(before["decode-0"], signal.SIGCONT)
            assert (await ask(first, "old")).status == 401
            relayed = await ask(second, "new")
            assert (await relayed.json())["usage"]["completion_tokens"] == 24
            assert relayed.headers.getall("x-request-id") == ["mine"]
            stream.close()
            assert (await reloading)["changed"] == ["api.key", "api.tls_cert"]
        async with client() as third:
            assert (await ask(third, "new")).status == 200
        assert pids(server)["decode-0"] == before["decode-0"]


async def test_a_reload_follows_the_revision_of_a_hub_model(tmp_path, session):
    site, commits = Deployment(tmp_path), ("a" * 40, "b" * 40)
    repository = tmp_path / "hub" / "models--org--tiny"
    for commit, folder in zip(commits, (site.a, site.b), strict=True):
        shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (branch := repository / "refs" / "main").write_text(commits[0])
    site.edit({"model.name": "org/tiny", "prefill.replicas": 0})
    with site.serve(env={"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}) as server:
        first = await answer(session, server)
        branch.write_text(commits[1])
        await reload(server)
        assert server.admin("/admin/model")["revision"] == commits[1]
        assert await answer(session, server) != first
        site.edit({"model.revision": "missing"}, keep=False)
        assert (await refusal(reload(server)))[0] == 400
        site.edit({"model.revision": commits[0]})
        assert (await reload(server))["changed"] == ["model.revision", "model"]
        assert await answer(session, server) == first


async def test_the_model_changes_on_two_hosts(tmp_path):
    if obstacle := RayCluster.obstacle() or Store.obstacle("valkey"):
        pytest.skip(obstacle)
    site = Deployment(tmp_path)
    with (
        Network("a", "b", "store") as network,
        RayCluster(network, {"b": []}, without=["store"]) as ray,
        Store("valkey", network["store"]) as store,
    ):
        keys = "model.device=cpu", "prefill.hosts=a", "decode.hosts=b", *store.keys
        with ray.serve(*keys, conf=str(site.file)) as server:
            site.point(site.b)
            async with open_session() as session, under_load(session, server, clients=2) as seen:
                await reload(server)
            assert len(seen) == 2 and server.actors()["decode-0"]["host"] == "b"
