"""Which replica gets a piece of work, by `router.policy`. Pure."""

import itertools
import random
from collections.abc import Sequence
from typing import Protocol, TypeVar

from actors.api.lifecycle.prefix_key import History, PrefixKey

# A replica is overloaded beyond this many times the least load, and this many requests more.
_OVERLOAD_FACTOR = 1.5
_OVERLOAD_SLACK = 3


class Candidate(Protocol):
    history: History

    @property
    def load(self) -> int: ...


C = TypeVar("C", bound=Candidate)


class RoutingPolicy:
    def __init__(self, name: str, rng: random.Random | None = None) -> None:
        self._name = name
        self._rng = rng or random.Random()
        self._turns = itertools.count()

    @property
    def follows_prefix_keys(self) -> bool:
        return self._name == "cache_aware"

    def choose(self, candidates: Sequence[C], prefix_key: PrefixKey) -> C:
        match self._name:
            case "random":
                return self._rng.choice(candidates)
            case "round_robin":
                return min(candidates, key=lambda each: each.history.turn)
            case "cache_aware":
                return _warmest(candidates, prefix_key)
        return min(candidates, key=lambda each: each.load)

    def record(self, chosen: Candidate, prefix_key: PrefixKey) -> None:
        chosen.history.turn = next(self._turns)
        if self.follows_prefix_keys:
            chosen.history.add(prefix_key)


def _warmest(candidates: Sequence[C], prefix_key: PrefixKey) -> C:
    """The best cache match. New content rotates over the least loaded, to use every cache."""
    most = min(each.load for each in candidates) * _OVERLOAD_FACTOR + _OVERLOAD_SLACK

    def rank(candidate: C) -> tuple[int, int, int]:
        match = candidate.history.match(prefix_key)
        return -match if match >= prefix_key.telling else 0, candidate.load, candidate.history.turn

    return min((each for each in candidates if each.load <= most), key=rank)
