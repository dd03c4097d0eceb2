"""conf/epd-two-hosts.toml on a real Ray cluster and a real Valkey, in network namespaces."""

import asyncio
import os
import re
import signal
import time
from contextlib import AsyncExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from bench.hosts.namespaces import Network
from bench.hosts.ray_cluster import RayCluster
from bench.hosts.stores import Store
from npu.config.spec import read_spec
from supervisor.cluster.ray_client import RayClient
from supervisor.drill.client import open_session
from supervisor.process import linux
from supervisor.runtime.clock import AwakeClock
from supervisor.telemetry.events import Events
from supervisor.tree.spec import ActorSpec
from tests.e2e.harness import (
    DEADLINE_S,
    chat,
    decoding,
    endless,
    healed,
    idle,
    picture,
    restarts,
    send,
    succeeds,
    until,
)
from tests.supervisor.cluster.conftest import ToyProvision

OBSTACLE = RayCluster.obstacle() or Store.obstacle("valkey")
pytestmark = [pytest.mark.heavy, pytest.mark.skipif(bool(OBSTACLE), reason=str(OBSTACLE))]

BOUND_S = 3.0
BODIES = [
    chat("Read this.", picture("two hosts"), tokens=24),
    chat(" ".join(map(str, range(600))), tokens=24),
    chat("Go on.", tokens=24, temperature=1, seed=7),
]


@pytest.fixture(scope="module")
def one_host(tiny):
    """The answers of one host."""

    async def ask():
        async with open_session() as session:
            return [(await succeeds(session, server, body)).text for body in BODIES]

    with tiny() as server:
        return asyncio.run(ask())


@contextmanager
def two_hosts(model, *overrides, ipv6=False):
    with (
        Network("a", "b", "store", ipv6=ipv6) as network,
        RayCluster(network, {"b": ["--num-gpus=4"]}, without=["store"]) as ray,
        Store("valkey", network["store"]) as store,
    ):
        keys = f"model.name={model}", "model.processor.size.longest_edge=512", "model.device=cpu"
        keys += ("engine.prefix_cache=false", "admin.faults=true", *store.keys, *overrides)
        with ray.serve(*keys, conf="conf/epd-two-hosts.toml") as server:
            server.ray, server.network, server.keys = ray, network, keys
            yield server


def hosts(server):
    return {name: actor["host"] for name, actor in server.actors().items()}


def read(pid, file):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/{file}").read_text(errors="replace")
    return ""


def titled(host, title):
    return [pid for pid in host.pids() if read(pid, "cmdline").startswith(title)]


def cards(host):
    """Those that each of its agents was given."""
    variables = "".join(read(pid, "environ") for pid in titled(host, "vigil agent"))
    return re.findall(r"CUDA_VISIBLE_DEVICES=([\d,]+)", variables)


async def answers(session, server):
    return await asyncio.gather(*(succeeds(session, server, body) for body in BODIES))


async def equal_answers_cross_the_link(session, server, one_host, model):
    before = server.network["b"].traffic()[0]
    outcomes = await answers(session, server)
    assert [outcome.text for outcome in outcomes] == one_host
    kv_bytes = read_spec(model).kv_bytes_per_token * sum(o.prompt_tokens - 1 for o in outcomes)
    assert server.network["b"].traffic()[0] - before > kv_bytes > 1 << 20


async def ends_a_stream_in_time(session, server, inject_fault):
    request = send(session, server, endless())
    await decoding(server)
    began = time.monotonic()
    inject_fault()
    outcome = await request
    assert time.monotonic() - began < BOUND_S
    assert outcome.error == "actor_unreachable", outcome.error_message
    assert "its host b is out of reach" in outcome.error_message


class TestOverIpv4:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, one_host, tiny_model):
        with two_hosts(tiny_model) as server:
            yield server

    async def test_kv_crosses_the_link_and_the_answers_are_those_of_one_host(
        self, server, session, one_host, tiny_model
    ):
        far = {name for name, host in hosts(server).items() if host == "b"}
        assert far == {"decode-0", "transfer-1", "keeper-1"}
        assert os.getpriority(os.PRIO_PROCESS, server.actors()["decode-0"]["pid"]) == os.nice(0)
        await equal_answers_cross_the_link(session, server, one_host, tiny_model)

    def test_what_an_actor_logs_on_the_other_host_is_in_the_supervisors_log(self, server):
        assert re.search(r"INFO +decode-0 +loaded \d+ of \d+ tensors", server.log())

    async def test_a_cut_link_ends_requests_and_the_far_actors_and_heals(
        self, server, session, one_host
    ):
        before, network = restarts(server), server.network
        await ends_a_stream_in_time(session, server, lambda: network.cut("a", "b"))
        await until(lambda: not titled(network["b"], "vigil decode-0"))
        network.heal()
        await healed(server, before, "decode-0", "transfer-1", "keeper-1")
        assert [outcome.text for outcome in await answers(session, server)] == one_host
        await idle(server)

    async def test_a_link_that_only_the_tensors_need_fails_requests_and_restarts_no_worker(
        self, server, session
    ):
        before = restarts(server)
        server.network.cut("b", "store")
        try:
            outcome = await send(session, server, chat())
        finally:
            server.network.heal()
        assert outcome.error == "transfer_failed", outcome.error_message
        assert outcome.end_s < BOUND_S
        async with asyncio.timeout(DEADLINE_S):
            while error := (await send(session, server, chat())).error:
                assert error == "transfer_failed"
        assert restarts(server) == before

    async def test_losing_rays_client_costs_no_actor(self, server, session):
        before, agents = restarts(server), titled(server.network["b"], "vigil agent")
        [client] = titled(server.network["a"], "vigil ray client")
        listed = server.admin("/admin/actors")["auxiliaries"]
        assert [each["pid"] for each in listed if each["kind"] == "ray_client"] == [client]
        os.kill(client, signal.SIGKILL)
        await until(lambda: set(titled(server.network["a"], "vigil ray client")) - {client})
        await succeeds(session, server)
        assert (restarts(server), titled(server.network["b"], "vigil agent")) == (before, agents)

    @pytest.mark.parametrize(
        ("override", "line"),
        [
            (
                "decode.hosts=['c']",
                "no node of the Ray cluster has vigil-host=c; its nodes have a, b",
            ),
            (
                "cluster.ray_address=10.77.0.2:1",
                "cannot use the Ray cluster at 10.77.0.2:1: Connection refused",
            ),
        ],
        ids=["label", "cluster"],
    )
    def test_what_is_not_there_is_one_line(self, server, override, line):
        options = {"conf": "conf/epd-two-hosts.toml", "wait": False}
        with server.ray.serve(*server.keys, override, **options) as refused:
            assert refused.process.wait(DEADLINE_S) == 2
        assert refused.log().splitlines()[-1] == f"vigil: {line}"
        assert "Traceback" not in refused.log()

    async def test_two_trees_on_one_host_are_given_different_cards(self, server, monkeypatch):
        for name, value in server.ray.env.items():
            monkeypatch.setenv(name, value)
        spec = ActorSpec("decode-0", "", devices=("cuda:1",), hosts=("b",))

        async with AsyncExitStack() as stack:
            stack.callback(linux._prctl, linux._PR_SET_CHILD_SUBREAPER, 0)
            for _ in range(2):
                placement = RayClient(server.ray.address)
                await placement.connect(["b"])
                tree = placement.hosts(AwakeClock(), [spec], ToyProvision(), 30)
                stack.push_async_callback(tree.close)
                stack.callback(asyncio.create_task(placement.run(Events())).cancel)
                await asyncio.wait_for(tree.reachable(spec), DEADLINE_S)
            assert sorted(cards(server.network["b"])) == ["0,1", "2,3"]
        await until(lambda: not cards(server.network["b"]))

    async def test_a_killed_node_ends_requests_and_serves_again_when_it_returns(
        self, server, session, one_host
    ):
        before = restarts(server)
        await ends_a_stream_in_time(session, server, server.network["b"].kill)
        server.ray.start_node("b")
        await healed(server, before, "decode-0", "transfer-1", "keeper-1")
        assert [outcome.text for outcome in await answers(session, server)] == one_host


class TestOverIpv6Alone:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, one_host, tiny_model):
        with two_hosts(tiny_model, "decode.hosts=['b', 'a']", ipv6=True) as server:
            yield server

    async def test_the_answers_are_those_of_one_host_also_after_decode_has_moved(
        self, server, session, one_host, tiny_model
    ):
        assert [host for name, host in hosts(server).items() if "transfer" in name] == ["a", "b"]
        await equal_answers_cross_the_link(session, server, one_host, tiny_model)
        await ends_a_stream_in_time(session, server, server.network["b"].kill)
        await until(lambda: server.actors()["decode-0"]["state"] == "ready")
        assert hosts(server)["decode-0"] == "a"
        assert [outcome.text for outcome in await answers(session, server)] == one_host
