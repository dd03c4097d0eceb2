"""Commits an engine's cached blocks on every rank, and verifies those that it has inherited."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from actors.engine_core.kept.pool import ENTRY_BYTES, KeptPool, Tagged
from actors.engine_core.kept.tails import Tails
from actors.engine_core.model_worker import ModelWorker
from actors.engine_core.parallel.leader import Leader
from actors.engine_core.parallel.messages import CommitBlocks, VerifyBlocks
from actors.stopwatch import Stopwatch
from supervisor.runtime.context import Context

log = logging.getLogger(__name__)

# A commit launches as many operators for one block as for a hundred, so a card's are batched.
_CARD_STEPS = 8
# How long doubted blocks serve. Resumed requests and clients' retries come well within it.
DOUBTED_S = 60.0
# Where steps are quicker than this, a successor computes the partial blocks again in no time.
_SLOW_STEP_US = 100_000
_TAILS_SHARE = 0.01


class Commits:
    """`pools` are named as the runner's caches are. Only a keeper or a scrub needs commits."""

    def __init__(
        self,
        context: Context,
        model_worker: ModelWorker,
        leader: Leader,
        pools: Mapping[str, KeptPool],
        tails: Tails | None,
        *,
        is_needed: bool,
    ) -> None:
        self._context, self._model_worker, self._leader = context, model_worker, leader
        self.pools, self.tails, self._is_needed = pools, tails, is_needed
        self._tails_due_at = 0.0
        self._indexes: dict[str, memoryview] = {}
        self._due_at_step = 0
        self._verifying = asyncio.Lock()
        # The verifications that requests are waiting for. None may be admitted meanwhile.
        self.pending = 0
        names = ("blocks_inherited", "blocks_verified", "blocks_damaged", "verify_us")
        self.counters = Counter(dict.fromkeys(names, 0))

    async def open(self) -> None:
        for name, pool in self.pools.items():
            size = pool.size * ENTRY_BYTES
            self._indexes[name] = await self._model_worker.new_index(name, size)

    def inherit(self) -> None:
        """Starts with the predecessor's committed blocks. It must have been reaped."""
        for name, pool in self.pools.items():
            pool.inherit(self._indexes[name])
            self.counters["blocks_inherited"] += len(pool.unverified)
            asyncio.get_running_loop().call_later(DOUBTED_S, pool.withdraw_doubted)

    async def commit_if_due(self, steps: int, step_us: int) -> None:
        """`steps` counts the engine's steps so far, and `step_us` is the time of the last."""
        if self.tails and step_us >= _SLOW_STEP_US and time.monotonic() >= self._tails_due_at:
            began = time.monotonic()
            await self.commit(self.tails.copy())
            self.tails.drop_replaced()
            self._tails_due_at = began + (time.monotonic() - began) / _TAILS_SHARE
        if steps >= self._due_at_step and any(pool.uncommitted for pool in self.pools.values()):
            self._due_at_step = steps + _CARD_STEPS * self._model_worker.runner.is_asynchronous
            await self.commit()

    async def commit(self, kv_copies: Iterable[tuple[int, int]] = ()) -> None:
        """Commits what has been remembered. Every rank reads it before any later write."""
        for name, pool in self.pools.items():
            if (blocks := pool.take_uncommitted()) and self._is_needed:
                self._leader.commit(order := CommitBlocks(name, blocks, list(kv_copies)))
                await self._model_worker.commit(order)
                pool.commit(blocks)

    @property
    def has_unverified(self) -> bool:
        return any(pool.unverified for pool in self.pools.values())

    def verify(self, hashes: list[bytes], then: Callable[[], None]) -> bool:
        """Begins to verify the inherited blocks that have these hashes. False if there are none."""
        wanted = {name: pool.unverified_among(hashes) for name, pool in self.pools.items()}
        if not any(wanted.values()):
            return False

        async def run() -> None:
            for name, blocks in wanted.items():
                await self._verify_inherited(name, blocks)
            self.pending -= 1
            then()

        self.pending += 1
        self._context.spawn(run())
        return True

    async def damaged(self, name: str, blocks: Iterable[int]) -> dict[int, int]:
        """Of these blocks, the committed ones that have changed, each with a rank where it has."""
        async with self._verifying:
            pool = self.pools[name]
            found = await self._check(name, pool.tagged(filter(pool.is_committed, blocks)))
            return found or {}

    async def changed(self, name: str, blocks: Tagged) -> dict[int, int]:
        """As `damaged`, for blocks that were committed with these tags and not written since."""
        async with self._verifying:
            return await self._check(name, blocks) or {}

    async def _verify_inherited(self, name: str, wanted: set[int]) -> None:
        async with self._verifying:
            pool, watch = self.pools[name], Stopwatch()
            found = await self._check(name, blocks := pool.tagged(wanted & pool.unverified))
            pool.settle(blocks, blocks if found is None else found)
        self.counters.update(blocks_verified=len(blocks), verify_us=watch.lap_us())
        if found:
            self.counters["blocks_damaged"] += len(found)
            message = "%d of %d inherited blocks of %s failed their check, and are computed again"
            log.warning(message, len(found), len(blocks), name)

    async def _check(self, name: str, blocks: Tagged) -> dict[int, int] | None:
        """None if a rank had no memory for the check."""
        if not blocks:
            return {}
        self._leader.order_verification(order := VerifyBlocks(name, blocks))
        results = [await self._model_worker.verify(order), *await self._leader.verifications()]
        if any(each.damaged is None for each in results):
            return None
        return {block: each.rank for each in results for block in each.damaged or ()}
