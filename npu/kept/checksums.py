"""Checksums of the blocks of a cache. They lie in the pool beside the blocks, on the same device.

A stored checksum includes a tag, which names what the block should hold. So a block that was
reused never passes for what it held before, whichever of the two was written last.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
import xxhash
from torch import Tensor

from npu.backends.base import Backend
from npu.kept.memory import Memory
from npu.platform.errors import DeviceFault

# A checksum and a tag each have so many bits at most, so their sum fits an int64.
_BITS = 61
# A card copies so many bytes of blocks at a time, and widens the copy to twice that.
_PASS_BYTES = 64 << 20
_ROW_VALUES = 1024
_LARGEST_FACTOR = 1 << 14


class BlockChecksums:
    """Each of `groups` is contiguous [layers, blocks, values], and holds a part of every block."""

    def __init__(
        self, name: str, groups: Sequence[Tensor], backend: Backend, memory: Memory
    ) -> None:
        self._backend = backend
        shape = (groups[0].shape[1],)
        self._stored = memory.allocate(f"{name} checksums", shape, torch.int64, backend.device)
        kind = _CardSums if backend.is_asynchronous else _HostSums
        self._sums = kind(groups, backend, memory)
        # The blocks for whose checksums there was no memory. They are never called damaged.
        self._skipped: set[int] = set()

    def commit(self, blocks: Mapping[int, int]) -> None:
        """Records what the blocks hold once the work launched so far is done. It does not wait."""
        self._skipped.update(blocks)
        index, tagged = self._tagged(blocks)
        self._stored.index_copy_(0, index, tagged)
        self._skipped.difference_update(blocks)

    def damaged(self, blocks: Mapping[int, int]) -> list[int]:
        """Those of the blocks that are not as they were committed with these tags. It waits."""
        index, tagged = self._tagged(blocks)
        errors = self._backend.download(tagged - self._stored.index_select(0, index)).tolist()
        wrong = (block for block, error in zip(blocks, errors, strict=True) if error)
        return [block for block in wrong if block not in self._skipped]

    def check_itself(self, block: int) -> None:
        """Runs every operator once. Raises DeviceFault if a checksum does not repeat."""
        self.commit({block: 1})
        if self.damaged({block: 1}) or not self.damaged({block: 2}):
            raise DeviceFault(f"the checksums of KV blocks are wrong on {self._backend.device}")

    def _tagged(self, tagged: Mapping[int, int]) -> tuple[Tensor, Tensor]:
        blocks, tags = list(tagged), list(tagged.values())
        if not 0 <= min(blocks) <= max(blocks) < len(self._stored):
            raise ValueError(f"a block id is outside the cache of {len(self._stored)} blocks")
        index, on_device = self._backend.upload(torch.tensor([blocks, tags], dtype=torch.int64))
        return index, self._sums(blocks, index).add_(on_device)


class _HostSums:
    """XXH3, which reads the blocks in place at the speed of memory."""

    def __init__(self, groups: Sequence[Tensor], backend: Backend, memory: Memory) -> None:
        self._layers = [layer for group in groups for layer in group]
        self._bytes = [layer.view(torch.uint8).numpy() for layer in self._layers]
        self._pace, self._memory, self._in_use = backend.pace, memory, 0

    def __call__(self, blocks: Sequence[int], index: Tensor) -> Tensor:
        if max(blocks) >= self._in_use:  # a pool hands out its lowest blocks first
            self._in_use = max(blocks) + 1
            for layer in self._layers:
                self._memory.mark_in_use(layer[: self._in_use])
        return torch.tensor([self._checksum(block) for block in blocks], dtype=torch.int64)

    def _checksum(self, block: int) -> int:
        checksum = xxhash.xxh3_64()
        for layer in self._bytes:
            checksum.update(layer[block].data)
        self._pace.tick("KV checksums")
        return checksum.intdigest() >> (64 - _BITS)


class _CardSums:
    """Weighted sums of each row and each column of a block's 16-bit words.

    No sum can overflow, so the result does not depend on how a card orders or wraps its integers.
    Any flipped bit changes it.
    """

    def __init__(self, groups: Sequence[Tensor], backend: Backend, memory: Memory) -> None:
        self._groups, self._backend = groups, backend
        layers, blocks, values = groups[0].shape
        words = values * groups[0].element_size() // 2
        self._width = math.gcd(words, _ROW_VALUES)
        self._first_rows = backend.upload(torch.arange(layers) * blocks)
        self._blocks_at_once = max(_PASS_BYTES // (2 * layers * words), 1)
        random, per_layer = np.random.default_rng(0), words // self._width + self._width
        sizes = ((len(group), per_layer) for group in groups)
        factors = (random.integers(1, _LARGEST_FACTOR, size) for size in sizes)
        self._factors = [backend.upload(torch.from_numpy(each)) for each in factors]

    def __call__(self, blocks: Sequence[int], index: Tensor) -> Tensor:
        parts = list(self._passes(index))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _passes(self, index: Tensor) -> Iterator[Tensor]:
        for start in range(0, len(index), self._blocks_at_once):
            if start:
                self._backend.pace.mark("KV checksums")
            rows = index[start : start + self._blocks_at_once, None] + self._first_rows
            first, *others = (
                self._sum(group, rows[:, : len(group)], factors)
                for group, factors in zip(self._groups, self._factors, strict=True)
            )
            yield sum(others, first)

    def _sum(self, group: Tensor, rows: Tensor, factors: Tensor) -> Tensor:
        """Indexing any dimension but the first can make a device copy the whole cache."""
        copied = group.flatten(0, 1).index_select(0, rows.flatten())
        words = copied.view(torch.int16).view(*rows.shape, -1, self._width).to(torch.int32)
        sums = torch.cat([words.sum(axis, dtype=torch.int32) for axis in (3, 2)], dim=2)
        return sums.long().mul_(factors).sum((1, 2))
