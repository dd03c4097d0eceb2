"""Who may call the API: the bearer key, and the origins of browsers' pages."""

import hashlib
import hmac

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from actors.api.errors import ApiError
from actors.api.inputs.tenancy import tenant_of_key
from conf.schema import ApiConf

# Probes and scrapers send no key. Every other path needs one, whether or not it is a route.
OPEN_PATHS = frozenset({"/health", "/ready", "/metrics"})
_PREFLIGHT_MAX_AGE_S = "600"
_TENANT = web.RequestKey("tenant", str)


class ApiAuth:
    def __init__(self, conf: ApiConf) -> None:
        self._digests = [_digest(key) for key in conf.keys]
        self._origins = {origin.lower() for origin in conf.cors_origins}

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Checks the key before any of the body is read."""
        asks_leave = request.method == "OPTIONS" and (
            hdrs.ACCESS_CONTROL_REQUEST_METHOD in request.headers
        )
        if asks_leave and self._origin(request) is not None:
            return _preflight(request)  # a browser sends no key with a preflight
        if self._digests and request.path not in OPEN_PATHS:
            request[_TENANT] = self._authenticate(request)
        return await handler(request)

    async def add_cors_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        """Adds CORS headers, to errors and streams too, or a page could not read them."""
        if self._origins:
            response.headers.add(hdrs.VARY, "Origin")
        if (origin := self._origin(request)) is not None:
            response.headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = origin
            response.headers[hdrs.ACCESS_CONTROL_EXPOSE_HEADERS] = "x-request-id, retry-after"

    def _origin(self, request: web.Request) -> str | None:
        """The origin to allow, if the request comes from a page that may call."""
        origin = request.headers.get(hdrs.ORIGIN)
        if origin is not None and "*" in self._origins:
            return "*"
        return origin if origin is not None and origin.lower() in self._origins else None

    def _authenticate(self, request: web.Request) -> str:
        """Returns the caller's tenant. Anthropic's clients may send both headers, one a dummy."""
        scheme, _, token = request.headers.get(hdrs.AUTHORIZATION, "").strip().partition(" ")
        keys = [token] if scheme.lower() == "bearer" else []
        keys += request.headers.getall("x-api-key", [])[:1]
        if not keys:
            headers = "Authorization: Bearer KEY, or x-api-key: KEY"
            message = f"This server needs an API key, in the header {headers}"
            raise ApiError(401, message, code="invalid_api_key")
        for key in map(str.strip, keys):
            # Digests have one length, and all are compared, so the time tells nothing of a key.
            if sum(hmac.compare_digest(_digest(key), digest) for digest in self._digests):
                return tenant_of_key(key)
        raise ApiError(401, "The API key is not valid", code="invalid_api_key")


def tenant_of(request: web.Request) -> str:
    """An opaque name for the caller's API key. It is empty on a server without keys."""
    tenant: str = request.get(_TENANT, "")
    return tenant


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


def _preflight(request: web.Request) -> web.Response:
    # The SDKs add headers of their own, and "*" would not cover Authorization.
    wanted = request.headers.get(hdrs.ACCESS_CONTROL_REQUEST_HEADERS, "")
    usable = wanted.isascii() and wanted.isprintable()
    headers = {
        hdrs.ACCESS_CONTROL_ALLOW_METHODS: "GET, POST",
        hdrs.ACCESS_CONTROL_ALLOW_HEADERS: wanted if usable else "",
        hdrs.ACCESS_CONTROL_MAX_AGE: _PREFLIGHT_MAX_AGE_S,
    }
    return web.Response(status=204, headers=headers)
