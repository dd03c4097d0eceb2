"""The transfer actor: owns the arena and its lease table. It never touches the tensors."""

import asyncio
import os
import secrets

import msgspec

from actors.args import TransferArgs
from actors.messages import (
    Abort,
    Audit,
    Collected,
    Failed,
    Lease,
    Route,
    Segment,
    Ship,
    StatusReport,
)
from actors.transfer.arena import Arena, arena_address
from actors.transfer.leases import EXPIRY_S, LeaseTable
from actors.transfer.protocol import Seal, ToTransfer
from actors.transfer.remote.peers import Peers
from actors.transfer.remote.relay import Outgoing, StoreRelay
from actors.transfer.remote.store_clients import StoreClients
from supervisor.ipc.link import Link, hand_out, listen
from supervisor.ipc.memfd import memfd_create
from supervisor.ipc.messages import Down, Identity, Load, Notice, Reaped
from supervisor.runtime.actor import Actor
from supervisor.runtime.context import Context


class Transfer(Actor):
    args_type = TransferArgs
    inbox = ToTransfer
    faults = ("drop", "corrupt")

    def __init__(self, context: Context, args: TransferArgs) -> None:
        super().__init__(context, args)
        self._links: dict[Identity, Link] = {}
        self._peers = Peers(context)
        fd = memfd_create("vigil-arena")
        os.ftruncate(fd, args.embedding_bytes + args.kv_bytes)
        self._arena = Arena(fd)
        self._table: LeaseTable | StoreRelay
        self._store_clients: StoreClients | None = None
        if args.conf.backend == "shm":
            sizes = args.embedding_bytes, args.kv_bytes
            self._table = LeaseTable(context.who.incarnation, *sizes, self._reply)
        else:
            prefix = f"vigil-{secrets.token_hex(8)}"  # other trees may share the store
            self._table = StoreRelay(context.who, args, prefix, self._reply, context.clock.now)
            self._store_clients = StoreClients(context, args.conf, self._table, fd)
        listener, _ = listen(arena_address(context.address))
        context.spawn(hand_out(listener, fd))
        context.spawn(self._expire())

    async def start(self) -> None:
        if self._store_clients is not None:
            await self._store_clients.start()

    def receive(self, message: ToTransfer, sender: Identity, link: Link) -> None:
        self._links[sender] = link
        faults, table = self.context.faults, self._table
        match message:
            case Lease():
                if not faults.take("drop"):
                    table.lease(sender, message, self.context.clock.now())
            case Abort(id):
                table.release(id)
            case Audit(ids):
                table.renew(ids, self.context.clock.now())
                link.post(StatusReport(table.statuses()))
            case Route() | Ship() | Segment() | Collected():
                assert isinstance(table, StoreRelay)
                table.hear(sender, message)
            case _:
                if isinstance(message, Seal) and faults.take("corrupt"):
                    self._arena.damage(message.handle)
                table.call(sender, message)
        self._wake()

    def notice(self, notice: Notice) -> None:
        self._peers.notice(notice)
        match notice:
            case Down(who):
                self._table.down(who)
                self._links.pop(who, None)
                if notice.role == "encoder" and notice.origin.reason == "corrupt":
                    self._table.clear_cache()  # the API will never ask for these names again
            case Reaped(who):
                self._table.reaped(who)
        self._wake()

    def load(self) -> Load:
        statistics = self._table.statistics()
        waiting = statistics.pop("waiting")
        return Load(statistics["leases"], waiting, {**statistics, **self._table.counters})

    def answer(self, topic: str) -> object:
        statistics = self._table.statistics()
        del statistics["waiting"]
        return statistics

    def _wake(self) -> None:
        if self._store_clients is not None:
            self._store_clients.wake()

    def _reply(self, to: Identity, message: Outgoing) -> None:
        if isinstance(message, Failed):
            named = f"{self.context.who.name}: {message.message}"
            message = msgspec.structs.replace(message, message=named)
        if isinstance(message, Segment | Collected):
            self._peers.post(to, message)
        else:
            self._links[to].post(message)

    async def _expire(self) -> None:
        while True:
            await asyncio.sleep(EXPIRY_S / 12)
            self._table.expire(self.context.clock.now())
