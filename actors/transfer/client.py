"""How a worker puts tensors into the store, and gets them."""

import asyncio
import itertools
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from actors.messages import (
    Done,
    Failed,
    FromStore,
    Get,
    Granted,
    Has,
    Put,
    Refused,
    Seal,
    StoreCall,
    Unpin,
)
from actors.transfer.arena import Arena, fetch
from supervisor.ipc.link import Link
from supervisor.ipc.messages import Down, Identity, Notice, Up
from supervisor.runtime.context import Context

T = TypeVar("T")


class StoreError(Exception):
    def __init__(self, cause: str | Down) -> None:
        super().__init__(cause)
        self._cause = cause

    def failure(self, id: str) -> Failed:
        if isinstance(self._cause, Down):
            return Failed.by(self._cause, id)
        return Failed(id, "transfer_failed", self._cause)


class Store:
    """One incarnation of the transfer actor. Every wait here ends with its reply or its Down.

    All methods raise StoreError, and may be cancelled at any time.
    """

    def __init__(self, context: Context, who: Identity) -> None:
        self.who = who
        self._context = context
        self._numbers = itertools.count()
        self._calls: dict[int, asyncio.Future[FromStore]] = {}
        self._connection: tuple[Link, Arena] | None = None
        self._down: Down | None = None
        self._settled = asyncio.Event()
        self._connecting: asyncio.Task[None] | None = None

    async def has(self, key: str) -> bool:
        link = (await self._connected())[0]
        return isinstance(await self._call(link, lambda call: Has(call, key)), Done)

    async def put(
        self, key: str, data: memoryview, lease: str | None = None, readers: int = 1
    ) -> None:
        """Waits for room. A put of KV also ends when its lease does."""
        await self._to_the_end(self._put(key, data, lease, readers))

    async def get(self, key: str, lease: str) -> memoryview:
        """A verified copy. Waits until the item is written, or the lease ends."""
        return await self._to_the_end(self._get(key, lease))

    def up(self, up: Up) -> None:
        self._connecting = self._context.spawn(self._connect(up))

    def down(self, down: Down) -> None:
        self._down, self._connection = down, None
        self._settled.set()
        if self._connecting is not None:
            self._connecting.cancel()
        for reply in self._calls.values():
            if not reply.done():
                reply.set_exception(StoreError(down))

    async def _put(self, key: str, data: memoryview, lease: str | None, readers: int) -> None:
        link, arena = await self._connected()
        reply = await self._call(link, lambda call: Put(call, key, data.nbytes, lease, readers))
        if isinstance(reply, Granted):
            handle = reply.handle
            checksum = await asyncio.to_thread(arena.write, handle, data)
            reply = await self._call(link, lambda call: Seal(call, handle, checksum))
        if isinstance(reply, Refused):
            raise self._error(f"put {key} into", reply.cause)

    async def _get(self, key: str, lease: str) -> memoryview:
        link, arena = await self._connected()
        reply = await self._call(link, lambda call: Get(call, key, lease))
        if isinstance(reply, Refused):
            raise self._error(f"get {key} from", reply.cause)
        assert isinstance(reply, Granted)
        data = await asyncio.to_thread(arena.read, reply.handle)
        # The copy is verified, so there is no need to wait for the answer.
        link.post(Unpin(next(self._numbers), reply.handle, damaged=data is None))
        if data is None:
            raise self._error(f"get {key} from", "the data does not match its checksum")
        return data

    def _error(self, action: str, cause: str) -> StoreError:
        return StoreError(f"{self._context.who.name} could not {action} {self.who.name}: {cause}")

    async def _to_the_end(self, transfer: Coroutine[Any, Any, T]) -> T:
        """A cancelled caller leaves the transfer running, so that its pin is always returned."""
        outcome: asyncio.Future[T] = asyncio.get_running_loop().create_future()

        async def run(outcome: asyncio.Future[T]) -> None:
            try:
                result = await transfer
            except StoreError as error:
                # Its frames hold the arena, in a cycle that an idle process would never collect.
                error.__traceback__ = None
                if not outcome.done():
                    outcome.set_exception(error)
            else:
                if not outcome.done():
                    outcome.set_result(result)

        self._context.spawn(run(outcome))
        try:
            return await outcome
        finally:
            del outcome  # or its error would hold the caller's frames, and tensors, in a cycle too

    async def _call(self, link: Link, make: Callable[[int], StoreCall]) -> FromStore:
        if self._down is not None:
            raise StoreError(self._down)
        number = next(self._numbers)
        reply = self._calls[number] = asyncio.Future[FromStore]()
        link.post(make(number))
        try:
            return await reply
        finally:
            del self._calls[number]

    def _receive(self, message: FromStore) -> None:
        if (reply := self._calls.get(message.call)) is not None and not reply.done():
            reply.set_result(message)

    async def _connected(self) -> tuple[Link, Arena]:
        await self._settled.wait()
        if self._connection is None:
            assert self._down is not None
            raise StoreError(self._down)
        return self._connection

    async def _connect(self, up: Up) -> None:
        if (link := await self._context.connect(up, FromStore, self._receive)) is not None:
            with suppress(ConnectionError):  # it has died, and its Down is on the way
                self._connection = link, await fetch(up.address)
                self._settled.set()


class Stores:
    """Follows this host's transfer actor through restarts. A request names the one to use."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._stores: dict[Identity, Store] = {}
        self._last_down: dict[str, Down] = {}

    def __getitem__(self, who: Identity) -> Store:
        """The API may hear of an incarnation before this actor does, or after it has died."""
        store = self._stores.get(who) or Store(self._context, who)
        if who.name in self._last_down and self._context.is_down(who):
            store.down(self._last_down[who.name])
        else:
            self._stores[who] = store
        return store

    def notice(self, notice: Notice) -> None:
        match notice:
            case Up(who, "transfer") if self._context.is_local(notice):
                self[who].up(notice)
            case Down(role="transfer"):
                self._last_down[notice.who.name] = notice
                for who in [who for who in self._stores if self._context.is_down(who)]:
                    self._stores.pop(who).down(notice)
