"""How a worker puts tensors into the store, and gets them."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

import numpy as np

from actors.messages import Failed
from actors.transfer.arena import Arena, fetch
from actors.transfer.copies import copy_in, copy_out
from actors.transfer.protocol import (
    Done,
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
from actors.transfer.staging import Buffer
from supervisor.ipc.link import Link
from supervisor.ipc.messages import Down, Identity, Notice, Up
from supervisor.runtime.context import Context

# Gives the memory for an item of so many bytes.
Allocate = Callable[[int], Awaitable[Buffer]]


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

    async def put(self, key: str, data: memoryview) -> None:
        """Stores embeddings, for which a lease has reserved space."""
        await self._to_the_end(self._put(key, Buffer(data), None, 1))

    async def put_kv(self, key: str, buffer: Buffer, lease: str, readers: int) -> None:
        """Stores KV, waiting for space or for the lease's end. It always releases the buffer."""
        await self._to_the_end(self._put(key, buffer, lease, readers))

    async def get(self, key: str, lease: str) -> memoryview:
        """A verified copy of embeddings."""
        return (await self.get_kv(key, lease, _new_buffer)).data

    async def get_kv(self, key: str, lease: str, allocate: Allocate) -> Buffer:
        """Waits until the item is written, or the lease ends. Only then does it `allocate`.

        The buffer has a verified copy, and is the caller's to release.
        """
        buffer = await self._to_the_end(self._get(key, lease, allocate))
        assert buffer is not None
        return buffer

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

    async def _put(self, key: str, buffer: Buffer, lease: str | None, readers: int) -> None:
        try:
            (link, arena), size = await self._connected(), buffer.data.nbytes
            reply = await self._call(link, lambda call: Put(call, key, size, lease, readers))
            if isinstance(reply, Granted):
                handle = reply.handle
                checksum = await asyncio.to_thread(copy_in, arena, handle, buffer.data)
                reply = await self._call(link, lambda call: Seal(call, handle, checksum))
        finally:
            buffer.release()
        if isinstance(reply, Refused):
            raise self._error(f"put {key} into", reply.cause)

    async def _get(self, key: str, lease: str, allocate: Allocate) -> Buffer:
        link, arena = await self._connected()
        reply = await self._call(link, lambda call: Get(call, key, lease))
        if isinstance(reply, Refused):
            raise self._error(f"get {key} from", reply.cause)
        assert isinstance(reply, Granted)
        buffer = await allocate(sum(length for _, length in reply.handle.extents))
        is_sound = await asyncio.to_thread(copy_out, arena, reply.handle, buffer.data)
        # The copy is verified, so there is no need to wait for the answer.
        link.post(Unpin(next(self._numbers), reply.handle, damaged=not is_sound))
        if not is_sound:
            buffer.release()
            raise self._error(f"get {key} from", "the data does not match its checksum")
        return buffer

    def _error(self, action: str, cause: str) -> StoreError:
        return StoreError(f"{self._context.who.name} could not {action} {self.who.name}: {cause}")

    async def _to_the_end(self, transfer: Coroutine[Any, Any, Buffer | None]) -> Buffer | None:
        """A cancelled caller leaves the transfer running, so that its pin is always returned."""
        outcome: asyncio.Future[Buffer | None] = asyncio.get_running_loop().create_future()

        async def run(outcome: asyncio.Future[Buffer | None]) -> None:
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
                elif result is not None:
                    result.release()

        self._context.spawn(run(outcome))
        try:
            return await outcome
        except asyncio.CancelledError:
            if not outcome.cancelled() and not outcome.exception() and (late := outcome.result()):
                late.release()  # it came in the same loop iteration as the cancellation
            raise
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
            # the transfer actor has died, and its Down is on the way
            with suppress(ConnectionError):
                self._connection = link, await fetch(up.address)
                self._settled.set()


async def _new_buffer(size: int) -> Buffer:
    return Buffer(np.empty(size, np.uint8).data)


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
