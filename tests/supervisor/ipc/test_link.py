import asyncio
import socket
import struct

import msgspec
import pytest

from supervisor.ipc import link as links
from supervisor.ipc.link import MAX_FRAME_BYTES, Link
from tests.supervisor.harness import until

# More than the link's buffer and the kernel's together.
BULK = bytes(16 << 20)


class Letter(msgspec.Struct, tag=True):
    text: str
    data: bytes = b""


class Stranger(msgspec.Struct, tag=True):
    pass


class End:
    def __init__(self):
        self.letters, self.causes = [], []
        self.link = Link(Letter, self.letters.append, self.causes.append)

    async def texts(self, count):
        await until(lambda: len(self.letters) >= count)
        return [letter.text for letter in self.letters]


def framed(body):
    return struct.pack("<I", len(body)) + body


def frame(message):
    return framed(msgspec.msgpack.encode(message))


@pytest.fixture
async def wire():
    """One end, and the far socket, which nobody reads until `far` is attached to it."""
    ours, theirs = socket.socketpair()
    near, far = End(), End()
    await near.link.attach(ours)
    yield near, theirs, far
    near.link.close()
    far.link.close()
    await until(lambda: near.causes)
    if far.link._transport is None:
        theirs.close()


async def blocked_send(link, text):
    task = asyncio.create_task(link.send(Letter(text)))
    for _ in range(10):
        await asyncio.sleep(0)
    assert not task.done()
    return task


@pytest.mark.parametrize("piece", [1, 3, 7, 1000])
def test_messages_arrive_whole_and_in_order_however_the_stream_is_cut_up(piece):
    letters = [Letter("é" * length) for length in range(10)]
    stream, end = b"".join(map(frame, letters)), End()
    for start in range(0, len(stream), piece):
        end.link.data_received(stream[start : start + piece])
    assert end.letters == letters


async def test_a_frame_that_is_cut_short_is_never_delivered(wire):
    near, theirs, _ = wire
    theirs.sendall(frame(Letter("whole")) + frame(Letter("cut"))[:-1])
    theirs.close()
    await until(lambda: near.causes)
    assert (near.letters, near.causes) == ([Letter("whole")], ["end of stream"])


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (framed(b""), "malformed message"),
        (framed(b"\xc1"), "malformed message"),
        (frame(Stranger()), "malformed message"),
        (frame({"type": "Letter", "text": 5}), "malformed message"),
        (frame(Letter("XX")).replace(b"XX", b"\xff\xff"), "malformed message"),
        (struct.pack("<I", MAX_FRAME_BYTES + 1), "over the limit"),
    ],
    ids=["empty", "garbage", "unknown", "mistyped", "not-utf-8", "oversized"],
)
async def test_a_bad_frame_closes_the_link_and_nothing_after_it_arrives(wire, bad, cause):
    near, theirs, _ = wire
    theirs.sendall(frame(Letter("before")) + bad + frame(Letter("after")))
    await until(lambda: near.causes)

    assert near.letters == [Letter("before")]
    assert len(near.causes) == 1
    assert cause in near.causes[0]


async def test_senders_wait_in_turn_for_room_and_a_post_overtakes_them(wire):
    near, theirs, far = wire
    await near.link.send(Letter("bulk", BULK))
    sends = [await blocked_send(near.link, text) for text in ("first", "second")]
    near.link.post(Letter("abort"))
    await far.link.attach(theirs)

    assert await far.texts(4) == ["bulk", "abort", "first", "second"]
    assert far.letters[0].data == BULK
    await asyncio.gather(*sends)


async def test_a_cancelled_send_has_sent_nothing_and_holds_nobody_up(wire):
    near, theirs, far = wire
    await near.link.send(Letter("bulk", BULK))
    sends = [await blocked_send(near.link, text) for text in ("head", "queued", "kept")]
    sends[0].cancel()
    sends[1].cancel()
    await far.link.attach(theirs)
    assert await far.texts(2) == ["bulk", "kept"]


async def test_the_peers_death_ends_a_wait_for_room_and_later_sends_are_no_error(wire):
    near, theirs, _ = wire
    await near.link.send(Letter("bulk", BULK))
    send = await blocked_send(near.link, "waiting")
    theirs.close()

    await asyncio.wait_for(send, 60)
    await asyncio.wait_for(near.link.send(Letter("late", BULK)), 60)
    assert near.link.closed


async def test_posts_to_a_peer_that_never_reads_hold_bounded_memory(wire, monkeypatch):
    monkeypatch.setattr(links, "MAX_FRAME_BYTES", len(BULK) // 2)
    near, _, _ = wire
    near.link.post(Letter("bulk", BULK))
    near.link.post(Letter("one more"))
    assert await until(lambda: near.causes) == ["the peer has stopped reading"]


def test_a_handler_that_closes_the_link_gets_no_more_of_what_was_read():
    letters = []
    link = Link(Letter, lambda letter: (letters.append(letter.text), link.close()))
    link.data_received(frame(Letter("one")) + frame(Letter("two")))
    assert letters == ["one"]


async def test_a_mailbox_can_be_dialled_only_while_it_is_open():
    listener, address = links.listen()
    with listener, links.dial(address) as caller, await links.accept(listener) as called:
        caller.send(b"x")
        assert called.recv(1) == b"x"
    with pytest.raises(ConnectionRefusedError):
        links.dial(address)
