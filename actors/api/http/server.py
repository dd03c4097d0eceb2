"""The API port's connections: aiohttp's server, with progress shown and errors in our shape."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Callable
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.http_exceptions import LineTooLong

from actors.api.errors import ApiError
from actors.api.http.app import REQUEST_ID, json_response, request_id
from actors.api.http.dialects import dialect_at
from actors.api.http.upload import PIECE_BYTES
from supervisor.admin.listeners import BACKLOG
from supervisor.runtime.ticking import Ticking
from supervisor.telemetry.http_log import without_the_clients_bytes

log = logging.getLogger(__name__)


class Runner(web.AppRunner):
    """Calls `tick` for each piece of work, since one loop iteration may have thousands."""

    def __init__(self, app: web.Application, tick: Callable[[], None]) -> None:
        super().__init__(app)
        self._tick = tick
        log.addFilter(without_the_clients_bytes)

    async def listen(self, sock: socket.socket, tls: ssl.SSLContext | None) -> None:
        if tls is not None:
            # A TLS handshake takes milliseconds, and happens before our connection class is called.
            tls.sni_callback = lambda *_: self._tick()
        if self.server is None:
            await self.setup()
        await web.SockSite(self, sock, backlog=BACKLOG, ssl_context=tls).start()

    async def _make_server(self) -> web.Server:
        return _Server(await super()._make_server(), self._tick)


class _Server(web.Server):
    def __init__(self, usual: web.Server, tick: Callable[[], None]) -> None:
        handle: Any = usual.request_handler
        super().__init__(
            # From Python 3.12 on, aiohttp makes its tasks without the loop's factory.
            lambda request: Ticking(handle(request), tick),
            request_factory=usual.request_factory,
            # This is what ends a request everywhere when its client leaves.
            handler_cancellation=True,
        )
        self._tick = tick

    def __call__(self) -> web.RequestHandler:
        self._tick()
        return _Connection(self, self._tick)


class _Connection(web.RequestHandler):
    def __init__(self, server: web.Server, tick: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()
        super().__init__(
            server,
            loop=loop,
            logger=log,
            access_log=None,  # type: ignore[arg-type]
            # No budget counts a connection's own buffer, so it is small and holds nothing inflated.
            read_bufsize=PIECE_BYTES,
            auto_decompress=False,
        )
        self._tick = tick

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._tick()
        super().connection_made(transport)

    def data_received(self, data: bytes) -> None:
        self._tick()
        super().data_received(data)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._tick()
        super().connection_lost(exc)

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """Handles errors outside any middleware. aiohttp's message could quote the API key."""
        super().handle_error(request, status, exc, message)  # logs the error
        if isinstance(exc, LineTooLong):
            error = ApiError(status, f"The URL or a header is over {self.max_line_size:,} bytes")
        elif isinstance(exc, HttpProcessingError):
            error = ApiError(status, f"The request is not valid HTTP/1.1: {type(exc).__name__}")
        else:
            error = ApiError(status, f"Internal error: {exc!a}", code="internal_error")
        response = json_response(dialect_at(request.path).error_body(error), status)
        response.headers[REQUEST_ID] = request_id(request)
        response.force_close()
        return response
