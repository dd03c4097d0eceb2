"""A mixture of experts on the kernels of `kernels/experts.h`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from npu.backends.base import Fusion, Norm
from npu.backends.cpu.packing import as_array
from npu.backends.experts.base import Experts, ExpertsKernel, read_each
from npu.backends.experts.operators import ExpertOperators
from npu.quantization.matrices import Matrix
from npu.weights.store import Tensors

_MEMBERS = "experts"  # the name of the tensor that says whose each row of a stack is


class CpuExperts(ExpertOperators):
    _kernels: Any
    if TYPE_CHECKING:

        @property
        def packing(self) -> str: ...
        def pack(self, matrices: Sequence[Matrix], fusion: Fusion) -> Tensors: ...
        def arguments(self, tensors: Tensors, fusion: Fusion) -> tuple[object, ...]: ...
        def _run(self, operation: object) -> None: ...

    def normalize(self, x: Tensor, norm: Norm, out: Tensor) -> Tensor:
        self._run(
            self._kernels.normalize(*map(as_array, (x, out, norm.weight, norm.bias)), norm.eps)
        )
        return out

    def prepare_experts(self, experts: Experts) -> ExpertsKernel:
        if (
            "prepare" in self.replaced
        ):  # then `pack` is plain torch's too, and the products are in doubt
            return super().prepare_experts(experts)
        layer, routing, own = self._layer(experts), experts.routing, experts.routing.own
        settings = (routing.experts, routing.top_k, own.start, own.stop, routing.renormalize)
        # For each pair, counting those of other ranks, which cost nothing.
        flops = max(6 * experts.hidden * experts.width * len(own) // routing.experts, 1)

        def kernel(x: Tensor, logits: Tensor, shared: Tensor | None, out: Tensor) -> Tensor:
            count, (rows, result) = len(x) * routing.top_k, map(as_array, (x, out))
            pairs = (*np.empty((2, count), np.int32), np.empty(count, np.float32))
            inputs = (as_array(logits), as_array(shared), result, pairs)
            self._run(self._kernels.route(*inputs, *settings, experts.residual))
            # Slices of the sorted pairs, since each slice of rows would read every expert again.
            for some in self.pace.slices(count, flops):
                self._run(
                    self._kernels.add_experts(layer, rows, result, pairs, some.start, some.stop)
                )
            return out

        return kernel

    def _layer(self, experts: Experts) -> object:
        hidden, width, count = experts.hidden, experts.width, len(experts.routing.own)
        up = Fusion(hidden, (width, width), None, "swiglu", residual=False)
        down = Fusion(width, (hidden,), None, "none", residual=False)

        def make() -> Tensors:
            gated = zip(read_each(experts.gate), read_each(experts.up), strict=True)
            ups = (self.pack(matrices, up) for matrices in gated)
            downs = (self.pack([matrix], down) for matrix in read_each(experts.down))
            return _stacked("up", ups, count) | _stacked("down", downs, count)

        tensors = self.held_experts(experts, self.packing, make)
        ups = (self.arguments(each, up) for each in _unstacked("up", tensors, count))
        downs = (self.arguments(each, down) for each in _unstacked("down", tensors, count))
        return self._kernels.expert_layer(tuple(zip(ups, downs, strict=True)))


def _stacked(label: str, experts: Iterable[Tensors], count: int) -> Tensors:
    """Stacks the tensors that have one name and form, so that a layer has a few and not thousands.

    The packing fits each table to its values, so the experts may differ in a tensor's form.
    """
    stacks: Tensors = {}
    members = defaultdict[str, list[int]](list)
    for expert, tensors in enumerate(experts):
        for name, tensor in tensors.items():
            key = f"{label}/{name}/{tensor.dtype} {list(tensor.shape)}"
            if key not in stacks:  # what stays unused is never touched, and takes no memory
                stacks[key] = tensor.new_empty(count, *tensor.shape)
            stacks[key][len(members[key])] = tensor
            members[key].append(expert)
    stacks = {key: stack[: len(members[key])] for key, stack in stacks.items()}
    return stacks | {f"{_MEMBERS}/{key}": torch.tensor(members[key]) for key in stacks}


def _unstacked(label: str, stacks: Tensors, count: int) -> list[Tensors]:
    experts: list[Tensors] = [{} for _ in range(count)]
    for key, stack in stacks.items():
        if key.startswith(f"{label}/"):
            for expert, tensor in zip(stacks[f"{_MEMBERS}/{key}"].tolist(), stack, strict=True):
                experts[expert][key.split("/")[1]] = tensor
    return experts
