"""Scrubs a replica's committed blocks, those that requests have used first."""

from collections.abc import AsyncIterator, Iterable

import numpy as np

from actors.engine_core.kept.commits import Commits
from actors.engine_core.kept.pool import Tagged
from actors.integrity.checks import Finding
from actors.integrity.inspector import PIECE_S, Inspector

# A step comes between two pieces, so smaller ones would make a round very long.
_FEWEST_BLOCKS = 16


class BlockScrubber:
    def __init__(self, commits: Commits, inspector: Inspector) -> None:
        self._commits, self._inspector = commits, inspector
        # By pool: the blocks that fit a piece's time, and where the tour of the unused ones is.
        self._piece = dict.fromkeys(commits.pools, _FEWEST_BLOCKS)
        self._next_unused = dict.fromkeys(commits.pools, 0)

    async def scrub(self) -> AsyncIterator[Finding | None]:
        """Covers every block that was used since the last round, and one piece of the others.

        A block that nobody uses harms no answer. The round after its next use covers it.
        """
        for name, pool in self._commits.pools.items():
            used, unused = pool.split_by_use()
            first = unused.searchsorted(self._next_unused[name])
            if in_turn := np.roll(unused, -first)[: self._piece[name]].tolist():
                self._next_unused[name] = in_turn[-1] + 1
            blocks = used.tolist() + in_turn
            while blocks:
                piece, blocks = blocks[: self._piece[name]], blocks[self._piece[name] :]
                yield await self._check_piece(name, piece)

    def hold(self, blocks: Iterable[int]) -> Tagged:
        """Notes KV blocks that are about to be freed. No request is admitted until `check_held`."""
        pool = self._commits.pools["kv"]
        self._commits.pending += 1
        return pool.tagged(filter(pool.is_committed, blocks))

    async def check_held(self, blocks: Tagged) -> Finding | None:
        """No step may have been planned since `hold`, so nothing has written to the blocks."""
        found = await self._commits.changed("kv", blocks)
        found = await self._commits.changed("kv", {block: blocks[block] for block in found})
        self._commits.pending -= 1
        return _finding(found)

    async def _check_piece(self, name: str, blocks: list[int]) -> Finding | None:
        began = self._inspector.device_time()
        with self._inspector.timed():
            found = await self._commits.damaged(name, blocks)
        if len(blocks) == self._piece[name]:
            factor = PIECE_S / max(self._inspector.device_time() - began, PIECE_S / 4)
            self._piece[name] = max(int(len(blocks) * factor), _FEWEST_BLOCKS)
        # A mismatch is checked again, since the first sum may be what went wrong.
        return _finding(await self._commits.damaged(name, found))


def _finding(ranks: dict[int, int]) -> Finding | None:
    found = (
        Finding(rank, f"its cached block {block} has changed") for block, rank in ranks.items()
    )
    return next(found, None)
