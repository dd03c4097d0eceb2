"""KV on its way between a cache and the store, through the real client and lease table."""

import asyncio
import gc
import os
import weakref
from contextlib import suppress
from types import SimpleNamespace

import pytest

from actors.engine_core.kv_transfer.mover import Mover
from actors.engine_core.kv_transfer.resharding import HeadSlice
from actors.engine_core.kv_transfer.transfer_state import TransferState
from actors.engine_core.parallel.messages import GetKv, PutKv
from actors.messages import Lease, Leased
from actors.transfer import client
from actors.transfer.arena import Arena
from actors.transfer.client import Store, StoreError
from actors.transfer.leases import LeaseTable
from supervisor.ipc.messages import Down, Identity

API, ENGINE, TRANSFER = (Identity(name, 0) for name in ("api", "engine", "transfer"))
ID, CHUNK, ROOM = "1", 4, 8


class Host:
    """The runtime, the transfer actor, the model's thread and the cache. A token is one byte."""

    who = ENGINE

    def __init__(self):
        self.tasks, self.written = set(), bytearray()
        self.copies = weakref.WeakValueDictionary()
        self.table = LeaseTable(0, 0, ROOM, self._reply)
        self.table.lease(API, Lease(ID, 1, {}), 0)
        self.mover = Mover(self, self, [HeadSlice(range(1), 0, (0,))], 1, CHUNK)
        self.store = Store(self, TRANSFER)
        self.store.up(SimpleNamespace(address=""))

    def spawn(self, coroutine):
        self.tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self.tasks.discard)
        return task

    async def connect(self, up, inbox, handler):
        self._handler = handler
        return self

    def post(self, call):
        self.table.call(ENGINE, call)

    def _reply(self, to, message):
        if not isinstance(message, Leased):
            self._handler(message)

    async def run(self, job, subject):
        return job()

    def read_kv(self, blocks, start, end, heads):
        self.copies[start] = copy = memoryview(bytes(range(start, end)))
        return copy

    def write_kv(self, blocks, start, end, data, heads):
        self.copies["written", start] = data
        self.written += data

    def move(self, kind, tokens):
        transfer_state, order = TransferState(ID), kind(ID, TRANSFER, [], 0, tokens)
        move = self.mover.put if kind is PutKv else self.mover.get

        async def run():
            with suppress(StoreError):
                await move(order, self.store, transfer_state)

        transfer_state.task = self.spawn(run())
        return transfer_state

    async def until(self, condition):
        async with asyncio.timeout(30):
            while not condition():  # noqa: ASYNC110
                await asyncio.sleep(0.001)


@pytest.fixture
async def host(monkeypatch):
    async def fetch(address):
        with os.fdopen(os.memfd_create("arena")) as file:
            os.ftruncate(file.fileno(), ROOM)
            return Arena(file.fileno())

    monkeypatch.setattr(client, "fetch", fetch)
    gc.disable()  # a worker makes few objects, so thousands of requests pass between collections
    yield Host()
    gc.enable()


async def test_more_kv_than_the_store_holds_crosses_whole(host):
    for kind in (PutKv, GetKv):
        host.move(kind, 5 * ROOM + 1)
    await host.until(lambda: not host.tasks)
    assert host.written == bytes(range(5 * ROOM + 1))
    assert host.table.statistics()["leased_bytes"] == 0


@pytest.mark.parametrize("waiting", [PutKv, GetKv])
@pytest.mark.parametrize("end", ["aborted", "refused", "store died"])
async def test_a_move_that_is_cut_short_frees_its_copies_at_once(host, waiting, end):
    sent, received = (4 * ROOM, 0) if waiting is PutKv else (CHUNK, 4 * ROOM)
    transfer_states = [host.move(PutKv, sent), host.move(GetKv, received)]
    await host.until(lambda: sum(transfer_state.shipped for transfer_state in transfer_states) == 2)

    if end == "aborted":
        transfer_states[0].cancel()
        transfer_states[1].cancel()
    if end == "store died":
        host.store.down(Down(TRANSFER, "transfer", "crashed", "killed"))
    host.table.release(ID)
    await host.until(lambda: not host.tasks)
    transfer_states.clear()
    assert not list(host.copies)
