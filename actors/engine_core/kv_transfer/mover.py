"""Moves one rank's KV heads between its cache and the store, through its staging memory.

Copies to and from the cache run on the model's own thread, in order with its steps. That is what
lets a request's blocks be reused the moment it is dropped: whatever was queued for it runs first.
A job may wait a whole step for that thread, so each job moves all the chunks that it can.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

from actors.engine_core.kv_transfer.resharding import HeadSlice
from actors.engine_core.kv_transfer.transfer_state import TransferState
from actors.engine_core.parallel.messages import GetKv, PutKv
from actors.messages import kv_key
from actors.transfer.client import Store, StoreError
from actors.transfer.staging import Buffer, Staging
from npu.platform.errors import DeviceFault
from supervisor.runtime.work_thread import WorkThread

_POLL_S = 0.002


class KvCache(Protocol):
    def read_kv(
        self, blocks: list[int], start: int, end: int, heads: range, into: memoryview
    ) -> object: ...

    def write_kv(
        self, blocks: list[int], start: int, end: int, data: memoryview, heads: range
    ) -> None: ...

    def mark_kv_writes(self) -> Callable[[], bool]: ...


class _Chunk(NamedTuple):
    start: int
    end: int
    piece: HeadSlice


@dataclass(frozen=True)
class Mover:
    """Its methods raise StoreError or MemoryError."""

    cache: KvCache
    worker: WorkThread
    spawn: Callable[[Coroutine[Any, Any, None]], object]
    staging: Staging
    # Those that this rank sends, or else those that it receives.
    pieces: Sequence[HeadSlice]
    # Of one head and one token.
    head_bytes: int
    chunk_tokens: int

    async def put(self, order: PutKv, store: Store, state: TransferState) -> None:
        chunks = deque(
            _Chunk(start, min(start + self.chunk_tokens, order.end), piece)
            for start in range(order.start, order.end, self.chunk_tokens)
            for piece in self.pieces
        )
        while chunks:
            first = await self._stage(state, self._size(chunks[0]))
            staged = deque([(chunks.popleft(), first)])
            while chunks and (buffer := self.staging.take_if_free(self._size(chunks[0]))):
                staged.append((chunks.popleft(), buffer))
            try:
                await state.run(self.worker, partial(self._read, order, list(staged)))
                while staged:
                    (start, _, piece), buffer = staged.popleft()
                    key = kv_key(order.id, start, piece.heads)
                    await store.put_kv(key, buffer, order.id, len(piece.receivers))
                    state.shipped += 1
            finally:
                # A read that is still running ends before the next user's begins.
                for _, buffer in staged:
                    buffer.release()

    async def get(self, order: GetKv, store: Store, state: TransferState) -> None:
        """Each piece has a stream of its own, so whatever fills the store is being taken out.

        Waiting for one sender's piece while another's filled the store would be a deadlock.
        """
        # The streams add to the first, and the model's thread moves its chunks to the second.
        arrived, written = deque[tuple[_Chunk, Buffer]](), deque[tuple[_Chunk, Buffer]]()
        has_arrived = asyncio.Event()

        async def fetch(piece: HeadSlice) -> None:
            start, stage = order.start, partial(self._stage, state)
            while start < order.end:
                buffer = await store.get_kv(kv_key(order.id, start, piece.heads), order.id, stage)
                end = start + buffer.data.nbytes // (self.head_bytes * len(piece.heads))
                arrived.append((_Chunk(start, end, piece), buffer))
                has_arrived.set()
                start = end
                state.shipped += 1

        def write() -> Callable[[], bool] | None:
            while arrived:
                written.append(arrived.popleft())
                (start, end, piece), buffer = written[-1]
                self.cache.write_kv(order.blocks, start, end, buffer.data, piece.heads)
            has_landed = self.cache.mark_kv_writes()
            return None if has_landed() else has_landed

        left = (order.end - order.start) * len(self.pieces)
        try:
            async with asyncio.TaskGroup() as streams:
                for piece in self.pieces:
                    streams.create_task(fetch(piece))
                while left:
                    while not arrived:
                        has_arrived.clear()
                        await has_arrived.wait()
                    has_landed = await state.run(self.worker, write)
                    left -= sum(end - start for (start, end, _), _ in written)
                    self.spawn(self._release(written.copy(), has_landed))
                    written.clear()
        except BaseExceptionGroup as errors:
            if faults := errors.subgroup(DeviceFault):
                raise faults.exceptions[0] from None  # the supervisor reads its cause
            expected, bugs = errors.split((StoreError, MemoryError))
            if expected is None or bugs is not None:
                raise
            raise expected.exceptions[0] from None
        finally:
            if left:
                self.spawn(self._abandon(arrived, written))

    def _size(self, chunk: _Chunk) -> int:
        return (chunk.end - chunk.start) * len(chunk.piece.heads) * self.head_bytes

    async def _stage(self, state: TransferState, size: int) -> Buffer:
        """The wait is not starvation: the requests that hold the memory are watched themselves."""
        with state.at_work():
            return await self.staging.take(size)

    def _read(self, order: PutKv, staged: list[tuple[_Chunk, Buffer]]) -> None:
        for (start, end, piece), buffer in staged:
            self.cache.read_kv(order.blocks, start, end, piece.heads, buffer.data)

    async def _release(
        self, staged: Sequence[tuple[_Chunk, Buffer]], has_landed: Callable[[], bool] | None
    ) -> None:
        """It polls, since a wait on the model's thread would hold back the next step's launch.

        An error here ends the worker: its request may be decoding on KV that was never written.
        """
        while has_landed and not await self.worker.run(has_landed):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
        for _, buffer in staged:
            buffer.release()

    async def _abandon(self, *queues: deque[tuple[_Chunk, Buffer]]) -> None:
        """A write may still be running, so the queues are read only after it."""
        has_landed = await self.worker.run(self.cache.mark_kv_writes)
        await self._release([each for queue in queues for each in queue], has_landed)
