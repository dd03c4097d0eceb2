"""An hour of 1E1P1D through an openYuanrong data system that the traffic would fill many times.

The prefix cache is on, and routing is random. It first finds the rate that the tree sustains, and
then sends 80% of that, whatever the server's state. No request may fail, each answer must be the
one that the tree gave when idle, no actor may restart, and nothing may grow. With `--hosts 2`
decode runs in a second network namespace, over IPv4, which needs root and Ray.
"""

import argparse
import asyncio
import itertools
import random
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from bench.hosts.namespaces import Network
from bench.hosts.ray_cluster import RayCluster
from bench.hosts.stores import Store
from bench.scenarios import checks
from bench.soak.legs import PATIENCE_S, run_legs
from bench.soak.mix import make_questions
from bench.soak.readings import LEGS
from conf.loader import load
from npu.config import hub
from supervisor.drill.client import LoadError, open_session
from supervisor.drill.machine import describe_cpu
from supervisor.drill.questions import TIE_16_BIT, Question
from supervisor.drill.server import ONE_TILE, Server
from supervisor.drill.traffic import Call, Traffic

_SHARE = 0.8
_AT_ONCE = 4
_CANCEL_EVERY = 8
_STORE_MB = 128
_LEAST_FILLS = 5


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--hosts", type=int, choices=(1, 2), default=1)
    parser.add_argument("--minutes", type=float, default=60, help="default: %(default)s")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="passed on to the server"
    )


def run(flags: argparse.Namespace) -> list[str]:
    if obstacle := Store.obstacle("datasystem") or (flags.hosts > 1 and RayCluster.obstacle()):
        raise LoadError(obstacle)
    # The caches are small enough to be full after the first minutes.
    settings = ["router.policy=random", "engine.kv_cache_mb=48", "transfer.capacity_mb=16"]
    seconds, legs, questions, capacity_mb = 60 * flags.minutes, LEGS, make_questions(32), _STORE_MB
    with tempfile.TemporaryDirectory(prefix="s1-") as folder:
        # A short run cannot fill the store, so it fills the tree's share of the store.
        if flags.short:
            from bench.checkpoints.builders import qwen2_5_vl  # which loads torch

            seconds, legs, questions, capacity_mb = 0, 3, make_questions(20), 1
            settings += [f"model.name={qwen2_5_vl(Path(folder))}", "model.dtype=float32"]
            settings += ["model.processor.max_pixels=50176", "engine.kv_cache_mb=2"]
            settings += [f"transfer.capacity_mb={capacity_mb}"]
        with _serve(flags.hosts, [*settings, *flags.set]) as server:
            problems = asyncio.run(_soak(server, seconds, legs, questions))
            problems += checks.restarts(server)
            actors = server.actors()
    put_mb = sum(actor["counters"].get("put_bytes", 0) for actor in actors.values()) / 2**20
    print(f"{put_mb:,.0f} MB went through {capacity_mb} MB of the store. On {describe_cpu()}.")
    if put_mb < _LEAST_FILLS * capacity_mb:
        problems.append(f"the traffic would not have filled the store {_LEAST_FILLS} times")
    return problems


@contextmanager
def _serve(hosts: int, settings: list[str]) -> Iterator[Server]:
    if hosts == 1:
        with (
            Store("datasystem", None, _STORE_MB) as store,
            Server(*store.keys, *settings, conf=ONE_TILE) as server,
        ):
            yield server
        return
    model = load(None, settings).model.name
    hub.fetch_weights(model, hub.locate(model), lambda: None)  # the namespaces reach no hub
    with (
        Network("a", "b") as network,
        RayCluster(network) as ray,
        Store("datasystem", network["a"], _STORE_MB) as store,
        ray.serve(*store.keys, "decode.hosts=['b']", *settings, conf=ONE_TILE) as server,
    ):
        yield server


async def _soak(server: Server, seconds: float, legs: int, questions: list[Question]) -> list[str]:
    async with open_session() as session:
        traffic = Traffic(server, session, TIE_16_BIT, PATIENCE_S)
        await traffic.learn(questions)
        rate = _SHARE * await _sustained_rate(traffic, questions)
    print(f"The tree sustains {rate / _SHARE:.2f} requests a second, and gets {rate:.2f}.")
    turns = itertools.cycle(questions)

    async def leg(traffic: Traffic) -> None:
        calls: list[Call] = []
        due = time.monotonic()
        end = due + seconds / legs
        while due < end or len(calls) < len(questions):
            await asyncio.sleep(due - time.monotonic())
            calls.append(traffic.ask(next(turns)))
            if len(calls) % _CANCEL_EVERY == 0:  # an extra request, cancelled at a random moment
                leaver = traffic.ask(traffic.question(64, 64)).task
                asyncio.get_running_loop().call_later(random.expovariate(4 * rate), leaver.cancel)
            due += random.uniform(0.5, 1.5) / rate
        for call in list(traffic.in_flight):
            await call.end()

    calls, problems = await run_legs(server, TIE_16_BIT, legs, leg)
    return problems + [
        f"{call.id} got {call.outcome.error}: {call.outcome.error_message}"
        for call in (*traffic.ended, *calls)
        if call.outcome.error and not call.silent
    ]


async def _sustained_rate(traffic: Traffic, questions: Sequence[Question]) -> float:
    began, turns = time.perf_counter(), iter([*questions] * 2)

    async def client() -> None:
        for question in turns:
            await traffic.ask(question).end()

    await asyncio.gather(*(client() for _ in range(_AT_ONCE)))
    return 2 * len(questions) / (time.perf_counter() - began)
