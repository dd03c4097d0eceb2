"""Puts items together from their parcels, in the room that the inbox grants them. Pure."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from actors.messages import Collected, Delivered, Handle, Item, Parcel
from actors.transfer.errands import HANGING_S, Download, Outcome
from actors.transfer.extents import cut


@dataclass(eq=False)
class Arrival:
    id: str
    item: Item
    # Those that are in the store.
    parcels: deque[Parcel] = field(default_factory=deque)
    # Its pin in the inbox, once it has room.
    handle: Handle | None = None
    # Another request has brought the same embeddings meanwhile.
    needless: bool = False


class Receiver:
    def __init__(
        self,
        ask_room: Callable[[Arrival], None],
        tell: Callable[[Collected | Delivered], None],
        unpin: Callable[[Handle, Item | None], None],
        fail: Callable[[str, str, str], None],
    ) -> None:
        """`unpin` takes the item if it is whole, and `fail` an id, a key and a cause."""
        self._ask_room, self._tell, self._unpin, self._fail = ask_room, tell, unpin, fail
        self._arrivals: dict[tuple[str, str], Arrival] = {}
        # For whom the errand is, and when it began.
        self._running: tuple[Arrival, float] | None = None

    def add(self, parcel: Parcel) -> None:
        key = parcel.id, parcel.item.key
        if parcel.offset == 0:
            self._arrivals[key] = Arrival(parcel.id, parcel.item)
            self._ask_room(self._arrivals[key])
        if (arrival := self._arrivals.get(key)) is not None:  # or else its request has failed
            arrival.parcels.append(parcel)
            self._skip_needless(arrival)

    def granted(self, arrival: Arrival, handle: Handle | None) -> None:
        """With no handle, the item is there already."""
        if self._is_wanted(arrival):
            arrival.handle, arrival.needless = handle, handle is None
            self._skip_needless(arrival)
        elif handle is not None:
            self._unpin(handle, None)

    def refused(self, arrival: Arrival, cause: str) -> None:
        if self._is_wanted(arrival):
            self._fail(arrival.id, arrival.item.key, cause)
            self.drop(arrival.id)

    def drop(self, id: str) -> None:
        for key in [key for key in self._arrivals if key[0] == id]:
            arrival = self._arrivals.pop(key)
            # The room of a running download must not be reused until it has ended.
            if arrival.handle and (self._running is None or self._running[0] is not arrival):
                self._unpin(arrival.handle, None)

    def working(self) -> set[str]:
        """The requests that wait for a call with a deadline."""
        return {arrival.id for arrival in self._ready()}

    def next(self, now: float) -> Download | None:
        """Each errand is followed by `done`."""
        for arrival in self._ready():
            assert arrival.handle is not None
            self._running, parcel = (arrival, now), arrival.parcels[0]
            return Download(parcel.name, cut(arrival.handle.extents, parcel.offset, parcel.length))
        return None

    def done(self, failure: Outcome, now: float) -> None:
        assert self._running is not None
        (arrival, began), self._running = self._running, None
        if not self._is_wanted(arrival):
            assert arrival.handle is not None
            self._unpin(arrival.handle, None)
        elif failure is None:
            self._collect(arrival)
        if failure is not None:
            victims = [arrival]
            if now - began > HANGING_S:
                victims += self._ready()
            for victim in victims:
                self.refused(victim, failure)

    def _ready(self) -> list[Arrival]:
        return [each for each in self._arrivals.values() if each.handle and each.parcels]

    def _is_wanted(self, arrival: Arrival) -> bool:
        return self._arrivals.get((arrival.id, arrival.item.key)) is arrival

    def _skip_needless(self, arrival: Arrival) -> None:
        while arrival.needless and arrival.parcels:
            self._collect(arrival)

    def _collect(self, arrival: Arrival) -> None:
        parcel, item = arrival.parcels.popleft(), arrival.item
        self._tell(Collected(arrival.id, parcel.name))
        if parcel.offset + parcel.length == item.size:
            del self._arrivals[arrival.id, item.key]
            if arrival.handle is not None:
                self._unpin(arrival.handle, item)
            if item.readers is None:
                self._tell(Delivered(arrival.id))
