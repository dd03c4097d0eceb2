"""Checksums of the weights that a worker holds, taken on their device a slice at a time."""

import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from npu.backends.base import Backend
from npu.backends.cpu.core_sharing import TimeSlice

_KEY = "checksums/"
_SLICE_BYTES = 64 << 20
# What is checked between two waits for a card. On the CPU that is one slice's worth.
_CARD_GROUP_BYTES = 1 << 30
_WIDENED_WORDS = 1 << 20


def checksum(tensor: Tensor) -> Tensor:
    """The sum of a contiguous tensor's words.

    Any one flipped bit changes it, and integers give one result in any order.
    """
    parts = torch.split(_words(tensor), _WIDENED_WORDS)
    return torch.stack([part.sum(dtype=torch.int64) for part in parts]).sum()


def _wrapped_checksum(words: Tensor) -> Tensor:
    """The same modulo 2**32. With no wider copy to make, it runs at the speed of memory."""
    return words.sum(dtype=torch.int32)


def _words(tensor: Tensor) -> Tensor:
    data = tensor.reshape(-1).view(torch.uint8)
    return data if data.numel() % 4 or data.storage_offset() % 4 else data.view(torch.int32)


def choose_bit(size: int, itemsize: int, seed: int | None) -> tuple[int, int]:
    """A byte and a bit to flip. With no seed it is an exponent's highest, which answers show."""
    draw = random.Random(None if seed is None else f"bit {seed}")
    byte, bit = divmod(8 * itemsize - 2 if seed is None else draw.randrange(8 * itemsize), 8)
    return draw.randrange(0, size, itemsize) + byte, bit


class _Slice(NamedTuple):
    name: str
    words: Tensor


class WeightScrubber:
    """Covers all that the back end's store holds. Use it on the model's thread, once loaded."""

    def __init__(self, backend: Backend, guard: AbstractContextManager[None]) -> None:
        self._backend, self._guard = backend, guard
        self._checksum: Callable[[Tensor], Tensor] = checksum
        self._expected: list[list[int]] = []

    def record(self) -> None:
        """Takes the checksums. The store holds them too, so a successor reads no weight for it."""

        def make() -> dict[str, Tensor]:
            return {"sums": torch.cat([self._sums(group) for group in self._groups])}

        if wraps := self._sums_wrap():
            self._checksum = _wrapped_checksum
        layout = [(name, words.dtype, len(words)) for each in self._groups for name, words in each]
        key = _KEY + xxhash.xxh3_64_hexdigest(repr((wraps, layout)).encode())
        sums = self._backend.download(self._backend.store.get(key, make)["sums"])
        self._expected = [each.tolist() for each in sums.split([*map(len, self._groups)])]

    def __len__(self) -> int:
        """The number of groups of slices."""
        return len(self._groups)

    def damaged(self, group: int) -> str | None:
        """The name of a tensor in that group of slices that has changed, if one has."""
        with self._guard:
            sums = self._backend.download(self._sums(self._groups[group])).tolist()
        compared = zip(self._groups[group], sums, self._expected[group], strict=True)
        return next((each.name for each, now, then in compared if now != then), None)

    def time_slice(self, *, is_alone: bool) -> AbstractContextManager[None]:
        """Surrounds some calls of `damaged`. Ranks must run side by side, so they take none."""
        return self._backend.time_slice(TimeSlice.BRIEF) if is_alone else nullcontext()

    def flip_bit(self, seed: int | None) -> str:
        """For fault injection. A file is mapped privately, so it stays as it is."""
        tensors = list(self._tensors())
        [(name, tensor)] = random.Random(seed).choices(tensors, [t.nbytes for _, t in tensors])
        at, bit = choose_bit(tensor.nbytes, tensor.itemsize, seed)
        with self._guard:
            tensor.reshape(-1).view(torch.uint8)[at : at + 1].bitwise_xor_(1 << bit)
        return f"bit {bit} of byte {at} of {name}"

    def _sums_wrap(self) -> bool:
        """A card whose integer sums saturate, or pass through floats, would miss a flipped bit."""
        words = torch.arange(2**30, 2**30 + 4099, dtype=torch.int32, device="cpu")
        on_device = _wrapped_checksum(self._backend.upload(words))
        return (int(self._backend.download(on_device[None])) - int(words.sum())) % 2**32 == 0

    def _sums(self, group: list[_Slice]) -> Tensor:
        self._backend.pace.mark("scrubbing")
        return torch.stack([self._checksum(each.words) for each in group])

    @cached_property
    def _groups(self) -> list[list[_Slice]]:
        most = _CARD_GROUP_BYTES if self._backend.is_asynchronous else _SLICE_BYTES
        groups: list[list[_Slice]] = []
        size = most
        for name, tensor in self._tensors():
            words = _words(tensor)
            for part in torch.split(words, _SLICE_BYTES // words.itemsize):
                if (size := size + part.nbytes) > most:
                    groups.append([])
                    size = part.nbytes
                groups[-1].append(_Slice(name, part))
        return groups

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Each tensor once, although a tied head is held under two keys."""
        seen = set()
        for key, tensors in sorted(self._backend.store, key=lambda entry: entry[0]):
            for name, tensor in () if key.startswith(_KEY) else sorted(tensors.items()):
                place = tensor.data_ptr() or id(tensor), tensor.nbytes
                if tensor.nbytes and place not in seen:
                    seen.add(place)
                    yield f"{key} ({name})", tensor
