"""The paged KV cache. The CPU and the cards lay it out differently, but export the same bytes."""

import math
import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from npu.config.spec import BLOCK_SIZE
from npu.platform.errors import DeviceFault
from npu.runner.progress import Pace

_MOST_ELEMENTS = (1 << 31) - 1


# Gives a named tensor of a pool. It holds zeros, or what a predecessor left there.
Allocate = Callable[[str, Sequence[int], torch.dtype, torch.device], Tensor]


def new_zeros(name: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """An `Allocate` for this process alone. On the host it takes no memory until it is touched."""
    if device.type == "cpu":
        untouched = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE)
        return torch.frombuffer(untouched, dtype=dtype).view(tuple(shape))
    tensor = torch.empty(tuple(shape), dtype=dtype, device=device)
    for group in in_groups(tensor):
        group.zero_()
    return tensor


def in_groups(layers: Tensor) -> tuple[Tensor, ...]:
    """Cuts the first dimension, so that no operator is given 2**31 elements or more."""
    return torch.split(layers, max(_MOST_ELEMENTS // layers[0].numel(), 1))


class CacheShape(NamedTuple):
    layers: int
    blocks: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    # Blocks after those that sequences may use, for the rows that pad a graph.
    spare_blocks: int = 0


class KVCache(ABC):
    """KV is exported as flat [heads, layers, 2, tokens, head_dim]."""

    # One tensor for each layer, in the layout that the back end's attention reads.
    layers: tuple[Tensor, ...]
    # The same memory as tensors of [parts, blocks, values], for the blocks' checksums.
    by_block: Sequence[Tensor]

    def __init__(self, shape: CacheShape, block_size: int) -> None:
        self.shape, self.block_size = shape, block_size

    @abstractmethod
    def new_staging(self, size: int) -> memoryview:
        """Host memory that `read` and `write` use with no further copy. It is asked for once."""

    @abstractmethod
    def read(
        self, blocks: Sequence[int], start: int, end: int, heads: slice, into: memoryview | None
    ) -> memoryview:
        """A copy of tokens [start, end) of the sequence that has this block table.

        `into` is a part of the staging memory, or None for new memory.
        """

    @abstractmethod
    def write(
        self, blocks: Sequence[int], start: int, end: int, data: memoryview, heads: slice
    ) -> None:
        """Writes KV for later steps. Staged `data` stays in use until `mark_writes` says not."""

    def staged(self, data: memoryview) -> Tensor:
        """A part of the staging memory as bytes that the device copies to and from directly."""
        return torch.frombuffer(data, dtype=torch.uint8)

    def mark_writes(self) -> Callable[[], bool]:
        """Returns a function that says, without waiting, whether the writes so far are done."""
        return lambda: True

    def blocks_for(self, blocks: Sequence[int], start: int, end: int) -> Sequence[int]:
        """The part of a block table that holds tokens [start, end); ValueError if it cannot."""
        size, count = self.block_size, self.shape.blocks
        if not 0 <= start <= end <= len(blocks) * size:
            raise ValueError(f"tokens [{start}, {end}) do not fit in {len(blocks)} blocks")
        used = blocks[start // size : -(-end // size)]
        if used and not 0 <= min(used) <= max(used) < count:
            raise ValueError(f"a block id is outside the cache of {count} blocks")
        return used

    def check_round_trip(self) -> None:
        """Overwrites the last block, whose addresses are the likeliest to overflow 32 bits."""
        layers, blocks, kv_heads, head_dim, dtype, _ = self.shape
        values = torch.arange(layers * 2 * self.block_size * kv_heads * head_dim) % 251
        sent = values.to(dtype).view(torch.uint8).numpy()
        place = ([blocks - 1], 0, self.block_size)
        self.write(*place, sent.data, slice(None))
        if not np.array_equal(self.read(*place, slice(None), None), sent):
            raise DeviceFault(f"KV that was written to {self.layers[0].device} reads back changed")


class HostKVCache(KVCache):
    """`layers[i]` is [blocks, kv_heads, 2, BLOCK_SIZE, head_dim]. Untouched until first used."""

    def __init__(self, shape: CacheShape, allocate: Allocate = new_zeros) -> None:
        super().__init__(shape, BLOCK_SIZE)
        layers, blocks, kv_heads, head_dim, dtype, spare = shape
        size = (layers, blocks + spare, kv_heads, 2, BLOCK_SIZE, head_dim)
        pages = allocate("kv", size, dtype, torch.device("cpu"))
        self.layers, self.by_block = pages.unbind(), [pages.flatten(2)]
        # [blocks, kv_heads, layers, 2, BLOCK_SIZE, bytes]: each block in the exported order.
        self._bytes = pages.view(torch.uint8).numpy().transpose(1, 2, 0, 3, 4, 5)

    def new_staging(self, size: int) -> memoryview:
        return np.empty(size, np.uint8).data

    def read(
        self, blocks: Sequence[int], start: int, end: int, heads: slice, into: memoryview | None
    ) -> memoryview:
        pieces = list(self._pieces(blocks, start, end, heads))
        data = np.ndarray(self._wire_shape(end - start, heads), np.uint8, into)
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


class Device(Protocol):
    """What the cache needs of an accelerator's back end."""

    block_size: int
    device: torch.device
    dtype: torch.dtype
    runtime: Any

    @property
    def pace(self) -> Pace: ...
    def page_width(self, head_dim: int) -> int: ...
    def upload(self, tensor: Tensor) -> Tensor: ...
    def download(self, tensor: Tensor) -> Tensor: ...


class DeviceKVCache(KVCache):
    """`layers[i]` is [2, blocks, block_size, kv_heads, page_width].

    KV is copied a group of layers at a time, so that no operator indexes 2**31 elements or more
    unless one layer has that many.
    """

    def __init__(self, shape: CacheShape, device: Device, allocate: Allocate = new_zeros) -> None:
        super().__init__(shape, device.block_size)
        self._device, width = device, device.page_width(shape.head_dim)
        layer = (2, shape.blocks + shape.spare_blocks, self.block_size, shape.kv_heads, width)
        pages = allocate("kv", (shape.layers, *layer), device.dtype, device.device)
        self.layers, self._groups = pages.unbind(), in_groups(pages)
        self.by_block = [group.flatten(3).flatten(0, 1) for group in self._groups]
        self._staging = torch.empty(0, dtype=torch.uint8)
        # For each size of group, the row of slot 0: [kv_heads, layers * 2, 1].
        rows = torch.arange(shape.kv_heads)[:, None, None]
        half = layer[1] * self.block_size * shape.kv_heads
        self._first_rows = {
            size: device.upload(rows + torch.arange(2 * size)[:, None] * half)
            for size in {len(group) for group in self._groups}
        }

    def new_staging(self, size: int) -> memoryview:
        is_card = self._device.device.type != "cpu"
        self._staging = torch.empty(size, dtype=torch.uint8, pin_memory=is_card)
        return self._staging.numpy().data

    def read(
        self, blocks: Sequence[int], start: int, end: int, heads: slice, into: memoryview | None
    ) -> memoryview:
        parts = [
            rows.index_select(0, index.flatten()).view(len(index), -1, rows.shape[1])
            for rows, index in self._rows(blocks, start, end, heads)
        ]
        joined = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        kv = joined[..., : self.shape.head_dim].contiguous()
        if into is None:
            return self._device.download(kv).view(torch.uint8).numpy().reshape(-1).data
        staged = self._staged(into)
        assert staged is not None
        staged.view(kv.dtype).view(kv.shape).copy_(kv, non_blocking=True)
        self._device.pace.finish("KV copy")
        return into

    def write(
        self, blocks: Sequence[int], start: int, end: int, data: memoryview, heads: slice
    ) -> None:
        layers, _, kv_heads, head_dim, dtype, _ = self.shape
        groups, first = self._rows(blocks, start, end, heads), 0
        shape = (len(range(kv_heads)[heads]), layers * 2 * (end - start), head_dim * dtype.itemsize)
        host = torch.from_numpy(np.frombuffer(data, np.uint8).reshape(shape)).view(dtype)
        if (staged := self._staged(data)) is None:
            new = self._device.upload(host)
        else:
            new = staged.view(dtype).view(host.shape).to(self._device.device, non_blocking=True)
        if padding := self.layers[0].shape[-1] - head_dim:
            new = functional.pad(new, (0, padding))
        for rows, index in groups:
            own = new[:, first : (first := first + index.shape[1])]
            rows.index_copy_(0, index.flatten(), own.flatten(0, 1))

    def mark_writes(self) -> Callable[[], bool]:
        (event := self._device.runtime.Event()).record()
        return lambda: bool(event.query())

    def staged(self, data: memoryview) -> Tensor:
        staged = self._staged(data)
        assert staged is not None
        return staged

    def _staged(self, data: memoryview) -> Tensor | None:
        """The same memory as a view of the pinned tensor, if it lies in the staging memory."""
        offset = np.frombuffer(data, np.uint8).ctypes.data - self._staging.data_ptr()
        is_staged = 0 <= offset < len(self._staging)
        return self._staging[offset : offset + data.nbytes] if is_staged else None

    def _rows(
        self, blocks: Sequence[int], start: int, end: int, heads: slice
    ) -> list[tuple[Tensor, Tensor]]:
        """Each group as rows of one head, and an index of them: [heads, layers * 2 * tokens].

        Indexing any other dimension, or a strided view, can make a device copy the whole cache.
        """
        self.blocks_for(blocks, start, end)
        block, offset = np.divmod(np.arange(start, end), self.block_size)
        slots = np.asarray(blocks, np.int64)[block] * self.block_size + offset
        steps = self._device.upload(torch.from_numpy(slots * self.shape.kv_heads))
        indexes = {
            size: (rows[heads] + steps).flatten(1) for size, rows in self._first_rows.items()
        }
        return [(group.flatten(0, -2), indexes[len(group)]) for group in self._groups]
