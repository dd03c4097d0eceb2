"""Reads what a manifest declares from a checkpoint."""

from dataclasses import dataclass, replace

from torch import Tensor

from npu.backends.base import LazyNorm, Linear, Projection
from npu.config.parts.manifest import Matmul, Matrix, RmsNorm, Values
from npu.weights.loader import Checkpoint
from npu.weights.store import Lazy


@dataclass(frozen=True, slots=True)
class Reader:
    weights: Checkpoint
    # What comes before each declared name, with its final dot.
    prefix: str

    def linear(self, matmul: Matmul) -> Linear:
        projections = tuple(map(self.projection, matmul.matrices))
        norm = None if matmul.norm is None else self.norm(matmul.norm)
        return Linear(projections, norm, matmul.activation, matmul.residual)

    def projection(self, matrix: Matrix) -> Projection:
        name, shape = self.prefix + matrix.name, (matrix.outputs, matrix.inputs)
        return self.weights.projection(
            name, *shape, matrix.bias, rows=matrix.rows, columns=matrix.columns
        )

    def norm(self, norm: RmsNorm) -> LazyNorm:
        stored = self.weights.rms_norm(self.prefix + norm.name, norm.size, norm.eps)
        shifted = stored.weight.map(f"plus {norm.offset}", lambda weight: weight + norm.offset)
        return replace(stored, weight=shifted) if norm.offset else stored

    def values(self, values: Values) -> Lazy:
        name = self.prefix + values.name
        stored = self.weights.tensor(name, *values.shape, rows=values.rows)
        return stored.map("float32", Tensor.float)
