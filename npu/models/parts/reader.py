"""Reads what a manifest declares from a checkpoint."""

from dataclasses import dataclass, replace

from torch import Tensor

from npu.backends.base import LazyNorm, Linear, Projection
from npu.config.parts.manifest import Matmul, Matrix, PerExpert, RmsNorm, Values
from npu.quantization.matrices import FloatMatrix
from npu.weights.loader import Checkpoint
from npu.weights.store import Lazy

_Each = tuple[Projection, ...]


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
            name,
            *shape,
            matrix.bias,
            rows=matrix.rows,
            columns=matrix.columns,
            as_stored=matrix.is_sensitive,
        )

    def experts(
        self, gate: PerExpert, up: PerExpert, down: PerExpert
    ) -> tuple[_Each, _Each, _Each]:
        """This rank's experts. A checkpoint has tensors for each expert, or two for all of them."""
        if f"{self.prefix}{gate.name}.gate_up_proj" in self.weights:
            stored = self._fused(gate)
        else:
            stored = [self._apart(each) for each in (gate, up, down)]
        gates, ups, downs = map(self._rounded, (gate, up, down), stored)
        return gates, ups, downs

    def norm(self, norm: RmsNorm) -> LazyNorm:
        stored = self.weights.rms_norm(self.prefix + norm.name, norm.size, norm.eps)
        shifted = stored.weight.map(f"plus {norm.offset}", lambda weight: weight + norm.offset)
        return replace(stored, weight=shifted) if norm.offset else stored

    def values(self, values: Values) -> Lazy:
        name = self.prefix + values.name
        stored = self.weights.tensor(name, *values.shape, rows=values.rows)
        return stored.map("float32", Tensor.float)

    def _rounded(self, matrices: PerExpert, stored: list[Projection]) -> _Each:
        own, names = matrices.own, (matrices.of(expert).name for expert in matrices.own)
        if any(self.weights.is_quantized(self.prefix + name) for name in names):
            return tuple(stored)
        name = f"{self.prefix}{matrices.name}.{own.start}-{own.stop}.{matrices.matrix.name}"
        return self.weights.rounded(name, stored)

    def _apart(self, matrices: PerExpert) -> list[Projection]:
        """Asks for the other ranks' experts too, or their tensors would count as unexpected."""
        shape = matrices.matrix.outputs, matrices.matrix.inputs
        names = (self.prefix + matrices.of(expert).name for expert in range(matrices.count))
        every = [self.weights.projection(name, *shape, as_stored=True) for name in names]
        return every[matrices.own.start : matrices.own.stop]

    def _fused(self, gate: PerExpert) -> list[list[Projection]]:
        """Qwen3.5 has [experts, outputs, inputs], and Qwen3-VL was published with the transpose."""
        width, hidden = gate.matrix.outputs, gate.matrix.inputs
        both, down = (f"{self.prefix}{gate.name}.{each}_proj" for each in ("gate_up", "down"))
        shapes = {both: (2 * width, hidden), down: (hidden, width)}
        # At most one of the two is square, so the other always tells.
        is_transposed = all(
            self.weights.shape_of(name) == (gate.count, *shape[::-1])
            for name, shape in shapes.items()
        )

        def projection(name: str, expert: int, outputs: range) -> Projection:
            shape = shapes[name][::-1] if is_transposed else shapes[name]
            slab = self.weights.tensor(name, gate.count, *shape, rows=range(expert, expert + 1))

            def read() -> FloatMatrix:
                whole = slab.read()[0].T if is_transposed else slab.read()[0]
                return FloatMatrix(whole[outputs.start : outputs.stop].contiguous())

            return Projection(f"{slab.key}{outputs}", len(outputs), shapes[name][1], read)

        cuts = ((both, range(width)), (both, range(width, 2 * width)), (down, range(hidden)))
        return [[projection(name, expert, rows) for expert in gate.own] for name, rows in cuts]
