"""Each slot's block table, kept on the device. A step sends only the entries that are new."""

from collections.abc import Sequence

import numpy as np
import torch

from npu.batch import Batch
from npu.runner.attention_metadata import SlotSpans, Upload


class BlockTables:
    """The host has a copy, against which it checks a step before it launches any of it.

    Further slots follow those of the sequences. They hold the spare blocks of a graph's padding.
    """

    def __init__(
        self, slots: int, num_blocks: int, block_size: int, max_positions: int, upload: Upload
    ) -> None:
        self._slots, self._num_blocks, self._block_size = slots, num_blocks, block_size
        self._max_positions, self._upload = max_positions, upload
        self.width = -(-max_positions // block_size)
        spare = -(-slots // block_size)
        self._host = np.zeros((slots + spare, self.width), np.int32)
        self._host[slots:, 0] = num_blocks + np.arange(spare)
        self._on_device = upload(torch.from_numpy(self._host))
        # How many blocks each slot has.
        self._lengths = [0] * slots
        # How many tokens each slot can hold.
        self._capacity = np.zeros(slots, np.int64)
        self._version = 0

    def update(self, batch: Batch) -> None:
        """Raises ValueError or IndexError for a block or a slot that does not exist."""
        changed: list[int] = []
        for state in batch.assigned:
            self._lengths[state.slot] = 0
            changed += self._append(state.slot, state.blocks)
        for slot, block in batch.grown:
            changed += self._append(slot, [block])
        if changed:
            self._version += 1
            index = np.array(changed, np.int64)
            entries = (index, self._host.reshape(-1)[index])
            index_on_device, blocks = (self._upload(torch.from_numpy(each)) for each in entries)
            self._on_device.view(-1).index_copy_(0, index_on_device, blocks)

    def spans(self, batch: Batch) -> SlotSpans:
        """Raises ValueError for a sequence that fits neither its blocks nor the model."""
        listed, positions, prompts = batch.slots, batch.positions, batch.prompts
        if prompts:
            listed = listed + [chunk.slot for chunk in prompts]
            positions = positions + [chunk.start for chunk in prompts]
        slots, starts = np.array(listed, np.int64), np.array(positions, np.int64)
        ends = starts + 1
        if prompts:
            ends[len(batch.slots) :] = [chunk.end for chunk in prompts]
        if batch.drafts:
            ends += [len(draft.tokens) for draft in batch.drafts]
        misfits = ends > (capacity := self._capacity[slots])
        if prompts or min(positions, default=0) < 0:
            misfits |= (starts < 0) | (ends <= starts)
        if np.count_nonzero(misfits):
            at = misfits.argmax()
            raise ValueError(
                f"tokens [{starts[at]}, {ends[at]}) do not fit a capacity of {capacity[at]}"
            )
        return SlotSpans(slots, starts, ends, self._host, self._on_device, self._version)

    def padded(self, spans: SlotSpans, sequences: int) -> SlotSpans:
        """Pads `spans` with sequences that each have one token in a spare block."""
        if sequences == len(spans.slots):
            return spans
        block, start = np.divmod(np.arange(sequences - len(spans.slots)), self._block_size)
        return spans._replace(
            slots=np.concatenate([spans.slots, self._slots + block]),
            starts=np.concatenate([spans.starts, start]),
            ends=np.concatenate([spans.ends, start + 1]),
        )

    def _append(self, slot: int, blocks: Sequence[int]) -> range:
        """Returns the places of the new entries in the flat table."""
        start = self._lengths[slot]
        blocks = blocks[: self.width - start]
        if blocks and not 0 <= min(blocks) <= max(blocks) < self._num_blocks:
            raise ValueError(f"a block id is outside the cache of {self._num_blocks} blocks")
        end = self._lengths[slot] = start + len(blocks)
        self._host[slot, start:end] = blocks
        self._capacity[slot] = min(end * self._block_size, self._max_positions)
        return range(slot * self.width + start, slot * self.width + end)
