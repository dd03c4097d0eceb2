"""Weight-only matrices as accelerators want them: in groups of one size, with adjacent inputs.

A checkpoint's groups may be scattered (`desc_act`), and a rank's shard may hold a part of each. So
the inputs are sorted by group, and each group is filled up with weights of zero.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from npu.quantization.matrices import WeightOnlyMatrix, unpack_words

SMALLEST_GROUP = 32
_BYTES_PER_GROUP = 4  # of one output: a scale and a zero


@dataclass(frozen=True, slots=True)
class SortedMatrix:
    """With `g = k // group_size`, the weight of `x[order[k]]` in output `n` is

    (levels[n, k] - zeros[n, g]) * scales[n, g]
    """

    levels: Tensor  # uint8 [outputs, inputs], a byte for each whatever the bits
    zeros: Tensor  # uint8 [outputs, groups]
    scales: Tensor  # float32 [outputs, groups]
    group_size: int  # the last group may be shorter
    order: Tensor | None  # int32 [inputs], or None if `x` can stay as it is


def regroup(
    parts: Sequence[WeightOnlyMatrix], sizes: Sequence[int], device: torch.device
) -> SortedMatrix:
    """Joins matrices that group their inputs alike, with the group size that takes least room."""
    group, inputs = parts[0].of_input.long().sort(stable=True)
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
    zeros = torch.cat([part.zeros[source] for part in parts], 1).T.contiguous().to(device)
    scales = torch.cat([part.scales[source] for part in parts], 1).T.contiguous().to(device)
    words = [part.words.to(device).mT.flatten(0, -2)[: part.outputs] for part in parts]
    levels = unpack_words(torch.cat(words), parts[0].bits)
    if torch.equal(place, inputs):
        return SortedMatrix(levels, zeros, scales, size, None)

    # Whole words, so that 4-bit levels can be packed again. The last group has room for that.
    order = torch.zeros(-(-(int(place[-1]) + 1) // 8) * 8, dtype=torch.int32)
    order[place] = inputs.int()
    is_input = torch.zeros(len(order), dtype=torch.bool).index_fill_(0, place, True)
    filling = zeros.index_select(1, (torch.arange(len(order)) // size).to(device))
    order = order.to(device)
    levels = torch.where(is_input.to(device), levels.index_select(1, order), filling)
    return SortedMatrix(levels, zeros, scales, size, order)


def group_size_of(inputs: int, groups: int) -> int:
    """The group size of a SortedMatrix of this shape, if it was chosen among powers of two."""
    return max(1 << (-(-inputs // groups) - 1).bit_length(), SMALLEST_GROUP)
