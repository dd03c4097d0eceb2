"""Reassembles items from their segments, in the space that the inbox grants them. Pure."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice

from actors.messages import Collected, Delivered, Item, Segment
from actors.transfer.extents import cut
from actors.transfer.protocol import Handle
from actors.transfer.remote.store_calls import HANGING_S, Download, Outcome, Window


@dataclass(eq=False)
class Assembly:
    """One item, for one request, until its last segment is in."""

    id: str
    item: Item
    # The segments that are in the outside store.
    segments: deque[Segment] = field(default_factory=deque)
    # Its pin in the inbox, once it has space.
    handle: Handle | None = None
    # Another request has brought the same embeddings meanwhile.
    needless: bool = False


class Receiver:
    def __init__(
        self,
        allocate: Callable[[Assembly], None],
        tell: Callable[[Collected | Delivered], None],
        unpin: Callable[[Handle, Item | None], None],
        fail: Callable[[str, str, str], None],
    ) -> None:
        """`unpin` takes the item if it is whole, and `fail` an id, a key and a cause."""
        self._allocate, self._tell, self._unpin, self._fail = allocate, tell, unpin, fail
        self._assemblies: dict[tuple[str, str], Assembly] = {}
        # The running call's assembly, its start time, and its number of segments.
        self._running: tuple[Assembly, float, int] | None = None
        self._window = Window()

    def add(self, segment: Segment) -> None:
        key = segment.id, segment.item.key
        if segment.offset == 0:
            self._assemblies[key] = Assembly(segment.id, segment.item)
            self._allocate(self._assemblies[key])
        if (assembly := self._assemblies.get(key)) is not None:  # otherwise its request has failed
            assembly.segments.append(segment)
            self._skip_needless(assembly)

    def granted(self, assembly: Assembly, handle: Handle | None) -> None:
        """With no handle, the item is there already."""
        if self._is_wanted(assembly):
            assembly.handle, assembly.needless = handle, handle is None
            self._skip_needless(assembly)
        elif handle is not None:
            self._unpin(handle, None)

    def refused(self, assembly: Assembly, cause: str) -> None:
        if self._is_wanted(assembly):
            self._fail(assembly.id, assembly.item.key, cause)
            self.drop(assembly.id)

    def drop(self, id: str) -> None:
        for key in [key for key in self._assemblies if key[0] == id]:
            assembly = self._assemblies.pop(key)
            # The memory of a running download must not be reused until the download has ended.
            if assembly.handle and (self._running is None or self._running[0] is not assembly):
                self._unpin(assembly.handle, None)

    def working(self) -> set[str]:
        """The requests that wait for a call with a deadline."""
        return {assembly.id for assembly in self._ready()}

    def next(self, now: float) -> Download | None:
        """The next store call, if any. Each must be followed by `done`."""
        for assembly in self._ready():
            assert assembly.handle is not None
            extents = assembly.handle.extents
            segments = list(islice(assembly.segments, self._window.size))
            self._running = assembly, now, len(segments)
            return Download({s.name: cut(extents, s.offset, s.length) for s in segments})
        return None

    def done(self, failure: Outcome, now: float) -> None:
        assert self._running is not None
        (assembly, began, count), self._running = self._running, None
        self._window.observe(count, now - began, failure)
        if not self._is_wanted(assembly):
            assert assembly.handle is not None
            self._unpin(assembly.handle, None)
        elif failure is None:
            for _ in range(count):
                self._collect(assembly)
        if failure is not None:
            victims = [assembly]
            if now - began > HANGING_S:
                victims += self._ready()
            for victim in victims:
                self.refused(victim, failure)

    def _ready(self) -> list[Assembly]:
        return [each for each in self._assemblies.values() if each.handle and each.segments]

    def _is_wanted(self, assembly: Assembly) -> bool:
        return self._assemblies.get((assembly.id, assembly.item.key)) is assembly

    def _skip_needless(self, assembly: Assembly) -> None:
        while assembly.needless and assembly.segments:
            self._collect(assembly)

    def _collect(self, assembly: Assembly) -> None:
        segment, item = assembly.segments.popleft(), assembly.item
        self._tell(Collected(assembly.id, segment.name))
        if segment.offset + segment.length == item.size:
            del self._assemblies[assembly.id, item.key]
            if assembly.handle is not None:
                self._unpin(assembly.handle, item)
            if item.readers is None:
                self._tell(Delivered(assembly.id))
