"""The shared memory that tensors cross, and the checksum that guards them."""

import mmap
import os

import xxhash

from actors.messages import Handle
from supervisor import link


class Arena:
    """A memfd: it needs no room in /dev/shm, and it ends with the last process that maps it."""

    def __init__(self, fd: int) -> None:
        self._memory = memoryview(mmap.mmap(fd, 0))

    def write(self, handle: Handle, data: memoryview) -> int:
        """Returns the checksum."""
        done = 0
        for offset, length in handle.extents:
            self._memory[offset : offset + length] = data[done : done + length]
            done += length
        return _checksum(handle, data)

    def read(self, handle: Handle) -> memoryview | None:
        """None if it does not verify. The copy is what is checked, since the arena may change."""
        pieces = (self._memory[offset : offset + length] for offset, length in handle.extents)
        data = memoryview(bytearray().join(pieces))
        return data if _checksum(handle, data) == handle.checksum else None

    def damage(self, handle: Handle) -> None:
        offset, length = handle.extents[0]
        self._memory[offset + length // 2] ^= 1


def _checksum(handle: Handle, data: memoryview) -> int:
    """Covers the item's identity too, so that another item's sound bytes do not pass."""
    identity = f"{handle.key}/{handle.incarnation}/{handle.generation}"
    return xxhash.xxh3_64_intdigest(data, xxhash.xxh3_64_intdigest(identity.encode()))


def arena_address(mailbox: str) -> str:
    """asyncio's transports cannot carry a descriptor, so the arena has a socket of its own."""
    return f"{mailbox}-arena"


async def fetch(mailbox: str) -> Arena:
    """Raises ConnectionError if the transfer actor has died."""
    fd = await link.fetch_fd(arena_address(mailbox))
    try:
        return Arena(fd)
    finally:
        os.close(fd)
