"""One safetensors file, from which any block of a tensor can be had without touching the rest."""

import math
import mmap
import os
import weakref
from collections.abc import Callable
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from npu.config.spec import ModelError

_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "I32": torch.int32}
_LONGEST_HEADER_BYTES = 100_000_000  # the format's own limit
# Reading goes in pieces of this size, which bounds both its scratch memory and its silences.
_PIECE_BYTES = 4 << 20
# Fewer bytes than this, between the rows of a block, cost less to read than a call for each row.
_GAP_BYTES = 16 << 10


class Entry(msgspec.Struct, frozen=True):
    kind: str = msgspec.field(name="dtype")
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]

    @property
    def dtype(self) -> torch.dtype | None:
        """None for a type that no model of ours has."""
        return _DTYPES.get(self.kind)


def page_in(data: Tensor, tick: Callable[[], None]) -> None:
    """Has the disk read mapped bytes now, and not in a request."""
    for piece in torch.split(data, _PIECE_BYTES):
        piece.numpy()[:: mmap.PAGESIZE].max()
        tick()


class TensorFile:
    """Raises ModelError for a file that is unreadable, malformed or cut short."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._fd = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._fd)
            # Private, because torch wants memory that it could write to. Nothing does.
            self._map = mmap.mmap(self._fd, 0, access=mmap.ACCESS_COPY)
            self._start = 8 + int.from_bytes(self._map[:8], "little")
            self.entries = self._read_header()
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {path}: {error}") from None

    def read(
        self, name: str, rows: range, columns: range, dtype: torch.dtype, tick: Callable[[], None]
    ) -> Tensor:
        """A block of the tensor, taken as a matrix of its first dimension by all the others.

        Whole rows in their stored dtype are a view of the file: processes share it, and a restart
        finds it in the page cache. Any other block is a copy, made without mapping the file, so
        that what lies between its rows never counts as this process's memory.
        """
        entry = self.entries[name]
        stored = _DTYPES[entry.kind]
        stride = math.prod(entry.shape[1:]) * stored.itemsize
        width = len(columns) * stored.itemsize
        first = self._start + entry.data_offsets[0]
        first += rows.start * stride + columns.start * stored.itemsize

        if width == stride and dtype == stored and first % stored.itemsize == 0:
            data = torch.frombuffer(
                self._map, dtype=torch.uint8, count=len(rows) * width, offset=first
            )
            page_in(data, tick)
            return data.view(dtype).view(len(rows), len(columns))

        block = torch.empty(len(rows), len(columns), dtype=dtype)
        pitch = stride if stride - width < _GAP_BYTES else width
        step = max(_PIECE_BYTES // pitch, 1)
        scratch = torch.empty(min(step, len(rows)), pitch, dtype=torch.uint8)
        for start in range(0, len(rows), step):
            piece = scratch[: len(rows) - start]
            # Without the last row's gap, which may lie beyond the end of the file.
            span = piece.nbytes - pitch + width
            runs = piece.view(1, -1)[:, :span] if pitch == stride else piece
            for i, run in enumerate(runs.numpy()):
                self._fill(run.data, first + (start + i) * stride)
            block[start : start + step] = piece.view(stored)[:, : len(columns)]
            tick()
        return block

    def _fill(self, buffer: memoryview, offset: int) -> None:
        try:
            if os.preadv(self._fd, [buffer], offset) < len(buffer):
                raise ModelError(f"cannot read {self._path}: it has shrunk since it was opened")
        except OSError as error:
            raise ModelError(f"cannot read {self._path}: {error}") from None

    def _read_header(self) -> dict[str, Entry]:
        if self._start > min(len(self._map), _LONGEST_HEADER_BYTES):
            raise ValueError("it does not begin with a safetensors header")
        header = msgspec.json.decode(self._map[8 : self._start], type=dict[str, object])
        header.pop("__metadata__", None)
        entries = msgspec.convert(header, dict[str, Entry])
        for name, entry in entries.items():
            begin, end = entry.data_offsets
            if not 0 <= begin <= end <= len(self._map) - self._start:
                raise ValueError(f"it ends before {name} does; was its download cut short?")
            if entry.dtype and end - begin != math.prod(entry.shape) * entry.dtype.itemsize:
                raise ValueError(f"{end - begin} bytes do not suit the shape of {name}")
        return entries
