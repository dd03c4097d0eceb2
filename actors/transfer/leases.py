"""Tracks who holds which space in the store.

Pure: messages and the time come in, replies go out.
"""

import itertools
from bisect import insort
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from actors.messages import Failed, Lease, Leased, RequestStatus, Wait
from actors.transfer.extents import ExtentPool, Extents
from actors.transfer.protocol import (
    Done,
    FromStore,
    Get,
    Granted,
    Handle,
    Has,
    Put,
    Refused,
    Seal,
    StoreCall,
    Unpin,
)
from supervisor.ipc.messages import Identity

# Only a backstop: a lease ends with its request, or with its owner's death.
EXPIRY_S = 60.0

_LEASE_ENDED = "the request's lease has ended"


@dataclass(eq=False)
class _Item:
    key: str
    size: int
    pool: ExtentPool
    extents: Extents
    generation: int
    leases: set[str] = field(default_factory=set)
    pins: Counter[Identity] = field(default_factory=Counter)
    checksum: int | None = None  # set once it is written
    readers: int = 1  # for KV, the readers that have yet to take it


@dataclass(eq=False)
class _Lease:
    asked: Lease
    owner: Identity
    renewed_at: float
    granted: bool = False
    items: set[_Item] = field(default_factory=set)
    # Readers that wait for a chunk of its KV to be sealed.
    gets: list[tuple[Identity, Get]] = field(default_factory=list)
    calls: int = 0


class LeaseTable:
    """Embeddings and KV have separate pools, so that neither can block the other."""

    def __init__(
        self,
        incarnation: int,
        embedding_bytes: int,
        kv_bytes: int,
        reply: Callable[[Identity, FromStore | Leased | Failed], None],
        start: int = 0,
    ) -> None:
        self._incarnation = incarnation
        self._embeddings = ExtentPool(start, embedding_bytes)
        self._kv = ExtentPool(start + embedding_bytes, kv_bytes)
        self._reply = reply
        self._generations = itertools.count()
        self._items: dict[str, _Item] = {}
        # Embeddings that nobody holds, least recently used first.
        self._cache: OrderedDict[str, _Item] = OrderedDict()
        self._cached_bytes = 0
        self._leases: dict[str, _Lease] = {}
        # Both in order of arrival.
        self._waiting_leases: list[_Lease] = []
        self._waiting_puts: list[tuple[Identity, Put]] = []
        self.counters = Counter(embedding_queries=0, embedding_hits=0, expired_leases=0)

    def __contains__(self, id: str) -> bool:
        return id in self._leases

    def lease(self, owner: Identity, asked: Lease, now: float) -> None:
        if (size := max(asked.window, sum(asked.embeddings.values()))) > self._embeddings.size:
            cause = _too_large("the request's image embeddings", size, self._embeddings)
            self._reply(owner, Failed(asked.id, "transfer_failed", cause))
            return
        lease = self._leases.setdefault(asked.id, _Lease(asked, owner, now))
        lease.asked = asked
        self._let_go(lease, [item for item in lease.items if item.pool is self._embeddings])
        if asked.embeddings:
            # A window's next batch goes first, since the requests that wait may wait for its end.
            insort(self._waiting_leases, lease, key=lambda it: (not it.granted, it.asked.arrival))
            self._settle()
        else:
            self._grant(lease)

    def release(self, id: str) -> None:
        self._release([self._leases[id]] if id in self._leases else [])

    def renew(self, ids: Iterable[str], now: float) -> None:
        for id in self._leases.keys() & ids:
            self._leases[id].renewed_at = now

    def expire(self, now: float) -> None:
        expired = [lease for lease in self._leases.values() if now - lease.renewed_at > EXPIRY_S]
        for lease in expired:
            cause = f"its lease in the store was not renewed for {EXPIRY_S:g} s"
            self._reply(lease.owner, Failed(lease.asked.id, "transfer_failed", cause))
        self.counters["expired_leases"] += len(expired)
        self._release(expired)

    def down(self, who: Identity) -> None:
        """Ends a dead actor's leases. Its pins stay, since a frozen writer may wake up."""
        self._waiting_puts = [entry for entry in self._waiting_puts if entry[0] != who]
        for lease in self._leases.values():
            lease.gets = [entry for entry in lease.gets if entry[0] != who]
        self._release([lease for lease in self._leases.values() if lease.owner == who])

    def reaped(self, who: Identity) -> None:
        for item in [item for item in self._items.values() if who in item.pins]:
            del item.pins[who]
            self._tidy(item)
        self._settle()

    def clear_cache(self) -> None:
        """Frees the embeddings that no request holds."""
        for key in list(self._cache):
            self._free(self._uncache(key))

    def call(self, caller: Identity, call: StoreCall) -> None:
        match call:
            case Has(key=key):
                written = key in self._items and self._items[key].checksum is not None
                self._reply(caller, Done(call.call) if written else Refused(call.call, "absent"))
            case Put():
                insort(self._waiting_puts, (caller, call), key=self._arrival)
            case Get():
                self._get(caller, call)
            case Unpin():
                self._reply(caller, self._unpin(caller, call))
            case Seal(handle=handle):
                self._reply(caller, self._unpin(caller, call))
                for id in self._items[handle.key].leases if handle.key in self._items else ():
                    self._retry_gets(self._leases[id])
        self._settle()

    def statuses(self) -> list[RequestStatus]:
        putting = {put.lease for _, put in self._waiting_puts}
        # Space that is held only by the pins of an unkillable process is not coming back.
        held = {item.pool for item in self._items.values() if item.leases}

        def wait(lease: _Lease) -> Wait:
            if not lease.granted:
                return Wait.STORE_SPACE if self._embeddings in held else Wait.PEER
            # A lease that has chunks in the store waits for its own reader.
            has_chunks = any(item.pool is self._kv for item in lease.items)
            needs_space = lease.asked.id in putting and not has_chunks and self._kv in held
            return Wait.STORE_SPACE if needs_space else Wait.PEER

        return [
            RequestStatus(
                id, lease.asked.arrival, wait(lease), lease.calls, False, bool(lease.items)
            )
            for id, lease in self._leases.items()
        ]

    def statistics(self) -> dict[str, int]:
        capacity = self._embeddings.size + self._kv.size
        used = capacity - self._embeddings.free_bytes - self._kv.free_bytes
        gets = sum(len(lease.gets) for lease in self._leases.values())
        return {
            "capacity_bytes": capacity,
            "leased_bytes": used - self._cached_bytes,
            "cached_bytes": self._cached_bytes,
            "leases": len(self._leases),
            "waiting": len(self._waiting_leases) + len(self._waiting_puts) + gets,
        }

    def _arrival(self, entry: tuple[Identity, Put]) -> int:
        lease = self._leases.get(entry[1].lease or "")
        return lease.asked.arrival if lease else -1

    def _release(self, leases: list[_Lease]) -> None:
        for lease in leases:
            del self._leases[lease.asked.id]
            if lease in self._waiting_leases:
                self._waiting_leases.remove(lease)
            self._let_go(lease, list(lease.items))
            self._retry_gets(lease)
        self._settle()

    def _settle(self) -> None:
        """Grants all the space that can be granted now, and none ahead of an earlier request."""
        while self._waiting_leases and self._fits(self._waiting_leases[0]):
            self._grant(self._waiting_leases.pop(0))
        waiting, self._waiting_puts = self._waiting_puts, []
        kv_queue_is_clear = True
        for caller, put in waiting:
            reply: FromStore | None
            if put.lease is None:
                reply = self._put_embeddings(caller, put)
            elif (lease := self._leases.get(put.lease)) is None:
                reply = Refused(put.call, _LEASE_ENDED)
            else:
                reply = self._put_kv(caller, put, lease) if kv_queue_is_clear else None
                kv_queue_is_clear = reply is not None
            if reply is None:
                self._waiting_puts.append((caller, put))
            else:
                self._reply(caller, reply)

    def _fits(self, lease: _Lease) -> bool:
        # The embeddings that the lease finds cached can no longer be evicted for the rest of it.
        needed = sum(
            size
            for key, size in lease.asked.embeddings.items()
            if key not in self._items or key in self._cache
        )
        is_free = needed <= self._embeddings.free_bytes + self._cached_bytes
        return is_free and (lease.granted or self._leaves_windows_whole(lease))

    def _leaves_windows_whole(self, new: _Lease) -> bool:
        """A window counts in full, since other requests may keep the items that it lets go."""
        asked = [each.asked for each in self._leases.values() if each.granted or each is new]
        if not (windows := sum(each.window for each in asked)):
            return True
        kept = dict(item for each in asked if not each.window for item in each.embeddings.items())
        return windows + sum(kept.values()) <= self._embeddings.size

    def _grant(self, lease: _Lease) -> None:
        wanted = lease.asked.embeddings
        for key in wanted:
            if key in self._cache:
                self._uncache(key)
        for key, size in wanted.items():
            if key not in self._items:
                while self._embeddings.free_bytes < size:
                    self._free(self._uncache(next(iter(self._cache))))
                self._allocate(key, size, self._embeddings)
            self._hold(lease, self._items[key])
        lease.granted = True
        missing = [key for key in wanted if self._items[key].checksum is None]
        self.counters["embedding_queries"] += len(wanted)
        self.counters["embedding_hits"] += len(wanted) - len(missing)
        self._reply(lease.owner, Leased(lease.asked.id, missing))

    def _put_embeddings(self, caller: Identity, put: Put) -> FromStore | None:
        item = self._items.get(put.key)
        if item is not None and item.checksum is not None:
            return Done(put.call)
        if item is None or not item.leases:
            return Refused(put.call, "no request holds room for these embeddings")
        if item.size != put.size:
            return Refused(put.call, f"{put.size} bytes were made, but {item.size} were leased")
        return None if item.pins else self._pin(caller, put.call, item)

    def _put_kv(self, caller: Identity, put: Put, lease: _Lease) -> FromStore | None:
        if put.size > self._kv.size:
            return Refused(put.call, _too_large("a chunk of KV", put.size, self._kv))
        if put.key in self._items:
            return Refused(put.call, "the chunk is there already")
        if put.size > self._kv.free_bytes:
            return None
        lease.calls += 1
        item = self._allocate(put.key, put.size, self._kv)
        item.readers = put.readers
        self._hold(lease, item)
        return self._pin(caller, put.call, item)

    def _get(self, caller: Identity, get: Get) -> None:
        lease, item = self._leases.get(get.lease), self._items.get(get.key)
        if lease is None:
            self._reply(caller, Refused(get.call, _LEASE_ENDED))
        elif item is not None and item in lease.items and item.checksum is not None:
            lease.calls += 1
            self._reply(caller, self._pin(caller, get.call, item))
        elif get.key in lease.asked.embeddings:
            self._reply(caller, Refused(get.call, "another reader found the embeddings damaged"))
        else:
            lease.gets.append((caller, get))

    def _retry_gets(self, lease: _Lease) -> None:
        waiting, lease.gets = lease.gets, []
        for caller, get in waiting:
            self._get(caller, get)

    def _pin(self, caller: Identity, call: int, item: _Item) -> Granted:
        item.pins[caller] += 1
        handle = Handle(item.key, self._incarnation, item.generation, item.extents, item.checksum)
        return Granted(call, handle)

    def _unpin(self, caller: Identity, call: Seal | Unpin) -> FromStore:
        handle, item = call.handle, self._items.get(call.handle.key)
        if (
            item is None
            or (handle.incarnation, handle.generation) != (self._incarnation, item.generation)
            or caller not in item.pins
        ):
            return Refused(call.call, "the handle is stale")
        item.pins -= Counter([caller])
        if isinstance(call, Seal):
            item.checksum = call.checksum
        elif item.pool is self._kv:
            item.readers -= 1
            while item.leases and not item.readers:
                self._leases[item.leases.pop()].items.remove(item)
        elif call.damaged:
            item.checksum = None  # the next lease has it encoded again
        self._tidy(item)
        return Done(call.call)

    def _allocate(self, key: str, size: int, pool: ExtentPool) -> _Item:
        self._items[key] = _Item(key, size, pool, pool.take(size), next(self._generations))
        return self._items[key]

    def _hold(self, lease: _Lease, item: _Item) -> None:
        lease.items.add(item)
        item.leases.add(lease.asked.id)

    def _let_go(self, lease: _Lease, items: list[_Item]) -> None:
        for item in items:
            lease.items.remove(item)
            item.leases.remove(lease.asked.id)
            self._tidy(item)

    def _tidy(self, item: _Item) -> None:
        if item.leases or item.pins:
            return
        if item.pool is self._embeddings and item.checksum is not None:
            self._cache[item.key] = item
            self._cached_bytes += item.size
        else:
            self._free(item)

    def _uncache(self, key: str) -> _Item:
        self._cached_bytes -= self._cache[key].size
        return self._cache.pop(key)

    def _free(self, item: _Item) -> None:
        del self._items[item.key]
        item.pool.give_back(item.extents)


def _too_large(what: str, size: int, pool: ExtentPool) -> str:
    return (
        f"{what} cannot be stored: {size} bytes are needed and the store's room for them is "
        f"{pool.size}; raise transfer.capacity_mb"
    )
