"""The shared memory that tensors cross, and the checksum that guards them."""

import mmap
import os
import socket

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


async def hand_out(listener: socket.socket, fd: int) -> None:
    while True:
        with await link.accept(listener) as sock:
            try:
                socket.send_fds(sock, [b"arena"], [fd])
            except ConnectionError:
                continue  # the caller has died, and that is reported by its own Down


async def fetch(mailbox: str) -> Arena:
    """Raises ConnectionError if the transfer actor has died."""
    with link.dial(arena_address(mailbox)) as sock:
        _, fds = await link.receive_fds(sock, 1)
    if not fds:
        raise ConnectionResetError("the arena was not handed over")
    try:
        return Arena(fds[0])
    finally:
        os.close(fds[0])
