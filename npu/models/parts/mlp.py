"""The dense MLP."""

from typing import Self

from torch import Tensor

from npu.backends.base import Backend, Linear
from npu.config.parts.mlp import MlpTensors
from npu.models.layers import Call, Dense, Held, Part
from npu.models.parts.reader import Reader


class Mlp(Part):
    def __init__(self, backend: Backend, up: Linear, down: Linear, in_place: bool = True) -> None:
        super().__init__(backend, up.norm, in_place)
        self._up, self._down = (Dense(backend, self.unfused(each)) for each in (up, down))

    @classmethod
    def load(cls, tensors: MlpTensors, read: Reader, backend: Backend) -> Self:
        return cls(backend, read.linear(tensors.up), read.linear(tensors.down), in_place=False)

    def begin(self, x: Tensor, call: Call) -> Held:
        return (self._up.compute(x, call.buffer("inner", self._up.outputs)),)

    def finish(self, held: Held, call: Call, out: Tensor) -> Tensor:
        return self._down.compute(held[0], out)
