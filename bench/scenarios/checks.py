"""What every scenario demands of a tree. A check returns its problems."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence

from bench.soak.readings import held_at_rest
from supervisor.drill.client import Outcome
from supervisor.drill.server import Server

_IDLE_S = 60


def failures(outcomes: Sequence[Outcome], what: str = "requests") -> list[str]:
    examples = {outcome.error: outcome.error_message for outcome in outcomes}
    counts = Counter(outcome.error for outcome in outcomes if outcome.error is not None)
    return [
        f"{count} of {len(outcomes)} {what} failed with {code}: {examples[code]}"
        for code, count in counts.most_common()
    ]


def restarts(server: Server, expected: Sequence[str] = ()) -> list[str]:
    """The actors that are `expected` have been restarted once, and the others never."""
    return [
        f"{name} is {actor['state']} after {actor['restarts']} restarts, not ready after "
        f"{expected.count(name)}: {(actor['last_exit'] or {}).get('detail', 'it never exited')}"
        for name, actor in server.actors().items()
        if (actor["state"], actor["restarts"]) != ("ready", expected.count(name))
    ]


async def counted(server: Server, role: str, counter: str, expected: int) -> int:
    """A stage's total, once it reaches `expected` or the wait ends. The actors' reports lag."""
    deadline = time.monotonic() + _IDLE_S
    while True:
        actors = (await asyncio.to_thread(server.actors)).values()
        count = sum(actor["counters"].get(counter, 0) for actor in actors if actor["role"] == role)
        if count >= expected or time.monotonic() > deadline:
            return int(count)
        await asyncio.sleep(0.1)


async def leaks(server: Server) -> list[str]:
    """Waits until no request, lease or KV block is held."""
    held = await asyncio.to_thread(held_at_rest, server)
    return [f"long after the last request, the tree still holds {held}"] if held else []
