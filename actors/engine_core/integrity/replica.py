"""An engine replica as its checks see it. Rank 0 gives every order, and hears from every rank."""

from collections.abc import AsyncIterator

from actors.args import EngineArgs
from actors.engine_core.integrity.blocks import BlockScrubber
from actors.engine_core.integrity.rank import CheckedRank
from actors.engine_core.kept.commits import Commits
from actors.engine_core.model_worker import ModelWorker
from actors.engine_core.parallel.leader import Leader
from actors.engine_core.parallel.messages import RunCanary, ScrubWeights
from actors.engine_core.slots import Slots
from actors.integrity.canary import Reading
from actors.integrity.checks import Finding
from actors.integrity.schedule import Cost
from npu.config.identity import cache_key
from supervisor.runtime.context import Context


class CheckedEngine:
    def __init__(
        self,
        context: Context,
        args: EngineArgs,
        model_worker: ModelWorker,
        leader: Leader,
        slots: Slots,
        commits: Commits,
    ) -> None:
        self._leader, self._slots = leader, slots
        self._pool, self._pools = commits.pools["kv"], commits.pools.values()
        self._rank = CheckedRank(context, args, model_worker, self._busiest_blocks)
        self.blocks = BlockScrubber(commits, self._rank.inspector)
        self.members = args.ranks or (context.who.name,)
        stage = "decode" if args.decodes else "prefill"
        # The order of a sum over ranks depends on how their cards are wired.
        cards = f" from card {args.card}" if args.size > 1 and args.card is not None else ""
        numerics = model_worker.runner.numerics
        self.baseline_key = f"{cache_key(args.model)}; {stage} x {args.size}{cards}; {numerics}"

    async def canary(self, *, traced: bool) -> Reading | Exception:
        self._leader.order_check(order := RunCanary(self._slots.lend(), traced))
        own = await self._rank.canary(order)
        others = await self._leader.check_results()
        if isinstance(own, Exception):
            self._slots.invalidate()
            return own
        for pool in self._pools:
            pool.begin_round()
        shares = (*own.shares, *(each.shares for each in others))
        return Reading(own.values, shares if traced and others else ())

    async def scrub(self) -> AsyncIterator[Finding | None]:
        is_done, order = False, ScrubWeights(from_start=True)
        while not is_done:
            self._leader.order_check(order)
            results = [await self._rank.obey(order), *await self._leader.check_results()]
            is_done, order = all(each.is_done for each in results), ScrubWeights(from_start=False)
            yield next((Finding(each.rank, each.damage) for each in results if each.damage), None)
        async for finding in self.blocks.scrub():
            yield finding
        for pool in self._pools:
            pool.pass_round()

    def take_cost(self) -> Cost:
        return self._rank.inspector.take_cost()

    def _busiest_blocks(self) -> list[int]:
        committed = self._pool.committed()
        return list(filter(self._pool.users, committed)) or committed[-1:]
