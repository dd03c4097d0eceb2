"""Carries a process's control link over the link between its host and the supervisor."""

import asyncio
import socket
from typing import cast

from supervisor.cluster.messages import Relayed
from supervisor.ipc.link import Link


class Relay(asyncio.Protocol):
    """One end of a relay: forwards the bytes of a local socket to the other host, unparsed."""

    def __init__(self, process: int, link: Link) -> None:
        self._process = process
        self._link = link
        self._transport: asyncio.Transport | None = None

    async def attach(self, sock: socket.socket) -> None:
        await asyncio.get_running_loop().connect_accepted_socket(lambda: self, sock)

    def deliver(self, data: bytes) -> None:
        if not data:
            self.close()
        elif self._transport is not None and not self._transport.is_closing():
            self._transport.write(data)

    def close(self) -> None:
        if self._transport is not None:
            self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._link.post(Relayed(self._process, data))

    def connection_lost(self, exc: Exception | None) -> None:
        self._link.post(Relayed(self._process, b""))
