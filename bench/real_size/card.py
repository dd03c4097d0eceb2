"""A card that computes nothing, and knows when each of its operators would have ended. Pure.

Its times are seconds on its host's virtual clock. An operator passes through the launch queue, and
then runs after all that was launched before it. A collective also waits for the other ranks.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

BYTES_PER_S = 1.6e12
FLOPS_PER_S = 300e12
# Between the card and pinned host memory.
LINK_BYTES_PER_S = 25e9
LAUNCH_S = 20e-6
COLLECTIVE_S = 150e-6


def seconds_for(bytes: float, flops: float = 0) -> float:
    return max(bytes / BYTES_PER_S, flops / FLOPS_PER_S)


class Stretch(NamedTuple):
    """The operators since the last collective."""

    seconds: float = 0.0
    # When they end if the launches alone hold them back.
    earliest_end: float = 0.0

    def end(self, start: float) -> float:
        return max(start + self.seconds, self.earliest_end)


class Mark(NamedTuple):
    """A place in the card's stream, which is what an event records."""

    collectives: int
    since: Stretch
    # The card's work up to here.
    busy_s: float


class Peers(Protocol):
    def publish(self, collective: int, before: Stretch) -> None: ...

    def stretches(self, collective: int) -> Sequence[Stretch]:
        """What each rank runs before that collective. Waits until all have launched it."""


class Card:
    peers: Peers

    def __init__(self) -> None:
        self.launches = self.collectives = 0
        self._queue_free_at = self._busy_s = 0.0
        self._stretch = Stretch()
        # When each collective ended, after the start of time.
        self._ends = [0.0]

    def launch(self, now: float) -> None:
        """What runs from here on waits for this launch. A graph has one for many operators."""
        self.launches += 1
        self._queue_free_at = max(self._queue_free_at, now) + LAUNCH_S

    def run(self, seconds: float) -> None:
        total, earliest_end = self._stretch
        self._stretch = Stretch(total + seconds, max(earliest_end, self._queue_free_at) + seconds)
        self._busy_s += seconds

    def run_collective(self) -> None:
        self.run(0)
        self.peers.publish(self.collectives, self._stretch)
        self.collectives += 1
        self._stretch = Stretch()
        self._busy_s += COLLECTIVE_S

    def mark(self) -> Mark:
        return Mark(self.collectives, self._stretch, self._busy_s)

    def time_of(self, mark: Mark) -> float:
        ends = self._ends
        while len(ends) <= mark.collectives:
            arrivals = (each.end(ends[-1]) for each in self.peers.stretches(len(ends) - 1))
            ends.append(max(arrivals) + COLLECTIVE_S)
        return mark.since.end(ends[mark.collectives])
