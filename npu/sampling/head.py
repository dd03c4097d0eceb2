"""From a step's hidden states to its draws, and to the scores of its prompts."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from npu.backends.base import Backend
from npu.batch import Chunk, SampledToken, Scoring
from npu.distributed.ranks import Collective, Ranks
from npu.models.layers import Dense
from npu.runner.progress import SLICE_ROWS
from npu.sampling.logits import Logits, draw, rate


class Head:
    """With several ranks, each computes its part of the logits, and rank 0 alone uses them."""

    def __init__(
        self, projection: Dense, backend: Backend, ranks: Ranks, widths: Sequence[int]
    ) -> None:
        """`widths` has each rank's share of the vocabulary."""
        self._projection = projection
        self._backend = backend
        self._ranks = ranks
        self._widths = widths
        self._logits = torch.empty(0, projection.outputs)

    def __call__(self, hidden: Tensor, chunks: Sequence[Chunk]) -> list[SampledToken | None]:
        """Chunk by chunk, `hidden` has a row for each target to score, and then one to draw on."""
        row, drawing = 0, {}
        for chunk in chunks:
            if chunk.scoring is not None and (count := len(chunk.scoring.targets)):
                self._score(hidden[row : row + count], chunk.scoring)
                row += count
            if chunk.sampling is not None:
                drawing[row] = chunk
                row += 1
        if not drawing:
            return []
        last = hidden if len(drawing) == len(hidden) else hidden[list(drawing)]
        return self._draw(last, drawing.values())

    def collectives(self, chunks: Sequence[Chunk]) -> Iterator[Collective]:
        """Those of a call with `chunks`."""
        scored = (len(chunk.scoring.targets) for chunk in chunks if chunk.scoring is not None)
        counts = [min(SLICE_ROWS, left) for rows in scored for left in range(rows, 0, -SLICE_ROWS)]
        counts.append(sum(chunk.sampling is not None for chunk in chunks))
        return (Collective("gather", count, max(self._widths)) for count in counts if count)

    def _draw(self, hidden: Tensor, chunks: Iterable[Chunk]) -> list[SampledToken | None]:
        draws = []
        rows = self._rows(hidden, "sampling")
        for (logits, best), chunk in zip(rows, chunks, strict=not self._ranks.rank):
            assert chunk.sampling is not None
            draws.append(draw(logits, best, chunk.sampling, chunk.rules, chunk.end))
        return draws

    def _score(self, hidden: Tensor, scoring: Scoring) -> None:
        """Only a few rows' logits exist at a time."""
        parts = (hidden[start : start + SLICE_ROWS] for start in range(0, len(hidden), SLICE_ROWS))
        rows = (row for part in parts for row in self._rows(part, "scoring"))
        scoring.scores = [
            rate(logits, best, target, scoring.top_logprobs)
            for (logits, best), target in zip(rows, scoring.targets, strict=not self._ranks.rank)
        ]

    def _rows(self, hidden: Tensor, label: str) -> Iterator[tuple[Logits, SampledToken]]:
        """Each row's logits and its likeliest token."""
        if (logits := self._logits_of(hidden)) is None:
            return
        for row, best in zip(logits.numpy(), self._backend.greedy(logits), strict=True):
            self._backend.pace.mark(label)
            yield row, SampledToken(*best)

    def _logits_of(self, hidden: Tensor) -> Tensor | None:
        """The next call overwrites them. Only rank 0 gets any."""
        self._backend.pace.mark("logits")
        if len(self._logits) < len(hidden):
            self._logits = self._backend.empty(len(hidden), self._projection.outputs)
        logits = self._projection(hidden, self._logits[: len(hidden)])
        if self._ranks.size == 1:
            return logits
        padding = max(self._widths) - self._projection.outputs
        if not (parts := self._ranks.gather(torch.nn.functional.pad(logits, (0, padding)))):
            return None
        shares = zip(parts, self._widths, strict=True)
        return torch.cat([part[:, :width] for part, width in shares], dim=1)
