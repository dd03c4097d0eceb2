"""The self-test's inputs for the operations of `Backend`: small, but with a model's heads."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from npu.backends.base import Backend, HostBackend, Linear, Norm, Projection
from npu.backends.reference import ReferenceBackend
from npu.backends.self_test import delta_checks
from npu.backends.self_test.findings import Check
from npu.config.cache_spec import RecurrentState
from npu.config.parts.experts import Routing
from npu.config.spec import BLOCK_SIZE, ModelSpec
from npu.distributed.shard import Shard
from npu.quantization.matrices import FloatMatrix, Matrix, W8A8Matrix, WeightOnlyMatrix, pack_words
from npu.quantization.methods import Scheme
from npu.runner.attention_metadata import AttentionMetadata, Span
from npu.runner.kv_cache import CacheShape

_OUTPUTS = 64
# Back ends have one kernel for a lone row, one for a few and one for many.
_ROWS = (1, 2, 65)
_CPU_WIDTH = 256


@dataclass(frozen=True)
class Shapes:
    """The shapes of one rank's share of a language model, or of a vision tower."""

    heads: int
    kv_heads: int
    head_dim: int
    hidden: int
    inner: int
    is_tower: bool = False
    # The integer products that the model has beside those of floats.
    schemes: tuple[Scheme, ...] = ()
    # The values of a head that are rotated, if not all, and the delta net's state, if it has one.
    rotary_dim: int = 0
    state: RecurrentState | None = None
    # Those of a mixture of experts.
    routing: Routing | None = None
    expert_width: int = 0

    @classmethod
    def of_shard(cls, spec: ModelSpec, shard: Shard) -> Self:
        heads = (len(shard.heads), len(shard.kv_heads), spec.text.head_dim)
        experts = spec.text.experts
        states = (s.with_key_heads(len(shard.share(s.key_heads))) for s in spec.text.states)
        return cls(
            *(*heads, spec.text.hidden, len(shard.intermediate)),
            schemes=spec.quantized_schemes,
            rotary_dim=spec.text.rotary_dim,
            state=next(states, None),
            routing=experts.routing(shard) if experts else None,
            expert_width=experts.width if experts else 0,
        )

    @classmethod
    def of_tower(cls, spec: ModelSpec) -> Self:
        assert spec.vision is not None
        heads, hidden = spec.vision.heads, spec.vision.hidden
        schemes = spec.quantization.schemes if spec.quantization else ()
        return cls(heads, heads, hidden // heads, hidden, spec.vision.intermediate, True, schemes)


class Checks:
    """The checks. Each is named after the operator that it runs."""

    def __init__(self, shapes: Shapes, dtype: torch.dtype) -> None:
        self.shapes, self.dtype = shapes, dtype

    def prepare(self, backend: Backend) -> Tensor:
        schemes = (None, *self.shapes.schemes)
        return torch.cat([self._linears(backend, scheme) for scheme in schemes])

    def _linears(self, backend: Backend, scheme: Scheme | None) -> Tensor:
        def projection(inputs: int, seed: int, bias: bool) -> Projection:
            return Projection.of(self.matrix(scheme, inputs, seed, bias=bias))

        shapes, results = self.shapes, []
        norm = Norm(1 + self.noise(shapes.hidden, seed=1) / 4, None, 1e-6)
        first, second = (projection(shapes.hidden, seed, seed == 2) for seed in (2, 3))
        linears = [
            Linear((first, second), norm),
            Linear((first, second), norm, "swiglu"),
            Linear((projection(shapes.inner, 4, shapes.is_tower),), residual=True),
        ]
        if shapes.is_tower:
            linears.append(Linear((first,), replace(norm, bias=norm.weight - 1), "gelu"))
        stream = backend.dtype if shapes.is_tower else backend.residual_dtype
        if scheme and scheme.activations != "floats" and backend.operator_set == "device":
            # A 16-bit norm moves many activations to the next level, which would look like a fault.
            linears = [replace(linear, norm=None) for linear in linears]
        for linear in linears:
            kernel = backend.prepare(linear)
            for rows in _ROWS:
                x = self.input(backend, rows, linear.projections[0].inputs)
                out = self.input(backend, rows, linear.outputs, seed=5)
                x = x.to(stream) if linear.norm else x
                out = out.to(stream) if linear.residual else out
                results.append(kernel(x, out))
        return self.result(backend, *results)

    def normalize_heads(self, backend: Backend) -> Tensor:
        shapes, qkv = self.shapes, self.qkv(backend, 3)
        weight = 1 + self.noise(shapes.heads + shapes.kv_heads, shapes.head_dim, seed=1) / 4
        backend.normalize_heads(qkv, Norm(backend.place(weight), None, 1e-6))
        return self.result(backend, qkv)

    def noise(self, *shape: int, seed: int = 0) -> Tensor:
        """Float32 on the host, with values that the dtype holds exactly."""
        values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        return values.to(self.dtype).float()

    def input(self, backend: Backend, *shape: int, seed: int = 0) -> Tensor:
        return backend.place(self.noise(*shape, seed=seed).to(backend.dtype))

    def qkv(self, backend: Backend, rows: int) -> Tensor:
        shapes = self.shapes
        return self.input(backend, rows, (shapes.heads + 2 * shapes.kv_heads) * shapes.head_dim)

    def rotary(self, backend: Backend, rows: int) -> Tensor:
        angles = 2 * self.noise(rows, (self.shapes.rotary_dim or self.shapes.head_dim) // 2, seed=6)
        return backend.place(torch.cat([angles.cos(), angles.sin()], dim=1))

    def matrix(self, scheme: Scheme | None, inputs: int, seed: int, *, bias: bool) -> Matrix:
        """In floats, if the scheme cannot hold so many inputs."""
        offsets, weight = self.noise(_OUTPUTS, seed=seed), self.noise(_OUTPUTS, inputs, seed=seed)
        matrix: Matrix = FloatMatrix((weight / inputs**0.5).to(self.dtype))
        if scheme is not None and scheme.activations != "floats":
            matrix = self._w8a8(weight, seed, is_static=scheme.activations == "static")
        elif scheme is not None and inputs * scheme.bits % 32 == 0:
            matrix = self._weight_only(weight, scheme, seed)
        return replace(matrix, bias=offsets if bias else None)

    def _weight_only(self, weight: Tensor, scheme: Scheme, seed: int) -> WeightOnlyMatrix:
        inputs, middle = weight.shape[1], 1 << scheme.bits - 1
        of_input = torch.arange(inputs, dtype=torch.int32) // (scheme.group_size or inputs)
        tables = (int(of_input[-1]) + 1, _OUTPUTS)
        levels, zeros = (
            (middle * (1 + each / 4)).round().clamp(0, 2 * middle - 1).to(torch.uint8)
            for each in (weight, self.noise(*tables, seed=seed) * bool(scheme.group_size) / 2)
        )
        scales = 2 * (1 + self.noise(*tables, seed=seed + 1).abs()) / (middle * inputs**0.5)
        words = pack_words(levels, scheme.bits).T.contiguous()
        return WeightOnlyMatrix(words, of_input, zeros, scales.to(self.dtype).float())

    def _w8a8(self, weight: Tensor, seed: int, *, is_static: bool) -> W8A8Matrix:
        levels = (weight * 32).clamp(-127, 127).to(torch.int8)
        scales = (1 + self.noise(_OUTPUTS, seed=seed + 1).abs()) / (64 * weight.shape[1] ** 0.5)
        if not is_static:
            return W8A8Matrix(levels, scales)
        step, offset = torch.tensor([1 / 32]), torch.tensor([-20.0])
        sum_bias = 20 * levels.sum(dim=1, dtype=torch.int32)
        return W8A8Matrix(levels, scales * step, None, step, offset, sum_bias)

    def result(self, backend: Backend, *tensors: Tensor) -> Tensor:
        return backend.download(torch.cat([each.float().flatten() for each in tensors]))


class HostChecks(Checks):
    """The CPU's checks. They take milliseconds, since every restart waits for them."""

    def __init__(self, shapes: Shapes, dtype: torch.dtype) -> None:
        state = shapes.state and shapes.state.with_key_heads(min(shapes.state.key_heads, 2))
        super().__init__(replace(shapes, hidden=_CPU_WIDTH, inner=_CPU_WIDTH, state=state), dtype)

    def plain(self, backend: Backend) -> Backend:
        return ReferenceBackend(lambda label: None)

    def by_name(self) -> dict[str, Check]:
        names = ("prepare", "normalize_heads", "store_kv", "attend", "greedy")
        return {name: getattr(self, name) for name in names} | delta_checks.by_name(self, 6)

    def store_kv(self, backend: Backend) -> Tensor:
        pages, metadata = self._cache(backend)
        qkv = self.qkv(backend, len(metadata.rows))
        backend.store_kv(qkv, self.rotary(backend, len(qkv)), pages, metadata)
        return self.result(backend, qkv[:, : self.shapes.heads * self.shapes.head_dim], pages)

    def attend(self, backend: Backend) -> Tensor:
        pages, metadata = self._cache(backend)
        out = backend.empty(len(metadata.rows), self.shapes.heads * self.shapes.head_dim)
        return self.result(
            backend, backend.attend(self.qkv(backend, len(out)), pages, metadata, out)
        )

    def greedy(self, backend: HostBackend) -> Tensor:
        tokens, logprobs = torch.tensor(backend.greedy(4 * self.noise(3, 1001))).unbind(1)
        return torch.cat([tokens % 2, tokens % 3, tokens / 500, logprobs])

    def _cache(self, backend: Backend) -> tuple[Tensor, AttentionMetadata]:
        """A prompt's later chunk and a decoding sequence, over blocks that are full of noise."""
        size, head_dim = BLOCK_SIZE, self.shapes.head_dim
        shape = CacheShape(1, 5, self.shapes.kv_heads, head_dim, self.dtype)
        (pages,) = backend.new_kv_cache(shape).layers
        pages.copy_(self.noise(*pages.shape, seed=7))
        spans: list[Span] = [(size - 2, size + 18, [3, 0, 4]), (size + 1, size + 2, [2, 1])]
        return pages, AttentionMetadata.causal(spans, size, head_dim, backend.upload)
