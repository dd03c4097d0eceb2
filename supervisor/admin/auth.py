"""Decides who may use the admin port: clients with the key, and no web page but the status page."""

import hashlib
import hmac
import re
from collections.abc import Callable
from dataclasses import dataclass

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from supervisor.admin.json_io import Refusal

# Scrapers send no key, and the page holds no data: it asks for the key itself.
_OPEN_PATHS = ("/", "/metrics")
_HOST = re.compile(r"(?:\[(?P<v6>[^]]+)\]|(?P<name>[^:]+))(?::\d+)?")


@dataclass(frozen=True)
class AdminAuth:
    key: str | None = None
    # Guards against DNS rebinding, by which a web page reaches loopback under its own name.
    is_our_name: Callable[[str], bool] = lambda name: name in ("localhost", "127.0.0.1", "::1")

    @web.middleware
    async def check(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        # Browsers always send a Host header, so a request without one is not from a page.
        host = request.headers.get(hdrs.HOST, "localhost").lower()
        parts = _HOST.fullmatch(host)
        if parts is None or not self.is_our_name(parts["v6"] or parts["name"]):
            raise Refusal(403, "foreign_host", f"the admin port does not answer to {host!a}")
        origin = request.headers.get(hdrs.ORIGIN)
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            raise Refusal(403, "foreign_origin", f"pages from {origin!a} may not use this port")
        if self.key is not None and request.path not in _OPEN_PATHS:
            scheme, _, offered = request.headers.get(hdrs.AUTHORIZATION, "").strip().partition(" ")
            if scheme.lower() != "bearer":
                message = "this port needs admin.key, in the header Authorization: Bearer KEY"
                raise Refusal(401, "invalid_api_key", message)
            if not hmac.compare_digest(_digest(offered.strip()), _digest(self.key)):
                raise Refusal(401, "invalid_api_key", "that is not admin.key")
        return await handler(request)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()
