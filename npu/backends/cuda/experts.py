"""A mixture of experts on Triton kernels, which are in `expert_kernels.py`."""

from dataclasses import dataclass

import torch
import triton
from torch import Tensor

from npu.backends.base import Norm
from npu.backends.cuda import expert_kernels as kernels
from npu.backends.cuda import rows as row_kernels
from npu.backends.cuda.card import Card
from npu.backends.experts.grouped import Grouped, GroupedProduct
from npu.backends.experts.operators import ExpertOperators
from npu.backends.experts.stack import arrange, bits_of, in_even_groups, round_rows
from npu.config.parts.experts import Routing
from npu.weights.store import Tensors

_TILE = 2048  # elements of one program
_SMALLEST_STEP = 32  # the fewest inputs that a dot of any dtype takes
_FEW_ROWS, _MANY_ROWS = 16, 64  # of one expert's tile


class CudaExperts(ExpertOperators):
    card: Card

    def normalize(self, x: Tensor, norm: Norm, out: Tensor) -> Tensor:
        row_kernels.normalize(x, norm, out)
        return out

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        rows, padded = len(logits), triton.next_power_of_2(routing.experts)
        weights = logits.new_empty(rows, routing.top_k, dtype=torch.float32)
        experts, at_once = torch.empty_like(weights, dtype=torch.int32), max(512 // padded, 1)
        kernels.route[(triton.cdiv(rows, at_once),)](
            *(logits, weights, experts, rows),
            ROW=logits.stride(0),
            EXPERTS=routing.experts,
            PADDED=padded,
            TOP_K=routing.top_k,
            PADDED_K=triton.next_power_of_2(routing.top_k),
            RENORMALIZE=routing.renormalize,
            TILE_ROWS=at_once,
            num_warps=1,
        )
        return weights, experts

    def dispatch(
        self, x: Tensor, experts: Tensor, routing: Routing
    ) -> tuple[Tensor, Tensor, Tensor]:
        pairs, own, hidden = experts.numel(), routing.own, x.shape[1]
        places, counts = experts.new_empty(pairs), experts.new_empty(len(own), dtype=torch.int64)
        kernels.sort[(len(own),)](
            experts, places, counts, pairs, FIRST=own.start, END=own.stop, TILE=1024
        )
        rows, (grid, tile) = x.new_empty(pairs, hidden), _tiling(pairs, hidden)
        kernels.spread[grid](x, places, rows, pairs, WIDTH=hidden, TOP_K=routing.top_k, **tile)
        return rows, places, counts

    def grouped(self) -> Grouped:
        return CudaGrouped(self.place, self.dtype, self.card)

    def combine(
        self,
        results: Tensor,
        places: Tensor,
        weights: Tensor,
        shared: Tensor | None,
        routing: Routing,
    ) -> Tensor:
        total = results.new_empty(len(weights), results.shape[1])
        grid, tile = _tiling(*total.shape)
        kernels.combine[grid](
            *(results, places, weights, shared, total, len(total)),
            WIDTH=total.shape[1],
            TOP_K=routing.top_k,
            **tile,
        )
        return total


@dataclass(frozen=True)
class CudaGrouped(Grouped):
    """Its "matrix" is [experts, outputs, inputs]. Two 4-bit levels to a byte are "pairs"."""

    card: Card

    def pack(self, stack: Tensors) -> Tensors:
        if "weight" in stack:
            return {"matrix": self.place(stack["weight"]).to(self.dtype)}
        if "levels" in stack:
            own = {"matrix" if name == "levels" else name: each for name, each in stack.items()}
        else:
            even, groups = in_even_groups(stack), stack["scales"].shape[1]
            if even is None or (groups > 1 and even[0].shape[2] % (groups * _SMALLEST_STEP)):
                return super().pack(stack)
            levels, own = even
            own |= {"scales": stack["scales"], "zeros": stack["zeros"]}
            is_whole = bits_of(stack) == 8
            own |= (
                {"matrix": levels}
                if is_whole
                else {"pairs": levels[..., ::2] | levels[..., 1::2] << 4}
            )
        return {name: self.place(each) for name, each in own.items()}

    def bind(self, tensors: Tensors) -> GroupedProduct:
        if (matrix := tensors.get("matrix", tensors.get("pairs"))) is None:
            return super().bind(tensors)
        experts, outputs, _ = matrix.shape
        groups = tensors["zeros"].shape[1] if "zeros" in tensors else 1

        def product(x: Tensor, counts: Tensor, dtype: torch.dtype) -> Tensor:
            x, steps = arrange(x, counts, tensors), None
            if matrix.dtype == torch.int8:
                x, steps = round_rows(x, counts, tensors)
            (pairs, inputs), fast = x.shape, self.card.has_matrix_units
            y = x.new_empty(pairs, outputs, dtype=dtype)
            tile_rows = _MANY_ROWS if fast and pairs > _FEW_ROWS * experts else _FEW_ROWS
            is_wide = (fast or "pairs" in tensors) and (
                groups == 1 or inputs // groups % (2 * _SMALLEST_STEP) == 0
            )
            tiles = min(pairs // tile_rows + experts, pairs)
            kernels.multiply[(tiles, triton.cdiv(outputs, 64))](
                *(x, counts, matrix, *map(tensors.get, ("zeros", "scales", "sum_bias")), steps, y),
                EXPERTS=experts,
                PADDED=triton.next_power_of_2(experts),
                INPUTS=inputs,
                OUTPUTS=outputs,
                GROUPS=groups,
                PER_BYTE=inputs // matrix.shape[2],
                IN_FLOAT32=not fast,
                TILE_ROWS=tile_rows,
                TILE_INPUTS=_SMALLEST_STEP * (2 if is_wide else 1),
                TILE_OUTPUTS=64,
            )
            return y

        return product


def _tiling(rows: int, width: int) -> tuple[tuple[int, int], dict[str, int]]:
    """The grid and the tile for a kernel that goes over each element once."""
    columns = min(triton.next_power_of_2(width), 1024)
    grid = (triton.cdiv(rows, _TILE // columns), triton.cdiv(width, columns))
    return grid, {"TILE_ROWS": _TILE // columns, "TILE_COLUMNS": columns}
