"""Copies of the streams' last, partial blocks, which spare a successor even those tokens. Pure.

A partial block is still being written, so it has no checksum. A copy of it is an ordinary cached
block, whose hash covers only the tokens that it holds. Only a resumed request looks for one.
"""

from actors.args import EngineArgs
from actors.engine_core.block_pool import block_hash
from actors.engine_core.kept.pool import KeptPool
from actors.engine_core.scheduler import Scheduler
from actors.engine_core.sequence import Sequence, State


def keeps_tails(args: EngineArgs) -> bool:
    """A card computes a partial block again in no time, and a recurrent state has no such copy."""
    has_use = args.is_resumed and args.has_keeper and args.decodes and args.engine.prefix_cache
    return has_use and args.model.device == "cpu" and not args.state_pages


class Tails:
    def __init__(self, scheduler: Scheduler, pool: KeptPool, block_size: int) -> None:
        self._scheduler, self._pool, self._size = scheduler, pool, block_size
        # The blocks that hold each stream's latest copy.
        self._latest: set[int] = set()

    def copy(self) -> list[tuple[int, int]]:
        """Takes a spare block for each stream. The caller makes these (source, target) copies.

        It does so before any later write to the cache, commits, and calls `drop_replaced`.
        """
        pool, holders, copies = self._pool, self._scheduler.holders, []
        self._latest = set()
        if pool.free <= 2 * len(holders):
            return []
        for sequence in holders:
            index, count = divmod(sequence.computed, self._size)
            if sequence.state is State.DECODING and index and count:
                if (target := pool.find(hash := self._hash(sequence, sequence.computed))) is None:
                    pool.remember(target := pool.allocate(), hash, is_doubted=sequence.is_doubted)
                    pool.release(target)
                    pool.short_lived.add(target)
                    copies.append((sequence.blocks[index], target))
                self._latest.add(target)
        return copies

    def drop_replaced(self) -> None:
        for block in self._pool.short_lived - self._latest:
            self._pool.forget(block)

    def hashes(self, sequence: Sequence) -> dict[bytes, int]:
        """The copies that could serve a resumed request, the longest first, and where each ends."""
        last = len(sequence.tokens) - 1  # it is always computed, for its logits
        if not sequence.request.generated or sequence.request.score_prompt:
            return {}
        ends = range(last, max(last - self._size, self._size), -1)
        return {self._hash(sequence, end): end for end in ends if end % self._size}

    def adopt(self, sequence: Sequence) -> None:
        """Before its first step, gives a sequence the copy that follows its cached blocks.

        The sequence writes to that block, so the block leaves the cache and serves no other.
        """
        for hash, end in self.hashes(sequence).items():
            block = self._pool.find(hash)
            if block is not None and sequence.computed == end - end % self._size:
                self._scheduler.take_partial_block(sequence, block, end)
                return

    def _hash(self, sequence: Sequence, end: int) -> bytes:
        start = end - end % self._size
        parent = self._scheduler.hash_of(sequence, start // self._size - 1)
        return block_hash(parent, sequence.tokens[start:end], start, sequence.request.images)
