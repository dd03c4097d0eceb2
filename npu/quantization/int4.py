"""Quantizes float weights to 4 bits at load: symmetric, with a float16 scale for each 32 inputs.

Rounding each weight to its nearest level wastes precision, because a layer's inputs are far from
uniform: a few directions hold most of their energy. Given a summary of real inputs, the groups are
rounded in order, and the later ones make up for the error so far, as in GPTQ (arXiv 2210.17323).
The summary has a low rank, so this costs about a hundred operations for each weight.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from npu.quantization.matrices import WeightOnlyMatrix, pack_words
from npu.quantization.workers import repeatable_map

GROUP = 32
_ZERO = 8
_SCALE_BYTES = 2
# The levels that are tried for a group's largest weight. The best one often clips it.
_TRIALS = (-6.9, -7.4, -7.8, -8.2, -8.6, -9.2)
_BLIND_TRIALS = (-7.8, -8.5)
_DIRECTIONS = 32
# A sample's row counts as at most so many typical ones. A first token's may be thousands.
_LARGEST_ROW = 4
_ROWS_AT_ONCE = 1024
_TINY = 1e-30


class InputSummary(NamedTuple):
    """The second moments of a projection's inputs: `directions.T @ directions + diag(rest)`."""

    directions: Tensor  # [_DIRECTIONS, inputs]
    rest: Tensor  # [inputs]

    @classmethod
    def of(cls, sample: Tensor) -> Self | None:
        """From [tokens, inputs]. None if the sample tells nothing."""
        lengths = sample.norm(dim=1, keepdim=True)
        if not (lengths.isfinite().all() and (typical := lengths.median()) > 0):
            return None
        sample = sample / torch.maximum(typical, lengths / _LARGEST_ROW)
        _, vectors = torch.linalg.eigh((sample @ sample.T).double())
        directions = vectors[:, -_DIRECTIONS:].T.float() @ sample
        energy = sample.square().sum(dim=0)
        rest = (energy - directions.square().sum(dim=0)).clamp_(min=0)
        # Other texts have other inputs, so no input may count for nothing.
        rest += rest.mean() / 2 + energy / 20 + energy.mean() / 1000
        return cls(directions.bfloat16(), rest)


class _Feedback(NamedTuple):
    """For each group, what rounding it needs to know of the inputs."""

    directions: Tensor  # [groups, directions, GROUP]: how its errors add to the error so far
    gains: Tensor  # [groups, GROUP, directions]: its share in making up for that error
    costs: Tensor  # [groups, GROUP]: of an error in each weight, once later groups have helped

    @classmethod
    def of(cls, summary: InputSummary) -> Self:
        directions = summary.directions.double().unflatten(1, (-1, GROUP)).transpose(0, 1)
        rest, one = summary.rest.view(-1, GROUP), torch.eye(directions.shape[1])
        leverage = directions / rest[:, None]
        # What the groups from each one on must leave of an error, by Woodbury's identity.
        left = torch.linalg.inv(one + (leverage @ directions.mT).flip(0).cumsum(0).flip(0))
        costs = rest + (directions * (torch.cat([left[1:], one[None]]) @ directions)).sum(dim=1)
        return cls(*(each.float().contiguous() for each in (directions, leverage.mT @ left, costs)))


@dataclass(frozen=True, slots=True)
class Int4Form:
    """The bytes of one quantized projection: its words, and then its scales."""

    outputs: int
    columns: range  # the inputs that are kept: whole groups

    def __str__(self) -> str:
        return f"{self.columns.start}.{self.outputs}x{len(self.columns)}.int4"

    @property
    def size(self) -> int:
        return self.outputs * len(self.columns) // GROUP * (GROUP // 2 + _SCALE_BYTES)

    def make(
        self,
        read: Callable[[slice], Tensor],
        inputs: int,
        summarize: Callable[[], InputSummary | None] = lambda: None,
        tick: Callable[[], None] = lambda: None,
    ) -> Tensor:
        """`read` gives some of the outputs' rows, in float32 and with all their `inputs`.

        Rounding begins at the first input, so a model has the same weights however it is cut.
        """
        data, columns = torch.empty(self.size, dtype=torch.uint8), self.columns
        words, scales = self._split(data)
        summary = None if inputs % GROUP or columns.start % GROUP else summarize()
        [feedback] = repeatable_map(_Feedback.of, [summary]) if summary else [None]
        first = 0 if feedback else columns.start

        def parts() -> Iterator[tuple[slice, Tensor]]:
            for start in range(0, self.outputs, _ROWS_AT_ONCE):
                rows = slice(start, start + _ROWS_AT_ONCE)
                yield rows, read(rows)[:, first : columns.stop]

        def fill(part: tuple[slice, Tensor]) -> None:
            rows, weight = part
            levels, steps = _round_in_order(weight, feedback) if feedback else _round_blind(weight)
            words[:, rows] = pack_words(levels[-len(columns) :].T.contiguous(), 4).T
            scales[:, rows] = steps[-len(scales) :]

        repeatable_map(fill, parts(), tick)
        return data

    def unpack(self, data: Tensor) -> WeightOnlyMatrix:
        """Views `data` as a matrix, without a copy of its words."""
        words, scales = self._split(data)
        of_input = torch.arange(len(self.columns), dtype=torch.int32, device=data.device) // GROUP
        return WeightOnlyMatrix(words, of_input, data.new_full(scales.shape, _ZERO), scales.float())

    def _split(self, data: Tensor) -> tuple[Tensor, Tensor]:
        end = self.outputs * len(self.columns) // 2
        words, scales = data[:end].view(torch.int32), data[end:].view(torch.float16)
        return words.view(-1, self.outputs), scales.view(-1, self.outputs)


def _round_in_order(weight: Tensor, feedback: _Feedback) -> tuple[Tensor, Tensor]:
    """Unsigned levels [inputs, outputs], and scales [groups, outputs]."""
    error, rounded = weight.new_zeros(feedback.directions.shape[1], len(weight)), []
    for block, directions, gain, costs in zip(weight.split(GROUP, dim=1), *feedback, strict=False):
        group = block.contiguous().T.contiguous()
        levels, scales = _round(torch.addmm(group, gain, error, alpha=-1), costs, _TRIALS)
        error.addmm_(directions, (levels * scales).sub_(group))
        rounded.append((levels.add_(_ZERO).byte(), scales))
    all_levels, all_scales = zip(*rounded, strict=True)
    return torch.cat(all_levels), torch.stack(all_scales)


def _round_blind(weight: Tensor) -> tuple[Tensor, Tensor]:
    """As `_round_in_order`, knowing nothing of the inputs."""
    groups = weight.unflatten(1, (-1, GROUP)).permute(2, 1, 0).contiguous()
    levels, scales = _round(groups.flatten(1), torch.ones(GROUP), _BLIND_TRIALS)
    levels = levels.add_(_ZERO).byte().view(groups.shape)
    return levels.transpose(0, 1).flatten(0, 1), scales.view(groups.shape[1:])


def _round(groups: Tensor, costs: Tensor, trials: tuple[float, ...]) -> tuple[Tensor, Tensor]:
    """The signed levels of each column, and its scale: the one of least weighted squared error."""
    highest, lowest = groups.amax(dim=0), groups.amin(dim=0)
    # There is one more level below zero than above, so the largest weight goes to that side.
    largest = torch.where(highest > -lowest, highest, lowest.clamp(max=-_TINY))
    relative, fits = groups / largest, []
    for trial in trials:
        levels = (relative * trial).round_().clamp_(-_ZERO, _ZERO - 1)
        fits.append(torch.stack([costs @ (levels * relative), costs @ levels.square_()]))
    products, squares = torch.stack(fits, dim=1)
    fitted = products / squares.clamp_(min=_TINY)
    _, best = (fitted * products).max(dim=0, keepdim=True)
    scales = (fitted.gather(0, best)[0] * largest).half().float()
    levels = groups / scales.masked_fill(scales == 0, 1)
    return levels.round_().clamp_(-_ZERO, _ZERO - 1), scales
