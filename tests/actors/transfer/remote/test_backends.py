"""What every store must do, through a real store client and against its real server."""

import asyncio
import os
import random
import signal
import time

import pytest

from actors.transfer.arena import Arena
from actors.transfer.remote.sender import SEGMENT_BYTES
from actors.transfer.remote.store_calls import (
    MOST_IN_FLIGHT,
    Connect,
    Delete,
    Download,
    Upload,
)
from actors.transfer.remote.store_client import StoreClient
from bench.hosts.namespaces import Network
from bench.hosts.stores import BACKENDS, Store
from supervisor.process.auxiliary import Auxiliaries
from supervisor.runtime.clock import AwakeClock

pytestmark = pytest.mark.heavy

MEMORY_MB = 24
DATA = random.Random(0).randbytes(SEGMENT_BYTES)
SOURCE, TARGET = ((0, SEGMENT_BYTES),), ((SEGMENT_BYTES, SEGMENT_BYTES),)
FULL = {"valkey": "OOM command not allowed", "datasystem": "Out of memory"}
FROZEN = {"valkey": "Timeout", "datasystem": "RPC unavailable"}
DEAD = {"valkey": "Connection refused", "datasystem": "RPC unavailable"}


@pytest.fixture(scope="module", params=BACKENDS)
def store(request):
    if obstacle := Network.obstacle() or Store.obstacle(request.param):
        pytest.skip(obstacle)
    with (
        Network("store", "client", ipv6=True) as network,
        Store(request.param, network["store"], MEMORY_MB) as store,
        network["client"].entered(),
    ):
        yield store


@pytest.fixture
def fd():
    fd = os.memfd_create("arena")
    os.ftruncate(fd, 2 * SEGMENT_BYTES)
    Arena(fd).fill(SOURCE, memoryview(DATA))
    yield fd
    os.close(fd)


@pytest.fixture
async def auxiliaries():
    yield (auxiliaries := Auxiliaries("transfer-0", AwakeClock()))
    await auxiliaries.close()


@pytest.fixture
async def store_client(store, fd, auxiliaries):
    store_client = StoreClient(store.conf, fd, auxiliaries)
    assert await store_client.run(Connect()) is None
    return store_client


async def fails_in_time(store_client, store_call):
    began = time.monotonic()
    failure = await store_client.run(store_call)
    assert time.monotonic() - began < 3
    assert failure is not None and "\n" not in failure
    return failure


def at_once(kind, start):
    """DATA's bytes from `start` on, in as many segments as one call may have."""
    size = SEGMENT_BYTES // MOST_IN_FLIGHT
    return kind({f"key-{i}": ((start + i * size, size),) for i in range(MOST_IN_FLIGHT)})


async def works(store_client, fd):
    os.pwrite(fd, bytes(SEGMENT_BYTES), SEGMENT_BYTES)
    uploads, downloads = at_once(Upload, 0), at_once(Download, SEGMENT_BYTES)
    for store_call in (uploads, downloads, Delete(list(uploads.segments))):
        assert await store_client.run(store_call) is None
    return os.pread(fd, SEGMENT_BYTES, SEGMENT_BYTES) == DATA


async def test_a_segment_comes_back_as_it_was_put_and_is_gone_once_deleted(store_client, fd):
    assert await works(store_client, fd)
    assert "is gone" in await store_client.run(at_once(Download, SEGMENT_BYTES))
    assert await store_client.run(Delete(["key-0", "never-put"])) is None


async def test_a_segment_may_lie_in_pieces_at_either_end_but_must_have_its_length(store_client, fd):
    assert await store_client.run(Upload({"pieces": ((10, 3), (0, 2))})) is None
    assert await store_client.run(Download({"pieces": ((104, 1), (100, 4))})) is None
    assert os.pread(fd, 5, 100) == DATA[11:13] + DATA[:2] + DATA[10:11]
    partly = Download({"pieces": ((0, 5),), "absent": ((5, 1),)})
    assert "absent is gone" in await store_client.run(partly)
    assert "holds 5 bytes" in await store_client.run(Download({"pieces": ((0, 6),)}))


async def test_a_segment_that_nobody_deletes_expires(store_client):
    assert await store_client.run(Upload({"brief": ((0, 1),)}, expiry_s=1)) is None
    async with asyncio.timeout(30):
        while (failure := await store_client.run(Download({"brief": ((0, 1),)}))) is None:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
    assert "is gone" in failure


async def test_a_full_store_says_so_and_evicts_nothing(store, store_client, fd):
    names = [f"filler-{index}" for index in range(2 * MEMORY_MB)]
    for name in names:
        if (failure := await store_client.run(Upload({name: SOURCE}))) is not None:
            break
    assert FULL[store.backend] in failure
    assert await store_client.run(Download({names[0]: TARGET})) is None
    assert await store_client.run(Delete(names)) is None
    assert await works(store_client, fd)


async def test_a_frozen_store_fails_a_call_in_time_and_the_next_works(store, store_client, fd):
    store.freeze()
    try:
        # Its other threads answer until the one that gets the signal has had a CPU.
        stopped = os.WSTOPPED | os.WEXITED | os.WNOWAIT
        await asyncio.to_thread(os.waitid, os.P_PID, store.process.pid, stopped)
        assert FROZEN[store.backend] in await fails_in_time(store_client, at_once(Upload, 0))
    finally:
        store.thaw()
    assert await works(store_client, fd)


async def test_a_dead_store_fails_a_call_in_time_and_its_successor_serves_at_once(
    store, store_client, fd, auxiliaries
):
    idle = StoreClient(store.conf, fd, auxiliaries)
    assert await works(idle, fd)
    store.kill()
    try:
        assert DEAD[store.backend] in await fails_in_time(store_client, Upload({"key": SOURCE}))
    finally:
        store.start()
    assert await works(store_client, fd)
    assert await works(idle, fd), "a store client that never saw the store go"


@pytest.mark.parametrize("store", ["valkey"], indirect=True)
async def test_a_client_that_keeps_failing_is_replaced(store_client, monkeypatch):
    monkeypatch.setattr("actors.transfer.remote.store_client._FAILING_S", 0)
    first = store_client.auxiliary.process()
    for replaced in (False, True):
        assert await store_client.run(Download({"absent": TARGET})) is not None
        assert (store_client.auxiliary.process() is not first) == replaced


@pytest.mark.parametrize("store", ["valkey"], indirect=True)
async def test_a_client_that_hangs_is_gone_before_its_call_fails(store_client, fd):
    hung = store_client.auxiliary.process().child
    hung.signal(signal.SIGSTOP)
    assert "no answer" in await fails_in_time(store_client, Download({"key": TARGET}))
    assert hung.status.result() == -signal.SIGKILL
    assert await works(store_client, fd)
    (process := store_client.auxiliary.process()).child.signal(signal.SIGKILL)
    await process.reaped()
    assert await works(store_client, fd)
