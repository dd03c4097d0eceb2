"""What every route of the API port shares: request ids, JSON answers, and the shape of errors."""

import logging
import re
import secrets
import traceback

import msgspec
from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler, Middleware

from actors.api.errors import ApiError
from actors.api.http.auth import ApiAuth
from actors.api.http.dialects import dialect_at
from conf.schema import ApiConf
from supervisor.telemetry.logs import about

log = logging.getLogger(__name__)

REQUEST_ID = "x-request-id"
# What is safe to echo in a header, and to show in a log.
_USABLE_ID = re.compile(r"[ -~]{1,256}")
_ID_KEY = web.RequestKey("request_id", str)
_ERROR_KEY = web.RequestKey("error", ApiError)


def make_app(conf: ApiConf, routes: list[web.RouteDef], outermost: Middleware) -> web.Application:
    access = ApiAuth(conf)
    app = web.Application(middlewares=[outermost, _errors, access.guard])
    app.on_response_prepare.extend([_add_request_id, access.add_cors_headers])
    app.add_routes(routes)
    return app


def request_id(request: web.BaseRequest) -> str:
    if _ID_KEY not in request:
        theirs = request.headers.get(REQUEST_ID, "")
        request[_ID_KEY] = theirs if _USABLE_ID.fullmatch(theirs) else secrets.token_hex(16)
    return request[_ID_KEY]


def note_error(request: web.Request, error: ApiError) -> None:
    """Keeps a copy, since the frames of the error itself hold the request."""
    request[_ERROR_KEY] = noted = ApiError(error.status, error.message, code=error.code)
    noted.actor = error.actor


def error_of(request: web.Request) -> ApiError | None:
    """The error that the client got, with the status line or in the stream."""
    return request.get(_ERROR_KEY)


def json_response(body: object, status: int = 200, retry_after_s: int = 1) -> web.Response:
    response = web.Response(
        body=msgspec.json.encode(body), status=status, content_type="application/json"
    )
    if status in (429, 503):
        response.headers["Retry-After"] = str(retry_after_s)
    elif status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    elif status == 408:
        response.force_close()
    return response


@web.middleware
async def _errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    allowed = None
    try:
        return await handler(request)
    except ApiError as caught:
        error = caught
        # Their frames hold the body, in a cycle that only a rare full collection would free.
        error.__traceback__ = error.__context__ = error.__cause__ = None
    except web.HTTPError as caught:
        path, allowed = request.rel_url.raw_path, caught.headers.get(hdrs.ALLOW)
        error = ApiError(caught.status, f"{caught.reason}: {request.method} {path!a}")
    except (web.RequestPayloadError, HttpProcessingError) as caught:
        error = ApiError(400, f"The body could not be read: {caught!a}")
    except ConnectionError:
        return web.Response(status=499)  # the client has left, and nobody will see this
    except Exception as caught:
        # A bug in one request's handling ends only that request. The log gets only the frames,
        # since the error's message may quote a prompt.
        stack = "".join(traceback.format_tb(caught.__traceback__))
        where = about(request=request_id(request), stack=stack)
        log.error("%s in the handling of a request", type(caught).__name__, extra=where)
        error = ApiError(500, f"Internal error: {caught!a}", code="internal_error")
        if request.writer.output_size and request.transport is not None:
            request.transport.abort()  # too late for a status line
    note_error(request, error)
    response = json_response(
        dialect_at(request.path).error_body(error), error.status, error.retry_after_s
    )
    if allowed is not None:
        response.headers[hdrs.ALLOW] = allowed
    return response


async def _add_request_id(request: web.Request, response: web.StreamResponse) -> None:
    for header in (REQUEST_ID, dialect_at(request.path).request_id_header):
        response.headers[header] = request_id(request)
