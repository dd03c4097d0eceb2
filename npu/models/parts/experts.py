"""A mixture of experts. Every rank routes every row, and computes its own experts' share."""

from torch import Tensor

from npu.backends.base import Backend
from npu.backends.experts.base import Experts
from npu.config.parts.experts import ExpertsTensors
from npu.models.layers import Call, Dense, Held, Part
from npu.models.parts.reader import Reader


class MixtureOfExperts(Part):
    def __init__(self, tensors: ExpertsTensors, read: Reader, backend: Backend) -> None:
        norm = read.norm(tensors.norm)
        super().__init__(backend, norm, in_place=False)
        self._backend, self._norm = backend, backend.hold_norm(norm)
        self._router = Dense(backend, read.linear(tensors.router))
        self._shared = [Dense(backend, read.linear(each)) for each in tensors.shared or ()]
        own = tensors.routing.own
        key = f"{read.prefix}{tensors.gate.name}[{own.start}:{own.stop}]"
        projections = read.experts(tensors.gate, tensors.up, tensors.down)
        experts = Experts(key, tensors.routing, *projections, residual=self.add_norm is None)
        self._kernel = backend.prepare_experts(experts)

    def begin(self, x: Tensor, call: Call) -> Held:
        if self.add_norm is None:
            x = self._backend.normalize(x, self._norm, call.buffer("normed", x.shape[1]))
        logits = self._router.compute(x, call.buffer("logits", self._router.outputs))
        if not self._shared:
            return x, logits
        up, down = self._shared
        inner = up.compute(x, call.buffer("inner", up.outputs))
        return x, logits, down.compute(inner, call.buffer("shared", down.outputs))

    def finish(self, held: Held, call: Call, out: Tensor) -> Tensor:
        return self._kernel(held[0], held[1], held[2] if self._shared else None, out)
