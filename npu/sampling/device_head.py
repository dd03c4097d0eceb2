"""Draws and scores on an accelerator. All that a step tells the host crosses in one copy."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from npu.backends.accelerator import Accelerator
from npu.batch import Chunk, SampledToken
from npu.distributed.ranks import Ranks
from npu.models.layers import Dense
from npu.platform.errors import DeviceFault, classify
from npu.runner.progress import SLICE_ROWS
from npu.sampling.device import Ask, Sampler
from npu.sampling.head import Head


class DeviceHead(Head):
    """A row of results is a token, its logprob, the likeliest tokens, and their logprobs.

    They are all float32, which is exact for any token.
    """

    def __init__(
        self, projection: Dense, backend: Accelerator, ranks: Ranks, widths: Sequence[int]
    ) -> None:
        super().__init__(projection, backend, ranks, widths)
        self._pace = backend.pace
        self._sampler = Sampler(backend)

    def __call__(self, hidden: Tensor, chunks: Sequence[Chunk]) -> list[SampledToken | None]:
        """Returns when the device has finished the step, so its errors are this step's."""
        try:
            return self._results(hidden, chunks)
        except Exception as error:
            if not isinstance(classify(error, str(self._backend.device)), DeviceFault):
                self._pace.finish("a failed step")  # the next may replay the same graph
            raise

    def _results(self, hidden: Tensor, chunks: Sequence[Chunk]) -> list[SampledToken | None]:
        asks = [ask for chunk in chunks for ask in (chunk.scoring, chunk.sampling) if ask]
        top = min(max((ask.top_logprobs for ask in asks), default=0), sum(self._widths))
        results: list[Tensor] = []
        row, drawing = 0, {}
        for chunk in chunks:
            if chunk.scoring is not None:
                results += self._rate_targets(hidden[row:], chunk.scoring.targets, top)
                row += len(chunk.scoring.targets)
            if chunk.sampling is not None:
                drawing[row] = chunk
                row += 1
        late: set[int] = set()
        if drawing:
            if len(drawing) < len(hidden):
                hidden = hidden.index_select(0, self._backend.upload(torch.tensor(list(drawing))))
            results += self._rate_draws(hidden, list(drawing.values()), top, late)
        if not results:
            self._pace.finish("results")
            return []

        rows = iter(self._backend.download(torch.cat(results)).tolist())
        for scoring in (chunk.scoring for chunk in chunks if chunk.scoring is not None):
            scoring.scores = [_draw(next(rows), scoring.top_logprobs) for _ in scoring.targets]
        samplings = (chunk.sampling for chunk in chunks if chunk.sampling is not None)
        draws = [_draw(next(rows), sampling.top_logprobs) for sampling in samplings]
        return [
            None if i in late and not math.isnan(draw.logprob) else draw
            for i, draw in enumerate(draws)
        ]

    def _rate_targets(self, hidden: Tensor, targets: Sequence[int], top: int) -> Iterator[Tensor]:
        if targets and not 0 <= min(targets) <= max(targets) < sum(self._widths):
            raise IndexError(f"a token is outside the vocabulary of {sum(self._widths)}")
        for start in range(0, len(targets), SLICE_ROWS):
            some = targets[start : start + SLICE_ROWS]
            if (logits := self._logits_of(hidden[start : start + len(some)])) is not None:
                yield _rate(logits.float(), self._backend.upload(torch.tensor(some)), top)

    def _rate_draws(
        self, hidden: Tensor, chunks: list[Chunk], top: int, late: set[int]
    ) -> Iterator[Tensor]:
        """Adds to `late` those of `chunks` whose masks were not ready."""
        if (logits := self._logits_of(hidden)) is None:
            return
        asks = []
        for i, chunk in enumerate(chunks):
            assert chunk.sampling is not None
            mask = None
            if chunk.rules and chunk.rules.mask and (mask := chunk.rules.mask()) is None:
                late.add(i)
            asks.append(Ask(chunk.sampling, chunk.rules, mask, chunk.end))
        # A sort needs several times the memory of its rows.
        for start in range(0, len(asks), SLICE_ROWS):
            self._pace.mark("sampling")
            some = logits[start : start + SLICE_ROWS].float()
            yield _rate(some, self._sampler(some, asks[start : start + SLICE_ROWS]), top)


def _rate(logits: Tensor, tokens: Tensor, top: int) -> Tensor:
    logprobs, tokens = functional.log_softmax(logits, dim=1), tokens[:, None]
    # NaN if any logit is not finite.
    own = logprobs.gather(1, tokens) + logprobs.amin(dim=1, keepdim=True) * 0
    if not top:
        return torch.cat([tokens.float(), own], dim=1)
    likeliest = logprobs.topk(top, dim=1)
    return torch.cat([tokens.float(), own, likeliest.indices.float(), likeliest.values], dim=1)


def _draw(row: list[float], top: int) -> SampledToken:
    token, logprob, *rest = row
    if not top or math.isnan(logprob):
        return SampledToken(int(token), logprob)
    # Of equals the lowest id comes first, as in a greedy draw, whichever the device listed.
    count = len(rest) // 2
    listed = dict(zip(map(int, rest[:count]), rest[count:], strict=True)) | {int(token): logprob}
    ordered = sorted(listed.items(), key=lambda entry: (-entry[1], entry[0]))
    return SampledToken(int(token), logprob, tuple(ordered[:top]))
