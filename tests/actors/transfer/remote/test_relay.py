"""Transfer actors, the API, workers and a store, all as plain values."""

import itertools
from collections import deque

import pytest

from actors.args import TransferArgs
from actors.messages import (
    Collected,
    Delivered,
    Failed,
    Lease,
    Leased,
    Route,
    Routed,
    Segment,
    Ship,
    Wait,
)
from actors.transfer.arena import Arena
from actors.transfer.copies import copy_in, copy_out
from actors.transfer.protocol import Call, Get, Granted, Put, Seal, Unpin
from actors.transfer.remote.relay import StoreRelay
from actors.transfer.remote.store_calls import (
    MOST_IN_FLIGHT,
    SEGMENT_EXPIRY_S,
    Delete,
    Download,
    Upload,
    Verify,
)
from actors.transfer.remote.store_process import run_store_call
from conf.schema import TransferConf
from supervisor.ipc.messages import Identity
from tests.seeded import seeded

API, WORKER = Identity("api", 0), Identity("worker", 0)
# Of each kind, in each box.
ROOM = 24
CONF = TransferConf("valkey", "store:1")


class Memory(Arena):
    def __init__(self):
        self._memory = memoryview(bytearray(4 * ROOM))


class DictStore(dict):
    def put(self, segments, expiry_s):
        self.update({name: bytes(data) for name, data in segments.items()})

    def get(self, names):
        return [dict.get(self, name) for name in names]

    def delete(self, names):
        for name in names:
            self.pop(name, None)


class World:
    """Requests are generators, which yield while they wait."""

    def __init__(self, hosts=2):
        self.now = 0.0
        self.store = DictStore()
        self.names = {}
        self.hosts = [self._host(index, hosts) for index in range(hosts)]
        self.arenas = {host: Memory() for host in self.hosts}
        self.mail = {host: deque() for host in self.hosts}
        self.recipients = {}
        self.store_calls, self.damaged = {}, set()
        self.replies, self.words, self.ways, self.failures = {}, {}, {}, {}
        self._numbers = itertools.count()

    def _host(self, index, peers):
        def reply(to, message):
            if isinstance(message, Call):
                self.replies[message.call] = message
            else:
                self.mail[host].append(message)
                self.recipients[id(message)] = to

        who, args = Identity(f"transfer-{index}", 0), TransferArgs(2 * ROOM, 2 * ROOM, CONF, peers)
        host = StoreRelay(who, args, who.name, reply, lambda: self.now)
        self.names[host] = who
        return host

    def relay(self, host):
        message = self.mail[host].popleft()
        to = self.recipients.pop(id(message))
        if isinstance(message, Segment | Collected):
            [peer] = [each for each in self.hosts if self.names[each] == to]  # never the API
            peer.hear(self.names[host], message)
        elif message.id not in self.ways:
            pass
        elif isinstance(message, Failed):
            self.failures[message.id] = message.message
            self.end(message.id)
        else:
            self.words[message.id].append(message)

    def work(self, host, side, failure=None):
        """Begins a store call, or finishes the one begun. Whether there was any."""
        if (store_call := self.store_calls.pop(side, None)) is None:
            self.store_calls[side] = side.next(self.now)
            return self.store_calls[side] is not None
        if failure and isinstance(store_call, Verify):
            self.damaged.add(store_call.key)
        host.done(
            side, failure or run_store_call(store_call, self.arenas[host], lambda: self.store)
        )
        return True

    def sides(self):
        return [(host, side) for host in self.hosts for side in (host.sender, host.receiver)]

    def settle(self, *requests):
        for _ in range(400):
            for request in requests:
                next(request, None)
            for host, side in self.sides():
                self.work(host, side)
                while self.mail[host]:
                    self.relay(host)

    def end(self, id):
        self.ways.pop(id, None)
        for host in self.hosts:
            host.release(id)

    def begin(self, id, source, sink):
        self.ways[id], self.words[id] = (source, sink), deque()

    def word(self, id, kind):
        while not self.words[id] and id in self.ways:
            yield
        word = self.words[id].popleft() if id in self.ways else None
        assert word is None or isinstance(word, kind)
        return word

    def lease(self, host, id, embeddings, inbound=False):
        if id in self.ways:
            host.lease(API, Lease(id, int(id), embeddings, inbound), self.now)
        leased = yield from self.word(id, Leased)
        return leased.missing if leased else []

    def route(self, id, source, sink, kinds=(False, True)):
        for for_kv in kinds:
            source.hear(API, Route(id, self.names[sink], for_kv))
            yield from self.word(id, Routed)

    def call(self, host, kind, *fields):
        host.call(WORKER, kind(number := next(self._numbers), *fields))
        while number not in self.replies:
            yield
        return self.replies.pop(number)

    def put(self, host, key, data, lease=None):
        if isinstance(reply := (yield from self.call(host, Put, key, len(data), lease)), Granted):
            yield
            checksum = copy_in(self.arenas[host], reply.handle, memoryview(data))
            yield from self.call(host, Seal, reply.handle, checksum)

    def get(self, host, key, id, got):
        if isinstance(reply := (yield from self.call(host, Get, key, id)), Granted):
            yield
            copy = memoryview(bytearray(sum(length for _, length in reply.handle.extents)))
            data = got[id, key] = copy if copy_out(self.arenas[host], reply.handle, copy) else None
            yield from self.call(host, Unpin, reply.handle, data is None)

    def image(self, id, source, sink, key, data, got):
        self.begin(id, source, sink)
        if (yield from self.lease(source, id, {key: len(data)})):
            yield from self.put(source, key, data)
        if (yield from self.lease(sink, id, {key: len(data)}, inbound=True)):
            yield from self.route(id, source, sink)
            source.hear(API, Ship(id, [key]))
            yield from self.word(id, Delivered)
        yield from self.get(sink, key, id, got)
        self.end(id)

    def kv(self, id, source, sink, chunks, got, reads=True):
        def write():
            for key, data in chunks.items():
                yield from self.put(source, key, data, id)

        def read():
            for key in chunks:
                yield from self.get(sink, key, id, got)

        self.begin(id, source, sink)
        yield from self.lease(source, id, {})
        yield from self.lease(sink, id, {}, inbound=True)
        yield from self.route(id, source, sink)
        for _ in itertools.zip_longest(write(), read() if reads else itertools.count()):
            yield
        self.end(id)

    def holds_nothing(self):
        left = [host.statistics() for host in self.hosts]
        held = [each["leased_bytes"] + each["leases"] + each["waiting"] for each in left]
        return not (self.store or any(held) or any(h.sender.stored_bytes for h in self.hosts))


@pytest.fixture
def world():
    return World()


@seeded(60)
def test_in_any_order_of_events_all_arrives_whole_within_the_quota_and_nothing_is_left(random):
    world, got, sent, requests = World(random.randint(1, 4)), {}, {}, {}
    images = {f"image-{index}": random.randbytes(random.randint(1, ROOM)) for index in range(3)}
    for id in map(str, range(12)):
        way = random.choices(world.hosts, k=2)
        if random.random() < 0.5:
            items = dict([random.choice(list(images.items()))])
            requests[id] = world.image(id, *way, *next(iter(items.items())), got)
        else:
            items = {
                f"{id}/{index}": random.randbytes(random.randint(1, ROOM)) for index in range(4)
            }
            requests[id] = world.kv(id, *way, items, got)
        sent |= {(id, key): data for key, data in items.items()}
    aborted, fault_rate = set(), random.choice([0, 0.02])

    for _ in range(30_000):
        if not requests:
            break
        id, (host, side) = random.choice(list(requests)), random.choice(world.sides())
        if next(requests[id], True):
            del requests[id]
        elif random.random() < fault_rate / 4 and id in world.ways:
            aborted.add(id)
            world.end(id)
        world.work(host, side, "refused" if random.random() < fault_rate else None)
        if world.mail[host := random.choice(world.hosts)]:
            world.relay(host)
        assert sum(map(len, world.store.values())) <= 2 * ROOM

    assert not requests, "deadlock"
    for cause in world.failures.values():
        # One request's check has failed, and others were to send the same item.
        shared = cause.split()[3] in world.damaged and cause.endswith("the embeddings damaged")
        assert shared or cause.endswith("store:1: refused")
    for (id, key), data in sent.items():
        if (id, key) in got or id not in aborted | world.failures.keys():
            assert got[id, key] == data
    world.now += 2
    world.settle()
    assert world.holds_nothing()


def test_a_failed_put_deletes_nothing_that_its_reader_would_then_report_as_evicted(world):
    a, b = world.hosts
    request = world.kv("1", a, b, {"kv/0": bytes(ROOM)}, {})
    while not world.store:
        next(request)
        world.work(a, a.sender)
        for host in world.hosts:
            while world.mail[host]:
                world.relay(host)
    for _ in range(2):
        world.work(a, a.sender, "refused")
    # The reader's host is heard first.
    for host, side in ((a, a.sender), (b, b.receiver)):
        for _ in range(2):
            world.work(host, side)
    for host in (b, a):
        while world.mail[host]:
            world.relay(host)

    assert world.failures == {"1": "could not put kv/0 into the valkey store at store:1: refused"}
    world.settle(request)
    assert world.holds_nothing()


def test_a_slow_reader_holds_the_writer_back_and_is_the_one_waited_for(world):
    chunks = {f"kv/{index}": bytes(ROOM // 2) for index in range(20)}
    a, b = world.hosts
    world.settle(world.kv("1", a, b, chunks, {}, reads=False))
    assert sum(map(len, world.store.values())) == ROOM
    for (request_status,) in (a.statuses(), b.statuses()):
        assert (request_status.wait, request_status.working) == (Wait.PEER, False)

    world.settle(world.kv("2", a, b, {"kv/other": b"x"}, {}))
    assert a.statuses()[1].wait is Wait.STORE_SPACE


def test_embeddings_that_a_host_has_do_not_cross_again(world):
    got = {}
    world.settle(world.image("1", *world.hosts, "image", b"rows", got))
    world.store = None
    world.settle(world.image("2", *world.hosts, "image", b"rows", got))
    assert got["2", "image"] == b"rows"


def test_damage_in_the_store_is_found_by_the_reader_and_is_not_cached(world, monkeypatch):
    got = {}
    with monkeypatch.context() as patch:
        patch.setattr(DictStore, "get", lambda store, names: [store[n].upper() for n in names])
        world.settle(world.image("1", *world.hosts, "image", b"rows", got))
    world.settle(world.image("2", *world.hosts, "image", b"rows", got))
    assert got == {("1", "image"): None, ("2", "image"): b"rows"}


def test_embeddings_that_were_damaged_in_the_senders_cache_are_made_again(world):
    got, (a, b) = {}, world.hosts
    world.settle(world.image("1", a, a, "image", b"rows", got))
    world.arenas[a].fill(((0, 1),), memoryview(b"?"))
    world.settle(world.image("2", a, b, "image", b"rows", got))
    world.settle(world.image("3", a, b, "image", b"rows", got))
    assert "checksum" in world.failures["2"]
    assert got["3", "image"] == b"rows"


def queue_up(world, *ids):
    """Each request writes a chunk, which then waits to be sent."""
    for id in ids:
        request = world.kv(id, *world.hosts, {f"kv/{id}": b"kv"}, {})
        for _ in range(6):
            next(request)
            for host in world.hosts:
                while world.mail[host]:
                    world.relay(host)


@pytest.mark.parametrize(("seconds", "failed"), [(0.001, {"1"}), (1.5, {"1", "2", "3"})])
def test_a_hanging_store_also_fails_those_who_waited_and_a_refusal_does_not(world, seconds, failed):
    host = world.hosts[0]
    queue_up(world, "1", "2")
    world.now += 1
    assert isinstance(host.sender.next(world.now), Upload)
    world.now += seconds
    queue_up(world, "3")
    host.done(host.sender, "no")
    assert {message.id for message in world.mail[host]} == failed


def test_a_hanging_store_also_fails_those_who_wait_for_room_to_write(world):
    host, ids = world.hosts[0], {str(number) for number in range(ROOM)}
    queue_up(world, *ids)
    assert host.statistics()["leased_bytes"] == ROOM < 2 * len(ids)
    assert world.work(host, host.sender)
    world.now += 1.5
    assert world.work(host, host.sender, "no")
    assert {message.id for message in world.mail[host]} == ids


def test_a_sweep_that_hung_does_not_fail_a_request_that_has_only_just_come(world):
    sender = (host := world.hosts[0]).sender
    queue_up(world, "1")
    assert world.work(host, sender) and world.work(host, sender, "no")
    assert isinstance(sender.next(world.now), Delete)
    queue_up(world, "2")
    world.now += 1.5
    queue_up(world, "3")
    host.done(sender, "no")
    assert {message.id for message in world.mail[host]} == {"2"}


def test_what_cannot_be_deleted_counts_until_it_has_expired_and_is_not_retried_in_a_spin(world):
    sender = (host := world.hosts[0]).sender
    queue_up(world, "1")
    for kind in (Upload, Delete):
        assert isinstance(sender.next(world.now), kind)
        host.done(sender, "connection refused")
    assert (sender.next(world.now), sender.stored_bytes) == (None, 2)
    assert (sender.next(world.now + SEGMENT_EXPIRY_S), sender.stored_bytes) == (None, 0)


def test_room_that_a_download_is_writing_to_is_kept_until_it_ends(world):
    a, b = world.hosts
    queue_up(world, "1")
    assert world.work(a, a.sender) and world.work(a, a.sender)
    world.relay(a)
    assert world.work(b, b.receiver)
    b.down(API)
    assert b.statistics()["leased_bytes"] == 2
    world.work(b, b.receiver)
    assert b.statistics()["leased_bytes"] == 0


@pytest.mark.parametrize(("round_trip_s", "most"), [(0.01, MOST_IN_FLIGHT), (0.6, 1)])
def test_several_segments_are_in_flight_unless_the_store_is_slow(monkeypatch, round_trip_s, most):
    monkeypatch.setattr("actors.transfer.remote.sender.SEGMENT_BYTES", 1)
    world, got, data = World(), {}, bytes(range(ROOM))
    request, widest = world.kv("1", *world.hosts, {"kv/0": data, "kv/1": data}, got), {}
    while next(request, True) is None:
        for host, side in world.sides():
            if world.work(host, side):
                if isinstance(call := world.store_calls[side], Upload | Download):
                    widest[type(side)] = max(widest.get(type(side), 0), len(call.segments))
                world.now += round_trip_s
                world.work(host, side)
            while world.mail[host]:
                world.relay(host)
    assert list(widest.values()) == [most, most]
    assert list(got.values()) == [data, data]


@pytest.mark.parametrize("hosts", [(0, 0, 1), (0, 1, 1), (0, 1, 0), (0, 1, 2)], ids=str)
def test_a_requests_embeddings_and_kv_cross_at_once_each_by_its_own_route(hosts):
    world, got = World(3), {}
    encoder, prefill, decode = (world.hosts[each] for each in hosts)
    sent = {("1", "image"): b"i" * ROOM, ("1", "kv"): b"k" * ROOM}

    def request():
        world.begin("1", encoder, decode)
        yield from world.lease(encoder, "1", {"image": ROOM})
        yield from world.lease(prefill, "1", {"image": ROOM}, inbound=True)
        if prefill is not encoder:
            yield from world.lease(prefill, "1", {})
        if decode is not prefill:
            yield from world.lease(decode, "1", {}, inbound=True)
        yield from world.route("1", encoder, prefill, [False])
        yield from world.route("1", prefill, decode, [True])
        yield from world.put(encoder, "image", sent["1", "image"])
        yield from world.put(prefill, "kv", sent["1", "kv"], "1")
        encoder.hear(API, Ship("1", ["image"]))
        yield from world.word("1", Delivered)
        yield from world.get(prefill, "image", "1", got)
        yield from world.get(decode, "kv", "1", got)
        world.end("1")

    world.settle(request())
    assert got == sent and world.holds_nothing()
