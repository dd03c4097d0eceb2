"""Moves one rank's KV heads between its cache and the store.

Copies to and from the cache run on the model's own thread, in order with its steps. That is what
lets a request's blocks be reused the moment it is dropped: whatever was queued for it runs first.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from actors.engine_core.kv_transfer.resharding import HeadSlice
from actors.engine_core.kv_transfer.transfer_state import TransferState
from actors.engine_core.parallel.messages import GetKv, PutKv
from actors.messages import kv_key
from actors.transfer.client import Store, StoreError
from npu.platform.errors import DeviceFault
from supervisor.runtime.work_thread import WorkThread


class KvCache(Protocol):
    def read_kv(self, blocks: list[int], start: int, end: int, heads: range) -> memoryview: ...

    def write_kv(
        self, blocks: list[int], start: int, end: int, data: memoryview, heads: range
    ) -> None: ...


@dataclass(frozen=True)
class Mover:
    """Its methods raise StoreError or MemoryError."""

    cache: KvCache
    worker: WorkThread
    # Those that this rank sends, or else those that it receives.
    pieces: Sequence[HeadSlice]
    # Of one head and one token.
    head_bytes: int
    chunk_tokens: int

    async def put(self, order: PutKv, store: Store, transfer_state: TransferState) -> None:
        starts = range(order.start, order.end, self.chunk_tokens)
        chunks = [(start, piece) for start in starts for piece in self.pieces]

        def read(start: int, piece: HeadSlice) -> memoryview:
            end = min(start + self.chunk_tokens, order.end)
            return self.cache.read_kv(order.blocks, start, end, piece.heads)

        copies = await transfer_state.run(self.worker, lambda: [read(*chunk) for chunk in chunks])
        for (start, piece), data in zip(chunks, copies, strict=True):
            key = kv_key(order.id, start, piece.heads)
            await store.put(key, data, order.id, readers=len(piece.receivers))
            transfer_state.shipped += 1

    async def get(self, order: GetKv, store: Store, transfer_state: TransferState) -> None:
        """Each piece has a stream of its own, so whatever fills the store is being taken out.

        Waiting for one sender's piece while another's filled the store would be a deadlock.
        """
        owner = asyncio.current_task()
        assert owner is not None

        async def stream(heads: range) -> None:
            start = order.start
            while start < order.end:
                data = await store.get(kv_key(order.id, start, heads), order.id)
                if owner.cancelling():
                    return  # the blocks may be another's already, before the news gets here
                end = start + data.nbytes // (self.head_bytes * len(heads))
                write = partial(self.cache.write_kv, order.blocks, start, end, data, heads)
                await transfer_state.run(self.worker, write)
                del data, write  # not to be held through the next wait, nor by its error
                start = end
                transfer_state.shipped += 1

        try:
            async with asyncio.TaskGroup() as streams:
                for piece in self.pieces:
                    streams.create_task(stream(piece.heads))
        except BaseExceptionGroup as errors:
            if faults := errors.subgroup(DeviceFault):
                raise faults.exceptions[0] from None  # the supervisor reads its cause
            expected, bugs = errors.split((StoreError, MemoryError))
            if expected is None or bugs is not None:
                raise
            raise expected.exceptions[0] from None
