"""Makes the memory that the budget counts as free really go back to the kernel."""

import asyncio
import ctypes
import gc

_M_MMAP_THRESHOLD = -3
_OWN_MAPPING_FROM_BYTES = 2**17
# A failed request's handler has returned within this time.
_UNWIND_S = 0.005


def map_large_blocks_separately() -> None:
    """Fixes glibc's mmap threshold, which would rise to 32 MB and keep freed bodies in heaps."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _OWN_MAPPING_FROM_BYTES)


class GarbageCollection:
    """Runs Python's collector by bytes, where Python itself runs it by the number of objects.

    An error's traceback leaves the request's frames, and so its images, in reference cycles.
    """

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._bytes = 0

    def request_failed(self, size: int) -> None:
        was_due = self._bytes >= self._most_bytes
        self._bytes += size
        if self._bytes >= self._most_bytes and not was_due:
            asyncio.get_running_loop().call_later(_UNWIND_S, self._collect)

    def _collect(self) -> None:
        self._bytes = 0
        gc.collect()
