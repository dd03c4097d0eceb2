"""Allocates space in one part of the arena."""

from bisect import bisect_left

Extents = tuple[tuple[int, int], ...]


def cut(extents: Extents, start: int, size: int) -> Extents:
    """Where the bytes [start, start + size) of an item lie."""
    found = []
    for offset, length in extents:
        low, high = max(start, 0), min(start + size, length)
        if low < high:
            found.append((offset + low, high - low))
        start -= length
    return tuple(found)


class ExtentPool:
    """An allocator without fragmentation: an item may lie in several extents."""

    def __init__(self, start: int, size: int) -> None:
        self.size = size
        self.free_bytes = size
        # (offset, length), sorted. Taking from the front keeps few pages resident.
        self._free = [(start, size)] if size else []

    def take(self, size: int) -> Extents:
        assert size <= self.free_bytes
        self.free_bytes -= size
        taken = []
        while size:
            offset, length = self._free.pop(0)
            if length > size:
                self._free.insert(0, (offset + size, length - size))
                length = size
            taken.append((offset, length))
            size -= length
        return tuple(taken)

    def give_back(self, extents: Extents) -> None:
        free = self._free
        for offset, length in extents:
            self.free_bytes += length
            index = bisect_left(free, (offset, 0))
            if index < len(free) and free[index][0] == offset + length:
                length += free.pop(index)[1]
            if index and sum(free[index - 1]) == offset:
                index -= 1
                offset, before = free.pop(index)
                length += before
            free.insert(index, (offset, length))
