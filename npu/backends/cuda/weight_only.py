"""Products with weights of 8 or 4 bits, laid out as the kernels in `products` read them."""

from collections.abc import Sequence

import triton
from torch import Tensor
from torch.nn import functional

from npu.backends.base import Backend
from npu.backends.cuda import products
from npu.backends.regroup import group_size_of, regroup
from npu.quantization.matrices import WeightOnlyMatrix
from npu.weights.store import Tensors

_GROUP_SIZES = (128, 64, 32)
_SLAB = 1 << 25  # weights that are widened at a time


class WeightOnlyPart:
    def __init__(self, tensors: Tensors, inputs: int) -> None:
        self.per_byte = 2 if "nibbles" in tensors else 1
        self.levels = tensors["nibbles" if self.per_byte == 2 else "levels"]
        self.tables, self.order = (tensors["zeros"], tensors["scales"]), tensors.get("order")
        self.outputs = len(self.levels)
        self._inputs = inputs if self.order is None else len(self.order)
        self.group_size = group_size_of(self._inputs, tensors["scales"].shape[1])

    @staticmethod
    def pack(matrices: Sequence[WeightOnlyMatrix], backend: Backend) -> Tensors:
        matrix = regroup(matrices, _GROUP_SIZES, backend.device)
        levels, tensors = matrix.levels, {"zeros": matrix.zeros, "scales": matrix.scales}
        if matrix.order is not None:
            tensors["order"] = matrix.order
        if matrices[0].bits == 8:
            return tensors | {"levels": levels}
        halves = functional.pad(levels, (0, -levels.shape[1] % 32)).view(len(levels), -1, 2, 16)
        return tensors | {"nibbles": (halves[:, :, 0] | halves[:, :, 1] << 4).flatten(1)}

    def ordered(self, x: Tensor) -> Tensor:
        return x if self.order is None else x.index_select(1, self.order)

    def few_rows(self, x: Tensor, sums: Tensor) -> None:
        tile = 64
        products.few_rows[(triton.cdiv(len(x), 16), triton.cdiv(self.outputs, tile), len(sums))](
            *(self.ordered(x), self.levels, *self.tables, sums, len(x)),
            INPUTS=self._inputs,
            BYTES=self.levels.shape[1],
            PER_BYTE=self.per_byte,
            OUTPUTS=self.outputs,
            ROW=sums.stride(1),
            GROUP=self.group_size,
            TILE_ROWS=16,
            TILE_OUTPUTS=tile,
        )

    def many_rows(self, x: Tensor, sums: Tensor, scale: float) -> None:
        inputs, ordered = self._inputs, self.ordered(x)
        step = max(_SLAB // inputs // 256, 1) * 256
        slab = x.new_empty(min(step, self.outputs), inputs)
        for first in range(0, self.outputs, step):
            count = min(step, self.outputs - first)
            products.widen[(triton.cdiv(count, 16), triton.cdiv(inputs, 256))](
                *(self.levels, *self.tables, slab, first, count),
                INPUTS=inputs,
                BYTES=self.levels.shape[1],
                PER_BYTE=self.per_byte,
                GROUP=self.group_size,
                TILE_GROUPS=256 // self.group_size,
                TILE_OUTPUTS=16,
            )
            sums[:, first : first + count].addmm_(ordered, slab[:count].T, beta=0, alpha=1 / scale)
