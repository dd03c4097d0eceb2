"""Products with weights of 8 or 4 bits, cut to the sizes that torch_npu's operator takes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from npu.backends.base import Backend
from npu.backends.products import Plain, Product, side_by_side
from npu.backends.regroup import SortedMatrix, group_size_of, regroup
from npu.quantization.matrices import WeightOnlyMatrix, joined_bias, name_parts, split_parts
from npu.weights.store import Tensors

MAX_SIDE = 65535  # of a weight
_MAX_OUTPUTS = 65280  # the most that are also aligned
_GROUP_SIZES = (1024, 512, 256, 128, 64, 32)
_PER_WORD = 8
_CONVERTED_AT_ONCE = 1 << 24  # the operator that packs 4-bit levels takes an int32 for each
_SLICE = "slice"

_ops: Any = torch.ops.npu


@dataclass(frozen=True, slots=True)
class WeightOnly:
    backend: Backend

    def pack(self, matrices: Sequence[WeightOnlyMatrix]) -> Tensors:
        first = matrices[0]
        sizes = (-(-first.inputs // 32) * 32,) if len(first.scales) == 1 else _GROUP_SIZES
        matrix, bias = regroup(matrices, sizes, torch.device("cpu")), joined_bias(matrices)
        if matrix.levels.shape[1] > MAX_SIDE:
            return Plain(self.backend).pack(matrices)
        return name_parts(
            (_SLICE, self._slice(matrix, first.bits, bias, outputs))
            for outputs in output_slices(len(matrix.levels))
        )

    def bind(self, tensors: Tensors) -> Product:
        parts = split_parts(tensors)
        if parts[0][0] != _SLICE:
            return Plain(self.backend).bind(tensors)
        return side_by_side([_product(**own) for _, own in parts])

    def _slice(
        self, matrix: SortedMatrix, bits: int, bias: Tensor | None, outputs: slice
    ) -> Tensors:
        """The operator takes signed levels, and adds its offset."""
        place, dtype, middle = self.backend.place, self.backend.dtype, 1 << bits - 1
        levels = (matrix.levels[outputs] - middle).view(torch.int8)
        tables = {"scale": matrix.scales[outputs].T.to(dtype)}
        if (offset := middle - matrix.zeros[outputs].float()).any():
            tables["offset"] = offset.T.to(dtype)
        if bias is not None:
            tables["bias"] = bias[outputs].to(torch.float32 if dtype == torch.bfloat16 else dtype)
        spare = -len(levels) % _PER_WORD if bits == 4 else 0
        tensors = {
            name: place(functional.pad(each, (0, spare)).contiguous())
            for name, each in tables.items()
        }
        if matrix.order is not None:
            tensors["order"] = place(matrix.order)
        if spare:
            tensors["kept"] = place(torch.arange(len(levels), dtype=torch.int32))
        if bits == 4:
            return tensors | {"weight": self._in_words(functional.pad(levels, (0, 0, 0, spare)))}
        if matrix.scales.shape[1] == 1:  # without groups, the vendor recommends this form
            return tensors | {"transposed": place(levels)}
        return tensors | {"weight": place(levels).t()}

    def _in_words(self, levels: Tensor) -> Tensor:
        """Int32 [inputs, outputs / 8], in an order that only the vendor's operator knows."""
        slabs = torch.split(self.backend.place(levels), _CONVERTED_AT_ONCE // len(levels), dim=1)
        convert = _ops.npu_convert_weight_to_int4pack
        return torch.cat([convert(slab.t().int().contiguous()) for slab in slabs])


def output_slices(outputs: int) -> Iterator[slice]:
    return (slice(first, first + _MAX_OUTPUTS) for first in range(0, outputs, _MAX_OUTPUTS))


def _product(
    scale: Tensor,
    weight: Tensor | None = None,
    transposed: Tensor | None = None,
    offset: Tensor | None = None,
    bias: Tensor | None = None,
    order: Tensor | None = None,
    kept: Tensor | None = None,  # the outputs that are not padding
) -> Product:
    weight = weight if transposed is None else transposed.t()
    assert weight is not None
    size = group_size_of(len(weight), len(scale)) if len(scale) > 1 else 0

    def product(x: Tensor) -> Tensor:
        x = x if order is None else x.index_select(1, order)
        y: Tensor = _ops.npu_weight_quant_batchmatmul(
            x, weight, scale, offset, bias=bias, antiquant_group_size=size
        )
        return y if kept is None else y.index_select(1, kept)

    return product
