"""The paged KV cache in an accelerator's memory. It is exported in the same format as the CPU's."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from npu.backends.accelerator import Accelerator
from npu.platform.errors import DeviceFault
from npu.runner.paging import blocks_holding


class DeviceCache:
    """`layers[i]` is [2, blocks, block_size, kv_heads, page_width].

    `spare` more blocks follow those that sequences may use.
    """

    def __init__(
        self,
        backend: Accelerator,
        layers: int,
        blocks: int,
        kv_heads: int,
        head_dim: int,
        spare: int = 0,
    ) -> None:
        self._backend, self._blocks, self._head_dim = backend, blocks, head_dim
        shape = (layers, 2, blocks + spare, backend.block_size, kv_heads)
        pages = backend.empty(*shape, backend.page_width(head_dim)).zero_()
        self.layers = pages.unbind()
        # Indexing any other dimension, or a strided view, can make a device copy the whole cache.
        self._rows = pages.flatten(0, -2)

    def blocks_for(self, blocks: Sequence[int], start: int, end: int) -> Sequence[int]:
        return blocks_holding(blocks, start, end, self._backend.block_size, self._blocks)

    def read(self, blocks: Sequence[int], start: int, end: int, heads: slice) -> memoryview:
        rows = self._rows.index_select(0, self._index(blocks, start, end, heads))
        host = self._backend.download(rows[:, : self._head_dim].contiguous())
        return host.view(torch.uint8).numpy().reshape(-1).data

    def write(
        self, blocks: Sequence[int], start: int, end: int, data: memoryview, heads: slice
    ) -> None:
        """Returns once `data` is no longer needed. Later steps see what it wrote."""
        index = self._index(blocks, start, end, heads)
        shape = (len(index), self._head_dim * self._rows.itemsize)
        host = torch.from_numpy(np.frombuffer(data, np.uint8).reshape(shape))
        rows = self._backend.upload(host.view(self._rows.dtype))
        if padding := self._rows.shape[1] - self._head_dim:
            rows = functional.pad(rows, (0, padding))
        self._rows.index_copy_(0, index, rows)
        self._backend.pace.mark("KV copy")

    def try_moving(self) -> None:
        """Overwrites the last block, whose addresses are the likeliest to overflow 32 bits."""
        _, _, size, kv_heads, _ = self.layers[0].shape
        values = torch.arange(len(self.layers) * 2 * size * kv_heads * self._head_dim) % 251
        sent = values.to(self._rows.dtype).view(torch.uint8).numpy()
        place = ([self._blocks - 1], 0, size)
        self.write(*place, sent.data, slice(None))
        if not np.array_equal(self.read(*place, slice(None)), sent):
            raise DeviceFault(f"KV that was written to {self._backend.device} reads back changed")

    def _index(self, blocks: Sequence[int], start: int, end: int, heads: slice) -> Tensor:
        """Of `_rows`, in the order of the wire: [heads, layers, 2, tokens]."""
        self.blocks_for(blocks, start, end)
        _, total, size, kv_heads, _ = self.layers[0].shape
        block, offset = np.divmod(np.arange(start, end), size)
        slots = np.asarray(blocks, np.int64)[block] * size + offset
        halves = np.arange(2 * len(self.layers))[:, None] * (total * size)
        index = np.arange(kv_heads)[heads, None, None] + (halves + slots) * kv_heads
        return self._backend.upload(torch.from_numpy(index.reshape(-1)))
