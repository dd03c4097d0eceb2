"""One weight file, from which any block of a tensor can be read without touching the rest."""

import math
import mmap
import os
import weakref
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from npu.config.spec import ModelError
from npu.weights.header import read_header
from npu.weights.watch import OpenFile, Watch

DTYPES = {
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
}
# Files are read in pieces of this size, which bounds scratch memory and the time between ticks.
_PIECE_BYTES = 4 << 20
# Fewer bytes than this, between the rows of a block, cost less to read than a call for each row.
_GAP_BYTES = 16 << 10


def page_in(data: Tensor, tick: Callable[[], None]) -> None:
    """Reads mapped bytes from disk now, so that no request has to wait for them."""
    for piece in torch.split(data, _PIECE_BYTES):
        piece.numpy()[:: mmap.PAGESIZE].max()
        tick()


class TensorFile:
    """Raises ModelError for a file that is unreadable, malformed or cut short."""

    def __init__(self, file: OpenFile, watch: Watch) -> None:
        self._path, self._fd = file.path, file.fd
        self.entries = read_header(file.path, file.fd)
        try:
            # Private, because torch wants memory that it could write to. Nothing does.
            self._map = mmap.mmap(file.fd, 0, access=mmap.ACCESS_COPY)
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {file.path}: {error}") from None
        watch.add(file, self._map)
        self.file = file

    def read(
        self, name: str, rows: range, columns: range, dtype: torch.dtype, tick: Callable[[], None]
    ) -> Tensor:
        """A block of the tensor, taken as a matrix of its first dimension by all the others.

        Whole rows in their stored dtype are a view of the file: processes share it, and a restart
        finds it in the page cache. Any other block is a copy, made without mapping the file, so
        that what lies between its rows never counts as this process's memory.
        """
        entry = self.entries[name]
        stored = DTYPES[entry.kind]
        stride = math.prod(entry.shape[1:]) * stored.itemsize
        width = len(columns) * stored.itemsize
        first = entry.data_offsets[0]
        first += rows.start * stride + columns.start * stored.itemsize

        if width == stride and dtype == stored and first % stored.itemsize == 0:
            data = self._view(first, len(rows) * width)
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

    def _view(self, first: int, size: int) -> Tensor:
        """Mapped bytes. Once a back end has packed them, they leave this process's memory."""
        data = np.frombuffer(self._map, np.uint8, size, first)
        before = first % mmap.PAGESIZE
        weakref.finalize(data, self._map.madvise, mmap.MADV_DONTNEED, first - before, size + before)
        return torch.from_numpy(data)

    def _fill(self, buffer: memoryview, offset: int) -> None:
        try:
            if os.preadv(self._fd, [buffer], offset) < len(buffer):
                raise ModelError(f"cannot read {self._path}: it has shrunk since it was opened")
        except OSError as error:
            raise ModelError(f"cannot read {self._path}: {error}") from None
