"""What the other ranks of a tensor-parallel group are told of a chunk. Free of torch."""

from collections.abc import Sequence
from typing import Self

import msgspec

from npu.batch import Chunk, Grid, Sampling, Scoring


class Outline(msgspec.Struct, frozen=True, array_like=True):
    """A Chunk without what rank 0 alone needs: image embeddings, and the rules of a draw."""

    tokens: Sequence[int]
    start: int
    blocks: Sequence[int]
    grids: Sequence[Grid]
    draws: bool
    scores: int

    @classmethod
    def of(cls, chunk: Chunk, embedding_bytes_per_token: int) -> Self:
        tokens = list(chunk.tokens)
        for offset, data in chunk.embeddings:
            # Token 0 is in rank 0's share, so the others add nothing to the image's rows.
            rows = slice(offset, offset + data.nbytes // embedding_bytes_per_token)
            tokens[rows] = [0] * len(tokens[rows])
        scores = 0 if chunk.scoring is None else len(chunk.scoring.targets)
        draws = chunk.sampling is not None
        return cls(tokens, chunk.start, list(chunk.blocks), chunk.grids, draws, scores)

    def chunk(self) -> Chunk:
        """One with which a step does the same collectives as rank 0's."""
        return Chunk(
            self.tokens,
            self.start,
            self.blocks,
            Sampling() if self.draws else None,
            scoring=Scoring([0] * self.scores) if self.scores else None,
            grids=self.grids,
        )
