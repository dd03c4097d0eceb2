"""A worker's link to the keeper of its card.

No wait here handles the keeper's death or hang, since the supervisor then ends the worker as well.
"""

import asyncio

from actors.keeper.protocol import Attach, Attached, FromKeeper, Region, ToKeeper
from supervisor.ipc.link import Link, fetch_fd
from supervisor.ipc.messages import Notice, Up
from supervisor.runtime.context import Context


class Connection:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._loop = asyncio.get_running_loop()
        self._keeper: asyncio.Future[Up] = self._loop.create_future()
        self._answers = asyncio.Queue[FromKeeper]()

    def notice(self, notice: Notice) -> None:
        """A worker monitors a keeper on each host that it may run on."""
        if not isinstance(notice, Up) or notice.role != "keeper":
            return
        if self._context.is_local(notice) and not self._keeper.done():
            self._keeper.set_result(notice)

    async def attach(self) -> Attached:
        link = await self._context.connect(await self._keeper, FromKeeper, self._answers.put_nowait)
        self._link: Link = link or await asyncio.Future[Link]()
        answer = await self._ask(Attach(self._context.lineage))
        assert isinstance(answer, Attached)
        return answer

    def ask(self, message: ToKeeper) -> FromKeeper:
        """Blocks, so it is for a work thread."""
        return asyncio.run_coroutine_threadsafe(self._ask(message), self._loop).result()

    def descriptor(self, region: Region) -> int:
        """The memfd of a region of the host. Blocks, so it is for a work thread."""
        return asyncio.run_coroutine_threadsafe(self._fetch(region), self._loop).result()

    async def _ask(self, message: ToKeeper) -> FromKeeper:
        self._link.post(message)
        return await self._answers.get()

    async def _fetch(self, region: Region) -> int:
        try:
            return await fetch_fd(region.address)
        except ConnectionError:
            return await asyncio.Future[int]()
