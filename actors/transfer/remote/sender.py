"""Cuts items into segments, and keeps those in the outside store within a quota. Pure."""

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from actors.messages import Item, Segment
from actors.transfer.extents import cut
from actors.transfer.protocol import Handle
from actors.transfer.remote.store_calls import (
    HANGING_S,
    MOST_IN_FLIGHT,
    SEGMENT_EXPIRY_S,
    Delete,
    Outcome,
    Upload,
    Verify,
    Window,
)

# A little under a power of two, so that a store's own header does not round it up.
SEGMENT_BYTES = (1 << 20) - 256
_SWEEP_SEGMENTS = 2 * MOST_IN_FLIGHT
SWEEP_RETRY_S = 1.0


@dataclass(eq=False)
class Shipment:
    id: str
    item: Item
    # Its pin in the outbox.
    handle: Handle
    # Embeddings stay cached, so damage to them has to be found at this end too.
    verified: bool
    sent: int = 0


class Sender:
    """Sends items one after another.

    A receiver that has allocated space for an item is therefore sure to get the rest of it: the
    quota that the item's segments free goes to no other item.
    """

    def __init__(
        self,
        prefix: str,
        quota_bytes: int,
        announce: Callable[[Segment], None],
        unpin: Callable[[Handle, bool], None],
        fail: Callable[[str, str, str], None],
    ) -> None:
        """`unpin` takes whether the item is damaged, and `fail` an id, a key and a cause."""
        self.stored_bytes = 0
        self.put_bytes = 0  # since this actor started
        self._names = (f"{prefix}-{number}" for number in itertools.count())
        self._quota_bytes = quota_bytes
        self._segment_bytes = max(1, min(SEGMENT_BYTES, quota_bytes // 2))
        self._announce, self._unpin, self._fail = announce, unpin, fail
        self._queue: deque[Shipment] = deque()
        # Since when each unsent item has been waiting, for space or in the queue.
        self._due: dict[tuple[str, str], float] = {}
        self._uncollected: dict[str, Segment] = {}
        # The length of each segment that is to be deleted, and when it will have expired anyway.
        self._garbage: dict[str, tuple[int, float]] = {}
        self._sweep_at = 0.0
        self._window = Window()
        # The running store call, its start time, and its shipment.
        self._running: tuple[Verify | Upload | Delete, float, Shipment | None] | None = None

    def expect(self, id: str, key: str, now: float) -> None:
        """Announces an item before `add`, as soon as its writer asks for space."""
        self._due[id, key] = now

    def add(self, shipment: Shipment) -> None:
        self._queue.append(shipment)

    def collected(self, name: str, now: float) -> None:
        if (segment := self._uncollected.pop(name, None)) is not None:
            self._garbage[name] = segment.length, now + SEGMENT_EXPIRY_S

    def drop(self, id: str, now: float) -> None:
        for name in [name for name, segment in self._uncollected.items() if segment.id == id]:
            self.collected(name, now)
        self._halt(id)

    def working(self) -> set[str]:
        """The requests that wait for a call with a deadline, or behind other requests' segments."""
        queued = {shipment.id for shipment in self._queue}
        if self._running is not None:
            return queued
        return queued - {segment.id for segment in self._uncollected.values()}

    def next(self, now: float) -> Verify | Upload | Delete | None:
        """The next store call, if any. Each must be followed by `done`."""
        self._forget([name for name, (_, gone_at) in self._garbage.items() if gone_at <= now])
        head = self._queue[0] if self._queue else None
        length = min(self._segment_bytes, head.item.size - head.sent) if head else 0
        store_call: Verify | Upload | Delete
        if now >= self._sweep_at and len(self._garbage) >= (_SWEEP_SEGMENTS if head else 1):
            store_call, head = Delete(list(self._garbage)), None
        elif head is None:
            return None
        elif not head.verified:
            store_call = Verify(head.item.key, head.handle.extents, head.item.checksum)
        elif self.stored_bytes + length <= self._quota_bytes:
            store_call = self._upload(head)
        elif self._garbage:
            store_call = Delete(list(self._garbage))
        else:
            return None
        self._running = store_call, now, head
        return store_call

    def done(self, failure: Outcome, now: float) -> None:
        assert self._running is not None
        (store_call, began, shipment), self._running = self._running, None
        wanted = bool(self._queue) and self._queue[0] is shipment
        match store_call:
            case Delete(names) if failure is None:
                self._forget(names)
            case Delete():
                self._sweep_at = now + SWEEP_RETRY_S
            case Upload(uploads):
                self._window.observe(len(uploads), now - began, failure)
                for name, extents in uploads.items():
                    length = sum(length for _, length in extents)
                    if shipment and wanted and failure is None:
                        segment = Segment(shipment.id, shipment.item, name, shipment.sent, length)
                        self._uncollected[name] = segment
                        shipment.sent += length
                        self._announce(segment)
                    else:  # even a put that failed may have landed
                        self._garbage[name] = length, now + SEGMENT_EXPIRY_S
        if shipment is not None:
            shipment.verified = True
            if not wanted or failure is not None or shipment.sent == shipment.item.size:
                if wanted:
                    self._due.pop((shipment.id, self._queue.popleft().item.key), None)
                self._unpin(shipment.handle, failure is not None and isinstance(store_call, Verify))
        if failure is not None:
            victims = {shipment.id: shipment.item.key} if shipment and wanted else {}
            if now - began > HANGING_S:
                # A sweep may have begun long before the store came back, and before these items
                # came.
                latest = now - (HANGING_S if shipment is None else 0.0)
                victims = dict(due for due, since in self._due.items() if since <= latest) | victims
            for id, key in victims.items():
                self._fail(id, key, failure)
                # The segments stay until the owner has been told, or the reader would blame the
                # store.
                self._halt(id)

    def _upload(self, shipment: Shipment) -> Upload:
        """Its next segments, as many as the window and the quota allow."""
        uploads = {}
        size = shipment.item.size
        for offset in range(shipment.sent, size, self._segment_bytes)[: self._window.size]:
            length = min(self._segment_bytes, size - offset)
            if self.stored_bytes + length > self._quota_bytes:
                break
            uploads[next(self._names)] = cut(shipment.handle.extents, offset, length)
            self.stored_bytes += length
            self.put_bytes += length
        return Upload(uploads)

    def _halt(self, id: str) -> None:
        self._due = {due: since for due, since in self._due.items() if due[0] != id}
        for shipment in [each for each in self._queue if each.id == id]:
            self._queue.remove(shipment)
            if self._running is None or self._running[2] is not shipment:
                self._unpin(shipment.handle, False)

    def _forget(self, names: list[str]) -> None:
        self.stored_bytes -= sum(self._garbage.pop(name)[0] for name in names)
