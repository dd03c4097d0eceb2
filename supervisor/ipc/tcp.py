"""Links between hosts. Both ends prove that they hold the tree's secret. Nothing is encrypted."""

import asyncio
import hmac
import secrets
import socket
import struct
from collections.abc import Callable
from typing import Any

import msgspec

from supervisor.ipc.link import MAX_FRAME_BYTES, Link
from supervisor.runtime.clock import AwakeClock

_NONCE_BYTES = 32
_PROOF_S = 30.0
_PULSES_PER_TIMEOUT = 10
# A kernel whose process has stopped reading answers at most one window probe in half a second.
_IGNORED_PROBES = 2
# Of Linux's tcp_info: unanswered window probes, unacknowledged segments, acknowledged bytes.
_TCP_INFO = struct.Struct("=3xB20xI92xQ")


class Site(msgspec.Struct, frozen=True):
    """A host's place in a tree that spans several."""

    host: str
    ip: str
    secret: bytes
    # A link is down once the other host has acknowledged nothing for this long.
    timeout_s: float


class TcpLink(Link):
    """A link that closes when the other host's kernel stops acknowledging.

    A slow peer never causes that. An empty frame is sent now and then, to give that kernel
    something to acknowledge.
    """

    def __init__(
        self,
        site: Site,
        clock: AwakeClock,
        inbox: Any,
        on_message: Callable[[Any], None],
        on_close: Callable[[str], None],
    ) -> None:
        super().__init__(inbox, on_message, on_close)
        self._site = site
        self._clock = clock
        self._limit_bytes = 2 * _NONCE_BYTES
        self._nonce = secrets.token_bytes(_NONCE_BYTES)
        # Handles the next frame of the handshake. None once the handshake is over.
        self._shake: Callable[[bytes], None] | None = self._check_caller
        self._calling = False
        self._settled = asyncio.Event()
        self._acknowledged = 0
        self._made_at = self._heard_at = clock.now()
        self.timed_out = False

    async def dial(self, endpoint: str) -> None:
        """Returns with the link authenticated or closed. Raises OSError if it cannot connect."""
        self._calling, self._shake = True, self._answer
        loop, timeout_s = asyncio.get_running_loop(), self._site.timeout_s
        ip, port = split(endpoint)
        sock = socket.socket(_family(ip))
        try:
            sock.setblocking(False)
            async with self._clock.timeout(timeout_s):
                await loop.sock_connect(sock, (ip, port))
        except BaseException as error:
            sock.close()
            if isinstance(error, TimeoutError):
                self.timed_out = True
                raise TimeoutError(f"no answer from {endpoint} in {timeout_s:g} s") from None
            raise
        try:
            await self.attach(sock)
            await self._settled.wait()
        except asyncio.CancelledError:
            self.close()
            raise

    @property
    def proven(self) -> bool:
        return self._shake is None

    @property
    def backed_up(self) -> bool:
        return self._transport is not None and self._transport.get_write_buffer_size() > 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        if self.closed:
            return
        self._socket = transport.get_extra_info("socket")
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if not self._calling:
            self._write(self._nonce)
        self._pulse()

    def connection_lost(self, exc: Exception | None) -> None:
        self._settled.set()
        super().connection_lost(exc)

    def _read(self, body: bytearray) -> None:
        if not body:
            return
        if self._shake is None:
            super()._read(body)
        else:
            self._shake(bytes(body))

    # The accepting end sends the challenge, and signs nothing until the caller has signed.

    def _answer(self, challenge: bytes) -> None:
        self._write(self._nonce + self._sign(b"caller", challenge, self._nonce))
        expected = self._sign(b"called", challenge, self._nonce)
        self._shake = lambda proof: self._verify(proof, expected)

    def _check_caller(self, answer: bytes) -> None:
        nonce, proof = answer[:_NONCE_BYTES], answer[_NONCE_BYTES:]
        self._verify(proof, self._sign(b"caller", self._nonce, nonce))
        self._write(self._sign(b"called", self._nonce, nonce))

    def _sign(self, end: bytes, challenge: bytes, nonce: bytes) -> bytes:
        return hmac.digest(self._site.secret, end + challenge + nonce, "sha256")

    def _verify(self, proof: bytes, expected: bytes) -> None:
        if hmac.compare_digest(proof, expected):
            self._shake, self._limit_bytes = None, MAX_FRAME_BYTES
            self._settled.set()
        else:
            self.close("the peer does not hold the tree's secret")

    def _pulse(self) -> None:
        assert self._transport is not None
        if self.closed or self._transport.is_closing():
            return
        now, timeout_s = self._clock.now(), self._site.timeout_s
        info = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        probes, unacknowledged, acknowledged = _TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0"))
        if acknowledged != self._acknowledged or not (probes or unacknowledged):
            self._acknowledged, self._heard_at = acknowledged, now
        if now - self._heard_at >= timeout_s and (unacknowledged or probes > _IGNORED_PROBES):
            self.timed_out = True
            self.close(f"nothing was acknowledged for {now - self._heard_at:.1f} s")
        elif not (self.proven or self._calling) and now - self._made_at >= _PROOF_S:
            self.close(f"the caller gave no proof in {_PROOF_S:g} s")
        else:
            if not self.backed_up:
                self._write(b"")
            asyncio.get_running_loop().call_later(timeout_s / _PULSES_PER_TIMEOUT, self._pulse)


def listen(ip: str) -> tuple[socket.socket, str]:
    """A socket on a free port, and its endpoint."""
    sock = socket.create_server((ip, 0), family=_family(ip), backlog=1024)
    port = sock.getsockname()[1]
    return sock, f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"


def split(endpoint: str) -> tuple[str, int]:
    host, _, port = endpoint.rpartition(":")
    return host.strip("[]"), int(port)


def _family(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET
