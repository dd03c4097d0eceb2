"""Makes the memory that the budget counts as free really go back to the kernel."""

import ctypes

_M_MMAP_THRESHOLD = -3
_OWN_MAPPING_FROM_BYTES = 2**20


def map_large_blocks_separately() -> None:
    """By default glibc raises this threshold to 32 MB, and keeps freed bodies in its heaps."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _OWN_MAPPING_FROM_BYTES)
