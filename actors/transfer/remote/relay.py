"""A transfer actor's state when tensors cross an outside store. Pure, like the lease table.

worker -> outbox -> Sender -> the store -> Receiver -> inbox -> worker

The two boxes are lease tables over separate memory. So what waits to leave a host never keeps out
what is arriving, and hosts that send to each other cannot deadlock.
"""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from functools import partial

from msgspec.structs import replace

from actors.args import TransferArgs
from actors.messages import (
    Collected,
    Delivered,
    Failed,
    Item,
    Lease,
    Leased,
    RequestStatus,
    Route,
    Routed,
    Segment,
    Ship,
    Wait,
)
from actors.transfer.arena import bind
from actors.transfer.leases import LeaseTable
from actors.transfer.protocol import (
    Done,
    FromStore,
    Get,
    Granted,
    Handle,
    Put,
    Refused,
    Seal,
    StoreCall,
    Unpin,
)
from actors.transfer.remote.receiver import Assembly, Receiver
from actors.transfer.remote.sender import Sender, Shipment
from actors.transfer.remote.store_calls import Outcome
from supervisor.ipc.messages import Identity

Outgoing = FromStore | Leased | Failed | Routed | Segment | Collected | Delivered


class StoreRelay:
    def __init__(
        self,
        who: Identity,
        args: TransferArgs,
        prefix: str,
        reply: Callable[[Identity, Outgoing], None],
        now: Callable[[], float],
    ) -> None:
        """`prefix` begins this actor's keys in the store, and is unique to it."""
        self._who, self._reply, self._now = who, reply, now
        self._store = f"the {args.conf.backend} store at {args.conf.address}"
        embeddings, kv = args.embedding_bytes // 2, args.kv_bytes // 2
        rest = args.embedding_bytes - embeddings, args.kv_bytes - kv
        self._outbox = LeaseTable(who.incarnation, embeddings, kv, self._route)
        self._inbox = LeaseTable(who.incarnation, *rest, self._route, start=embeddings + kv)
        # Half of the capacity is left for what the store itself adds to the data.
        quota_bytes = max(1, (embeddings + kv) // args.peers)
        put_failed, get_failed = (
            partial(self._fail, "put", "into"),
            partial(self._fail, "get", "from"),
        )
        self.sender = Sender(prefix, quota_bytes, self._tell, self._unpin_sent, put_failed)
        self.receiver = Receiver(self._allocate, self._tell, self._unpin_received, get_failed)
        self._owners: dict[str, Identity] = {}
        # By request: the transfer actors that get its KV (True) and its embeddings (False), and
        # the one that has sent each of its uncollected segments here.
        self._sinks: defaultdict[str, dict[bool, Identity]] = defaultdict(dict)
        self._sources: defaultdict[str, dict[str, Identity]] = defaultdict(dict)
        self._to_itself: deque[Segment | Collected] = deque()
        self._segments_moved: Counter[str] = Counter()
        # The relay's own calls on the boxes, whose answers are handled after the box has finished.
        self._numbers = itertools.count()
        self._calls: dict[int, Callable[[FromStore], None]] = {}
        self._answers: deque[FromStore] = deque()

    @property
    def counters(self) -> dict[str, int]:
        store = {"stored_bytes": self.sender.stored_bytes, "put_bytes": self.sender.put_bytes}
        return {**self._outbox.counters, **store}

    def lease(self, owner: Identity, asked: Lease, now: float) -> None:
        self._owners[asked.id] = owner
        (self._inbox if asked.inbound else self._outbox).lease(owner, asked, now)
        self._settle()

    def call(self, caller: Identity, call: StoreCall) -> None:
        match call:
            case Get() | Unpin():
                self._inbox.call(caller, call)
            case Put(key=key, lease=str(id), readers=readers) if id in self._outbox:
                self._outbox.call(caller, replace(call, readers=1))
                self._ship(id, key, readers)
            case _:
                self._outbox.call(caller, call)
        self._settle()

    def hear(self, sender: Identity, message: Route | Ship | Segment | Collected) -> None:
        self._hear(sender, message)
        self._settle()

    def done(self, side: Sender | Receiver, failure: Outcome) -> None:
        side.done(failure, self._now())
        self._settle()

    def release(self, id: str) -> None:
        self._outbox.release(id)
        self._inbox.release(id)
        self._drop([id])

    def renew(self, ids: Iterable[str], now: float) -> None:
        self._outbox.renew(ids, now)
        self._inbox.renew(ids, now)

    def expire(self, now: float) -> None:
        self._outbox.expire(now)
        self._inbox.expire(now)
        self._drop([id for id in self._owners if not (id in self._outbox or id in self._inbox)])

    def down(self, who: Identity) -> None:
        self._outbox.down(who)
        self._inbox.down(who)
        self._drop([id for id, owner in self._owners.items() if owner == who])

    def reaped(self, who: Identity) -> None:
        self._outbox.reaped(who)
        self._inbox.reaped(who)
        self._settle()

    def clear_cache(self) -> None:
        self._outbox.clear_cache()
        self._inbox.clear_cache()

    def statuses(self) -> list[RequestStatus]:
        working = self.sender.working() | self.receiver.working()
        merged: dict[str, RequestStatus] = {}
        for each in (*self._outbox.statuses(), *self._inbox.statuses()):
            id, moved = each.id, self._segments_moved[each.id]
            other = merged.get(id) or RequestStatus(
                id, each.arrival, Wait.PEER, moved, id in working
            )
            merged[id] = replace(
                other,
                wait=other.wait if each.wait is Wait.PEER else each.wait,
                progress=other.progress + each.progress,
                holds_memory=other.holds_memory or each.holds_memory,
            )
        return list(merged.values())

    def statistics(self) -> dict[str, int]:
        sent, received = self._outbox.statistics(), self._inbox.statistics()
        return {name: sent[name] + received[name] for name in sent} | {"leases": len(self._owners)}

    def _hear(self, sender: Identity, message: Route | Ship | Segment | Collected) -> None:
        if message.id not in self._owners:
            return  # its lease has ended, and its owner knows
        match message:
            case Route(id, sink, for_kv):
                self._sinks[id][for_kv] = sink
                self._reply(sender, Routed(id))
            case Ship(id, digests):
                for digest in digests:
                    self._ship(id, digest, None)
            case Segment(id, name=name):
                self._sources[id][name] = sender
                self.receiver.add(message)
            case Collected(name=name):
                self.sender.collected(name, self._now())

    def _drop(self, ids: list[str]) -> None:
        for id in ids:
            self._owners.pop(id, None)
            self._sinks.pop(id, None)
            self._sources.pop(id, None)
            del self._segments_moved[id]
            self.sender.drop(id, self._now())
            self.receiver.drop(id)
        self._settle()

    def _ship(self, id: str, key: str, readers: int | None) -> None:
        """Sends the item as soon as it is written."""

        def written(answer: FromStore) -> None:
            if isinstance(answer, Refused):
                if id in self._outbox:
                    self._fail("put", "into", id, key, answer.cause)
                return
            assert isinstance(answer, Granted)
            handle = answer.handle
            assert handle.checksum is not None
            size = sum(length for _, length in handle.extents)
            item = Item(key, size, bind(handle.checksum, handle), readers)
            self.sender.add(Shipment(id, item, handle, verified=readers is not None))

        self.sender.expect(id, key, self._now())
        self._outbox.call(self._who, Get(self._expect(written), key, id))

    def _allocate(self, assembly: Assembly) -> None:
        def answered(answer: FromStore) -> None:
            if isinstance(answer, Refused):
                self.receiver.refused(assembly, answer.cause)
            else:
                self.receiver.granted(assembly, None if isinstance(answer, Done) else answer.handle)

        item = assembly.item
        lease = None if item.readers is None else assembly.id
        put = Put(self._expect(answered), item.key, item.size, lease, item.readers or 1)
        self._inbox.call(self._who, put)

    def _unpin_sent(self, handle: Handle, damaged: bool) -> None:
        self._outbox.call(self._who, Unpin(next(self._numbers), handle, damaged))

    def _unpin_received(self, handle: Handle, item: Item | None) -> None:
        """Seals the item with the writer's own checksum, so the reader checks it end to end."""
        number = next(self._numbers)
        call = Seal(number, handle, bind(item.checksum, handle)) if item else Unpin(number, handle)
        self._inbox.call(self._who, call)

    def _expect(self, handler: Callable[[FromStore], None]) -> int:
        self._calls[number := next(self._numbers)] = handler
        return number

    def _route(self, to: Identity, message: FromStore | Leased | Failed) -> None:
        if to != self._who:
            self._reply(to, message)
        elif isinstance(message, FromStore) and message.call in self._calls:
            self._answers.append(message)

    def _settle(self) -> None:
        while self._answers or self._to_itself:
            if self._answers:
                answer = self._answers.popleft()
                self._calls.pop(answer.call)(answer)
            else:
                self._hear(self._who, self._to_itself.popleft())

    def _tell(self, message: Segment | Collected | Delivered) -> None:
        self._segments_moved[message.id] += 1
        if isinstance(message, Delivered):
            self._reply(self._owners[message.id], message)
            return
        if isinstance(message, Segment):
            peer = self._sinks[message.id][message.item.readers is not None]
        else:
            peer = self._sources[message.id].pop(message.name)
        if peer == self._who:
            self._to_itself.append(message)
        else:
            self._reply(peer, message)

    def _fail(self, verb: str, direction: str, id: str, key: str, cause: str) -> None:
        message = f"could not {verb} {key} {direction} {self._store}: {cause}"
        self._reply(self._owners[id], Failed(id, "transfer_failed", message))
