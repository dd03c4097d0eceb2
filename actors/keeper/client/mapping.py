"""Maps a memfd so that a successor's mapping is as quick for a large model as for a small one.

With 4 KB pages, mapping a gigabyte and unmapping it at the end each take about 0.1 s. With huge
pages they take no time. Most hosts have those turned off for shared memory, but Linux 6.1 and later
make them on request.
"""

import ctypes
import mmap
import os

import torch
from torch import Tensor

from actors.keeper.host_regions import HUGE_PAGE, in_huge_pages

_PROT_NONE, _MAP_FIXED, _MAP_NORESERVE, _MADV_COLLAPSE = 0, 0x10, 0x4000, 25
_FAILED = ctypes.c_void_p(-1).value
_RANGE = (ctypes.c_void_p, ctypes.c_size_t)

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (*_RANGE, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_libc.madvise.argtypes = (*_RANGE, ctypes.c_int)


def map_bytes(fd: int, size: int, *, shared: bool) -> Tensor:
    """Maps for the rest of the process's life. Unless `shared`, no other process sees a write.

    Python's mmap cannot choose an address, and huge pages need an aligned one.
    """
    length = in_huge_pages(size)
    space = _mmap(0, length + HUGE_PAGE, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
    flags = _MAP_FIXED | _MAP_NORESERVE | (mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE)
    address = _mmap(in_huge_pages(space), length, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd)
    return torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)


def use_huge_pages(start: int, end: int) -> None:
    """Asks for huge pages around these addresses of a shared mapping. The kernel may decline."""
    start, end = start // HUGE_PAGE * HUGE_PAGE, in_huge_pages(end)
    for address in range(start, end, HUGE_PAGE):
        ctypes.string_at(address, 1)  # the kernel passes over a range that has no page at all
    _libc.madvise(start, end - start, _MADV_COLLAPSE)


def drop_page_tables(memory: Tensor) -> None:
    """For a shared mapping that is not needed again. Its contents stay in the memfd."""
    _libc.madvise(memory.data_ptr(), in_huge_pages(len(memory)), mmap.MADV_DONTNEED)


def _mmap(address: int, length: int, protection: int, flags: int, fd: int) -> int:
    mapped: int = _libc.mmap(address, length, protection, flags, fd, 0)
    if mapped == _FAILED:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return mapped
