"""Reads what a manifest declares from a checkpoint."""

from dataclasses import dataclass, replace

from torch import Tensor

from npu.backends.base import Linear, Norm, Projection
from npu.config.parts.manifest import Matmul, Matrix, RmsNorm, Values
from npu.weights.loader import Checkpoint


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

    def norm(self, norm: RmsNorm) -> Norm:
        stored = self.weights.rms_norm(self.prefix + norm.name, norm.size, norm.eps)
        return replace(stored, weight=stored.weight + norm.offset) if norm.offset else stored

    def values(self, values: Values) -> Tensor:
        name = self.prefix + values.name
        return self.weights.tensor(name, *values.shape, rows=values.rows).float()
