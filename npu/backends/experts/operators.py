"""A mixture of experts as four operators: route, dispatch, a grouped matmul, and combine.

Their shapes depend only on the number of rows, and none reads a value back from the device. So a
step makes the same few launches whichever experts are chosen, and a graph can hold it.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from npu.backends.experts.base import Experts, ExpertsKernel, read_each
from npu.backends.experts.grouped import Grouped, GroupedProduct
from npu.backends.experts.stack import joined, owners, stack_matrices
from npu.config.parts.experts import Routing
from npu.quantization.matrices import name_parts, split_parts
from npu.runner.progress import Pace
from npu.weights.store import Tensors, WeightStore

if TYPE_CHECKING:
    from npu.backends.base import Norm


class ExpertOperators:
    """The part of `Backend` that a mixture of experts needs."""

    dtype: torch.dtype
    pace: Pace
    replaced: tuple[str, ...]
    if TYPE_CHECKING:

        @property
        def store(self) -> WeightStore: ...
        def place(self, tensor: Tensor) -> Tensor: ...

    def normalize(self, x: Tensor, norm: "Norm", out: Tensor) -> Tensor:
        """RMSNorm of the residual stream. It returns its result as a Kernel does."""
        normed = functional.rms_norm(x.float(), x.shape[1:], norm.weight.float(), norm.eps)
        return out.copy_(normed if norm.bias is None else normed + norm.bias)

    def swiglu(self, x: Tensor) -> Tensor:
        """A row of `x` is its gates, then as many values."""
        gate, up = x.chunk(2, dim=1)
        return functional.silu(gate) * up

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        """Each pair's weight, and its expert as int32. Both are [rows, top_k]."""
        weights, experts = logits.float().softmax(dim=1).topk(routing.top_k, dim=1)
        if routing.renormalize:
            weights = weights / weights.sum(dim=1, keepdim=True)
        return weights, experts.int()

    def dispatch(
        self, x: Tensor, experts: Tensor, routing: Routing
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Gives a row of `x` for each pair, sorted by expert, with this rank's pairs first.

        Also gives each pair's place among them as int32, or -1 if it is another rank's, and each
        of this rank's experts' number of pairs as int64.
        """
        own, experts = routing.own, experts.flatten()
        is_foreign = (experts < own.start) | (experts >= own.stop)
        # In floats, which Ascend sorts far faster than integers.
        keys, order = (experts - own.start).float().masked_fill_(is_foreign, len(own)).sort()
        bounds = torch.arange(len(own) + 1, dtype=keys.dtype, device=x.device)
        starts = torch.searchsorted(keys, bounds)
        numbers = torch.arange(len(order), dtype=torch.int32, device=x.device)
        places = torch.empty_like(numbers).scatter_(0, order, numbers).masked_fill_(is_foreign, -1)
        rows = torch.div(order, routing.top_k, rounding_mode="floor")
        return x.index_select(0, rows), places, starts[1:] - starts[:-1]

    def grouped(self) -> Grouped:
        return Grouped(self.place, self.dtype)

    def combine(
        self,
        results: Tensor,
        places: Tensor,
        weights: Tensor,
        shared: Tensor | None,
        routing: Routing,
    ) -> Tensor:
        """For each row, `shared` plus the weighted results of its pairs that are this rank's."""
        own = results.index_select(0, places.clamp(min=0)).masked_fill_(places[:, None] < 0, 0)
        total = (own.view(*weights.shape, -1) * weights[..., None].float()).sum(dim=1)
        return (total if shared is None else total + shared).to(results.dtype)

    def prepare_experts(self, experts: Experts) -> ExpertsKernel:
        routing, count = experts.routing, experts.routing.experts
        up, down = self._products(experts)
        flops = 6 * experts.hidden * experts.width * routing.top_k

        def share(x: Tensor, logits: Tensor, shared: Tensor | None, dtype: torch.dtype) -> Tensor:
            if shared is not None:
                logits, shared = logits[:, :count], shared * logits[:, count:].sigmoid()
            weights, chosen = self.route(logits, routing)
            rows, places, counts = self.dispatch(x, chosen, routing)
            results = down(self.swiglu(up(rows, counts, x.dtype)), counts, dtype)
            return self.combine(results, places, weights, shared, routing)

        def kernel(x: Tensor, logits: Tensor, shared: Tensor | None, out: Tensor) -> Tensor:
            for rows in self.pace.slices(len(x), flops):
                if rows == slice(0, len(x)):
                    y = share(x, logits, shared, out.dtype)
                    out = out.add_(y) if experts.residual else y
                else:
                    y = share(
                        x[rows], logits[rows], None if shared is None else shared[rows], out.dtype
                    )
                    out[rows] = out[rows] + y if experts.residual else y
            return out

        return kernel

    def held_experts(self, experts: Experts, layout: str, make: Callable[[], Tensors]) -> Tensors:
        """A layer's packed experts, which are one entry of the store however many they are."""
        if experts.key is None:
            return make()
        return self.store.get(f"{layout}/{experts.key}", make)

    def _products(self, experts: Experts) -> tuple[GroupedProduct, GroupedProduct]:
        """Those of gate and up together, and of down."""
        grouped, count = self.grouped(), len(experts.routing.own)

        def pack(stack: Tensors) -> Tensors:
            bias = {"bias": self.place(stack.pop("bias"))} if "bias" in stack else {}
            return grouped.pack(stack) | bias

        def make() -> Tensors:
            projections = (experts.gate, experts.up, experts.down)
            gate, up, down = (stack_matrices(read_each(each), count) for each in projections)
            return name_parts(("stack", pack(each)) for each in (*joined(gate, up), down))

        parts = split_parts(self.held_experts(experts, type(grouped).__name__, make))
        *ups, down = (_with_bias(grouped, tensors) for _, tensors in parts)
        if len(ups) == 1:
            return ups[0], down
        return lambda *arguments: torch.cat([up(*arguments) for up in ups], dim=1), down


def _with_bias(grouped: Grouped, tensors: Tensors) -> GroupedProduct:
    """Experts have a bias only if a quantizer's smoothing gave them one."""
    bias, product = tensors.pop("bias", None), grouped.bind(tensors)
    if bias is None:
        return product
    return lambda x, counts, dtype: product(x, counts, dtype).add_(
        bias.index_select(0, owners(counts, len(x)))
    )
