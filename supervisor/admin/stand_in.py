"""Answers on an actor's port while that actor has failed.

The supervisor holds the port. During a quick restart, clients wait in its backlog. A failed actor
may be away for minutes, so its clients get a 503 with the reason instead.
"""

import logging
import ssl
from collections.abc import Callable

from aiohttp import web

from supervisor.admin.json_io import error_response
from supervisor.admin.listeners import BACKLOG
from supervisor.telemetry.http_log import without_the_clients_bytes
from supervisor.tree.supervisor import Supervisor

log = logging.getLogger(__name__)
log.addFilter(without_the_clients_bytes)

_RETRY_AFTER_S = 5


async def stand_in(
    supervisor: Supervisor, name: str, tls: Callable[[], ssl.SSLContext | None]
) -> None:
    """Serves 503s on the listener of the actor `name` whenever it has failed, until cancelled."""
    spec = supervisor.registry.specs[name]
    assert spec.listener is not None

    async def refuse(request: web.BaseRequest) -> web.Response:
        why = supervisor.registry.why_down().get(spec.role, f"{name} has just started")
        response = error_response(503, "stage_unavailable", why)
        response.headers["Retry-After"] = str(_RETRY_AFTER_S)
        response.force_close()  # the next request should reach the successor
        return response

    while True:
        await supervisor.until(lambda: supervisor.state(name) == "failed")
        server = web.Server(refuse, access_log=None, logger=log)
        await (runner := web.ServerRunner(server, shutdown_timeout=0.1)).setup()
        try:
            await web.SockSite(
                runner, spec.listener.dup(), ssl_context=tls(), backlog=BACKLOG
            ).start()
            await supervisor.until(lambda: supervisor.state(name) != "failed")
        finally:
            await runner.cleanup()
