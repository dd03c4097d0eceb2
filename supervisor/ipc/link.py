"""Typed messages over a stream socket: four bytes of length, then MessagePack."""

import asyncio
import errno
import os
import secrets
import socket
import struct
from collections.abc import Callable
from typing import Any, cast

import msgspec

MAX_FRAME_BYTES = 256 << 20
_WRITE_BUFFER_BYTES = 1 << 20
_SHORTAGE_POLL_S = 0.1
_LENGTH = struct.Struct("<I")
_encode = msgspec.msgpack.Encoder().encode


class Link(asyncio.Protocol):
    """A link to a peer. Messages arrive in order, at a handler that does not wait.

    A reader therefore never falls behind. As in Erlang, sending to a dead peer is no error: the
    message is dropped, and a `Down` follows.
    """

    _limit_bytes = MAX_FRAME_BYTES

    def __init__(
        self,
        inbox: Any,
        on_message: Callable[[Any], None],
        on_close: Callable[[str], None] = lambda cause: None,
    ) -> None:
        self.expect(inbox, on_message)
        self._on_close = on_close
        self._transport: asyncio.Transport | None = None
        self._received = bytearray()
        self._senders = asyncio.Lock()
        self._is_writable = asyncio.Event()
        self._cause = "end of stream"
        self.closed = False

    def expect(self, inbox: Any, on_message: Callable[[Any], None]) -> None:
        """From the next frame on, accepts the messages of the union `inbox`."""
        self._decode = msgspec.msgpack.Decoder(inbox).decode
        self._on_message = on_message

    async def attach(self, sock: socket.socket) -> None:
        await asyncio.get_running_loop().connect_accepted_socket(lambda: self, sock)

    def post(self, message: msgspec.Struct) -> None:
        """Writes a small message now, ahead of the messages that wait in `send`."""
        self._write(_encode(message))

    async def send(self, message: msgspec.Struct) -> None:
        """Waits in FIFO order for buffer space or a closed link. If cancelled, it sends nothing."""
        async with self._senders:
            await self.writable()
            self.post(message)

    async def writable(self) -> None:
        await self._is_writable.wait()

    def close(self, cause: str = "closed") -> None:
        """Drops all that is still unread or unsent."""
        if not self.closed:
            self.closed, self._cause = True, cause
            self._is_writable.set()
            if self._transport is not None:
                self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(_WRITE_BUFFER_BYTES)
        self._is_writable.set()
        if self.closed:
            self._transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed = True
        self._is_writable.set()
        self._on_close(str(exc) if exc else self._cause)

    def pause_writing(self) -> None:
        self._is_writable.clear()

    def resume_writing(self) -> None:
        self._is_writable.set()

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        while len(received) >= _LENGTH.size and not self.closed:
            (length,) = _LENGTH.unpack_from(received)
            end = _LENGTH.size + length
            if length > self._limit_bytes:
                self.close(f"a frame of {length} bytes is over the limit")
                return
            if len(received) < end:
                return
            body = received[_LENGTH.size : end]
            del received[:end]
            self._read(body)

    def _read(self, body: bytearray) -> None:
        try:
            message = self._decode(body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            self.close(f"malformed message: {error}")
        else:
            self._on_message(message)

    def _write(self, body: bytes) -> None:
        if self.closed:
            return
        assert self._transport is not None
        if self._transport.get_write_buffer_size() > MAX_FRAME_BYTES:
            self.close("the peer has stopped reading")
        elif not self._transport.is_closing():
            self._transport.writelines((_LENGTH.pack(len(body)), body))  # no copy of an image


def listen(address: str | None = None) -> tuple[socket.socket, str]:
    """A socket in Linux's abstract namespace, which leaves no file behind when its owner dies."""
    address = address or f"vigil-{secrets.token_hex(12)}"
    sock = socket.socket(socket.AF_UNIX)
    sock.bind("\0" + address)
    sock.listen(1024)
    sock.setblocking(False)
    return sock, address


async def accept(listener: socket.socket) -> socket.socket:
    """The next connection from this user. An abstract socket has no permissions of its own."""
    while True:
        try:
            sock, _ = await asyncio.get_running_loop().sock_accept(listener)
        except OSError as error:
            await wait_out_shortage(error)  # the connection waits in the backlog
            continue
        if _same_user(sock):
            return sock
        sock.close()


async def wait_out_shortage(error: OSError) -> None:
    """Waits a moment if `error` says that no file descriptor is free. Raises any other error."""
    if error.errno not in (errno.EMFILE, errno.ENFILE):
        raise error
    await asyncio.sleep(_SHORTAGE_POLL_S)


def dial(address: str) -> socket.socket:
    """Connects, or raises OSError. It never waits: the kernel queues the connection."""
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.setblocking(False)
        sock.connect("\0" + address)
        if not _same_user(sock):
            raise PermissionError(f"{address} belongs to another user")
    except OSError:
        sock.close()
        raise
    return sock


async def hand_out(listener: socket.socket, fd: int) -> None:
    """Sends each caller a copy of `fd`. asyncio's transports cannot carry a descriptor."""
    while True:
        with await accept(listener) as sock:
            try:
                socket.send_fds(sock, [b"fd"], [fd])
            except ConnectionError:
                continue  # the caller has died, and that is reported by its own Down


async def fetch_fd(address: str) -> int:
    """Fetches the descriptor that `hand_out` serves. Raises ConnectionError if its actor died."""
    with dial(address) as sock:
        _, fds = await receive_fds(sock, 1)
    if not fds:
        raise ConnectionResetError("the descriptor was not handed over")
    return fds[0]


async def receive_fds(sock: socket.socket, most: int) -> tuple[bytes, list[int]]:
    """One message and its descriptors, from a non-blocking socket. Empty at end of stream."""
    loop = asyncio.get_running_loop()
    readable = asyncio.Event()
    loop.add_reader(sock.fileno(), readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(sock.fileno())
    data, fds, _, _ = socket.recv_fds(sock, 4096, most)
    return data, fds


def _same_user(sock: socket.socket) -> bool:
    _, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(uid == os.geteuid())
