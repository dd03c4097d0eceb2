"""The host memory in which KV waits between a worker's cache and the store.

A card copies straight to and from it. Its fixed size bounds how far a hand-over runs ahead.
"""

import asyncio
from bisect import insort
from collections.abc import Callable
from functools import partial
from typing import NamedTuple


class Buffer(NamedTuple):
    data: memoryview
    # To be called once, when nothing reads or writes `data` any more.
    release: Callable[[], None] = lambda: None


class Staging:
    def __init__(self, memory: memoryview) -> None:
        self._memory = memory
        # (start, end), sorted. Taking the first gap keeps few pages resident.
        self._taken: list[tuple[int, int]] = []
        self._queue = asyncio.Lock()
        self._released = asyncio.Event()

    async def take(self, size: int) -> Buffer:
        """Waits for space, in order of arrival. Every holder's own waits are bounded."""
        assert size <= self._memory.nbytes
        async with self._queue:
            while (buffer := self.take_if_free(size)) is None:
                self._released.clear()
                await self._released.wait()
            return buffer

    def take_if_free(self, size: int) -> Buffer | None:
        start = 0
        for low, high in (*self._taken, (self._memory.nbytes, 0)):
            if start + size <= low:
                insort(self._taken, place := (start, start + size))
                return Buffer(self._memory[start : start + size], partial(self._release, place))
            start = high
        return None

    def _release(self, place: tuple[int, int]) -> None:
        self._taken.remove(place)
        self._released.set()
