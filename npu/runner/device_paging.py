"""A step's tables on an accelerator, in the forms that fused attention takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from npu.runner.paging import Paging

Upload = Callable[[Tensor], Tensor]
# A sequence's tokens [start, end), and its blocks as far as they hold tokens [0, end).
Span = tuple[int, int, Sequence[int]]


@dataclass(slots=True, kw_only=True)
class _Whole(Paging):
    head_dim: int

    def select(self, rows: slice | Tensor) -> Self:
        if not isinstance(rows, slice) or rows != slice(0, len(self.rows)):
            raise ValueError("an accelerator attends to all of a step's rows at once")
        return self


@dataclass(slots=True, kw_only=True)
class Batch(_Whole):
    """Causal sequences in the cache. Its tensors are int32, contiguous and on the device."""

    # On the host, for each sequence: its rows in this step, and its keys, with theirs.
    query_lengths: list[int]
    kv_lengths: list[int]
    # [rows]: block * block_size + offset of each row's KV. No two are the same.
    slots: Tensor
    # [sequences, blocks], padded with 0. `tables` is this, flat.
    block_table: Tensor
    # [sequences + 1]
    query_starts: Tensor
    # All of the tensors above are views of this, so that one copy fills them.
    packed: Tensor

    @classmethod
    def of(
        cls,
        spans: Sequence[Span],
        block_size: int,
        head_dim: int,
        upload: Upload,
        width: int | None = None,
    ) -> Self:
        """`width` is that of the block table, by default the longest sequence's."""
        width = width or max(len(blocks) for _, _, blocks in spans)
        parts = _tables(spans, block_size, width)
        packed, (rows, slots, table, starts) = _pack(parts, upload)
        return cls(
            rows=rows,
            tables=table.view(-1),
            head_dim=head_dim,
            query_lengths=[end - start for start, end, _ in spans],
            kv_lengths=[end for _, end, _ in spans],
            slots=slots,
            block_table=table,
            query_starts=starts,
            packed=packed,
        )

    def refill(self, other: "Batch") -> None:
        """Takes on the values of a batch of the same shape, at the addresses that a graph knows."""
        self.packed.copy_(other.packed)
        self.query_lengths, self.kv_lengths = other.query_lengths, other.kv_lengths


@dataclass(slots=True, kw_only=True)
class Segments(_Whole):
    """Sequences without a cache, whose every token sees all of its own. `rows` has no columns."""

    lengths: list[int]
    # int32 [segments + 1], on the device.
    starts: Tensor

    @classmethod
    def of(cls, lengths: Sequence[int], head_dim: int, upload: Upload) -> Self:
        starts = upload(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32))
        rows = torch.empty(sum(lengths), 0)
        return cls(rows, rows, head_dim=head_dim, lengths=list(lengths), starts=starts)


def _tables(spans: Sequence[Span], block_size: int, width: int) -> list[NDArray[np.int64]]:
    table = np.zeros((len(spans), width), np.int64)
    for row, (_, _, blocks) in zip(table, spans, strict=True):
        row[: len(blocks)] = blocks
    firsts, ends = np.array([span[:2] for span in spans]).T
    starts = np.concatenate([[0], (ends - firsts).cumsum()])
    sequence = np.repeat(np.arange(len(spans)), ends - firsts)
    position = np.arange(starts[-1]) + (firsts - starts[:-1])[sequence]
    slots = table[sequence, position // block_size] * block_size + position % block_size
    return [np.stack([position, position + 1, sequence * width], 1), slots, table, starts]


def _pack(parts: list[NDArray[np.int64]], upload: Upload) -> tuple[Tensor, list[Tensor]]:
    # Each part begins at a multiple of 512 bytes, as an allocation would.
    offsets = [0, *accumulate(-(-part.size // 128) * 128 for part in parts)]
    host = np.zeros(offsets.pop(), np.int32)
    for part, offset in zip(parts, offsets, strict=True):
        host[offset : offset + part.size] = part.reshape(-1)
    packed = upload(torch.from_numpy(host))
    places = zip(parts, offsets, strict=True)
    return packed, [packed[at : at + part.size].view(part.shape) for part, at in places]
