"""Takes a request's tensors from the store, and its KV from prefill to decode, on every rank."""

from dataclasses import dataclass

from actors.engine_core.kv_transfer.mover import Mover
from actors.engine_core.kv_transfer.state_mover import StateMover
from actors.engine_core.parallel.leader import Leader
from actors.engine_core.parallel.messages import GetKv, PutKv
from actors.engine_core.request_state import EngineRequest
from actors.transfer.client import Store
from npu.batch import SampledToken


async def fetch_embeddings(request: EngineRequest, store: Store, images: int) -> None:
    """Copies what the prompt still needs of so many first images, and drops the other copies."""
    sequence = request.sequence
    needed = [each for each in sequence.request.images[:images] if each.end > sequence.computed]
    held = {each.digest for each in needed}
    request.embeddings = {key: rows for key, rows in request.embeddings.items() if key in held}
    for image in needed:
        if image.digest not in request.embeddings:
            request.embeddings[image.digest] = await store.get(image.digest, request.id)


@dataclass(frozen=True)
class KvConnector:
    mover: Mover
    leader: Leader
    # For a model with recurrent state. The state after the prompt follows the last of its KV.
    state_mover: StateMover | None = None

    async def send(self, request: EngineRequest, store: Store, skip: int) -> SampledToken:
        """Streams the KV from position `skip` on, as it is computed. Returns the first token."""
        sequence, start = request.sequence, skip
        while start < len(sequence.tokens):
            await request.until(lambda: sequence.computed > start)  # noqa: B023
            command = PutKv(request.id, store.who, sequence.blocks, start, sequence.computed)
            async with self.leader.moving(command):
                await self.mover.put(command, store, request)
            start = command.end
        if self.state_mover is not None:
            command = self.state_mover.command(PutKv, request, store)
            async with self.leader.moving(command):
                await self.state_mover.mover.put(command, store, request)
        assert request.first is not None
        return request.first

    async def receive(self, request: EngineRequest, store: Store) -> SampledToken:
        """Fills the blocks that the cache did not give. Returns the first token."""
        sequence = request.sequence
        if self.leader:
            # A step that is still queued here may write to these blocks, for the request that had
            # them before. The other ranks must hear of that step first.
            await self.mover.run(request, lambda: None)
        command = GetKv(
            request.id, store.who, sequence.blocks, sequence.computed, len(sequence.tokens)
        )
        async with self.leader.moving(command):
            await self.mover.get(command, store, request)
        if self.state_mover is not None:
            command = self.state_mover.command(GetKv, request, store)
            async with self.leader.moving(command):
                await self.state_mover.mover.get(command, store, request)
        await request.until(lambda: request.first is not None)
        assert request.first is not None
        return request.first
