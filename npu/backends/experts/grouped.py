"""A grouped matmul: rows that are sorted by expert, each times its own expert's matrix."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from npu.backends.experts.stack import levels_of, round_rows
from npu.weights.store import Tensors

_MAX_TILE_ROWS = 256
_WEIGHTS_AT_ONCE = 1 << 25
_EXACT_INPUTS = 1024  # float32 holds the sum of this many products of two int8 values exactly

# Maps (x, counts, dtype) to a new tensor of that dtype. Expert 0 has the first `counts[0]` rows of
# `x`, and so on. Any further rows may hold anything, and so may their results.
GroupedProduct = Callable[[Tensor, Tensor, torch.dtype], Tensor]


@dataclass(frozen=True)
class Grouped:
    """The plain form, for a stack of any kind. A subclass leaves to it what it cannot take.

    The host does not know the counts. So each expert's rows are padded to whole tiles, of which
    there can only be so many, and each tile is multiplied by a copy of its expert's matrix.
    """

    place: Callable[[Tensor], Tensor]
    dtype: torch.dtype

    def pack(self, stack: Tensors) -> Tensors:
        """Lays out a stack from the host, which has no bias."""
        if "weight" in stack:
            return {"weight": self.place(stack["weight"]).to(self.dtype)}
        return {name: self.place(tensor) for name, tensor in stack.items()}

    def bind(self, tensors: Tensors) -> GroupedProduct:
        largest = max(tensors.values(), key=Tensor.numel)[0]
        weights = largest.numel() * (8 if "words" in tensors else 1)
        at_once = max(_WEIGHTS_AT_ONCE // weights, 1)

        def product(x: Tensor, counts: Tensor, dtype: torch.dtype) -> Tensor:
            count, step = len(x), None
            x, step = round_rows(x, counts, tensors) if "levels" in tensors else (x.to(dtype), None)
            experts, rows, places = _tiles(counts, count)
            results = []
            for first in range(0, len(experts), at_once):
                some = slice(first, first + at_once)
                own = {name: each.index_select(0, experts[some]) for name, each in tensors.items()}
                tiles = x.index_select(0, rows[some].flatten()).view(*rows[some].shape, -1)
                results.append(_multiply(tiles, own).flatten(0, 1))
            y = torch.cat(results).index_select(0, places)
            return (y if step is None else y * step[:, None]).to(dtype)

        return product


def _tiles(counts: Tensor, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each tile's expert, each tile's rows, and where among all those each row's result is."""
    size = min(-(-rows // len(counts)), _MAX_TILE_ROWS)
    numbers = torch.arange(max(rows, size), device=counts.device)
    tiles = torch.div(counts + (size - 1), size, rounding_mode="floor")
    row_ends, tile_ends, last = counts.cumsum(0), tiles.cumsum(0), len(counts) - 1
    # How far the padding moves each expert's rows.
    shifts = (tile_ends - tiles) * size - (row_ends - counts)
    tile = numbers[: min(rows // size + len(counts), rows)]
    experts = torch.searchsorted(tile_ends, tile, right=True).clamp_(max=last)
    sources = (tile * size - shifts.index_select(0, experts))[:, None] + numbers[:size]
    owner = torch.searchsorted(row_ends, numbers[:rows], right=True).clamp_(max=last)
    places = numbers[:rows] + shifts.index_select(0, owner)
    return experts, sources.clamp_(max=rows - 1), places.clamp_(max=sources.numel() - 1)


def _multiply(tiles: Tensor, stack: Tensors) -> Tensor:
    """Each of [tiles, rows, inputs] times the matrix at its place in `stack`."""
    if "weight" in stack:
        return tiles @ stack["weight"].to(tiles.dtype).mT
    if "words" in stack:
        group = stack["of_input"].long()[..., None].expand(-1, -1, stack["scales"].shape[2])
        zeros, scales = (stack[name].gather(1, group) for name in ("zeros", "scales"))
        return tiles @ levels_of(stack).mT.float().sub_(zeros).mul_(scales).to(tiles.dtype)
    pieces = (each.split(_EXACT_INPUTS, dim=2) for each in (tiles, stack["levels"]))
    first, *others = ((x.float() @ w.float().mT).int() for x, w in zip(*pieces, strict=True))
    sums: Tensor = sum(others, first)
    if "sum_bias" in stack:
        sums += stack["sum_bias"][:, None]
    return sums * stack["scales"][:, None]
