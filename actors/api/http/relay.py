"""Passes to the next API the requests that still arrive on this one's kept-alive connections.

Closing such a connection could cut a request that is on its way. Answering it here would use a
model or a key that a reload has replaced.
"""

import socket
from collections.abc import Mapping

import aiohttp
from aiohttp import hdrs, web
from aiohttp.typedefs import Handler
from yarl import URL

from actors.api.errors import ApiError
from actors.api.http.app import REQUEST_ID, json_response, request_id
from actors.api.http.dialects import dialect_at

_HOP_BY_HOP = ("connection", "keep-alive", "transfer-encoding", "upgrade", "te")
# This server has answered an Expect already, and it chooses the request's id.
_NOT_PASSED = (*_HOP_BY_HOP, "expect", REQUEST_ID)
_ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Relay:
    def __init__(self, listener: socket.socket, *, tls: bool) -> None:
        # Set it only when this API stops accepting, or a request would come back to it.
        self.is_on = False
        self.in_flight = 0
        host, port, *_ = listener.getsockname()
        self._origin = str(
            URL.build(
                scheme="https" if tls else "http", host=_ANY_ADDRESS.get(host, host), port=port
            )
        )

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if not self.is_on:
            return await handler(request)
        self.in_flight += 1
        response = web.StreamResponse()
        try:
            await self._pass_on(request, response)
        except (aiohttp.ClientError, ConnectionError) as cause:
            if response.prepared:
                if request.transport is not None:
                    request.transport.abort()  # as if the client had lost that API itself
                return response
            message = f"The API that took over did not answer: {type(cause).__name__}"
            error = ApiError(503, message, code="actor_crashed")
            return json_response(dialect_at(request.path).error_body(error), error.status)
        finally:
            self.in_flight -= 1
        return response

    async def _pass_on(self, request: web.Request, response: web.StreamResponse) -> None:
        """The next API's own deadlines bound every wait."""
        headers = [(REQUEST_ID, request_id(request)), *_passed(request.headers)]
        async with (
            aiohttp.ClientSession(
                timeout=aiohttp.ClientTimeout(),
                auto_decompress=False,
                skip_auto_headers=(hdrs.ACCEPT_ENCODING, hdrs.CONTENT_TYPE, hdrs.USER_AGENT),
            ) as session,
            session.request(
                request.method,
                URL(self._origin + request.rel_url.raw_path_qs, encoded=True),
                headers=headers,
                data=request.content if request.body_exists else None,
                allow_redirects=False,
                # The supervisor holds this port, and the certificate is for the clients' name.
                ssl=False,
            ) as answer,
        ):
            response.set_status(answer.status)
            response.headers.extend(_passed(answer.headers))
            await response.prepare(request)
            async for piece in answer.content.iter_any():
                await response.write(piece)
            await response.write_eof()


def _passed(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    return [each for each in headers.items() if each[0].lower() not in _NOT_PASSED]
