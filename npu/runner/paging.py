"""The paged KV cache, and the tables that say where a step's rows stand in it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from npu.batch import Chunk
from npu.config.spec import BLOCK_SIZE

# A query that has its keys to itself waits on memory, so its operations take this much longer.
_LONE_QUERY_COST = 8


def blocks_holding(
    blocks: Sequence[int], start: int, end: int, block_size: int, cache_blocks: int
) -> Sequence[int]:
    """The part of a block table that holds tokens [start, end); ValueError if it cannot."""
    if not 0 <= start <= end <= len(blocks) * block_size:
        raise ValueError(f"tokens [{start}, {end}) do not fit in {len(blocks)} blocks")
    used = blocks[start // block_size : -(-end // block_size)]
    if used and not 0 <= min(used) <= max(used) < cache_blocks:
        raise ValueError(f"a block id is outside the cache of {cache_blocks} blocks")
    return used


class KVCache:
    """`layers[i]` is [blocks, kv_heads, 2, BLOCK_SIZE, head_dim]. Untouched until first used."""

    def __init__(
        self, layers: int, blocks: int, kv_heads: int, head_dim: int, dtype: torch.dtype
    ) -> None:
        pages = torch.empty(layers, blocks, kv_heads, 2, BLOCK_SIZE, head_dim, dtype=dtype)
        self.layers = pages.unbind()
        self._blocks = blocks
        # [blocks, kv_heads, layers, 2, BLOCK_SIZE, bytes]: each block in the order of the wire.
        self._bytes = pages.view(torch.uint8).numpy().transpose(1, 2, 0, 3, 4, 5)

    def blocks_for(self, blocks: Sequence[int], start: int, end: int) -> Sequence[int]:
        return blocks_holding(blocks, start, end, BLOCK_SIZE, self._blocks)

    def read(self, blocks: Sequence[int], start: int, end: int, heads: slice) -> memoryview:
        pieces = list(self._pieces(blocks, start, end, heads))
        data = np.empty(self._wire_shape(end - start, heads), np.uint8)
        for page, tokens in pieces:
            data[..., tokens, :] = page
        return data.reshape(-1).data

    def write(
        self, blocks: Sequence[int], start: int, end: int, data: memoryview, heads: slice
    ) -> None:
        pieces = list(self._pieces(blocks, start, end, heads))
        source = np.frombuffer(data, np.uint8).reshape(self._wire_shape(end - start, heads))
        for page, tokens in pieces:
            page[...] = source[..., tokens, :]

    def _wire_shape(self, tokens: int, heads: slice) -> tuple[int, ...]:
        return (*self._bytes[:, heads].shape[1:4], tokens, self._bytes.shape[5])

    def _pieces(
        self, blocks: Sequence[int], start: int, end: int, heads: slice
    ) -> Iterator[tuple[NDArray[np.uint8], slice]]:
        """Each block's share of the range, and that share's place in it."""
        for i, block in enumerate(self.blocks_for(blocks, start, end), start // BLOCK_SIZE):
            base = i * BLOCK_SIZE
            low, high = max(start, base), min(end, base + BLOCK_SIZE)
            page = self._bytes[block, heads, ..., low - base : high - base, :]
            yield page, slice(low - start, high - start)


@dataclass(slots=True)
class Paging:
    """Rows with the same table belong to one sequence, and are adjacent."""

    # int32 [rows, 3]: the row's position, how many keys it sees, where its block table starts.
    rows: Tensor
    # int32: all the block tables, end to end.
    tables: Tensor
    # An upper bound on the work of one row's attention, in keys.
    cost: int = 1

    @classmethod
    def empty(cls, rows: int, table_entries: int) -> "Paging":
        return cls(
            torch.empty(rows, 3, dtype=torch.int32), torch.empty(table_entries, dtype=torch.int32)
        )

    @classmethod
    def bidirectional(cls, *lengths: int) -> "Paging":
        """Sequences in the cache's first blocks, whose every token sees all of its sequence."""
        tokens = np.array(lengths)
        blocks = -(-tokens // BLOCK_SIZE)
        of_sequence = np.stack([tokens - tokens.cumsum(), tokens, blocks.cumsum() - blocks], 1)
        rows = np.repeat(of_sequence.astype(np.int32), tokens, axis=0)
        rows[:, 0] += np.arange(len(rows), dtype=np.int32)
        tables = torch.arange(int(blocks.sum()), dtype=torch.int32)
        return cls(torch.from_numpy(rows), tables, max(lengths))

    def load_causal(self, chunks: Sequence[Chunk], cache: KVCache) -> None:
        """Fills the tables in place, so that a recorded step can be replayed over them."""
        rows: list[int] = []
        tables: list[int] = []
        self.cost = 1
        for chunk in chunks:
            end = chunk.end
            if not 0 <= chunk.start < end:
                raise ValueError(f"a chunk cannot cover tokens [{chunk.start}, {end})")
            for position in range(chunk.start, end):
                rows += (position, position + 1, len(tables))
            tables += cache.blocks_for(chunk.blocks, 0, end)
            self.cost = max(self.cost, end * max(_LONE_QUERY_COST // len(chunk.tokens), 1))
        self.rows.numpy().reshape(-1)[:] = rows
        self.tables.numpy()[: len(tables)] = tables

    def select(self, rows: slice | Tensor) -> "Paging":
        return Paging(self.rows[rows], self.tables, self.cost)
