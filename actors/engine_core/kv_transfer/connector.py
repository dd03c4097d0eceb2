"""Takes a request's tensors from the store, and its KV from prefill to decode, on every rank."""

from dataclasses import dataclass

from actors.engine_core.kv_transfer.mover import Mover
from actors.engine_core.parallel.leader import Leader
from actors.engine_core.parallel.messages import GetKv, PutKv
from actors.engine_core.request_state import Job
from actors.transfer.client import Store
from npu.batch import SampledToken

# Chunks that one request may have copied out of the cache, and not yet put into the store.
_CHUNKS_AHEAD = 4


async def fetch_embeddings(job: Job, store: Store) -> None:
    for image in job.sequence.request.images:
        is_cached = image.start + len(image.layout.tokens) <= job.sequence.computed
        if not is_cached and image.digest not in job.embeddings:
            job.embeddings[image.digest] = await store.get(image.digest, job.id)


@dataclass(frozen=True)
class KvConnector:
    mover: Mover
    leader: Leader

    async def send(self, job: Job, store: Store, skip: int) -> SampledToken:
        """Streams the KV from position `skip` on, as it is computed. Returns the first token."""
        sequence, start = job.sequence, skip
        while start < len(sequence.tokens):
            await job.until(lambda: sequence.computed > start)  # noqa: B023
            end = min(sequence.computed, start + _CHUNKS_AHEAD * self.mover.chunk_tokens)
            order = PutKv(job.id, store.who, sequence.blocks, start, end)
            async with self.leader.moving(order):
                await self.mover.put(order, store, job)
            start = end
        assert job.first is not None
        return job.first

    async def receive(self, job: Job, store: Store) -> SampledToken:
        """Fills the blocks that the cache did not give. Returns the first token."""
        sequence = job.sequence
        if self.leader:
            # A step that is still queued here may write to these blocks, for the request that had
            # them before. The other ranks must hear of that step first.
            await job.run(self.mover.worker, lambda: None)
        order = GetKv(job.id, store.who, sequence.blocks, sequence.computed, len(sequence.tokens))
        async with self.leader.moving(order):
            await self.mover.get(order, store, job)
        sequence.computed = order.end
        await job.until(lambda: job.first is not None)
        assert job.first is not None
        return job.first
