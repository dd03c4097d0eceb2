"""Regions of the host's memory: memfds, which the keeper holds and never maps."""

import asyncio
import os
from collections.abc import Callable, Coroutine
from typing import Any

from actors.keeper.protocol import Region
from supervisor.ipc.link import hand_out, listen
from supervisor.ipc.memfd import memfd_create

HUGE_PAGE = 2 << 20


class HostRegions:
    def __init__(self, spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]) -> None:
        self._spawn = spawn
        self._servers: dict[str, asyncio.Task[None]] = {}
        self._fds: dict[str, int] = {}

    @property
    def touched_bytes(self) -> int:
        return sum(512 * os.fstat(fd).st_blocks for fd in self._fds.values())

    def allocate(self, size: int) -> Region:
        """Zeros, which take no memory until they are touched."""
        os.ftruncate(fd := memfd_create("vigil-kept"), in_huge_pages(size))
        listener, address = listen()
        self._fds[address] = fd
        server = self._servers[address] = self._spawn(hand_out(listener, fd))
        server.add_done_callback(lambda _: listener.close())
        # Freeing gigabytes takes the kernel a while.
        loop = asyncio.get_running_loop()
        server.add_done_callback(lambda _: loop.run_in_executor(None, os.close, fd))
        return Region(size, address)

    def free(self, region: Region) -> None:
        del self._fds[region.address]
        self._servers.pop(region.address).cancel()


def in_huge_pages(size: int) -> int:
    return -(-size // HUGE_PAGE) * HUGE_PAGE
