"""A worker's copies to and from the arena. They run on a thread, and never hold the GIL."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from actors.transfer.arena import Arena, bind, content_checksum
from actors.transfer.protocol import Handle

Bytes = NDArray[np.uint8]


def copy_in(arena: Arena, handle: Handle, data: memoryview) -> int:
    """Copies `data` into the arena, and returns the checksum."""
    for shared, own in _pairs(arena, handle, data):
        np.copyto(shared, own)
    return _checksum(handle, data)


def copy_out(arena: Arena, handle: Handle, into: memoryview) -> bool:
    """Returns whether the checksum matches. The copy is checked, since the arena may change."""
    for shared, own in _pairs(arena, handle, into):
        np.copyto(own, shared)
    return _checksum(handle, into) == handle.checksum


def _pairs(arena: Arena, handle: Handle, data: memoryview) -> Iterator[tuple[Bytes, Bytes]]:
    own, done = np.frombuffer(data, np.uint8), 0
    for piece in arena.pieces(handle.extents):
        yield np.frombuffer(piece, np.uint8), own[done : (done := done + piece.nbytes)]


def _checksum(handle: Handle, data: memoryview) -> int:
    return bind(content_checksum(handle.key, [data]), handle)
