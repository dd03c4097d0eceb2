"""Quantizes float weights to 8 bits at load, in GPTQ's layout: symmetric, one scale per output."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from npu.quantization.matrices import WeightOnlyMatrix

_PER_WORD = 4
_ZERO = 128
_SCALE_BYTES = 4
_WEIGHTS_AT_ONCE = 1 << 20


@dataclass(frozen=True, slots=True)
class Int8Form:
    """The bytes of one quantized projection: its words, and then its scales."""

    outputs: int
    columns: range  # the inputs that are kept

    def __str__(self) -> str:
        return f"{self.columns.start}.{self.outputs}x{len(self.columns)}.int8"

    @property
    def size(self) -> int:
        return self.outputs * (len(self.columns) + _SCALE_BYTES)

    def make(self, read: Callable[[slice], Tensor], inputs: int, *unused: object) -> Tensor:
        """`read` gives some of the outputs' rows, in float32 and with all their `inputs`.

        A scale is that of the whole row, so a model has the same weights however it is cut. The
        further arguments are Int4Form's.
        """
        data = torch.empty(self.size, dtype=torch.uint8)
        words, scales = self._split(data)
        step = max(_WEIGHTS_AT_ONCE // inputs, 1)
        for start in range(0, self.outputs, step):
            own = slice(start, start + step)
            rows = read(own)
            scales[own] = (rows.abs().amax(dim=1) / (_ZERO - 1)).clamp_(min=torch.finfo().tiny)
            levels = rows[:, self.columns.start : self.columns.stop] / scales[own, None]
            words[:, own] = levels.round_().add_(_ZERO).to(torch.uint8).view(torch.int32).T
        return data

    def unpack(self, data: Tensor) -> WeightOnlyMatrix:
        """Views `data` as a matrix, without a copy."""
        words, scales = self._split(data)
        of_input = data.new_zeros(len(self.columns), dtype=torch.int32)
        zeros = data.new_full((1, self.outputs), _ZERO)
        return WeightOnlyMatrix(words, of_input, zeros, scales[None])

    def _split(self, data: Tensor) -> tuple[Tensor, Tensor]:
        end = self.size - self.outputs * _SCALE_BYTES
        words = data[:end].view(torch.int32).view(len(self.columns) // _PER_WORD, self.outputs)
        return words, data[end:].view(torch.float32)
