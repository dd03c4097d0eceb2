"""Moves a request's tensors between an engine and the store.

Copies to and from the KV cache run on the model's own thread, in order with its steps. That is what
lets a request's blocks be reused the moment it is dropped: whatever was queued for it runs first.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from actors.engine_core.job import Job
from actors.messages import kv_key
from actors.transfer.client import Store
from npu.batch import Draw
from supervisor.worker import Worker

# Chunks that one request may have copied out of the cache, and not yet put into the store.
_CHUNKS_AHEAD = 4


class KvCache(Protocol):
    def read_kv(self, blocks: list[int], start: int, end: int) -> memoryview: ...

    def write_kv(self, blocks: list[int], start: int, end: int, data: memoryview) -> None: ...


async def fetch_embeddings(job: Job, store: Store) -> None:
    for image in job.sequence.request.images:
        is_cached = image.start + len(image.layout.tokens) <= job.sequence.computed
        if not is_cached and image.digest not in job.embeddings:
            job.embeddings[image.digest] = await store.get(image.digest, job.id)


@dataclass(frozen=True)
class Handover:
    cache: KvCache
    worker: Worker
    kv_heads: range
    bytes_per_token: int
    chunk_tokens: int

    async def send(self, job: Job, store: Store, skip: int) -> Draw:
        """Streams the KV from position `skip` on, as it is computed. Returns the first token."""
        sequence = job.sequence
        job.shipped = skip
        while job.shipped < len(sequence.tokens):
            await job.until(lambda: sequence.computed > job.shipped)
            end = min(sequence.computed, job.shipped + _CHUNKS_AHEAD * self.chunk_tokens)
            read = self._reader(sequence.blocks, job.shipped, end)
            for data in await job.run(self.worker, read):
                await store.put(kv_key(job.id, job.shipped, self.kv_heads), data, job.id)
                job.shipped += data.nbytes // self.bytes_per_token
        assert job.first is not None
        return job.first

    async def receive(self, job: Job, store: Store) -> Draw:
        """Fills the blocks that the cache did not give. Returns the first token."""
        sequence = job.sequence
        while (start := sequence.computed) < len(sequence.tokens):
            data = await store.get(kv_key(job.id, start, self.kv_heads), job.id)
            end = start + data.nbytes // self.bytes_per_token
            write = partial(self.cache.write_kv, sequence.blocks, start, end, data)
            await job.run(self.worker, write)
            sequence.computed = end
        await job.until(lambda: job.first is not None)
        assert job.first is not None
        return job.first

    def _reader(self, blocks: list[int], start: int, end: int) -> Callable[[], list[memoryview]]:
        size = self.chunk_tokens
        starts = range(start, end, size)
        return lambda: [self.cache.read_kv(blocks, at, min(at + size, end)) for at in starts]
