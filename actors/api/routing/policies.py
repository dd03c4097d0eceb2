"""Which replica gets a piece of work, by `router.policy`. Pure."""

import itertools
import random
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self, TypeVar

from actors.messages import Image

# A replica is overloaded beyond this many times the least load, and this many requests more.
_OVERLOAD_FACTOR = 1.5
_OVERLOAD_SLACK = 3
# Prompts share a template, so a shorter match than this says nothing about their own content.
_TELLING_SHARE = 0.25


@dataclass(frozen=True)
class PrefixKey:
    """What a piece of work leaves in a cache, as a mark for each prefix of it.

    The marks only steer, so a collision costs a miss and never a wrong answer.
    """

    marks: Sequence[int] = ()
    # A match of this many marks is worth following.
    telling: int = 1

    @classmethod
    def of_image(cls, digest: str) -> Self:
        return cls([hash(digest)])

    @classmethod
    def of_prompt(
        cls, tokens: Sequence[int], images: Sequence[Image], block_size: int, cache_scope: str = ""
    ) -> Self:
        """A mark for each block that a prefix cache could serve."""
        digests: dict[int, tuple[str, ...]] = {}
        for image in images:
            block = image.start // block_size
            digests[block] = (*digests.get(block, ()), image.digest)
        marks, mark = [], hash(cache_scope)
        for block in range((len(tokens) - 1) // block_size):
            own = tokens[block * block_size : (block + 1) * block_size]
            marks.append(mark := hash((mark, digests.get(block, ()), *own)))
        telling = max(1, int(len(marks) * _TELLING_SHARE))
        return cls(marks, min(telling, min(digests, default=telling) + 1))


@dataclass
class History:
    """What one replica was given. It is the API's guess at that replica's cache."""

    most_marks: int = 4096
    turn: int = -1
    # Least recently used first.
    marks: OrderedDict[int, None] = field(default_factory=OrderedDict)

    def match(self, prefix_key: PrefixKey) -> int:
        return sum(1 for _ in itertools.takewhile(self.marks.__contains__, prefix_key.marks))

    def add(self, prefix_key: PrefixKey) -> None:
        # A tail is forgotten before its prefix, as in the cache itself.
        for mark in reversed(prefix_key.marks):
            self.marks[mark] = None
            self.marks.move_to_end(mark)
        while len(self.marks) > self.most_marks:
            self.marks.popitem(last=False)


class Candidate(Protocol):
    history: History

    @property
    def load(self) -> int: ...


C = TypeVar("C", bound=Candidate)


class RoutingPolicy:
    def __init__(self, name: str, dice: random.Random | None = None) -> None:
        self._name = name
        self._dice = dice or random.Random()
        self._turns = itertools.count()

    @property
    def follows_prefix_keys(self) -> bool:
        return self._name == "cache_aware"

    def choose(self, candidates: Sequence[C], prefix_key: PrefixKey) -> C:
        match self._name:
            case "random":
                return self._dice.choice(candidates)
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
    """New content goes to the least loaded, in turn, so that all the caches are used."""
    most = min(each.load for each in candidates) * _OVERLOAD_FACTOR + _OVERLOAD_SLACK

    def rank(candidate: C) -> tuple[int, int, int]:
        match = candidate.history.match(prefix_key)
        return -match if match >= prefix_key.telling else 0, candidate.load, candidate.history.turn

    return min((each for each in candidates if each.load <= most), key=rank)
