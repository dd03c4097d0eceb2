"""Quantizes float weights to 8 bits at load, in GPTQ's layout: symmetric, one scale per output."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from npu.quantization.matrices import WeightOnlyMatrix

STRIP_WIDTH = 16  # outputs, whose words make a cache line
_PER_WORD = 4
_ZERO = 128
_SCALE_BYTES = 4
_WEIGHTS_AT_ONCE = 1 << 20


@dataclass(frozen=True, slots=True)
class Int8Form:
    """The bytes of one quantized projection: its words, and then its scales."""

    outputs: int
    columns: range  # the inputs that are kept
    # Each strip's words lie together, since a CPU core reads long runs of memory twice as fast.
    strips: bool

    def __str__(self) -> str:
        return f"{self.columns.start}.{self.outputs}x{len(self.columns)}.int8x{self._width}"

    @property
    def size(self) -> int:
        padded = -(-self.outputs // self._width) * self._width
        return padded * len(self.columns) + self.outputs * _SCALE_BYTES

    def make(self, read: Callable[[slice], Tensor], inputs: int) -> Tensor:
        """`read` gives some of the outputs' rows, in float32 and with all their `inputs`.

        A scale is that of the whole row, so a model has the same weights however it is cut.
        """
        data = torch.empty(self.size, dtype=torch.uint8)
        words, scales = self._split(data)
        step = max(_WEIGHTS_AT_ONCE // inputs // STRIP_WIDTH, 1) * STRIP_WIDTH
        for start in range(0, self.outputs, step):
            own = slice(start, start + step)
            rows = read(own)
            scales[own] = (rows.abs().amax(dim=1) / (_ZERO - 1)).clamp_(min=torch.finfo().tiny)
            levels = rows[:, self.columns.start : self.columns.stop] / scales[own, None]
            packed = levels.round_().add_(_ZERO).to(torch.uint8).view(torch.int32)
            if self.strips:
                packed = functional.pad(packed, (0, 0, 0, -len(packed) % STRIP_WIDTH))
                strips = packed.view(-1, STRIP_WIDTH, packed.shape[1]).mT
                words[start // STRIP_WIDTH :][: len(strips)] = strips
            else:
                words[:, own] = packed.T
        return data

    def unpack(self, data: Tensor) -> WeightOnlyMatrix:
        """Views `data` as a matrix, without a copy."""
        words, scales = self._split(data)
        of_input = data.new_zeros(len(self.columns), dtype=torch.int32)
        zeros = data.new_full((1, self.outputs), _ZERO)
        return WeightOnlyMatrix(words, of_input, zeros, scales[None])

    @property
    def _width(self) -> int:
        return STRIP_WIDTH if self.strips else self.outputs

    def _split(self, data: Tensor) -> tuple[Tensor, Tensor]:
        end = self.size - self.outputs * _SCALE_BYTES
        words = data[:end].view(torch.int32).view(-1, len(self.columns) // _PER_WORD, self._width)
        return words if self.strips else words[0], data[end:].view(torch.float32)
