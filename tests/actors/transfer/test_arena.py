import asyncio
import os

import pytest
from msgspec.structs import replace

from actors.transfer.arena import Arena, arena_address, fetch
from actors.transfer.copies import copy_in, copy_out
from actors.transfer.protocol import Handle
from supervisor.ipc.link import hand_out, listen

DATA = memoryview(bytes(range(1, 31)))


def read(arena, handle):
    copy = memoryview(bytearray(len(DATA)))
    return copy if copy_out(arena, handle, copy) else None


@pytest.fixture
def fd():
    fd = os.memfd_create("arena")
    os.ftruncate(fd, 100)
    yield fd
    os.close(fd)


@pytest.fixture
def handle(fd):
    """Of DATA, written in two pieces."""
    handle = Handle("key", 1, 2, ((60, 10), (5, 20)), None)
    return replace(handle, checksum=copy_in(Arena(fd), handle, DATA))


def test_a_reader_gets_a_copy_of_its_own_which_later_damage_does_not_touch(fd, handle):
    arena = Arena(fd)
    copy = read(arena, handle)
    arena.damage(handle)
    assert copy == DATA
    assert read(arena, handle) is None


def test_damage_to_any_byte_of_an_item_and_to_no_other_is_found(fd, handle):
    arena, found = Arena(fd), []
    for offset in range(100):
        sound = os.pread(fd, 1, offset)
        os.pwrite(fd, bytes([sound[0] ^ 0x80]), offset)
        if read(arena, handle) is None:
            found.append(offset)
        os.pwrite(fd, sound, offset)
    assert found == [*range(5, 25), *range(60, 70)]


@pytest.mark.parametrize("change", [{"key": "other"}, {"incarnation": 2}, {"generation": 3}])
def test_sound_bytes_do_not_pass_under_another_identity(fd, handle, change):
    assert read(Arena(fd), replace(handle, **change)) is None


async def test_the_arena_can_be_fetched_only_while_its_owner_lives(fd, handle):
    mailbox, address = listen()
    listener, _ = listen(arena_address(address))
    with mailbox, listener:
        owner = asyncio.create_task(hand_out(listener, fd))
        assert read(await fetch(address), handle) == DATA
        owner.cancel()
        await asyncio.wait([owner])
    with pytest.raises(ConnectionError):
        await fetch(address)
