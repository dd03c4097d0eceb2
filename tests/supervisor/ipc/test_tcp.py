import asyncio
import socket
import struct

import msgspec
import pytest
from msgspec.structs import replace

from supervisor.ipc import tcp
from supervisor.ipc.link import MAX_FRAME_BYTES
from supervisor.ipc.tcp import Site, TcpLink
from supervisor.runtime.clock import AwakeClock
from tests.supervisor.harness import until

SITE = Site("a", "127.0.0.1", b"the secret", 0.5)


class Letter(msgspec.Struct, tag=True):
    data: bytes


def framed(body):
    return struct.pack("<I", len(body)) + body


class Mailbox:
    def __init__(self):
        self.clock = AwakeClock()
        self.letters, self.causes, self.links, self.callers = [], [], [], []
        self.sock, self.endpoint = tcp.listen(SITE.ip)

    def answer(self):
        self.links.append(
            TcpLink(SITE, self.clock, Letter, self.letters.append, self.causes.append)
        )
        return self.links[-1]

    async def call(self, site=SITE, endpoint=None):
        link = TcpLink(site, self.clock, Letter, self.letters.append, lambda cause: None)
        self.callers.append(link)
        await link.dial(endpoint or self.endpoint)
        return link

    def raw(self):
        return socket.create_connection(tcp.split(self.endpoint))


@pytest.fixture
async def mailbox():
    mailbox = Mailbox()
    server = await asyncio.get_running_loop().create_server(mailbox.answer, sock=mailbox.sock)
    yield mailbox
    server.close()
    for link in mailbox.links + mailbox.callers:
        link.close()
    await until(lambda: len(mailbox.causes) == len(mailbox.links))


async def test_a_caller_with_another_secret_is_refused(mailbox):
    link = await mailbox.call(replace(SITE, secret=b"a guess"))
    assert (link.proven, link.closed) == (False, True)
    assert await until(lambda: mailbox.causes) == ["the peer does not hold the tree's secret"]


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (framed(msgspec.msgpack.encode(Letter(b"unproven"))) * 2, "does not hold"),
        (struct.pack("<I", 65), "over the limit"),
        (b"GET / HTTP/1.1\r\n\r\n", "over the limit"),
        (framed(b""), "gave no proof"),
    ],
    ids=["message", "large", "http", "silent"],
)
async def test_nothing_is_decoded_before_the_proof(mailbox, monkeypatch, sent, cause):
    monkeypatch.setattr(tcp, "_PROOF_S", 1.0)
    with mailbox.raw() as sock:
        sock.sendall(sent)
        assert cause in (await until(lambda: mailbox.causes))[0]
    assert mailbox.letters == []


async def test_a_proof_is_good_for_one_link_only(mailbox, monkeypatch):
    written, write = [], TcpLink._write

    def record(link, body):
        written.append(body)
        write(link, body)

    monkeypatch.setattr(TcpLink, "_write", record)
    assert (await mailbox.call()).proven
    with mailbox.raw() as sock:
        sock.sendall(framed(max(written, key=len)))
        assert await until(lambda: mailbox.causes) == ["the peer does not hold the tree's secret"]


async def test_a_caller_believes_no_listener_without_the_secret(mailbox):
    async def pretend(reader, writer):
        writer.write(framed(bytes(32)) * 2 + framed(msgspec.msgpack.encode(Letter(b"lie"))))
        await reader.read()
        writer.close()

    sock, endpoint = tcp.listen(SITE.ip)
    async with await asyncio.start_server(pretend, sock=sock):
        link = await mailbox.call(endpoint=endpoint)
    assert (link.proven, link.closed, mailbox.letters) == (False, True, [])


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (framed(b"\xc1"), "malformed"),
        (struct.pack("<I", MAX_FRAME_BYTES + 1), "over the limit"),
        (framed(bytes(1000))[:10], "end of stream"),
    ],
    ids=["malformed", "oversized", "cut"],
)
async def test_a_bad_frame_closes_its_own_link_and_no_other(mailbox, bad, cause):
    broken, sound = await mailbox.call(), await mailbox.call()
    broken._transport.write(bad)
    broken._transport.write_eof()
    broken.closed = True
    assert cause in (await until(lambda: mailbox.causes))[0]
    sound.post(Letter(b"still here"))
    assert await until(lambda: mailbox.letters) == [Letter(b"still here")]


async def test_a_peer_that_does_not_read_for_many_timeouts_is_slow_and_not_lost(mailbox):
    link = await mailbox.call()
    mailbox.links[0]._transport.pause_reading()
    link.post(bulk := Letter(bytes(32 << 20)))
    await mailbox.clock.sleep(4 * SITE.timeout_s)
    assert link.backed_up
    assert not link.closed
    mailbox.links[0]._transport.resume_reading()
    assert await until(lambda: mailbox.letters) == [bulk]
