"""What the other ranks of a tensor-parallel group are told of a step. Free of torch."""

from collections.abc import Sequence
from typing import Self

import msgspec

from npu.batch import Batch, Draft, Grid, PromptChunk, Scoring, SlotState, StatePages


class Outline(msgspec.Struct, frozen=True, array_like=True):
    """A Batch without what rank 0 alone needs: image embeddings, and all that concerns sampling.

    It has no tokens either, since rank 0 broadcasts them from its device.
    """

    # (slot, blocks, grids)
    assigned: list[tuple[int, Sequence[int], Sequence[Grid]]]
    grown: list[tuple[int, int]]
    slots: list[int]
    positions: list[int]
    # (slot, start, tokens, whether it draws, tokens to score)
    prompts: list[tuple[int, int, int, bool, int]]
    states: StatePages | None = None
    # The number of each draft's tokens.
    drafts: list[int] = []
    is_draft: bool = False

    @classmethod
    def of(cls, batch: Batch) -> Self:
        assigned = [(each.slot, list(each.blocks), each.grids) for each in batch.assigned]
        prompts = [
            (each.slot, each.start, len(each.tokens), each.draws, _scores(each))
            for each in batch.prompts
        ]
        decoding = batch.grown, batch.slots, batch.positions
        drafts = [len(draft.tokens) for draft in batch.drafts]
        return cls(list(assigned), *decoding, prompts, batch.states, drafts, batch.is_draft)

    def batch(self) -> Batch:
        """A Batch with which a step does the same collectives as rank 0's."""
        assigned = [SlotState(*each) for each in self.assigned]
        prompts = [
            PromptChunk(slot, [0] * count, start, draws, (), Scoring([0] * n) if n else None)
            for slot, start, count, draws, n in self.prompts
        ]
        batch = Batch(assigned, self.grown, self.slots, self.positions, prompts, states=self.states)
        batch.drafts = [Draft([0] * count) for count in self.drafts]
        batch.is_draft = self.is_draft
        return batch


def _scores(chunk: PromptChunk) -> int:
    return 0 if chunk.scoring is None else len(chunk.scoring.targets)
