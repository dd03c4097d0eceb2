import asyncio
import gzip
import zlib
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from aiohttp import StreamReader

from actors.api.errors import ApiError
from actors.api.http.upload import PIECE_BYTES, SLOWEST_BYTES_PER_S, UPLOAD_TIMEOUT_S, Upload
from actors.api.memory.budget import MB, MemoryAccount, MemoryBudget
from tests.stepped_clock import SteppedClock

TEXT = b"".join(b"%d " % number for number in range(200_000))


class Client:
    """Feeds one upload, of which `task` is the reading."""

    def __init__(self, budget, clock, length=None, encoding=""):
        self.content = StreamReader(Mock(), PIECE_BYTES, loop=asyncio.get_running_loop())
        headers = {"Content-Encoding": encoding}
        request = SimpleNamespace(content=self.content, content_length=length, headers=headers)
        self.account = MemoryAccount(budget)
        self.task = asyncio.create_task(Upload(request, self.account, clock).read())
        self.task.add_done_callback(lambda task: task.exception() and self.account.close())

    async def send(self, data):
        self.content.feed_data(data)
        self.content.feed_eof()
        return await self.task


@pytest.fixture
def clock():
    return SteppedClock()


@pytest.fixture
def budget(clock):
    return MemoryBudget(512 * MB, clock)


@pytest.mark.parametrize(
    ("encoding", "sent"),
    [
        ("", TEXT),
        ("GZIP", gzip.compress(TEXT)),
        ("gzip", gzip.compress(TEXT[:99]) + gzip.compress(TEXT[99:])),
        ("deflate", zlib.compress(TEXT)),
        ("deflate", zlib.compress(TEXT, wbits=-15)),
    ],
    ids=["plain", "gzip", "joined", "zlib", "raw"],
)
async def test_a_body_counts_at_its_size_after_decompression(budget, clock, encoding, sent):
    assert await Client(budget, clock, len(sent), encoding).send(sent) == TEXT
    assert budget.used == len(TEXT)


@pytest.mark.parametrize(
    ("encoding", "sent", "status", "words"),
    [
        ("gzip", gzip.compress(TEXT)[:-9], 400, "cut short"),
        ("gzip", b"not gzip", 400, "not valid gzip"),
        ("br", b"a", 415, "use gzip"),
        ("gzip", gzip.compress(bytes(8 * MB)), 413, "api.max_memory_mb is 32"),
    ],
    ids=["short", "other", "unknown", "large"],
)
async def test_a_body_that_cannot_be_read_is_told_why(clock, encoding, sent, status, words):
    with pytest.raises(ApiError, match=words) as caught:
        await Client(MemoryBudget(32 * MB, clock), clock, len(sent), encoding).send(sent)
    assert caught.value.status == status


@pytest.mark.parametrize(("head_start", "each_second"), [(1, 0), (1, 1), (60 * MB, 0)])
async def test_an_upload_that_stops_or_trickles_ends_at_its_deadline(
    budget, clock, head_start, each_second
):
    client = Client(budget, clock, 63 * MB)
    client.content.feed_data(bytes(head_start))
    await clock.advance(0)
    assert budget.used == (1 if head_start == 1 else 63 * MB)
    while not client.task.done():
        client.content.feed_data(bytes(each_second))
        await clock.advance(0)
        await clock.advance(1)
    assert UPLOAD_TIMEOUT_S <= clock.now() <= UPLOAD_TIMEOUT_S + 2
    assert (client.task.exception().status, client.task.exception().code) == (408, "upload_timeout")


async def test_compressed_bodies_that_cannot_all_fit_wait_before_they_are_inflated(budget, clock):
    packed = gzip.compress(bytes(60 * MB))
    clients = [Client(budget, clock, len(packed), "gzip") for _ in range(40)]
    for client in clients:
        client.content.feed_data(packed[:1000])
    for _ in range(10):
        await clock.advance(0)
    assert sum(client.account.held > 0 for client in clients) <= 8
    for _ in range(2 * int(UPLOAD_TIMEOUT_S)):
        await clock.advance(1)
    assert budget.used == 0


async def test_a_slow_link_may_take_minutes(budget, clock):
    client = Client(budget, clock, 300 * SLOWEST_BYTES_PER_S)
    for _ in range(300):
        await clock.advance(1)
        client.content.feed_data(bytes(SLOWEST_BYTES_PER_S))
        await clock.advance(0)
    assert len(await client.send(b"")) == 300 * SLOWEST_BYTES_PER_S


async def test_stalled_uploads_give_their_memory_to_one_that_waits(budget, clock):
    stalled = [Client(budget, clock, 63 * MB) for _ in range(4)]
    for client in stalled:
        client.content.feed_data(bytes(PIECE_BYTES))
    for _ in range(5):
        await clock.advance(1)
    assert budget.used == 4 * 63 * MB

    honest = Client(budget, clock, 60 * MB)
    sending = asyncio.create_task(honest.send(bytes(60 * MB)))
    await clock.advance(0)
    assert honest.account.held == 0
    await clock.advance(1)
    assert len(await sending) == 60 * MB
    for _ in range(int(UPLOAD_TIMEOUT_S)):
        await clock.advance(1)
    assert 429 in [client.task.exception().status for client in stalled]
