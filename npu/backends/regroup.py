"""GPTQ's weights as accelerators want them: in groups of one size, whose inputs are adjacent.

A checkpoint's groups may be scattered (`desc_act`), and a rank's shard may hold a part of each. So
the inputs are sorted by group, and each group is filled up with weights of zero.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from npu.backends.base import Projection
from npu.quantization.config import PACKED

_BYTES_PER_GROUP = 4  # of one output: a scale and a zero


@dataclass(frozen=True, slots=True)
class Int8Matrix:
    """With `g = k // group_size`, the weight of `x[order[k]]` in output `n` is

    (levels[n, k] - zeros[n, g]) * scales[n, g]
    """

    levels: Tensor  # uint8 [outputs, inputs]
    zeros: Tensor  # uint8 [outputs, groups]
    scales: Tensor  # float32 [outputs, groups]
    group_size: int  # the last group may be shorter
    order: Tensor | None  # int32 [inputs], or None if `x` can stay as it is


def regroup(
    projections: Sequence[Projection], group_sizes: Sequence[int], device: torch.device
) -> list[Int8Matrix]:
    """Regroups projections whose outputs lie side by side.

    Neighbours that group their inputs alike become one matrix. Each matrix takes the size from
    `group_sizes` that makes it smallest.
    """
    runs = groupby(projections, lambda each: each.groups and each.groups.of_input.tolist())
    return [_matrix(list(run), group_sizes, device) for _, run in runs]


def _matrix(parts: list[Projection], sizes: Sequence[int], device: torch.device) -> Int8Matrix:
    tables = [part.groups for part in parts if part.groups is not None]
    group, inputs = tables[0].of_input.long().sort(stable=True)
    present, counts = torch.unique_consecutive(group, return_counts=True)

    def pieces(size: int) -> Tensor:
        return torch.div(counts + size - 1, size, rounding_mode="floor")

    def places(size: int) -> Tensor:
        """Where each of the sorted inputs goes."""
        filling = pieces(size) * size - counts
        before = torch.repeat_interleave(filling.cumsum(0) - filling, counts)
        return torch.arange(len(group)) + before

    size = min(sizes, key=lambda n: int(places(n)[-1] + _BYTES_PER_GROUP * pieces(n).sum()))
    place, source = places(size), present.repeat_interleave(pieces(size))
    zeros = torch.cat([table.zeros[source] for table in tables], 1).T.contiguous().to(device)
    scales = torch.cat([table.scales[source] for table in tables], 1).T.contiguous().to(device)
    words = torch.cat([part.weight.to(device).T for part in parts]).contiguous()
    levels = words.view(-1).view(torch.uint8).view(len(words), PACKED * words.shape[1])
    if torch.equal(place, inputs):
        return Int8Matrix(levels, zeros, scales, size, None)

    order = torch.zeros(int(place[-1]) + 1, dtype=torch.int32)
    order[place] = inputs.int()
    is_input = torch.zeros(len(order), dtype=torch.bool).index_fill_(0, place, True)
    filling = zeros.index_select(1, (torch.arange(len(order)) // size).to(device))
    order = order.to(device)
    levels = torch.where(is_input.to(device), levels.index_select(1, order), filling)
    return Int8Matrix(levels, zeros, scales, size, order)
