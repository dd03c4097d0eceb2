"""Which blocks a draft model has computed. Pure.

A draft model keeps its KV in a cache of its own, under the model's block numbers. So it needs no
block pool, and requests that share a prefix share its KV too. Each block has a tag of the hash of
what the draft has computed there. Wrong KV could only spoil guesses, so nothing else is checked.
"""

from collections.abc import Callable

from actors.engine_core.sequence import Sequence

TAG_BYTES = 8


class DraftCache:
    def __init__(
        self, tags: memoryview, block_size: int, hash_of: Callable[[Sequence, int], bytes]
    ) -> None:
        """`tags` outlives this worker, as the draft's KV does."""
        self._tags, self._size, self._hash_of = tags.cast("Q"), block_size, hash_of

    def skip(self, sequence: Sequence, start: int) -> int:
        """How many of the sequence's tokens the draft has, if it has the first `start`."""
        index, full = start // self._size, sequence.computed // self._size
        while index < full and self._tags[sequence.blocks[index]] == self._tag(sequence, index):
            index += 1
        return max(start, index * self._size)

    def forget(self, sequence: Sequence, start: int, end: int) -> None:
        """Call it before the draft writes tokens [start, end)."""
        for block in sequence.blocks[start // self._size : -(-end // self._size)]:
            self._tags[block] = 0

    def remember(self, sequence: Sequence, start: int, end: int) -> None:
        """The draft's KV now ends at `end`, where it ended at `start`. No token is a guess."""
        for index in range(start // self._size, end // self._size):
            self._tags[sequence.blocks[index]] = self._tag(sequence, index)

    def _tag(self, sequence: Sequence, index: int) -> int:
        return int.from_bytes(self._hash_of(sequence, index)[:TAG_BYTES])
