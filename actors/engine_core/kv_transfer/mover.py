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
from typing import Any, NamedTuple, Protocol, TypeVar

from actors.engine_core.kv_transfer.resharding import HeadSlice
from actors.engine_core.kv_transfer.transfer_state import TransferState
from actors.engine_core.parallel.messages import GetKv, PutKv
from actors.transfer.client import Store, StoreError
from actors.transfer.protocol import kv_key
from actors.transfer.staging import Buffer, Staging
from npu.platform.errors import DeviceFault
from supervisor.runtime.work_thread import WorkThread

T = TypeVar("T")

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
    head_slice: HeadSlice


@dataclass(frozen=True)
class Mover:
    """Its methods raise StoreError or MemoryError."""

    cache: KvCache
    worker: WorkThread
    spawn: Callable[[Coroutine[Any, Any, None]], object]
    staging: Staging
    # The head slices that this rank sends, or else those that it receives.
    head_slices: Sequence[HeadSlice]
    # The bytes of one head and one token.
    head_bytes: int
    chunk_tokens: int
    # Whether a job that is queued now will find a step on the card, and so may meet its fault.
    is_step_running: Callable[[], bool]
    # Names the model in every chunk's key.
    cache_key: str = ""

    async def put(self, command: PutKv, store: Store, state: TransferState) -> None:
        chunks = deque(
            _Chunk(start, min(start + self.chunk_tokens, command.end), head_slice)
            for start in range(command.start, command.end, self.chunk_tokens)
            for head_slice in self.head_slices
        )
        while chunks:
            first = await self._stage(state, self._size(chunks[0]))
            staged = deque([(chunks.popleft(), first)])
            while chunks and (buffer := self.staging.take_if_free(self._size(chunks[0]))):
                staged.append((chunks.popleft(), buffer))
            try:
                await self.run(state, partial(self._read, command, list(staged)))
                while staged:
                    (start, _, head_slice), buffer = staged.popleft()
                    key = kv_key(self.cache_key, command.id, start, head_slice.heads)
                    await store.put_kv(key, buffer, command.id, len(head_slice.receivers))
                    state.shipped += 1
            finally:
                # A read that is still running ends before the buffer's next user begins.
                for _, buffer in staged:
                    buffer.release()

    async def get(self, command: GetKv, store: Store, state: TransferState) -> None:
        """Receives each head slice in its own stream, so whatever fills the store is drained.

        Waiting for one sender's slice while another's filled the store would be a deadlock.
        """
        # The streams add chunks to `arrived`, and the model's thread moves them to `written`.
        arrived, written = deque[tuple[_Chunk, Buffer]](), deque[tuple[_Chunk, Buffer]]()
        has_arrived = asyncio.Event()

        async def fetch(head_slice: HeadSlice) -> None:
            start, stage = command.start, partial(self._stage, state)
            while start < command.end:
                key = kv_key(self.cache_key, command.id, start, head_slice.heads)
                buffer = await store.get_kv(key, command.id, stage)
                end = start + buffer.data.nbytes // (self.head_bytes * len(head_slice.heads))
                arrived.append((_Chunk(start, end, head_slice), buffer))
                has_arrived.set()
                start = end
                state.shipped += 1

        def write() -> Callable[[], bool] | None:
            while arrived:
                written.append(arrived.popleft())
                (start, end, head_slice), buffer = written[-1]
                self.cache.write_kv(command.blocks, start, end, buffer.data, head_slice.heads)
            has_landed = self.cache.mark_kv_writes()
            return None if has_landed() else has_landed

        left = (command.end - command.start) * len(self.head_slices)
        try:
            async with asyncio.TaskGroup() as streams:
                for head_slice in self.head_slices:
                    streams.create_task(fetch(head_slice))
                while left:
                    while not arrived:
                        has_arrived.clear()
                        await has_arrived.wait()
                    has_landed = await self.run(state, write)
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

    async def run(self, state: TransferState, job: Callable[[], T]) -> T:
        return await state.run(self.worker, job, is_alone=not self.is_step_running())

    def _size(self, chunk: _Chunk) -> int:
        return (chunk.end - chunk.start) * len(chunk.head_slice.heads) * self.head_bytes

    async def _stage(self, state: TransferState, size: int) -> Buffer:
        """Waits for staging memory. That is not starvation: its holders are watched themselves."""
        with state.at_work():
            return await self.staging.take(size)

    def _read(self, command: PutKv, staged: list[tuple[_Chunk, Buffer]]) -> None:
        for (start, end, head_slice), buffer in staged:
            self.cache.read_kv(command.blocks, start, end, head_slice.heads, buffer.data)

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
        """Frees the queued buffers, after any write that is still running."""
        has_landed = await self.worker.run(self.cache.mark_kv_writes)
        await self._release([each for queue in queues for each in queue], has_landed)
