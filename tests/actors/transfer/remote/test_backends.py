"""What every store must do, through a real porter and against its real server."""

import asyncio
import os
import random
import signal
import time

import pytest

from actors.transfer.arena import Arena
from actors.transfer.remote.sender import PARCEL_BYTES
from actors.transfer.remote.store_calls import Connect, Delete, Download, Upload
from actors.transfer.remote.store_client import Porter
from bench.hosts.namespaces import Network
from bench.hosts.stores import BACKENDS, Store
from conf.schema import TransferConf
from supervisor.runtime.clock import AwakeClock

MEMORY_MB = 24
DATA = random.Random(0).randbytes(PARCEL_BYTES)
SOURCE, TARGET = ((0, PARCEL_BYTES),), ((PARCEL_BYTES, PARCEL_BYTES),)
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
    os.ftruncate(fd, 2 * PARCEL_BYTES)
    Arena(fd).fill(SOURCE, memoryview(DATA))
    yield fd
    os.close(fd)


@pytest.fixture
async def porter(store, fd):
    porter = Porter(TransferConf(store.backend, store.address), fd, AwakeClock())
    assert await porter.run(Connect()) is None
    yield porter
    await porter.close()


async def fails_in_time(porter, errand):
    began = time.monotonic()
    failure = await porter.run(errand)
    assert time.monotonic() - began < 3
    assert failure is not None and "\n" not in failure
    return failure


async def works(porter, fd):
    os.pwrite(fd, bytes(PARCEL_BYTES), PARCEL_BYTES)
    for errand in (Upload("key", SOURCE), Download("key", TARGET), Delete(["key"])):
        assert await porter.run(errand) is None
    return os.pread(fd, PARCEL_BYTES, PARCEL_BYTES) == DATA


async def test_a_parcel_comes_back_as_it_was_put_and_is_gone_once_deleted(porter, fd):
    assert await works(porter, fd)
    assert "is gone" in await porter.run(Download("key", TARGET))
    assert await porter.run(Delete(["key", "never-put"])) is None


async def test_a_parcel_may_lie_in_pieces_at_either_end_but_must_have_its_length(porter, fd):
    assert await porter.run(Upload("pieces", ((10, 3), (0, 2)))) is None
    assert await porter.run(Download("pieces", ((104, 1), (100, 4)))) is None
    assert os.pread(fd, 5, 100) == DATA[11:13] + DATA[:2] + DATA[10:11]
    assert "holds 5 bytes" in await porter.run(Download("pieces", ((0, 6),)))


async def test_a_parcel_that_nobody_deletes_expires(porter):
    assert await porter.run(Upload("brief", ((0, 1),), expiry_s=1)) is None
    async with asyncio.timeout(30):
        while (failure := await porter.run(Download("brief", ((0, 1),)))) is None:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
    assert "is gone" in failure


async def test_a_full_store_says_so_and_evicts_nothing(store, porter, fd):
    names = [f"filler-{index}" for index in range(2 * MEMORY_MB)]
    for name in names:
        if (failure := await porter.run(Upload(name, SOURCE))) is not None:
            break
    assert FULL[store.backend] in failure
    assert await porter.run(Download(names[0], TARGET)) is None
    assert await porter.run(Delete(names)) is None
    assert await works(porter, fd)


async def test_a_frozen_store_fails_a_call_in_time_and_the_next_works(store, porter, fd):
    store.freeze()
    try:
        # Its other threads answer until the one that gets the signal has had a CPU.
        stopped = os.WSTOPPED | os.WEXITED | os.WNOWAIT
        await asyncio.to_thread(os.waitid, os.P_PID, store.process.pid, stopped)
        assert FROZEN[store.backend] in await fails_in_time(porter, Download("key", TARGET))
    finally:
        store.thaw()
    assert await works(porter, fd)


async def test_a_dead_store_fails_a_call_in_time_and_its_successor_serves_at_once(
    store, porter, fd
):
    idle = Porter(TransferConf(store.backend, store.address), fd, AwakeClock())
    assert await works(idle, fd)
    store.kill()
    try:
        assert DEAD[store.backend] in await fails_in_time(porter, Upload("key", SOURCE))
    finally:
        store.start()
    assert await works(porter, fd)
    assert await works(idle, fd), "a porter that never saw the store go"
    await idle.close()


@pytest.mark.parametrize("store", ["valkey"], indirect=True)
async def test_a_porter_that_keeps_failing_is_replaced(porter, monkeypatch):
    monkeypatch.setattr("actors.transfer.remote.store_client._FAILING_S", 0)
    first = porter.process
    for replaced in (False, True):
        assert await porter.run(Download("absent", TARGET)) is not None
        assert (porter.process is not first) == replaced


@pytest.mark.parametrize("store", ["valkey"], indirect=True)
async def test_a_porter_that_hangs_is_gone_before_its_errand_fails(porter, fd):
    hung = porter.process
    hung.send_signal(signal.SIGSTOP)
    assert "no answer" in await fails_in_time(porter, Download("key", TARGET))
    assert hung.returncode == -signal.SIGKILL
    assert await works(porter, fd)
    porter.process.kill()
    porter.process.wait()
    assert await works(porter, fd)
