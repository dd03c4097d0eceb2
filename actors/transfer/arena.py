"""The shared memory that tensors cross, and the checksum that guards them."""

import mmap
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

import xxhash

from actors.transfer.extents import Extents
from supervisor.ipc import link

if TYPE_CHECKING:  # a store client starts sooner without the messages
    from actors.transfer.protocol import Handle


class Arena:
    """A memfd: it needs no space in /dev/shm, and it ends with the last process that maps it."""

    def __init__(self, fd: int) -> None:
        self._memory = memoryview(mmap.mmap(fd, 0))

    def pieces(self, extents: Extents) -> list[memoryview]:
        return [self._memory[offset : offset + length] for offset, length in extents]

    def fill(self, extents: Extents, data: memoryview) -> None:
        done = 0
        for piece in self.pieces(extents):
            piece[:] = data[done : done + piece.nbytes]
            done += piece.nbytes

    def damage(self, handle: "Handle") -> None:
        offset, length = handle.extents[0]
        self._memory[offset + length // 2] ^= 1


def content_checksum(key: str, pieces: Iterable[memoryview]) -> int:
    """A checksum that covers the key too, so that another item's valid bytes do not pass."""
    checksum = xxhash.xxh3_64(seed=xxhash.xxh3_64_intdigest(key.encode()))
    for piece in pieces:
        checksum.update(piece)
    return checksum.intdigest()


def bind(checksum: int, handle: "Handle") -> int:
    """Ties a content checksum to one allocation in the arena. Applying it again undoes that."""
    return checksum ^ xxhash.xxh3_64_intdigest(f"{handle.incarnation}/{handle.generation}".encode())


def arena_address(mailbox: str) -> str:
    """The arena's own socket, which it needs since asyncio cannot carry a descriptor."""
    return f"{mailbox}-arena"


async def fetch(mailbox: str) -> Arena:
    """Raises ConnectionError if the transfer actor has died."""
    fd = await link.fetch_fd(arena_address(mailbox))
    try:
        return Arena(fd)
    finally:
        os.close(fd)
