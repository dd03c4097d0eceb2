"""Runs a soak in legs, with a moment of rest after each, and sums up its requests."""

import asyncio
import sys
from collections import Counter
from collections.abc import Awaitable, Callable
from itertools import pairwise

from bench.soak.readings import Reading, describe, growth, read_at_rest
from supervisor.drill.client import open_session
from supervisor.drill.server import Server
from supervisor.drill.traffic import Call, Traffic, complaints

PATIENCE_S = 120.0


async def run_legs(
    server: Server, tie: float, legs: int, leg: Callable[[Traffic], Awaitable[None]]
) -> tuple[list[Call], list[str]]:
    """Prints the figures. Returns every request, and the problems that no fault would excuse."""
    calls: list[Call] = []
    readings: list[Reading] = []
    for number in range(1, legs + 1):
        # Each leg has its own session, so that no idle connection counts as a file descriptor.
        async with open_session() as session:
            await leg(traffic := Traffic(server, session, tie, PATIENCE_S, f"leg{number}"))
        calls += traffic.ended
        await asyncio.to_thread(server.wait_ready)
        readings.append(await asyncio.to_thread(read_at_rest, server))
        news = f"leg {number} of {legs}: {_tally(traffic.ended)}", *complaints(traffic.ended)
        print(*news, sep="\n", file=sys.stderr, flush=True)
    grades = Counter(call.grade for call in calls)
    print(f"{len(calls):,} requests: {_tally(calls)}.")
    print(f"Lost in silence: {sum(call.silent for call in calls)}.", end=" ")
    print(f"Wrong: {grades['wrong']}. Parted at a near tie: {grades['tied']}.")
    if grades["reported"]:
        print(f"Wrong, and listed by a `corrupt` verdict: {grades['reported']}.")
    print(f"The longest wait for a token or an end: {max(map(_longest_wait_s, calls)):.1f} s.")
    print(describe(readings))
    return calls, [*complaints(calls), *growth(readings)]


def _tally(calls: list[Call]) -> str:
    ends = Counter(
        "cancelled" if call.task.cancelled() else call.outcome.error or "answered" for call in calls
    )
    return ", ".join(f"{count:,} {end}" for end, count in ends.most_common())


def _longest_wait_s(call: Call) -> float:
    return max(b - a for a, b in pairwise([0.0, *call.outcome.chunk_times_s, call.outcome.end_s]))
