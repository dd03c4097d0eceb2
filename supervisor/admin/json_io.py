"""The admin port's JSON, in and out. Errors have the API port's shape."""

from typing import TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from supervisor.tree.incarnation import Unavailable
from supervisor.tree.reconfigure import Conflict, Impossible

T = TypeVar("T")


class Refusal(Exception):
    def __init__(self, status: int, code: str | None, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


async def read(request: web.Request, kind: type[T]) -> T:
    """Decodes the request's body. An empty body counts as an empty object."""
    try:
        return msgspec.json.decode(await request.read() or b"{}", type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError, web.RequestPayloadError) as error:
        raise Refusal(400, None, f"the body is not what this route takes: {error}") from None


def json(body: object, status: int = 200) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(body), status=status, content_type="application/json"
    )


@web.middleware
async def errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Refusal as error:
        return error_response(error.status, error.code, str(error))
    except Impossible as error:
        return error_response(400, None, str(error))
    except Conflict as error:
        return error_response(409, error.code, str(error))
    except Unavailable as error:
        return error_response(503, "actor_unavailable", str(error))
    except web.HTTPError as error:
        return error_response(
            error.status, None, f"{error.reason}: {request.method} {request.raw_path!a}"
        )


def error_response(status: int, code: str | None, message: str) -> web.Response:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    error = {"message": message, "type": kind, "code": code, "param": None}
    response = json({"error": error}, status)
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
