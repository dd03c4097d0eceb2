"""Strikes one actor in one way, under load, and times what the clients see."""

import asyncio
import os
import signal
import time
from dataclasses import dataclass, replace

from supervisor.drill.traffic import Result, Traffic

WORKERS = ("encoder-0", "prefill-0", "decode-0")
ACTORS = ("api-0", "transfer-0", *WORKERS)
RECOVERY_S = 3.0
# SmolVLM's 9 heads allow no other size.
RANKED = ("prefill.tensor_parallel=3", "decode.tensor_parallel=3")
RANKS = ("prefill-0.rank-0", "prefill-0.rank-2", *(f"decode-0.rank-{rank}" for rank in range(3)))


@dataclass(frozen=True)
class Fault:
    kind: str
    code: str
    # Within which every client must have its error. None where no bound is promised.
    bound_s: float | None
    actors: tuple[str, ...] = ACTORS
    kills: bool = True


FAULTS = (
    Fault("SIGKILL", "actor_crashed", 0.5),
    Fault("crash", "actor_crashed", 0.5),
    Fault("SIGSTOP", "actor_hung", 3),
    Fault("hang", "actor_hung", 4),
    Fault("spin", "actor_hung", 4),
    Fault("drop", "request_lost", 4, kills=False),
    Fault("corrupt", "transfer_failed", None, ("transfer-0",), kills=False),
    Fault("nan", "device_error", None, WORKERS, kills=False),
    Fault("oom", "device_error", None, WORKERS, kills=False),
)
RANK_FAULTS = tuple(replace(fault, actors=RANKS) for fault in FAULTS if fault.kills)


@dataclass(frozen=True)
class Strike:
    # From the strike to the last client's error.
    error_s: float
    # From there until the actor is ready, and until a new request that needs it has a token.
    ready_s: float
    answer_s: float
    problems: list[str]


async def strike(traffic: Traffic, actor: str, fault: Fault) -> Strike:
    before, first_result = await traffic.actors(), len(traffic.results)
    needs_image = actor == "encoder-0"
    replica = [name for name in before if _replica_of(name) == _replica_of(actor)]
    if fault.kills:
        victim = await _occupy(traffic, replica[0])
    struck_at = time.perf_counter()
    if fault.kind.startswith("SIG"):
        os.kill(before[actor]["pid"], signal.Signals[fault.kind])
    else:
        await traffic.inject(actor, fault.kind)
    if not fault.kills:  # These strike the next piece of work, so here it comes.
        victim = traffic.send(8, 1, image=needs_image)

    def failures() -> list[Result]:
        return [each for each in traffic.results[first_result:] if each.outcome.error]

    def has_healed() -> bool:
        now = traffic.server.actors()
        return all(
            now[name]["state"] == "ready"
            and now[name]["restarts"] >= before[name]["restarts"] + fault.kills
            for name in replica
        )

    await traffic.until("an error", failures)
    newcomer = None if actor == "api-0" else traffic.send(8, 1, image=needs_image)
    await traffic.until(f"{actor} to be ready", has_healed)
    ready_at = time.perf_counter()
    # A connection that a dying API has accepted is closed, so this one waits for its successor.
    answered = await (newcomer or traffic.send(8, 1))
    await victim

    code = "connection_error" if actor == "api-0" and fault.kills else fault.code
    problems = [
        f"{each.outcome.error}: {each.outcome.error_message}"
        for each in failures()
        if each.outcome.error != code
        or (len(replica) > 1 and not each.outcome.error_message.startswith(f"{actor} "))
    ]
    for name, now in (await traffic.actors()).items():
        if now["restarts"] != before[name]["restarts"] + (fault.kills and name in replica):
            problems.append(f"{name} was restarted: {now['last_exit']['detail']}")
    if answered.outcome.error is not None:
        problems.append(f"the next request failed: {answered.outcome.error_message}")
    erred_at = max(each.ended_at for each in failures())
    ready_s = max(0.0, ready_at - erred_at) if fault.kills else 0.0
    return Strike(erred_at - struck_at, ready_s, max(0.0, answered.ended_at - erred_at), problems)


def _replica_of(actor: str) -> str:
    return actor.partition(".")[0]


async def _occupy(traffic: Traffic, actor: str) -> asyncio.Task[Result]:
    """Sends a request that will be at `actor` for a while, and returns once it is there."""
    server = traffic.server
    if actor == "encoder-0":
        victim = traffic.send(8, 1, image=True)
        await traffic.until("the encoder", lambda: server.actors()[actor]["in_flight"] >= 2)
    elif _replica_of(actor) in ("prefill-0", "transfer-0"):
        engine = "prefill-0" if actor == "transfer-0" else actor

        def kv_is_crossing() -> bool:
            prefill = server.actors()[engine]["counters"]
            return bool(prefill["kv_blocks_used"] > 200 and prefill["steps"] > steps + 1)

        steps = (await traffic.actors())[engine]["counters"]["steps"]
        victim = traffic.send(4000, 1)
        await traffic.until("the prefill", kv_is_crossing)
    else:
        victim = traffic.send(8, 4000)
        await asyncio.sleep(1)
        sent_before = time.perf_counter() - 0.5

        def is_decoding() -> bool:
            """An injected fault waits for work, and that wait is not the detector's."""
            age_s = time.perf_counter() - sent_before
            older = (r for r in server.admin("/admin/requests")["requests"] if r["age_s"] > age_s)
            return all(request["waiting_for"] == "its next token" for request in older)

        await traffic.until("the decoding", is_decoding)
    return victim
