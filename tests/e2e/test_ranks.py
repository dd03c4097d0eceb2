"""A tensor-parallel replica fails as one, names the rank at fault, and heals."""

import asyncio
import os
import random
import re
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from bench.checkpoints import builders
from npu.platform.threads import cpu_budget
from supervisor.drill.server import Server
from tests.e2e.conftest import STRIKABLE
from tests.e2e.harness import (
    chat,
    counter,
    decoding,
    endless,
    healed,
    idle,
    inject,
    restarts,
    send,
    succeeds,
    until,
)

PREFILL = [f"prefill-0.rank-{rank}" for rank in range(2)]
DECODE = [f"decode-0.rank-{rank}" for rank in range(4)]
LOOPBACK = "0100007F"  # as /proc/net/tcp spells it


@pytest.fixture(scope="module")
def ranked_server(tmp_path_factory):
    folder = builders.llama3(tmp_path_factory.mktemp("ranks"), max_position_embeddings=65536)
    with Server(
        f"model.name={folder}",
        "prefill.tensor_parallel=2",
        "decode.tensor_parallel=4",
        "engine.kv_cache_mb=40",
        "transfer.capacity_mb=0.02",  # 40 tokens
        "supervisor.heartbeat_timeout_s=1",
        "supervisor.stall_timeout_s=1.5",
        *STRIKABLE,
    ) as server:
        yield server


@pytest.fixture
async def server(ranked_server):
    await asyncio.to_thread(ranked_server.wait_ready)
    yield ranked_server
    await idle(ranked_server)


def inject_fault(server, actor, kind):
    if kind.startswith("SIG"):
        os.kill(server.actors()[actor]["pid"], signal.Signals[kind])
    else:
        inject(server, actor, kind)


async def assert_blamed(server, before, guilty, reason):
    group = DECODE if guilty in DECODE else PREFILL
    await healed(server, before, *group)
    exits = {name: server.actors()[name]["last_exit"] for name in group}
    reasons = {name: each["reason"] for name, each in exits.items()}
    assert reasons == dict.fromkeys(group, "sibling") | {guilty: reason}, exits
    assert all(exits[name]["detail"].startswith(guilty) for name in group if name != guilty)


def open_files(pid):
    files = set()
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):  # an actor opens and closes one with each heartbeat
            files.add(os.readlink(fd))
    return files


def tcp_sockets(pid):
    """The local and remote address of each, by inode."""
    own = open_files(pid)
    tables = (path for path in Path(f"/proc/{pid}/net").glob("tcp*") if path.name in "tcp6")
    rows = (line.split() for table in tables for line in table.read_text().splitlines()[1:])
    return {row[9]: (row[1][:-5], row[2][:-5]) for row in rows if f"socket:[{row[9]}]" in own}


def test_each_rank_is_an_actor_with_its_share_of_the_threads(ranked_server):
    actors = ranked_server.actors()
    assert list(actors) == ["api-0", "transfer-0", "keeper-0", *PREFILL, *DECODE]
    assert {(actors[name]["parent"], actors[name]["role"]) for name in DECODE} == {
        ("decode-0", "decode")
    }
    budget = int(os.environ.get("OMP_NUM_THREADS", cpu_budget()))
    for group in (PREFILL, DECODE):
        for name in group:
            threads = re.search(rf"{name}.* (\d+) threads", ranked_server.log())[1]
            assert 1 <= int(threads) <= max(1, budget // len(group))


def test_ranks_bind_loopback_only_and_meet_in_no_file(ranked_server):
    for name in (*PREFILL, *DECODE):
        pid = ranked_server.actors()[name]["pid"]
        sockets = tcp_sockets(pid).values()
        assert len(sockets) >= len(DECODE if name in DECODE else PREFILL) - 1
        assert set(sockets) <= {(LOOPBACK, LOOPBACK), (LOOPBACK, "00000000")}
        assert "/memfd:vigil-rendezvous (deleted)" in open_files(pid)


@pytest.mark.parametrize(
    ("guilty", "kind", "code", "reason"),
    [
        (DECODE[0], "hang", "actor_hung", "stalled"),
        (DECODE[1], "spin", "actor_hung", "stalled"),
        (DECODE[2], "SIGSTOP", "actor_hung", "silent"),
        (DECODE[3], "SIGKILL", "actor_crashed", "crashed"),
        (DECODE[0], "crash", "actor_crashed", "crashed"),
        (DECODE[2], "drop", "actor_hung", "stalled"),
    ],
)
async def test_a_rank_that_gets_a_fault_in_a_step_is_named(
    server, session, guilty, kind, code, reason
):
    before, stream = restarts(server), send(session, server, endless())
    await decoding(server)
    inject_fault(server, guilty, kind)
    outcome = await stream
    assert (outcome.error, outcome.error_message.split()[0]) == (code, guilty)
    await assert_blamed(server, before, guilty, reason)
    await succeeds(session, server)


@pytest.mark.parametrize(
    ("guilty", "kind", "reason"),
    [(PREFILL[1], "SIGSTOP", "silent"), (DECODE[3], "hang", "stalled")],
)
async def test_a_rank_that_gets_a_fault_while_idle_fails_the_next_request_by_name(
    server, session, guilty, kind, reason
):
    """Decode's next piece of work is a copy of KV, which no rank waits for in a collective."""
    before = restarts(server)
    inject_fault(server, guilty, kind)
    outcome = await send(session, server, chat())
    assert (outcome.error, outcome.error_message.split()[0]) == ("actor_hung", guilty)
    await assert_blamed(server, before, guilty, reason)


@pytest.mark.parametrize(("kind", "reason"), [("SIGKILL", "crashed"), ("SIGSTOP", "silent")])
async def test_a_replica_is_not_used_while_a_rank_is_starting_and_survives_its_loss(
    server, session, kind, reason
):
    def catch_it_starting():
        old = server.actors()[PREFILL[1]]["pid"]
        os.kill(old, signal.SIGKILL)
        while (pid := server.actors()[PREFILL[1]]["pid"]) in (None, old):
            pass
        os.kill(pid, signal.SIGSTOP)
        # If the stopped rank is ready, the other may soon be, and the replica would be used.
        if all(server.actors()[name]["state"] != "ready" for name in PREFILL):
            return restarts(server)
        os.kill(pid, signal.SIGCONT)  # too late
        return None

    before = await until(catch_it_starting)
    before[PREFILL[0]] = before[PREFILL[1]]
    request = send(session, server, chat())
    if kind == "SIGKILL":
        inject_fault(server, PREFILL[1], kind)
    assert (await request).error is None
    await assert_blamed(server, before, PREFILL[1], reason)


@pytest.mark.parametrize(
    ("actor", "kind", "code", "words"),
    [
        (DECODE[0], "oom", "device_error", f"{DECODE[0]} could not compute it: MemoryError"),
        (DECODE[2], "oom", "device_error", f"{DECODE[2]} could not compute it: MemoryError"),
        (PREFILL[1], "oom", "device_error", f"{PREFILL[1]} could not compute it: MemoryError"),
        (DECODE[3], "nan", "device_error", "NaN"),
        ("transfer-0", "corrupt", "transfer_failed", "checksum"),
    ],
)
async def test_an_error_on_one_rank_restarts_nothing_and_spoils_no_later_answer(
    server, session, actor, kind, code, words
):
    before, known, fresh = restarts(server), chat(tokens=8), chat()
    expected = await succeeds(session, server, known)
    inject(server, actor, kind)
    outcome = await send(session, server, fresh)
    assert outcome.error == code
    assert words in outcome.error_message
    assert (await succeeds(session, server, known)).text == expected.text
    assert restarts(server) == before


async def test_a_request_that_kills_another_rank_than_the_first_is_quarantined(server, session):
    poison, errors = endless(), []
    for guilty in DECODE[1:]:
        await succeeds(session, server)  # or the death might be put down to the keeper's memory
        before, stream = restarts(server), send(session, server, poison)
        await decoding(server)
        inject(server, guilty, "crash")
        errors.append((await stream).error)
        await healed(server, before, *DECODE)
    assert errors == ["actor_crashed", "actor_crashed", "request_quarantined"]


async def test_rank_0_alone_follows_a_grammar_and_draws(server, session):
    body = chat(tokens=40, temperature=1, seed=3, ignore_eos=False)
    body["structured_outputs"] = {"regex": "[a-c]{5}[0-9]{3}"}
    first, second = [(await succeeds(session, server, body)).text for _ in range(2)]
    assert first == second
    assert set(first[:5]) <= set("abc")
    assert (len(first), first[5:].isdigit()) == (8, True)


async def test_answers_stay_the_same_among_cancellations_in_a_store_smaller_than_a_request(
    server, session
):
    before, rng = restarts(server), random.Random(0)

    def body():
        return chat(f"{rng.random()} " + "ship " * rng.randrange(60, 200), tokens=6)

    async def cancel_some():
        for _ in range(8):
            request = send(session, server, body())
            await asyncio.wait([request], timeout=rng.expovariate(10))
            request.cancel()

    async def ask(bodies):
        return [(await succeeds(session, server, each)).text for each in bodies]

    bodies = [body() for _ in range(4)]
    *_, texts = await asyncio.gather(*(cancel_some() for _ in range(4)), ask(bodies))
    # With empty caches, or the same blocks would give the same answers whatever they hold.
    for group in (PREFILL, DECODE):
        inject_fault(server, group[0], "SIGKILL")
    await healed(server, before, *PREFILL, *DECODE)
    assert await ask(bodies) == texts


async def test_slow_ranks_restart_nothing(server, session):
    before, steps = restarts(server), counter(server, DECODE[1], "steps")
    for actor in (DECODE[1], DECODE[2], PREFILL[1]):
        inject(server, actor, "slow")
    # An answer that repeats itself would be guessed, and take fewer steps.
    await succeeds(session, server, chat("ship " * 300, tokens=10, temperature=2, seed=1))
    await until(lambda: counter(server, DECODE[1], "steps") >= steps + 9)
    assert restarts(server) == before
