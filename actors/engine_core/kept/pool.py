"""A block pool that keeps an index of its cached blocks, from which a successor starts. Pure.

A block's life: it is remembered when it is full, committed once its checksum is recorded, and
struck from the index when it is forgotten. A successor inherits the committed blocks, and no
request finds one until its checksum has been verified.

The engine may die between any two writes. That is harmless, since a checksum includes a tag made of
the block's hash: an entry that is torn, stale or early matches no request, or fails verification.

A checksum cannot show that a block was computed rightly. Only a good round of its engine's checks
does. If the engine dies before that round, the block is doubted: it serves the requests that the
death has cut off, and is then withdrawn.
"""

from collections.abc import Iterable
from itertools import count

import numpy as np
from numpy.typing import NDArray

from actors.engine_core.block_pool import BlockPool

_HASH_BYTES = 32
_TAG_BYTES = 7
# An entry is a hash, when the block was last used (0 if it is not committed), and its proof.
ENTRY_BYTES = _HASH_BYTES + 8 + 1
_IN_USE = 1 << 62
# The proof: a good round has followed the block, the running round will, the next will, none will.
_PROVEN, _IN_THIS_ROUND, _IN_NEXT_ROUND, _NEVER = range(4)

# Blocks, each with the tag of what it should hold.
Tagged = dict[int, int]


class KeptPool(BlockPool):
    def __init__(self, size: int, *, has_checks: bool = False) -> None:
        super().__init__(size)
        self._has_checks, self._is_withdrawn = has_checks, False
        # Remembered, and not yet committed.
        self.uncommitted: set[int] = set()
        # Inherited, and not yet verified. Such a block is evictable, and cannot be found.
        self.unverified: set[int] = set()
        # Cached only for a successor's sake, and only for a few steps.
        self.short_lived: set[int] = set()
        self._clock, self._taken_at = count(1), 0
        self._use_index(memoryview(bytearray(size * ENTRY_BYTES)))

    def inherit(self, index: memoryview) -> None:
        """Keeps its index there from now on, and starts with its blocks. None may be in use."""
        self._use_index(index)
        used_at = np.frombuffer(self._used_at, np.int64)
        listed = np.flatnonzero(used_at)[::-1]  # among equals, a prefix outlasts its tail
        for block in listed[np.argsort(used_at[listed], kind="stable")].tolist():
            hash = bytes(self._index[block * _HASH_BYTES : (block + 1) * _HASH_BYTES])
            if self._by_hash.setdefault(hash, block) == block:
                self._hashes[block], self._evictable[block] = hash, None
            self._used_at[block] = next(self._clock) if block in self._hashes else 0
        self.unverified = set(self._hashes)
        self._proof[self._proof != _PROVEN] = _NEVER
        self.doubted = self.unverified.intersection(np.flatnonzero(self._proof).tolist())
        self._empty = [block for block in self._empty if block not in self._hashes]

    def begin_round(self) -> None:
        self._proof[self._proof == _IN_NEXT_ROUND] = _IN_THIS_ROUND

    def pass_round(self) -> None:
        self._proof[self._proof == _IN_THIS_ROUND] = _PROVEN

    def withdraw_doubted(self) -> None:
        """No request finds a doubted block from now on.

        Those of running requests stay committed, in case this engine dies too.
        """
        self._is_withdrawn = True
        for block in [each for each in self.doubted if not self.users(each)]:
            self.forget(block)

    def committed(self) -> list[int]:
        """The committed blocks that requests may use."""
        blocks = filter(self.is_committed, self._hashes)
        return [block for block in blocks if block not in self.short_lived]

    def split_by_use(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """The indexed blocks that have been in use since the last call, and the others."""
        since, self._taken_at = self._taken_at, next(self._clock)
        used_at = np.frombuffer(self._used_at, np.int64)
        return np.flatnonzero(used_at > since), np.flatnonzero((used_at > 0) & (used_at <= since))

    def is_committed(self, block: int) -> bool:
        return self._used_at[block] > 0 and block not in self.unverified

    def tagged(self, blocks: Iterable[int]) -> Tagged:
        return {block: _tag(self._hashes[block]) for block in blocks}

    def _holds(self, block: int, tag: int) -> bool:
        return block in self._hashes and _tag(self._hashes[block]) == tag

    def take_uncommitted(self) -> Tagged:
        """The caller has their checksums recorded before any later write, and calls `commit`."""
        blocks, self.uncommitted = self.uncommitted, set()
        return self.tagged(blocks)

    def commit(self, blocks: Tagged) -> None:
        for block, tag in blocks.items():
            if self._holds(block, tag) and block not in self.uncommitted:
                self._index[block * _HASH_BYTES : (block + 1) * _HASH_BYTES] = self._hashes[block]
                proof = _IN_NEXT_ROUND if self._has_checks else _PROVEN
                self._proof[block] = _NEVER if block in self.doubted else proof
                self._used_at[block] = _IN_USE if self.users(block) else next(self._clock)

    def unverified_among(self, hashes: Iterable[bytes]) -> set[int]:
        return self.unverified.intersection(map(self._by_hash.get, hashes))

    def settle(self, blocks: Tagged, unsound: Iterable[int]) -> None:
        """Takes the result of verifying inherited blocks. Some may have been evicted meanwhile."""
        for block in self.unverified.intersection(unsound):
            self.forget(block)
        self.unverified.difference_update(blocks)

    def find(self, hash: bytes) -> int | None:
        block = self._by_hash.get(hash)
        is_hidden = block in self.unverified or (self._is_withdrawn and block in self.doubted)
        return None if is_hidden else block

    def share(self, block: int) -> None:
        super().share(block)
        if self._used_at[block]:
            self._used_at[block] = _IN_USE

    def release(self, block: int) -> None:
        super().release(block)
        if self._used_at[block] and not self._users[block]:
            self._used_at[block] = next(self._clock)

    def remember(self, block: int, hash: bytes, *, is_doubted: bool = False) -> None:
        if (twin := self._by_hash.get(hash)) is not None:
            if twin == block or self.find(hash) is not None:
                return
            self.forget(twin)
        if block not in self._hashes:
            super().remember(block, hash, is_doubted=is_doubted)
            self.uncommitted.add(block)

    def forget(self, block: int) -> None:
        self._used_at[block] = 0
        self.uncommitted.discard(block)
        self.unverified.discard(block)
        self.short_lived.discard(block)
        super().forget(block)

    def _use_index(self, index: memoryview) -> None:
        self._index = index[: self.size * _HASH_BYTES]
        self._used_at = index[self.size * _HASH_BYTES : -self.size].cast("q")
        self._proof = np.frombuffer(index[-self.size :], np.uint8)


def _tag(hash: bytes) -> int:
    """Never 0, which memory that was never written would match."""
    return int.from_bytes(hash[:_TAG_BYTES], "little") + 1
