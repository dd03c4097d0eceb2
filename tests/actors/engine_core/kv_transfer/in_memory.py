"""Prefill's and decode's ranks around the real store client and lease table, on a stepped clock."""

import asyncio
from collections import deque
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

from actors.engine_core.kv_transfer.connector import KvConnector
from actors.engine_core.kv_transfer.mover import Mover
from actors.engine_core.kv_transfer.resharding import split
from actors.engine_core.kv_transfer.transfer_state import TransferState
from actors.engine_core.parallel.messages import PutKv
from actors.messages import Lease, Leased
from actors.transfer import client
from actors.transfer.arena import Arena
from actors.transfer.client import Store
from actors.transfer.leases import LeaseTable
from actors.transfer.staging import Staging
from supervisor.ipc.messages import Identity
from tests.stepped_clock import SteppedClock

API, TRANSFER = Identity("api", 0), Identity("transfer", 0)
HEADS, TICK_S = 8, 0.001


def kv_of(id, head, start, end):
    """One head of one token is one byte."""
    return bytes((int(id) + 31 * head + token) % 251 for token in range(start, end))


class Memory(Arena):
    def __init__(self, size):
        self._memory = memoryview(bytearray(size))


class Request(TransferState):
    """The part of EngineRequest that the connector uses. Its id is its only block."""

    def __init__(self, id, tokens, computed):
        super().__init__(id)
        self.sequence = SimpleNamespace(tokens=range(tokens), computed=computed, blocks=[id])
        self.first, self.changed = None, asyncio.Event()

    async def until(self, condition):
        while not condition():
            self.changed.clear()
            await self.changed.wait()


class Rank:
    """Its runtime, its link to the store, its model's thread, and its cache on a card."""

    def __init__(self, world, name, pieces):
        self.who, self.spawn, self._world = Identity(name, 0), world.spawn, world
        self.kv, self.reading_jobs, self.writing_jobs = {}, 0, 0
        self._jobs, self._on_the_link = deque(), []
        self.staging_bytes = world.staging_tokens * sum(len(piece.heads) for piece in pieces)
        self.staging = Staging(memoryview(bytearray(self.staging_bytes)))
        self.mover = Mover(
            self, self, self.spawn, self.staging, pieces, 1, world.chunk_tokens, lambda: False
        )
        self.store = Store(self, TRANSFER)
        self.store.up(SimpleNamespace(address=""))
        world.ranks[self.who] = self

    async def connect(self, up, inbox, handler):
        self.hear = handler
        return self

    def post(self, call):
        self._world.table.call(self.who, call)

    async def run(self, job, subject=""):
        self._jobs.append((job, outcome := asyncio.Future()))
        return await outcome

    def between_steps(self):
        """The card's copies land a step after their launch, and read their memory only then."""
        while self._on_the_link:
            id, start, end, data, heads = self._on_the_link.pop(0)
            for index, head in enumerate(heads):
                kv = self.kv.setdefault((id, head), bytearray(1 << 13))
                kv[start:end] = data[index * (end - start) :][: end - start]
        while self._jobs:
            job, outcome = self._jobs.popleft()
            if not outcome.cancelled():
                self._has_read = False
                try:
                    outcome.set_result(job())
                except MemoryError as error:
                    outcome.set_exception(error)
                self.reading_jobs += self._has_read

    def read_kv(self, blocks, start, end, heads, into):
        into[:] = b"".join(kv_of(blocks[0], head, start, end) for head in heads)
        self._has_read = True

    def write_kv(self, blocks, start, end, data, heads):
        self._on_the_link.append((blocks[0], start, end, data, heads))

    def mark_kv_writes(self):
        self.writing_jobs += 1
        writes = {id(each) for each in self._on_the_link}
        return lambda: not any(id(each) in writes for each in self._on_the_link)


class Replica:
    """Stands in for the Leader: the followers' movers run as tasks."""

    def __init__(self, ranks, step_s):
        self.ranks, self.step_ticks = ranks, max(round(step_s / TICK_S), 1)
        self.connector = KvConnector(ranks[0].mover, self)

    def __len__(self):
        return len(self.ranks) - 1

    @asynccontextmanager
    async def moving(self, order):
        verb = "put" if isinstance(order, PutKv) else "get"
        moves = asyncio.gather(
            *(getattr(r.mover, verb)(order, r.store, TransferState("")) for r in self.ranks[1:]),
            return_exceptions=True,
        )
        try:
            yield
            await moves
        finally:
            moves.cancel()


class World:
    """`room_tokens` is the store's, and `byte_s` how long a byte's copy and checksum take."""

    def __init__(
        self, monkeypatch, sizes, room_tokens, chunk_tokens, staging_tokens, steps_s, byte_s=0.0
    ):
        self.clock, self.tasks, self.ranks, self.ticks = SteppedClock(), set(), {}, 0
        self.chunk_tokens, self.staging_tokens = chunk_tokens, staging_tokens
        self.arena = Memory(room_tokens * HEADS)
        self.table = LeaseTable(0, 0, room_tokens * HEADS, self._reply)

        async def fetch(address):
            return self.arena

        async def to_thread(copy, arena, handle, data):
            with suppress(TimeoutError):
                async with self.clock.timeout(data.nbytes * byte_s):
                    await asyncio.Future()
            return copy(arena, handle, data)

        monkeypatch.setattr(client, "fetch", fetch)
        monkeypatch.setattr(asyncio, "to_thread", to_thread)
        monkeypatch.setattr("actors.engine_core.kv_transfer.mover._POLL_S", 0)
        pieces = split(*(self.heads_of(size) for size in sizes))
        senders = [[p for p in pieces if p.sender == rank] for rank in range(sizes[0])]
        receivers = [[p for p in pieces if rank in p.receivers] for rank in range(sizes[1])]
        self.prefill, self.decode = (
            Replica([Rank(self, f"{role}-{i}", each) for i, each in enumerate(side)], step_s)
            for role, side, step_s in zip("pd", (senders, receivers), steps_s, strict=True)
        )

    @staticmethod
    def heads_of(size):
        width = max(HEADS // size, 1)
        return [range(at := rank * HEADS // size, at + width) for rank in range(size)]

    def spawn(self, coroutine):
        self.tasks.add(task := asyncio.create_task(coroutine))
        return task

    def _reply(self, to, message):
        if not isinstance(message, Leased):
            asyncio.get_running_loop().call_soon(self.ranks[to].hear, message)

    def hand_over(self, id, tokens, computed=None, cached=0):
        """As the API does. Returns prefill's request and decode's, each with its task."""
        self.table.lease(API, Lease(id, int(id), {}), 0)
        sent = Request(id, tokens, tokens if computed is None else computed)
        received, sent.first = Request(id, tokens, cached), "first"

        async def send():
            store = self.prefill.ranks[0].store
            received.first = await self.prefill.connector.send(sent, store, cached)
            received.changed.set()

        receive = self.decode.connector.receive(received, self.decode.ranks[0].store)
        sent.task, received.task = self.spawn(send()), self.spawn(receive)
        return sent, received

    async def until(self, condition, ticks=20_000):
        for _ in range(ticks):
            if condition():
                return
            await self.clock.advance(TICK_S)
            for _ in range(10):
                await asyncio.sleep(0)
            self.ticks += 1
            for replica in (self.prefill, self.decode):
                for rank in replica.ranks if self.ticks % replica.step_ticks == 0 else ():
                    rank.between_steps()
        raise AssertionError("it never happened")

    async def settle(self):
        await self.until(lambda: all(task.done() for task in self.tasks))

    def has_all_of(self, id, start, end):
        shares = zip(self.decode.ranks, self.heads_of(len(self.decode.ranks)), strict=True)
        return all(
            rank.kv[id, head][:end] == bytes(start) + kv_of(id, head, start, end)
            for rank, heads in shares
            for head in heads
        )

    def staging_is_free(self):
        return all(rank.staging.take_if_free(rank.staging_bytes) for rank in self.ranks.values())
