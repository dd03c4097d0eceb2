"""From a step's hidden states to its sampled tokens, and to the scores of its prompts."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from npu.backends.base import Backend
from npu.batch import Chunk, SampledToken, Sampling, Scoring
from npu.distributed.ranks import Collective, Ranks
from npu.models.layers import Dense
from npu.platform.errors import DeviceFault, classify
from npu.runner.progress import SLICE_ROWS
from npu.sampling.sampler import SampleRequest

# For a row whose mask is late. Its token is dropped, but a NaN among its logits is still reported.
_GREEDY = SampleRequest(Sampling(), None, None, 0)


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
        self._sampler = backend.sampler()

    def __call__(self, hidden: Tensor, chunks: Sequence[Chunk]) -> list[SampledToken | None]:
        """Chunk by chunk, `hidden` has a row for each target to score, and then one to draw on.

        Returns when the device has finished the step, so its errors are this step's.
        """
        try:
            return self._results(hidden, chunks)
        except Exception as error:
            if not isinstance(classify(error, str(self._backend.device)), DeviceFault):
                self._backend.pace.finish("a failed step")  # the next may replay the same graph
            raise

    def collectives(self, chunks: Sequence[Chunk]) -> Iterator[Collective]:
        """Those of a call with `chunks`."""
        scored = (len(chunk.scoring.targets) for chunk in chunks if chunk.scoring is not None)
        counts = [min(SLICE_ROWS, left) for rows in scored for left in range(rows, 0, -SLICE_ROWS)]
        counts.append(sum(chunk.sampling is not None for chunk in chunks))
        return (Collective("gather", count, max(self._widths)) for count in counts if count)

    def _results(self, hidden: Tensor, chunks: Sequence[Chunk]) -> list[SampledToken | None]:
        pending: list[object] = []
        row, drawing = 0, {}
        for chunk in chunks:
            if chunk.scoring is not None:
                pending += self._score(hidden[row:], chunk.scoring)
                row += len(chunk.scoring.targets)
            if chunk.sampling is not None:
                drawing[row] = chunk
                row += 1
        requests: list[SampleRequest | None] = []
        if drawing:
            if len(drawing) < len(hidden):
                hidden = hidden.index_select(0, self._backend.upload(torch.tensor(list(drawing))))
            if (logits := self._logits_of(hidden)) is not None:
                requests = [_request(chunk) for chunk in drawing.values()]
                pending.append(self._sampler.draw(logits, [each or _GREEDY for each in requests]))
        results = iter(self._sampler.collect(pending))
        if self._ranks.rank:
            return []
        for chunk in chunks:
            if chunk.scoring is not None:
                chunk.scoring.scores = [next(results) for _ in chunk.scoring.targets]
        return [
            token if request or math.isnan(token.logprob) else None
            for request, token in zip(requests, results, strict=True)
        ]

    def _score(self, hidden: Tensor, scoring: Scoring) -> Iterator[object]:
        """Only a few rows' logits exist at a time."""
        targets, vocab = scoring.targets, sum(self._widths)
        if targets and not 0 <= min(targets) <= max(targets) < vocab:
            raise IndexError(f"a token is outside the vocabulary of {vocab}")
        for start in range(0, len(targets), SLICE_ROWS):
            some = targets[start : start + SLICE_ROWS]
            if (logits := self._logits_of(hidden[start : start + len(some)])) is not None:
                yield self._sampler.score(logits, some, scoring.top_logprobs)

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


def _request(chunk: Chunk) -> SampleRequest | None:
    """None if the chunk's grammar mask is not ready."""
    assert chunk.sampling is not None
    mask = None
    if chunk.rules and chunk.rules.mask and (mask := chunk.rules.mask()) is None:
        return None
    return SampleRequest(chunk.sampling, chunk.rules, mask, chunk.end)
