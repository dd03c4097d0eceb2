"""Runs the same work on each server, one after another, in rounds.

A shared machine's speed drifts, so the figure that counts is the ratio within a round.
"""

import asyncio
import statistics
import sys
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

from bench.load import LoadError
from supervisor.drill.prompts import Chat

# OpenMP threads spin for up to 200 ms after their work. That is kept off the next side's clock.
SETTLE_S = 0.3
# In the first round, a peer has this much longer than the quickest peer before it.
PATIENCE_S = 20.0
# A peer whose first figure is this far from the best peer's runs no further rounds.
_CONTENDS = 1.3
# If one measurement takes this long, only the best peer runs further rounds.
_LONG_TURN_S = 30.0
# Templates differ by a token or two around an image. A second tile would be far more.
_TOKENS_DIFFER = 0.05


@dataclass(frozen=True)
class Reading:
    figure: float
    prompt_tokens: int


Turn = Callable[[Sequence[Chat]], Awaitable[Reading]]


@dataclass(frozen=True)
class Comparison:
    """Each side's figures, by round. The first side is ours, and the others are its peers."""

    figures: dict[str, list[float]]
    more_is_better: bool

    def median(self, name: str) -> float | None:
        return statistics.median(self.figures[name]) if self.figures.get(name) else None

    @property
    def ratios(self) -> list[float]:
        """By round, how many times better ours is than the best of the peers."""
        ours, *peers = self.figures.values()
        return [
            min(self.lead(figure, peer[number]) for peer in peers if number < len(peer))
            for number, figure in enumerate(ours)
        ]

    def lead(self, one: float, other: float) -> float:
        return one / other if self.more_is_better else other / one


async def take_turns(
    sides: Mapping[str, Turn],
    new_chats: Callable[[], Sequence[Chat]],
    rounds: int,
    *,
    more_is_better: bool,
) -> Comparison:
    """Gives all sides the same new chats in each round. Raises LoadError if their work differs."""
    result = Comparison({name: [] for name in sides}, more_is_better)
    ours, *peers = sides
    for number in range(rounds):
        chats, readings, quickest_s = new_chats(), {}, None
        # No side always goes first, so a steady drift favours none.
        for name in [*peers, ours] if number % 2 else [ours, *peers]:
            await asyncio.sleep(SETTLE_S)
            began = time.perf_counter()
            try:
                async with asyncio.timeout(quickest_s and PATIENCE_S + quickest_s):
                    readings[name] = await sides[name](chats)
            except TimeoutError:
                progress(f"  {name} is too slow to be the better peer")
                # let the peer finish its step and drop its requests
                await asyncio.sleep(10 * SETTLE_S)
                continue
            if number == 0 and name != ours:
                quickest_s = min(time.perf_counter() - began, quickest_s or float("inf"))
            result.figures[name].append(readings[name].figure)
        progress("  " + ", ".join(f"{name} {each.figure:.4g}" for name, each in readings.items()))
        counts = {name: each.prompt_tokens for name, each in readings.items()}
        if any(abs(count / counts[ours] - 1) > _TOKENS_DIFFER for count in counts.values()):
            raise LoadError(f"the sides must be given equal prompts, but counted {counts} tokens")
        if number == 0:
            firsts = {name: readings[name].figure for name in peers if name in readings}
            best = (max if more_is_better else min)(firsts.values())
            reach = 1 if (quickest_s or 0) > _LONG_TURN_S else _CONTENDS
            peers = [name for name, first in firsts.items() if result.lead(best, first) <= reach]
    return result


def progress(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
