"""A mixture of experts on torch_npu's operators."""

from typing import Any

import torch
from torch import Tensor

from npu.backends.experts.grouped import Grouped, GroupedProduct
from npu.backends.experts.operators import ExpertOperators
from npu.backends.experts.stack import arrange, bits_of, in_even_groups, round_rows
from npu.config.parts.experts import Routing
from npu.quantization.matrices import pack_words
from npu.weights.store import Tensors

_MAX_GROUPS = 1024
_MAX_SIDE = 65535  # of a matrix
_INT4_PER_WORD = 8
# The modes of the combination for places that are numbered row by row.
_ALL_PAIRS, _SOME_DROPPED = 2, 3

_ops: Any = torch.ops.npu


class AscendExperts(ExpertOperators):
    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        weights, experts, _ = _ops.npu_moe_gating_top_k_softmax(logits, None, routing.top_k)
        if routing.renormalize:
            weights.div_(weights.sum(dim=1, keepdim=True))
        return weights, experts

    def dispatch(
        self, x: Tensor, experts: Tensor, routing: Routing
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows, places, counts, _ = _ops.npu_moe_init_routing_v2(
            x,
            experts,
            active_num=experts.numel(),
            expert_num=routing.experts,
            expert_tokens_num_type=1,  # counts
            expert_tokens_num_flag=True,
            quant_mode=-1,  # none, which is not 2.7.1's default
            active_expert_range=[routing.own.start, routing.own.stop],
        )
        return rows, places, counts

    def grouped(self) -> Grouped:
        return AscendGrouped(self.place, self.dtype)

    def combine(
        self,
        results: Tensor,
        places: Tensor,
        weights: Tensor,
        shared: Tensor | None,
        routing: Routing,
    ) -> Tensor:
        """This operator skips a place of -1. A weight of 0 would not do: the row may hold NaN."""
        mode = _ALL_PAIRS
        if len(routing.own) < routing.experts:
            mode, results = _SOME_DROPPED, results.view(routing.top_k, len(weights), -1)
        total: Tensor = _ops.npu_moe_finalize_routing(
            results, shared, None, None, weights.to(results.dtype), places, None, mode
        )
        return total


class AscendGrouped(Grouped):
    """Its "matrix" is [experts, inputs, outputs]. The operator has no 8-bit weights in groups."""

    def pack(self, stack: Tensors) -> Tensors:
        if "words" in stack:
            return self._pack_weight_only(stack) or super().pack(stack)
        matrix = stack["weight" if "weight" in stack else "levels"]
        if not _fits(matrix):
            return super().pack(stack)
        if "weight" in stack:
            return {"matrix": self.place(matrix).to(self.dtype).mT}
        own = {name: self.place(each) for name, each in stack.items()}
        scales = own.pop("scales").to(self.dtype if self.dtype == torch.bfloat16 else torch.float32)
        return {"matrix": own.pop("levels").mT, "scale": scales} | own

    def bind(self, tensors: Tensors) -> GroupedProduct:
        if (matrix := tensors.get("matrix")) is None:
            return super().bind(tensors)
        names = ("scale", "antiquant_scale", "antiquant_offset")
        fixed: dict[str, object] = {name: [tensors[name]] for name in names if name in tensors}
        # The list may not be of counts if it has one entry, which is then its own running sum.
        fixed |= {"split_item": 2, "group_type": 0, "group_list_type": int(len(matrix) > 1)}
        if is_w8a8 := "scale" in tensors:
            fixed["output_dtype"] = self.dtype
        if is_static := "sum_bias" in tensors:
            fixed["bias"] = [tensors["sum_bias"]]

        def product(x: Tensor, counts: Tensor, dtype: torch.dtype) -> Tensor:
            x, steps = arrange(x, counts, tensors), None
            if is_static:
                x, _ = round_rows(x, counts, tensors)
            elif is_w8a8:
                x, *steps = _ops.npu_dynamic_quant(x)
            y: Tensor = _ops.npu_grouped_matmul(
                [x], [matrix], per_token_scale=steps, group_list=counts, **fixed
            )[0]
            return y

        return product

    def _pack_weight_only(self, stack: Tensors) -> Tensors | None:
        """The operator takes signed levels, and adds its offset."""
        bits, (_, groups, outputs) = bits_of(stack), stack["scales"].shape
        is_taken = groups == 1 if bits == 8 else outputs % _INT4_PER_WORD == 0
        if not is_taken or (even := in_even_groups(stack)) is None or not _fits(even[0]):
            return None
        (levels, order), middle = even, 1 << bits - 1
        signed = levels.mT ^ middle
        matrix = signed.view(torch.int8) if bits == 8 else pack_words(signed, bits)
        tables = {
            "antiquant_scale": stack["scales"],
            "antiquant_offset": middle - stack["zeros"].float(),
        }
        tables = {name: each.squeeze(1).to(self.dtype) for name, each in tables.items()}
        return {
            name: self.place(each) for name, each in ({"matrix": matrix} | tables | order).items()
        }


def _fits(matrices: Tensor) -> bool:
    return len(matrices) <= _MAX_GROUPS and max(matrices.shape[1:]) <= _MAX_SIDE
