"""Which kernels a Linear takes, by its number of rows.

One row is bound by memory: a single kernel reads the weights once and does all the rest on the
way. More rows go to cuBLAS. Weight-only levels are widened in registers for a few rows, and for
many, a slab at a time in memory. Before Ampere a few such rows each take the kernel for one row,
side by side, so that all but the first find the weights in the cache. W8A8 has kernels of its own.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from npu.backends.base import Backend, Fusion, Norm
from npu.backends.cuda import products
from npu.backends.cuda.card import Card
from npu.backends.cuda.rows import normalize
from npu.backends.cuda.w8a8 import FEW_ROWS, W8A8Part
from npu.backends.cuda.weight_only import WeightOnlyPart
from npu.quantization.matrices import (
    FloatMatrix,
    Matrix,
    joined_bias,
    name_parts,
    runs,
    split_parts,
)
from npu.weights.store import Tensors

_FEW_ROWS_BEFORE_AMPERE = 8
# cuBLAS sums in float32, but rounds its result to float16. A sum for a float32 residual stream is
# divided by this before that rounding, and multiplied again afterwards.
_HEAD_ROOM = 128.0
_MAX_SPLITS = 8


class FloatPart:
    def __init__(self, tensors: Tensors) -> None:
        self.weight = tensors["weight"]
        self.outputs = len(self.weight)

    @staticmethod
    def pack(matrices: Sequence[FloatMatrix], backend: Backend) -> Tensors:
        weights = [backend.place(each.weight).to(backend.dtype) for each in matrices]
        return {"weight": weights[0] if len(weights) == 1 else torch.cat(weights)}

    def few_rows(self, x: Tensor, sums: Tensor) -> None:
        """Only for floats that lie beside quantized weights."""
        sums.zero_()[0] = x @ self.weight.T

    def many_rows(self, x: Tensor, sums: Tensor, scale: float) -> None:
        sums.addmm_(x, self.weight.T, beta=0, alpha=1 / scale)


# A part is a run of matrices that treat their input alike. It writes its share of a Linear's sums:
# for a few rows float32 [splits, rows, outputs], and for many [rows, outputs], divided by `scale`.
Part = FloatPart | WeightOnlyPart | W8A8Part
_PARTS: dict[str, Any] = {"floats": FloatPart, "weight_only": WeightOnlyPart, "w8a8": W8A8Part}


def pack(matrices: Sequence[Matrix], backend: Backend) -> Tensors:
    parts = ((run[0].kind, _PARTS[run[0].kind].pack(run, backend)) for run in runs(matrices))
    tensors = name_parts(parts)
    if (bias := joined_bias(matrices)) is not None:
        tensors["bias"] = backend.place(bias.to(backend.dtype))
    return tensors


class CudaLinear:
    def __init__(self, tensors: Tensors, fusion: Fusion, card: Card, dtype: torch.dtype) -> None:
        self._card, self._outputs, self._dtype = card, fusion.outputs, dtype
        self._activation, self._residual = fusion.activation, fusion.residual
        self._norm, self._bias = fusion.norm, tensors.get("bias")
        self._parts = [_part(kind, own, fusion, card) for kind, own in split_parts(tensors)]
        self._widths = [part.outputs for part in self._parts]
        self._only = self._parts[0] if len(self._parts) == 1 else None
        is_in_order = not isinstance(self._only, WeightOnlyPart) or self._only.order is None
        self._fuses_norm = is_in_order and self._norm is not None and self._norm.bias is None

    def __call__(self, x: Tensor, out: Tensor) -> Tensor:
        norm, card, only, most = self._norm, self._card, self._only, 1
        if isinstance(only, WeightOnlyPart) and not card.has_matrix_units:
            most = _FEW_ROWS_BEFORE_AMPERE
        by_row = only if isinstance(only, FloatPart | WeightOnlyPart) and len(x) <= most else None
        if norm is not None and not (by_row and self._fuses_norm):
            normalize(x, norm, x := torch.empty_like(x, dtype=self._dtype))
            norm = None
        scale = 1.0 if out.dtype == self._dtype else _HEAD_ROOM
        if by_row:
            self._row_by_row(by_row, x, norm, out)
        elif isinstance(only, FloatPart):
            self._floats(x, only.weight.T, out, scale)
        elif len(x) <= FEW_ROWS and card.has_matrix_units:
            self._finish(self._few_rows(x), out)
        else:
            self._finish(self._many_rows(x, scale)[None], out, scale)
        return out

    def _row_by_row(
        self, part: FloatPart | WeightOnlyPart, x: Tensor, norm: Norm | None, out: Tensor
    ) -> None:
        tables: tuple[Tensor | None, ...]
        if isinstance(part, FloatPart):
            weight, tables, group, per_byte = part.weight, (None, None), 0, 1
        else:
            weight, tables, group = part.levels, part.tables, part.group_size
            x, per_byte = part.ordered(x), part.per_byte
        # Each of a program's 128 threads has four loads of 16 bytes under way, and even the
        # narrowest projection of a 7B model has enough programs to fill a card with them.
        width, run = weight.shape[1], 16 // weight.element_size()
        runs = min(triton.next_power_of_2(triton.cdiv(width, run)), 128)
        tile = 512 // runs // (2 if self._activation == "swiglu" else 1)
        products.one_row[(len(x) * triton.cdiv(self._outputs, tile),)](
            *(x, norm and norm.weight, weight, *tables, self._bias, out, len(x)),
            norm.eps if norm else 0.0,
            INPUTS=x.shape[1],
            WIDTH=width,
            PER_BYTE=per_byte,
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
            self._finish(self._many_rows(x, scale)[None], out, scale)
        elif self._residual:
            out.addmm_(x, weight)
        elif self._bias is None:
            torch.mm(x, weight, out=out)
        else:
            torch.addmm(self._bias, x, weight, out=out)

    def _few_rows(self, x: Tensor) -> Tensor:
        columns = sum(self._widths)
        splits = self._card.splits(triton.cdiv(len(x), 16) * triton.cdiv(columns, 64), _MAX_SPLITS)
        sums = x.new_empty(splits, len(x), columns, dtype=torch.float32)
        for part, own in zip(self._parts, torch.split(sums, self._widths, dim=2), strict=True):
            part.few_rows(x, own)
        return sums

    def _many_rows(self, x: Tensor, scale: float) -> Tensor:
        sums = x.new_empty(len(x), sum(self._widths))
        for part, own in zip(self._parts, torch.split(sums, self._widths, dim=1), strict=True):
            part.many_rows(x, own, scale)
        return sums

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


def _part(kind: str, tensors: Tensors, fusion: Fusion, card: Card) -> Part:
    if kind == "weight_only":
        return WeightOnlyPart(tensors, fusion.inputs)
    return W8A8Part(tensors, card) if kind == "w8a8" else FloatPart(tensors)
