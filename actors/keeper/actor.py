"""The keeper: owns the weights and KV pools of one card, or of one host's CPU.

It runs no model code, so little can go wrong in it, and the workers that map its memory are free to
crash. The supervisor ends them if the keeper ends.
"""

import asyncio
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from actors.args import KeeperArgs
from actors.keeper import protocol as p
from actors.keeper.holdings import Holder, Holdings, Pool
from actors.keeper.host_regions import HostRegions
from supervisor.ipc.link import Link
from supervisor.ipc.messages import Dependents, Identity, Load, Notice
from supervisor.runtime.actor import Actor
from supervisor.runtime.context import Context

if TYPE_CHECKING:
    from actors.keeper.card_regions import CardRegions

_SWEEP_S = 0.5


class Keeper(Actor):
    args_type = KeeperArgs
    inbox = p.ToKeeper

    def __init__(self, context: Context, args: KeeperArgs) -> None:
        super().__init__(context, args)
        self._args = args
        self._worker = context.worker("memory")
        self._holdings = Holdings()
        self._host = HostRegions(context.spawn)
        self._card: CardRegions | None = None
        self._attached: dict[Identity, tuple[Holder, Link]] = {}

    async def start(self) -> None:
        if (card := self._args.card) is not None:
            regions = resolve_name("actors.keeper.card_regions:CardRegions")
            claim = partial(regions, self._args.device, card, self._worker.tick)
            self._card = await self._worker.run(claim, self.context.loading)
        self.context.spawn(self._sweep_regularly())

    def receive(self, message: p.ToKeeper, sender: Identity, link: Link) -> None:
        self.context.spawn(self._answer(message, sender, link))

    def notice(self, notice: Notice) -> None:
        if isinstance(notice, Dependents):
            self._holdings.keep_only(notice)
            self.context.spawn(self._sweep())

    def load(self) -> Load:
        pools = sum(bool(pool.tensors) for pool in self._holdings.pools.values())
        counters = {"weight_sets": self._holdings.weight_sets, "pools": pools}
        card_bytes = self._card.held_bytes if self._card else 0
        return Load(counters=counters | {"kept_bytes": self._host.touched_bytes + card_bytes})

    async def _answer(self, message: p.ToKeeper, sender: Identity, link: Link) -> None:
        if isinstance(message, p.Attach):
            link.post(self._attach(Holder(sender.name, message.lineage), sender, link))
        elif sender in self._attached and self._attached[sender][0] in self._holdings.pools:
            try:
                link.post(await self._serve(message, self._attached[sender][0], sender))
            except MemoryError as error:
                link.post(p.NoMemory(str(error)))
        # Otherwise the sender has ended since it asked.

    def _attach(self, holder: Holder, who: Identity, link: Link) -> p.Attached:
        self._attached[who] = holder, link
        has_predecessor = holder in self._holdings.pools
        pool = self._holdings.pools.setdefault(holder, Pool())
        sharing = (self._card.probe, self._card.failure) if self._card else (None, "")
        return p.Attached(has_predecessor, pool.measurements, *sharing)

    async def _serve(self, message: p.ToKeeper, holder: Holder, who: Identity) -> p.FromKeeper:
        holdings, pool = self._holdings, self._holdings.pools[holder]
        match message:
            case p.OpenWeights(key, purpose):
                self._forget_the_dead()
                answer = holdings.open_weights(holder, who, key, purpose)
                await self._free_unused()  # before the worker looks for free memory
                return answer
            case p.NewSlab(size):
                holdings.add_slab(who, slab := await self._allocate(size, on_host=False))
                return slab
            case p.OpenTensor(name, size, on_host):
                if (region := pool.tensors.get(name)) is None:
                    region = await self._allocate(size, on_host=on_host)
                    holdings.add_tensor(holder, name, region)
                return region
            case p.Publish(manifest):
                holdings.publish(who, manifest)
            case p.Remember(name, value):
                pool.measurements[name] = value
        return p.Done()

    async def _allocate(self, size: int, *, on_host: bool) -> p.Region:
        if on_host or self._card is None:
            return self._host.allocate(size)
        return await self._worker.run(partial(self._card.allocate, size), self.context.loading)

    async def _sweep_regularly(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_S)
            await self._sweep()
            await self._worker.run(lambda: None)  # shows the supervisor that the thread works

    async def _sweep(self) -> None:
        self._forget_the_dead()
        await self._free_unused()

    def _forget_the_dead(self) -> None:
        """A worker's link closes only when its process ends, so it can write no more."""
        gone = {who for who, (_, link) in self._attached.items() if link.closed}
        self._holdings.forget_loaders(gone)
        for who in gone:
            del self._attached[who]

    async def _free_unused(self) -> None:
        unused, self._holdings.unused = self._holdings.unused, []
        for region in unused:
            if region.address:
                self._host.free(region)
        if on_card := [region for region in unused if region.export]:
            assert self._card is not None
            await self._worker.run(partial(self._card.free, on_card), self.context.loading)
