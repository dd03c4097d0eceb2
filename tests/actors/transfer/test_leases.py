import cProfile
import itertools

import pytest
from msgspec.structs import replace

from actors.messages import Failed, Lease, Leased, Wait
from actors.transfer.leases import EXPIRY_S, LeaseTable
from actors.transfer.protocol import Call, Done, Get, Granted, Has, Put, Refused, Seal, Unpin
from supervisor.ipc.messages import Identity
from tests.seeded import seeded

API, WRITER, READER = (Identity(name, 0) for name in ("api", "writer", "reader"))
ROOM = 10


class Store:
    """A table with ROOM bytes of each kind. Replies are kept by lease id or by call number."""

    def __init__(self):
        self.table = LeaseTable(1, ROOM, ROOM, self._reply)
        self.replies = {}
        self._numbers = itertools.count()

    def _reply(self, to, message):
        key = message.call if isinstance(message, Call) else message.id
        assert key not in self.replies or isinstance(message, Failed)
        self.replies[key] = message

    def lease(self, arrival, owner=API, **embeddings):
        self.table.lease(owner, Lease(str(arrival), arrival, embeddings), 0)
        return self.replies.get(str(arrival))

    def send(self, who, kind, *fields):
        self.table.call(who, kind(number := next(self._numbers), *fields))
        return number

    def call(self, *call):
        return self.replies.get(self.send(*call))

    def write(self, key, size, lease=None):
        handle = self.call(WRITER, Put, key, size, lease).handle
        assert isinstance(self.call(WRITER, Seal, handle, 77), Done)

    def cache(self, arrival, **embeddings):
        for key in self.lease(arrival, **embeddings).missing:
            self.write(key, embeddings[key])
        self.table.release(str(arrival))

    def has(self, key):
        return isinstance(self.call(READER, Has, key), Done)

    def leased(self):
        return self.table.statistics()["leased_bytes"]


@pytest.fixture
def store():
    return Store()


def test_released_embeddings_are_a_cache_whose_least_recently_used_go_first(store):
    store.cache(1, a=4)
    store.cache(2, b=4)
    store.cache(3, a=4)
    assert (store.leased(), store.table.statistics()["cached_bytes"]) == (0, 8)
    assert store.lease(4, c=4).missing == ["c"]
    assert (store.has("a"), store.has("b")) == (True, False)


def test_a_lease_never_evicts_what_it_came_for(store):
    store.cache(1, a=4)
    store.cache(2, b=4)
    assert store.lease(3, c=6, a=4).missing == ["c"]


def test_what_can_never_fit_is_refused_at_once_with_the_setting_to_raise(store):
    assert "transfer.capacity_mb" in store.lease(1, a=6, b=5).message
    store.lease(2)
    assert "transfer.capacity_mb" in store.call(WRITER, Put, "kv", ROOM + 1, "2").cause


def test_room_for_embeddings_goes_in_order_of_arrival_and_holds_up_no_text_request(store):
    store.lease(1, a=6)
    assert [store.lease(5, b=6), store.lease(3, c=6), store.lease(6, d=1)] == [None] * 3
    assert store.lease(7) == Leased("7", [])
    store.table.release("1")

    waits = {each.id: each.wait for each in store.table.statuses()}
    assert waits == {"3": Wait.PEER, "5": Wait.STORE_SPACE, "6": Wait.STORE_SPACE, "7": Wait.PEER}


def test_room_that_only_a_dead_writer_holds_is_no_excuse_for_waiting(store):
    store.lease(1)
    store.call(WRITER, Put, "stuck", ROOM, "1")
    store.lease(2, a=4)
    store.send(READER, Put, "next", 1, "2")
    assert store.table.statuses()[-1].wait is Wait.STORE_SPACE

    store.table.down(WRITER)
    store.table.release("1")
    assert store.table.statuses()[-1].wait is Wait.PEER


def test_room_for_kv_goes_in_order_of_arrival_and_comes_back_when_a_chunk_is_read(store):
    for arrival in (1, 2, 3):
        store.lease(arrival)
    store.write("first", 6, "1")
    large = store.send(WRITER, Put, "large", ROOM, "2")
    small = store.send(WRITER, Put, "small", 1, "3")
    assert [each.wait for each in store.table.statuses()] == [Wait.PEER, *[Wait.STORE_SPACE] * 2]

    store.call(READER, Unpin, store.call(READER, Get, "first", "1").handle)
    assert isinstance(store.replies[large], Granted)
    assert small not in store.replies


@pytest.mark.parametrize("lease", [None, "1"], ids=["embeddings", "kv"])
def test_a_frozen_writers_room_is_reused_only_once_it_is_reaped(store, lease):
    store.lease(1, a=ROOM)
    store.call(WRITER, Put, "kv" if lease else "a", ROOM, lease)
    store.table.down(WRITER)
    store.table.release("1")
    store.table.expire(10 * EXPIRY_S)
    assert store.leased() == ROOM
    store.table.reaped(WRITER)
    assert store.leased() == 0


def test_only_a_lease_that_is_not_renewed_expires_and_its_calls_end_with_it(store):
    store.lease(1)
    store.lease(2)
    get = store.send(READER, Get, "kv", "1")
    store.table.renew(["2", "unknown"], EXPIRY_S)
    store.table.expire(EXPIRY_S + 1)

    assert store.replies["1"].code == "transfer_failed"
    assert isinstance(store.replies[get], Refused)
    assert [each.id for each in store.table.statuses()] == ["2"]
    assert store.table.counters["expired_leases"] == 1


def test_a_stale_or_foreign_handle_returns_no_pin(store):
    store.lease(1)
    handle = store.call(WRITER, Put, "kv", 4, "1").handle
    store.table.release("1")
    for who, stale in [
        (READER, handle),
        (WRITER, replace(handle, generation=9)),
        (WRITER, replace(handle, incarnation=0)),
    ]:
        assert store.call(who, Seal, stale, 77).cause == "the handle is stale"
    assert store.leased() == 4


def test_damaged_embeddings_are_not_served_again_and_the_next_lease_has_them_encoded(store):
    store.cache(1, a=4)
    store.lease(2, a=4)
    store.lease(3, a=4)
    store.call(READER, Unpin, store.call(READER, Get, "a", "2").handle, True)

    assert "damaged" in store.call(READER, Get, "a", "3").cause
    assert store.lease(4, a=4).missing == ["a"]


def test_embeddings_of_another_size_than_was_leased_are_refused(store):
    store.lease(1, a=4)
    assert store.call(WRITER, Put, "a", 5).cause == "5 bytes were made, but 4 were leased"


def test_a_reader_that_is_down_is_given_no_pin_and_no_answer(store):
    store.lease(1)
    get = store.send(READER, Get, "kv", "1")
    assert store.table.statistics()["waiting"] == 1
    store.table.down(READER)
    store.write("kv", 4, "1")
    store.table.release("1")

    assert get not in store.replies
    assert store.leased() == 0


def test_a_hand_over_costs_the_same_however_many_others_wait_for_their_kv():
    def function_calls(others):
        store = Store()
        for arrival in range(1, 1 + others):
            store.lease(arrival)
            store.send(READER, Get, f"kv/{arrival}", str(arrival))
        with cProfile.Profile() as profile:
            store.lease(0)
            get = store.send(READER, Get, "kv", "0")
            store.write("kv", 4, "0")
            store.call(READER, Unpin, store.replies[get].handle)
            store.table.release("0")
        return sum(each.callcount for each in profile.getstats())

    assert function_calls(others=500) < 2 * function_calls(others=1)


class World(Store):
    """Requests whose tasks really write and read an arena. A task yields while it waits."""

    def __init__(self, random):
        super().__init__()
        self.random = random
        self.sizes = {f"image-{index}": random.randint(1, 5) for index in range(6)}
        self.arena = [None] * 2 * ROOM
        self.actors = {name: Identity(name, 0) for name in ("api", "encoder", "prefill", "decode")}
        self.unreaped = []
        self.tasks = []
        self.holders = {}
        self.outcomes = {}

    def ask(self, who, *call):
        while who in self.unreaped:  # it runs on, but nobody hears it
            yield
        number = self.send(who, *call)
        while number not in self.replies:
            yield
        return self.replies[number]

    def put(self, who, key, size, lease=None):
        if isinstance(reply := (yield from self.ask(who, Put, key, size, lease)), Granted):
            for at in self.places(reply.handle):
                yield
                self.arena[at] = key
            assert isinstance((yield from self.ask(who, Seal, reply.handle, 77)), Done)

    def get(self, who, key, size, lease):
        if isinstance(reply := (yield from self.ask(who, Get, key, lease)), Granted):
            yield
            assert [self.arena[at] for at in self.places(reply.handle)] == [key] * size
            assert isinstance((yield from self.ask(who, Unpin, reply.handle)), Done)
        else:
            assert lease in self.outcomes, reply

    def places(self, handle):
        return [at for offset, length in handle.extents for at in range(offset, offset + length)]

    def arrive(self, arrival):
        random, id = self.random, str(arrival)
        api, encoder, prefill, decode = self.holders[id] = list(self.actors.values())
        images = dict(random.sample(list(self.sizes.items()), random.randrange(3)))
        chunks = {f"kv/{id}/{n}": random.randint(1, ROOM) for n in range(random.randint(1, 3))}
        self.lease(arrival, api, **images)

        def encode():
            while id not in self.replies and id not in self.outcomes:
                yield
            if id not in self.outcomes:
                for key in self.replies[id].missing:
                    yield from self.put(encoder, key, images[key])
                self.tasks += [(prefill, send()), (decode, receive())]

        def send():
            for key, size in images.items():
                yield from self.get(prefill, key, size, id)
            for key, size in chunks.items():
                yield from self.put(prefill, key, size, id)

        def receive():
            for key, size in chunks.items():
                yield from self.get(decode, key, size, id)
            self.end(id, "done")

        self.tasks.append((encoder, encode()))

    def end(self, id, outcome):
        self.outcomes.setdefault(id, outcome)
        if self.holders[id][0] == self.actors["api"]:
            self.table.release(id)

    def kill(self, who):
        self.actors[who.name] = Identity(who.name, who.incarnation + 1)
        self.unreaped.append(who)
        self.table.down(who)
        for id in [id for id, holders in self.holders.items() if who in holders]:
            self.end(id, "failed")

    def reap(self):
        self.table.reaped(self.unreaped.pop(0))

    def step(self, task):
        who, steps = task
        is_reaped = who not in self.unreaped and who != self.actors[who.name]
        if is_reaped or next(steps, "ended"):
            self.tasks.remove(task)


@seeded(200)
def test_in_any_order_of_events_readers_get_what_was_written_all_finish_and_nothing_leaks(random):
    world, arrivals = World(random), random.sample(range(100), 20)
    while arrivals:
        event = random.random()
        if event < 0.04:
            world.arrive(arrivals.pop())
        elif event < 0.055 and world.holders:
            world.end(random.choice(list(world.holders)), "aborted")
        elif event < 0.06:
            world.kill(random.choice(list(world.actors.values())))
        elif event < 0.07 and world.unreaped:
            world.reap()
        elif world.tasks:
            world.step(random.choice(world.tasks))
    while world.unreaped:
        world.reap()
    for _ in range(2000):
        for task in list(world.tasks):
            world.step(task)

    assert world.tasks == []
    assert len(world.outcomes) == 20
    statistics = world.table.statistics()
    assert [statistics[key] for key in ("leased_bytes", "leases", "waiting")] == [0, 0, 0]
    assert world.lease(100, whole=ROOM) == Leased("100", ["whole"])
    assert isinstance(world.call(WRITER, Put, "kv", ROOM, "100"), Granted)


def test_a_chunk_of_kv_keeps_its_room_until_its_last_reader_has_it(store):
    store.lease(1)
    handle = store.call(WRITER, Put, "chunk", ROOM, "1", 2).handle
    store.call(WRITER, Seal, handle, 77)
    following = store.send(WRITER, Put, "next", ROOM, "1")
    for reader in (READER, Identity("another reader", 0)):
        assert following not in store.replies
        store.call(reader, Unpin, store.call(reader, Get, "chunk", "1").handle)
    assert isinstance(store.replies[following], Granted)


def move_window(store, arrival, window, **embeddings):
    store.replies.pop(str(arrival), None)
    store.table.lease(API, Lease(str(arrival), arrival, embeddings, window=window), 0)
    return store.replies.get(str(arrival))


def test_a_window_stays_its_own_though_another_request_keeps_what_it_lets_go(store):
    assert move_window(store, 5, 4, a=4).missing == ["a"]
    store.write("a", 4)
    store.write("kv", 1, "5")
    assert store.lease(2, a=4, b=2).missing == ["b"]
    assert store.lease(1, c=1) is None  # although 4 bytes are free
    assert move_window(store, 5, 4, d=4).missing == ["d"]
    assert isinstance(store.call(READER, Get, "kv", "5"), Granted)
    store.table.release("5")
    assert store.replies["1"].missing == ["c"]


def test_a_windows_next_batch_waits_only_for_a_pin(store):
    move_window(store, 1, ROOM, a=ROOM)
    store.write("a", ROOM)
    handle = store.call(READER, Get, "a", "1").handle
    assert move_window(store, 1, ROOM, b=ROOM) is None
    store.call(READER, Unpin, handle)
    assert store.replies["1"].missing == ["b"]


@seeded(100)
def test_in_any_order_of_events_a_granted_window_never_waits_again(random):
    store, sizes = Store(), {key: random.randint(1, 3) for key in "abcdefgh"}
    windows = {}
    for arrival in random.sample(range(1000), 200):
        images = dict(random.sample(list(sizes.items()), random.randint(1, 2)))
        granted = [each for each in windows if str(each) in store.replies]
        if not granted or random.random() < 0.3:
            windows[arrival] = random.choice([0, 6])
            move_window(store, arrival, windows[arrival], **images)
        elif windows[chosen := random.choice(granted)] and random.random() < 0.7:
            assert isinstance(move_window(store, chosen, 6, **images), Leased)
        else:
            store.table.release(str(chosen))
            del windows[chosen]
    for arrival in windows:
        store.table.release(str(arrival))
    assert store.leased() == 0


def test_clearing_the_cache_frees_only_what_no_request_holds(store):
    store.cache(1, unused=2, held=3)
    store.lease(2, held=3)
    store.table.clear_cache()
    assert (store.has("unused"), store.has("held"), store.leased()) == (False, True, 3)
