"""The gated delta net, whose cache is a layer of a StateCache."""

from typing import Self

import torch
from torch import Tensor

from npu.backends.base import Backend, Linear
from npu.backends.delta_net.weights import DeltaWeights
from npu.config.parts.delta_net import DeltaNetTensors
from npu.config.spec import ModelError
from npu.models.layers import Call, Dense, Held, Part
from npu.models.parts.reader import Reader
from npu.weights.store import Lazy


class DeltaNet(Part):
    def __init__(
        self, backend: Backend, inputs: Linear, output: Linear, weights: DeltaWeights
    ) -> None:
        super().__init__(backend, inputs.norm, in_place=False)
        self._backend, self._weights, self._width = backend, weights, weights.shape.widths[2]
        self._inputs, self._output = (Dense(backend, self.unfused(e)) for e in (inputs, output))

    @classmethod
    def load(cls, tensors: DeltaNetTensors, read: Reader, backend: Backend) -> Self:
        shape, norm = tensors.shape, read.norm(tensors.norm)
        if norm.bias:
            raise ModelError(f"a bias in {read.prefix}{tensors.norm.name} is not supported")

        def by_key_head(*taps: Tensor) -> Tensor:
            heads = [each.reshape(shape.key_heads, -1, shape.conv_width) for each in taps]
            return torch.cat(heads, dim=1).mT

        vectors = (
            Lazy.join("by key head", by_key_head, *map(read.values, tensors.convolutions)),
            read.values(tensors.log_rates).map("minus exp", lambda logs: -logs.exp()),
            read.values(tensors.decay_biases),
            norm.weight,
        )
        convolution, rates, biases, gains = map(backend.hold, vectors)
        weights = DeltaWeights(shape, convolution, rates, biases, gains, tensors.norm.eps)
        return cls(backend, read.linear(tensors.inputs), read.linear(tensors.output), weights)

    def begin(self, x: Tensor, call: Call) -> Held:
        inputs = self._inputs.compute(x, call.buffer("delta inputs", self._inputs.outputs))
        metadata, out = call.metadata.states, call.buffer("attended", self._width)
        assert metadata is not None
        return (self._backend.delta_net(inputs, self._weights, call.cache, metadata, out),)

    def finish(self, held: Held, call: Call, out: Tensor) -> Tensor:
        return self._output.compute(held[0], out)
