"""W8A8 on a card's integer matrix units: one kernel rounds the activations, and one multiplies."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from npu.backends.base import Backend
from npu.backends.cuda.card import Card
from npu.quantization.matrices import W8A8Matrix, join_w8a8, tensors_of
from npu.weights.store import Tensors

FEW_ROWS = 64


class W8A8Part:
    def __init__(self, tensors: Tensors, card: Card) -> None:
        self._matrix, self._card = W8A8Matrix(**tensors), card
        self.outputs = self._matrix.outputs

    @staticmethod
    def pack(matrices: Sequence[W8A8Matrix], backend: Backend) -> Tensors:
        tensors = tensors_of(join_w8a8(matrices))
        return {name: backend.place(each) for name, each in tensors.items() if name != "bias"}

    def few_rows(self, x: Tensor, sums: Tensor) -> None:
        self._multiply(x, sums, 1.0)

    def many_rows(self, x: Tensor, sums: Tensor, scale: float) -> None:
        self._multiply(x, sums[None], scale)

    def _multiply(self, x: Tensor, sums: Tensor, scale: float) -> None:
        """`sums` is [splits, rows, outputs], and gets the product divided by `scale`."""
        matrix, (rows, inputs) = self._matrix, x.shape
        rounded = torch.empty_like(x, dtype=torch.int8)
        steps = x.new_empty(rows, dtype=torch.float32)
        round_rows[(rows,)](
            *(x, matrix.input_scale, matrix.input_offset, rounded, steps), INPUTS=inputs, TILE=2048
        )
        tile_rows, tile_outputs, tile_inputs = (16, 64, 128) if rows <= FEW_ROWS else (128, 128, 64)
        if not self._card.has_matrix_units:
            tile_rows, tile_outputs, tile_inputs = min(tile_rows, 32), 64, 32
        grid = triton.cdiv(rows, tile_rows), triton.cdiv(self.outputs, tile_outputs), len(sums)
        integer_product[grid](
            *(rounded, steps, matrix.levels, matrix.scales, matrix.sum_bias, sums, rows, 1 / scale),
            INPUTS=inputs,
            OUTPUTS=self.outputs,
            ROW=sums.stride(1),
            IN_INTEGERS=self._card.has_matrix_units,
            TILE_ROWS=tile_rows,
            TILE_INPUTS=tile_inputs,
            TILE_OUTPUTS=tile_outputs,
            num_warps=8 if tile_rows > 32 else 4,
        )


@triton.jit
def round_rows(
    x: tl.tensor,
    input_scale: tl.tensor,  # or None, and so is the offset
    input_offset: tl.tensor,
    rounded: tl.tensor,
    steps: tl.tensor,  # each row's factor: NaN if the row is not finite
    INPUTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    largest, damage = tl.zeros((TILE,), tl.float32), tl.zeros((TILE,), tl.float32)
    for start in range(0, INPUTS, TILE):
        column = start + tl.arange(0, TILE)
        values = tl.load(x + row * INPUTS + column, column < INPUTS, 0.0).to(tl.float32)
        largest, damage = tl.maximum(largest, tl.abs(values)), damage + values * 0.0
    if input_scale is None:
        step = tl.maximum(tl.div_rn(tl.max(largest, 0), 127.0), 1.1754943508222875e-38)
        tl.store(steps + row, step + tl.sum(damage, 0))
    else:
        step = tl.load(input_scale)
        tl.store(steps + row, 1.0 + tl.sum(damage, 0))
    for start in range(0, INPUTS, TILE):
        column = start + tl.arange(0, TILE)
        values = tl.load(x + row * INPUTS + column, column < INPUTS, 0.0).to(tl.float32)
        values = tl.div_rn(values, step)
        if input_scale is not None:
            values += tl.load(input_offset)
        # Adding 1.5 * 2**23 rounds halves to even, and leaves the integer in the lowest byte.
        raised = tl.minimum(tl.maximum(values, -128.0), 127.0) + 12582912.0
        levels = raised.to(tl.int32, bitcast=True).to(tl.int8)
        tl.store(rounded + row * INPUTS + column, levels, column < INPUTS)


@triton.jit(do_not_specialize=["rows"])
def integer_product(
    x: tl.tensor,
    steps: tl.tensor,
    levels: tl.tensor,
    scales: tl.tensor,
    sum_bias: tl.tensor,  # or None
    sums: tl.tensor,  # [splits, rows, ROW]
    rows: tl.tensor,
    factor: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROW: tl.constexpr,
    IN_INTEGERS: tl.constexpr,  # if not, in float32, which holds one tile's sums exactly
    TILE_ROWS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    target = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[None, :]
    output, split = tl.minimum(target, OUTPUTS - 1), tl.program_id(2)
    span = tl.cdiv(INPUTS, tl.num_programs(2) * TILE_INPUTS)
    total = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.int32)
    for step in range(split * span, tl.minimum((split + 1) * span, tl.cdiv(INPUTS, TILE_INPUTS))):
        column = step * TILE_INPUTS + tl.arange(0, TILE_INPUTS)
        exists = column < INPUTS
        inputs = tl.load(x + row * INPUTS + column[None, :], (row < rows) & exists[None, :], 0)
        tile = tl.load(levels + output.to(tl.int64) * INPUTS + column[:, None], exists[:, None], 0)
        if IN_INTEGERS:
            total = tl.dot(inputs, tile, total, out_dtype=tl.int32)
        else:
            wide = tl.dot(inputs.to(tl.float32), tile.to(tl.float32), input_precision="ieee")
            total += wide.to(tl.int32)
    if sum_bias is not None:
        total += tl.where(split == 0, tl.load(sum_bias + output), 0)
    y = total.to(tl.float32) * tl.load(steps + row, row < rows, 0.0) * tl.load(scales + output)
    place = (split * rows + row).to(tl.int64) * ROW + target
    tl.store(sums + place, y * factor, (row < rows) & (target < OUTPUTS))
