"""Gives each request that generates an entry in the metrics and in the log."""

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from actors.api.http.app import error_of, request_id
from actors.api.http.dialects import DIALECTS
from actors.api.telemetry.request_stats import Entry, RequestStats

ENTRY = web.RequestKey("entry", Entry)


def recording(stats: RequestStats) -> Middleware:
    """It goes around every other middleware, to see a refusal of the key too."""

    @web.middleware
    async def record(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method != "POST" or request.path not in DIALECTS:
            return await handler(request)
        request[ENTRY] = Entry(request_id(request), request.path)
        try:
            return await handler(request)
        finally:
            stats.close(request.pop(ENTRY), error_of(request))

    return record
