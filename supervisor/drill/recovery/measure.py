"""Kills, freezes and hangs the one decode replica under long streams, and times their pause."""

import asyncio
import statistics
import time
from dataclasses import dataclass
from itertools import pairwise

from supervisor.drill.client import LoadError
from supervisor.drill.faults import FAULTS, Fault
from supervisor.drill.questions import Question
from supervisor.drill.tables import head, row
from supervisor.drill.traffic import Call, Traffic

RECOVERY = "recovery"
_KINDS = ("SIGKILL", "SIGSTOP", "hang")
_PAUSE_S = 1.0
# The tokens that each stream generates before the fault, so that some of its blocks are its own.
_BEFORE, _AFTER = 40, 4
# A card commits its blocks once in so many steps.
_COMMIT_STEPS = 8


@dataclass(frozen=True)
class Streams:
    count: int = 8
    # The context of each when the fault comes.
    tokens: int = 200


@dataclass(frozen=True)
class Recovery:
    fault: Fault
    # From the fault to the verdict, and from there until the successor is ready.
    verdict_s: float
    ready_s: float
    pause_s: float
    step_s: float
    # The tokens whose KV the successor computed again, apart from each stream's last.
    computed_again: int
    verified_blocks: int
    verify_s: float

    @property
    def bound_s(self) -> float:
        return _PAUSE_S + self.step_s + (0 if self.fault.detector == "exit" else self.verdict_s)


async def long_questions(traffic: Traffic, streams: Streams) -> list[Question]:
    """A question for each stream. The server has answered each, and so has cached its prompt."""
    template = traffic.question(2, 1)
    await traffic.learn([template])
    assert template.known is not None
    words = streams.tokens - _BEFORE - (template.known.prompt_tokens or 0)
    # Their lengths differ, so that their last blocks are filled to different points.
    questions = [traffic.question(words + 2 * i, 1) for i in range(streams.count)]
    await traffic.learn(questions)
    return questions


async def measure_recovery(traffic: Traffic, streams: Streams) -> list[str]:
    """Prints a table, and returns the bounds that were missed. Raises LoadError."""
    questions = await long_questions(traffic, streams)
    print(f"{streams.count} streams of about {streams.tokens:,} tokens, which are resumed:\n")
    head(
        *("fault", "detected, s", "verdict to ready, s", "longest pause, s", "bound, s"),
        *("one step, s", "tokens computed again", "blocks verified", "verifying, s"),
    )
    most_again = streams.count * (traffic.server.block_size() + _COMMIT_STEPS)
    problems = []
    for fault in (each for each in FAULTS if each.kind in _KINDS):
        if (got := await recover(traffic, questions, fault)) is None:
            continue
        seconds = (got.verdict_s, got.ready_s, got.pause_s, got.bound_s, got.step_s)
        counts = (got.computed_again, got.verified_blocks, f"{got.verify_s:.3f}")
        row(fault.kind, *(f"{each:.2f}" for each in seconds), *counts)
        name = f"{RECOVERY} from {fault.kind}"
        if got.pause_s > got.bound_s:
            problems.append(f"{name}: a pause took {got.pause_s:.2f} s, against {got.bound_s:.2f}")
        if got.computed_again > most_again:
            problems.append(f"{name}: {got.computed_again} tokens were computed again")
    print()
    return problems


async def recover(traffic: Traffic, questions: list[Question], fault: Fault) -> Recovery | None:
    """None if the fault cannot be injected from this host."""
    await asyncio.to_thread(traffic.server.wait_ready)
    actors = await traffic.actors()
    leader = next(each for each in actors.values() if each["role"] == "decode")
    if not fault.applies(leader, actors):
        return None
    room = traffic.server.max_len()
    # The streams are cancelled before they end.
    calls = [
        traffic.ask(each, min(1000, room - (each.known.prompt_tokens or 0)))
        for each in questions
        if each.known
    ]
    try:
        await _tokens(traffic, calls, _BEFORE, since=0.0)
        step_s = statistics.median(gap for call in calls for gap in _gaps(call)[-_BEFORE // 2 :])
        injected_at, began = time.time(), time.perf_counter()
        await asyncio.to_thread(fault.inflict, traffic.server, leader)
        times = await traffic.until(
            "the successor", lambda: _times(traffic, leader["name"], injected_at)
        )
        await _tokens(traffic, calls, _AFTER, since=began + times["ready"] - injected_at)
    finally:
        for call in calls:
            call.task.cancel()

    def counters() -> dict[str, int] | None:
        now: dict[str, int] = traffic.server.actors()[leader["name"]]["counters"]
        return now if now.get("started", 0) >= len(calls) else None

    counted = await traffic.until("the successor's counters", counters)
    return Recovery(
        fault,
        times["verdict"] - injected_at,
        times["ready"] - times["verdict"],
        max(gap for call in calls for gap in _gaps(call, since=began)),
        step_s,
        counted["prefix_queries"] - counted["prefix_hits"] - len(calls),
        counted["blocks_verified"],
        counted["verify_us"] / 1e6,
    )


async def _tokens(traffic: Traffic, calls: list[Call], count: int, since: float) -> None:
    """Returns when each stream has had `count` tokens after that moment."""

    def have_come() -> bool:
        for call in calls:
            if call.task.done():
                raise LoadError(f"a stream ended early: {call.outcome.error_message or 'no room'}")
        return all(len(_gaps(call, since)) >= count for call in calls)

    await traffic.until("the streams' tokens", have_come)


def _gaps(call: Call, since: float = 0.0) -> list[float]:
    """The waits between a stream's tokens that ended after that moment."""
    times = pairwise(list(call.outcome.chunk_times_s))
    return [later - earlier for earlier, later in times if call.sent_at + later > since]


def _times(traffic: Traffic, name: str, since: float) -> dict[str, float] | None:
    """When the actor had its verdict and when it was ready again, once it is."""
    events = traffic.server.admin("/admin/events")["events"]
    times = {e["event"]: e["time"] for e in events if e["actor"] == name and e["time"] > since}
    return times if "ready" in times else None
