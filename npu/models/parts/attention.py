"""Attention over paged KV. A vision tower uses it too, with pages that all its layers share."""

from typing import Self

import torch
from torch import Tensor

from npu.backends.base import Backend, LazyNorm, Linear, Norm
from npu.config.parts.attention import AttentionTensors
from npu.config.spec import ModelError
from npu.models.layers import Call, Dense, Held, Part
from npu.models.parts.reader import Reader
from npu.runner.attention_metadata import AttentionMetadata
from npu.weights.store import Lazy

_ROWS = 16  # attention is cut at multiples of this


class Attention(Part):
    """`head_norm` is the norm of each query and key head, applied before they are rotated."""

    def __init__(
        self,
        backend: Backend,
        qkv: Linear,
        output: Linear,
        head_norm: LazyNorm | None = None,
        in_place: bool = True,
        gates: Linear | None = None,
    ) -> None:
        super().__init__(backend, qkv.norm, in_place)
        self._backend, self._width = backend, output.projections[0].inputs
        self._qkv, self._output = (Dense(backend, self.unfused(each)) for each in (qkv, output))
        self._gates = Dense(backend, self.unfused(gates)) if gates else None
        self._head_norm: Norm | None = None
        if head_norm is not None:
            self._head_norm = Norm(backend.hold(head_norm.weight), None, head_norm.eps)

    @classmethod
    def load(cls, tensors: AttentionTensors, read: Reader, backend: Backend) -> Self:
        qkv, output, head_norm = read.linear(tensors.qkv), read.linear(tensors.output), None
        if norms := tensors.head_norms:
            stored = {norm: read.norm(norm) for norm in dict.fromkeys(norms)}
            if any(each.bias for each in stored.values()):
                raise ModelError(f"a bias in {read.prefix}{norms[0].name} is not supported")
            order = [list(stored).index(norm) for norm in norms]
            by_head = Lazy.join(
                f"for {[norms.count(norm) for norm in stored]} heads",
                lambda *weights: torch.stack([weights[i] for i in order]),
                *(each.weight for each in stored.values()),
            )
            head_norm = LazyNorm(by_head, None, norms[0].eps)
        gates = read.linear(tensors.gates) if tensors.gates else None
        return cls(backend, qkv, output, head_norm, in_place=False, gates=gates)

    def begin(self, x: Tensor, call: Call) -> Held:
        qkv = self._qkv.compute(x, call.buffer("qkv", self._qkv.outputs))
        held: Held = (qkv,)
        if self._gates is not None:
            held += (self._gates.compute(x, call.buffer("gates", self._width)),)
        if qkv.shape[0] <= (at_once := self._backend.pace.rows_at_once):
            self._store(qkv, call.rotary, call.cache, call.metadata)
            return held
        for start in range(0, len(qkv), at_once):
            rows = slice(start, start + at_once)
            turns = None if call.rotary is None else call.rotary[rows]
            self._store(qkv[rows], turns, call.cache, call.metadata.select(rows))
            self._backend.pace.mark(call.label)
        return held

    def finish(self, held: Held, call: Call, out: Tensor) -> Tensor:
        attended = self._attend(held[0], call)
        if self._gates is not None:
            self._backend.gate_attention(attended, held[1])
        return self._output.compute(attended, out)

    def is_cut(self, metadata: AttentionMetadata) -> bool:
        return len(metadata.rows) > self._backend.pace.slice_rows(self._flops(metadata), _ROWS)

    def _store(
        self, qkv: Tensor, rotary: Tensor | None, pages: Tensor, metadata: AttentionMetadata
    ) -> None:
        if self._head_norm is not None:
            self._backend.normalize_heads(qkv, self._head_norm)
        self._backend.store_kv(qkv, rotary, pages, metadata)

    def _attend(self, qkv: Tensor, call: Call) -> Tensor:
        count, pages, metadata = qkv.shape[0], call.cache, call.metadata
        result = scratch = call.buffer("attended", self._width)
        for rows in self._backend.pace.slices(count, self._flops(metadata), _ROWS):
            if rows == slice(0, count):
                result = self._backend.attend(qkv, pages, metadata, scratch)
            else:
                self._backend.attend(qkv[rows], pages, metadata.select(rows), scratch[rows])
        return result

    def _flops(self, metadata: AttentionMetadata) -> int:
        return 4 * self._width * metadata.cost
