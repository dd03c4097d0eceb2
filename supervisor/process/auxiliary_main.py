"""What runs inside an auxiliary process: `python -m` starts it, and it calls the spec's entry.

The process shares a socket and a memfd with its owner. A frame on the socket is four bytes of
length and then MessagePack, and the first one carries the descriptors. The memfd's first page holds
a heartbeat and the cause of a crash, and the spec's arguments follow that page.
"""

import mmap
import os
import pkgutil
import select
import signal
import socket
import struct
import sys
import traceback
from typing import Any, NoReturn

import msgspec

from supervisor.process.linux import GROUP_SIGNALS, die_with_parent, set_title

BEAT_S = 0.25
LENGTH = struct.Struct("<I")
# The offsets in the shared page.
HEARTBEAT, CAUSE = 0, 1
_MOST_FDS = 8


def frame(message: object) -> bytes:
    body = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(body)) + body


class Owner:
    """An auxiliary's link to the process that started it. Every method blocks."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        _, (page, *self.fds) = self._read()
        self._args = os.pread(page, os.fstat(page).st_size, mmap.PAGESIZE)
        self._page = mmap.mmap(page, mmap.PAGESIZE)
        os.close(page)

    def args(self, kind: Any) -> Any:
        return msgspec.msgpack.decode(self._args, type=kind)

    def ready(self) -> None:
        """From now on the process counts as frozen if it sleeps for long without a heartbeat."""
        self.beat()
        self._socket.sendall(LENGTH.pack(0))

    def beat(self) -> None:
        """`receive` beats by itself. Only a process that sleeps elsewhere needs to call this."""
        self._page[HEARTBEAT] = (self._page[HEARTBEAT] + 1) % 256

    def receive(self, kind: Any) -> Any:
        return self.receive_with_fds(kind)[0]

    def receive_with_fds(self, kind: Any) -> tuple[Any, list[int]]:
        # Not a heartbeat thread: a fork server must have none, and a library may hold the GIL.
        readable = select.poll()
        readable.register(self._socket, select.POLLIN)
        while not readable.poll(BEAT_S * 1000):
            self.beat()
        self.beat()
        body, fds = self._read()
        return msgspec.msgpack.decode(body, type=kind), fds

    def send(self, message: object) -> None:
        self._socket.sendall(frame(message))

    def close(self) -> None:
        """Closes the link, for a process that goes on as something else, such as an actor."""
        self._socket.close()
        self._page.close()

    def crash(self, error: BaseException) -> NoReturn:
        traceback.print_exception(error)
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        self._page.seek(CAUSE)
        self._page.write(cause.encode(errors="replace")[: mmap.PAGESIZE - CAUSE])
        os._exit(1)

    def _read(self) -> tuple[bytearray, list[int]]:
        header, fds = self._read_exactly(LENGTH.size)
        return self._read_exactly(LENGTH.unpack(header)[0])[0], fds

    def _read_exactly(self, size: int) -> tuple[bytearray, list[int]]:
        data, fds = bytearray(), []
        while len(data) < size:
            more, more_fds, _, _ = socket.recv_fds(
                self._socket, min(size - len(data), 1 << 20), _MOST_FDS
            )
            if not more:
                os._exit(0)  # the owner has no more use for this process
            data += more
            fds += more_fds
        return data, fds


def main(parent: int, kind: str, entry: str) -> NoReturn:
    die_with_parent(parent)
    for number in GROUP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, GROUP_SIGNALS)
    set_title(kind.replace("_", " "))
    # A copy of one of the owner's sockets would keep its peer from seeing it close.
    os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
    owner = Owner(socket.socket(fileno=os.dup(0)))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    try:
        pkgutil.resolve_name(entry)(owner)
    except BaseException as error:
        owner.crash(error)
    os._exit(0)  # a library's own clean-up may hang


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
