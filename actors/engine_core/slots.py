"""Gives each request a slot of the model runner, and sends that slot only what has changed.

The Sequence is the truth and the slot is a copy, which can be sent again at any time.
"""

from actors.engine_core.request_state import EngineRequest
from actors.engine_core.sequence import State
from npu.batch import Batch

# Requests, each with the number of its tokens to compute. Those that decode come first.
RequestBatch = list[tuple[EngineRequest, int]]


class Slots:
    def __init__(self, count: int) -> None:
        self._free = list(reversed(range(count)))
        self.of: dict[EngineRequest, int] = {}
        # How many blocks each request's slot has. A request that is not here needs its whole state.
        self._blocks_sent: dict[EngineRequest, int] = {}

    def batch(self, requests: RequestBatch) -> Batch:
        """The batch that follows those in flight. Launch it, or else call `invalidate`."""
        batch, slots, sent, decoding = Batch(), self.of, self._blocks_sent, State.DECODING
        for request, count in requests:
            sequence = request.sequence
            if sent.get(request) != len(sequence.blocks):
                self._update(request, batch)
            if sequence.state is decoding:
                batch.slots.append(slots[request])
                batch.positions.append(sequence.computed + sequence.in_flight)
            else:
                batch.prompts.append(request.chunk(slots[request], count))
        return batch

    def is_current(self, request: EngineRequest) -> bool:
        """Whether its slot has held it since its last step."""
        return request in self._blocks_sent

    def release(self, request: EngineRequest) -> None:
        """Frees the slot.

        A step in flight may still write to it, but before its next assignment.
        """
        self._blocks_sent.pop(request, None)
        if request in self.of:
            self._free.append(self.of.pop(request))

    def lend(self) -> int:
        """A slot for steps that come before the next batch. No step may be in flight."""
        if self._free:
            return self._free[-1]
        request, slot = next(iter(self.of.items()))
        self._blocks_sent.pop(request, None)
        return slot

    def invalidate(self) -> None:
        """Forgets what the slots hold, after a step was discarded. No step may be in flight."""
        self._blocks_sent.clear()

    def _update(self, request: EngineRequest, batch: Batch) -> None:
        if request not in self.of:
            self.of[request] = self._free.pop()
        slot, blocks = self.of[request], request.sequence.blocks
        if (sent := self._blocks_sent.get(request)) is None:
            assert not request.sequence.in_flight
            batch.assigned.append(request.slot_state(slot))
        else:
            batch.grown += [(slot, block) for block in blocks[sent:]]
        self._blocks_sent[request] = len(blocks)
