"""Which kernels a Linear takes, by its number of rows.

One row is bound by memory: a single kernel reads the weights once and does all the rest on the
way. More rows go to cuBLAS. Int8 weights are widened in registers for a few rows, and for many, a
slab at a time in memory. Before Ampere a few Int8 rows each take the kernel for one row, side by
side, so that all but the first find the weights in the cache.
"""

import torch
import triton
from torch import Tensor

from npu.backends.accelerator import Accelerator
from npu.backends.base import Linear, Norm
from npu.backends.cuda import products
from npu.backends.cuda.card import Card
from npu.backends.cuda.rows import normalize
from npu.backends.regroup import Int8Matrix, regroup

FEW_ROWS = 64
_FEW_ROWS_BEFORE_AMPERE = 8
# cuBLAS sums in float32, but rounds its result to float16. A sum for a float32 residual stream is
# divided by this before that rounding, and multiplied again afterwards.
_HEAD_ROOM = 128.0
_GROUP_SIZES = (128, 64, 32)
_SLAB = 1 << 25  # weights that are widened at a time
_MAX_SPLITS = 8


class CudaLinear:
    def __init__(self, linear: Linear, card: Card, backend: Accelerator) -> None:
        parts, norm, place = linear.projections, linear.norm, backend.place
        self._card, self._outputs, self._dtype = card, linear.outputs, backend.dtype
        self._columns = sum(part.outputs for part in parts)
        self._activation, self._residual = linear.activation, linear.residual
        self._norm = None
        if norm is not None:
            shift = None if norm.bias is None else place(norm.bias.to(backend.dtype))
            self._norm = Norm(place(norm.weight.to(backend.dtype)), shift, norm.eps)
        self._bias = backend.bias_of(parts)
        self._matrices: list[Int8Matrix] = []
        self._weight: Tensor | None = None
        if linear.quantized:
            self._matrices = regroup(parts, _GROUP_SIZES, backend.device)
        else:
            weights = [place(part.weight).to(backend.dtype).contiguous() for part in parts]
            self._weight = weights[0] if len(weights) == 1 else torch.cat(weights)
        is_in_order = all(matrix.order is None for matrix in self._matrices)
        self._fuses_norm = is_in_order and norm is not None and norm.bias is None

    def __call__(self, x: Tensor, out: Tensor) -> Tensor:
        norm, card, most = self._norm, self._card, 1
        if self._weight is None and not card.has_matrix_units:
            most = _FEW_ROWS_BEFORE_AMPERE
        by_row = len(x) <= most and len(self._matrices) <= 1
        if norm is not None and not (by_row and self._fuses_norm):
            normalize(x, norm, x := torch.empty_like(x, dtype=self._dtype))
            norm = None
        scale = 1.0 if out.dtype == self._dtype else _HEAD_ROOM
        if by_row:
            self._row_by_row(x, norm, out)
        elif self._weight is not None:
            self._floats(x, self._weight.T, out, scale)
        elif len(x) <= FEW_ROWS and card.has_matrix_units:
            self._finish(self._few_rows(x), out)
        else:
            self._finish(self._many_rows(x, scale)[None], out, scale)
        return out

    def _row_by_row(self, x: Tensor, norm: Norm | None, out: Tensor) -> None:
        tensors: tuple[Tensor | None, ...]
        if (weight := self._weight) is not None:
            tensors, group = (weight, None, None), 0
        else:
            (matrix,) = self._matrices
            weight, group = matrix.levels, matrix.group_size
            tensors = (weight, matrix.zeros, matrix.scales)
            x = _ordered(x, matrix)
        # Each of a program's 128 threads has four loads of 16 bytes under way, and even the
        # narrowest projection of a 7B model has enough programs to fill a card with them.
        inputs, run = weight.shape[1], 16 // weight.element_size()
        runs = min(triton.next_power_of_2(triton.cdiv(inputs, run)), 128)
        tile = 512 // runs // (2 if self._activation == "swiglu" else 1)
        products.one_row[(len(x) * triton.cdiv(self._outputs, tile),)](
            *(
                x,
                norm and norm.weight,
                *tensors,
                self._bias,
                out,
                len(x),
                norm.eps if norm else 0.0,
            ),
            INPUTS=inputs,
            OUTPUTS=self._outputs,
            ACTIVATION=self._activation,
            RESIDUAL=self._residual,
            GROUP=group,
            RUN=run,
            TILE_RUNS=runs,
            TILE_OUTPUTS=tile,
        )

    def _floats(self, x: Tensor, weight: Tensor, out: Tensor, scale: float) -> None:
        if self._activation != "none" or (self._residual and self._bias is not None) or scale != 1:
            sums = x.new_empty(len(x), self._columns).addmm_(x, weight, beta=0, alpha=1 / scale)
            self._finish(sums[None], out, scale)
        elif self._residual:
            out.addmm_(x, weight)
        elif self._bias is None:
            torch.mm(x, weight, out=out)
        else:
            torch.addmm(self._bias, x, weight, out=out)

    def _few_rows(self, x: Tensor) -> Tensor:
        tile, row_tiles = 64, triton.cdiv(len(x), 16)
        splits = self._card.splits(row_tiles * triton.cdiv(self._columns, tile), _MAX_SPLITS)
        sums = x.new_empty(splits, len(x), self._columns, dtype=torch.float32)
        for matrix, own in zip(self._matrices, self._shares(sums), strict=True):
            outputs, inputs = matrix.levels.shape
            products.few_rows[(row_tiles, triton.cdiv(outputs, tile), splits)](
                *(_ordered(x, matrix), matrix.levels, matrix.zeros, matrix.scales, own, len(x)),
                INPUTS=inputs,
                OUTPUTS=outputs,
                ROW=self._columns,
                GROUP=matrix.group_size,
                TILE_ROWS=16,
                TILE_INPUTS=matrix.group_size,
                TILE_OUTPUTS=tile,
            )
        return sums

    def _many_rows(self, x: Tensor, scale: float) -> Tensor:
        sums = x.new_empty(len(x), self._columns)
        for matrix, own in zip(self._matrices, self._shares(sums), strict=True):
            (outputs, inputs), ordered = matrix.levels.shape, _ordered(x, matrix)
            step = max(_SLAB // inputs // 256, 1) * 256
            slab = x.new_empty(min(step, outputs), inputs)
            for first in range(0, outputs, step):
                count = min(step, outputs - first)
                products.widen[(triton.cdiv(count, 16), triton.cdiv(inputs, 256))](
                    *(matrix.levels, matrix.zeros, matrix.scales, slab, first, count),
                    INPUTS=inputs,
                    GROUP=matrix.group_size,
                    TILE_GROUPS=256 // matrix.group_size,
                    TILE_OUTPUTS=16,
                )
                own[:, first : first + count].addmm_(
                    ordered, slab[:count].T, beta=0, alpha=1 / scale
                )
        return sums

    def _shares(self, sums: Tensor) -> tuple[Tensor, ...]:
        return torch.split(sums, [len(matrix.levels) for matrix in self._matrices], dim=-1)

    def _finish(self, sums: Tensor, out: Tensor, scale: float = 1.0) -> None:
        tile = min(triton.next_power_of_2(self._outputs), 1024)
        products.finish[(triton.cdiv(len(out), 2048 // tile), triton.cdiv(self._outputs, tile))](
            *(sums, self._bias, out, len(out), len(sums), scale),
            OUTPUTS=self._outputs,
            ACTIVATION=self._activation,
            RESIDUAL=self._residual,
            TILE_ROWS=2048 // tile,
            TILE_OUTPUTS=tile,
        )


def _ordered(x: Tensor, matrix: Int8Matrix) -> Tensor:
    return x if matrix.order is None else x.index_select(1, matrix.order)
