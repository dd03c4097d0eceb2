"""What a request leaves in a replica's cache, and what each replica is thought to hold. Pure."""

import itertools
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from actors.messages import Image

# Prompts share a template, so a match shorter than this share says nothing about their content.
_TELLING_SHARE = 0.25


@dataclass(frozen=True)
class PrefixKey:
    """What a piece of work leaves in a cache, as a hash for each of its prefixes.

    The hashes only guide routing, so a collision costs a miss and never a wrong answer.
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
    """The prefixes that one replica was given: the API's guess at that replica's cache."""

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
