"""Gives each request that generates an entry in the metrics and in the log."""

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from actors.api.http.app import error_of, request_id
from actors.api.http.dialects import DIALECTS
from actors.api.telemetry.request_stats import TRACE_HEADERS, Entry, RequestStats

ENTRY = web.RequestKey("entry", Entry)


def recording(stats: RequestStats) -> Middleware:
    """The outermost middleware, so that it also records a refusal of the key."""

    @web.middleware
    async def record(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method != "POST" or request.path not in DIALECTS:
            return await handler(request)
        headers = {name: request.headers[name] for name in TRACE_HEADERS if name in request.headers}
        request[ENTRY] = Entry(request_id(request), request.path, trace_headers=headers)
        try:
            return await handler(request)
        finally:
            stats.close(request.pop(ENTRY), error_of(request))

    return record
