"""The status page, and the numbers that it polls. Their format is private to the page."""

import asyncio
import base64
import hashlib
import time
from collections import deque
from collections.abc import Callable, Mapping
from importlib import resources
from string import Template

from aiohttp import web

from supervisor import __version__
from supervisor.admin.entries import describe, describe_auxiliaries, describe_reload, symptom
from supervisor.admin.json_io import json
from supervisor.admin.trees import Trees
from supervisor.tree.spec import ActorSpec, Node
from supervisor.tree.supervisor import Supervisor

_SAMPLE_S = 1.0
_SAMPLES = 300
_EVENTS = 120
_LONG_POLL_S = 30.0


class Status:
    def __init__(
        self,
        trees: Trees,
        model: Callable[[], Mapping[str, str | None]],
        charted_role: str,
    ) -> None:
        """`model` gives /admin/model. The charts show the counters of `charted_role`."""
        self._trees = trees
        self._model = model
        self._charted_role = charted_role
        self._began = time.time()
        # Kept here, so that a page that is opened after a fault still shows it.
        self._history: deque[tuple[float, Mapping[str, int]]] = deque(maxlen=_SAMPLES)
        self._stop_reason: asyncio.Future[str] = asyncio.Future()
        self._script, self._style = _read("status.js"), _read("status.css")
        self._html = Template(_read("status.html")).substitute(
            script=self._script, style=self._style
        )

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/", self._page),
            web.get("/admin/model", self._identity),
            web.get("/status.json", self._numbers),
            web.get("/stopping.json", self._await_stop),
        ]

    def announce_stop(self, reason: str) -> None:
        """Tells the open pages why the server is about to exit. Only the first reason is kept."""
        if not self._stop_reason.done():
            self._stop_reason.set_result(reason)

    async def keep_history(self) -> None:
        while True:
            totals = self._trees.current.census().totals.get(self._charted_role, {})
            self._history.append((time.time(), totals))
            await asyncio.sleep(_SAMPLE_S)

    async def _page(self, request: web.Request) -> web.Response:
        # Only its own script runs, and no other page may frame its buttons.
        policy = (
            f"default-src 'none'; script-src {_hash(self._script)}; "
            f"style-src {_hash(self._style)}; connect-src 'self'; img-src data:; "
            "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
        )
        headers = {"Content-Security-Policy": policy, "Cache-Control": "no-cache"}
        return web.Response(text=self._html, content_type="text/html", headers=headers)

    async def _identity(self, request: web.Request) -> web.Response:
        return json(self._model())

    async def _numbers(self, request: web.Request) -> web.Response:
        supervisor = self._trees.current
        return json(
            {
                "model": self._model(),
                "version": __version__,
                "began": self._began,
                "now": time.time(),
                "actors": list(describe(supervisor).values()),
                "paths": _paths(supervisor.registry.root),
                "replica_of": supervisor.registry.replica_of,
                "events": list(supervisor.events.latest)[-_EVENTS:],
                "history": list(self._history),
                "auxiliaries": describe_auxiliaries(supervisor),
                "failure": supervisor.events.last_failure,
                "unready": _why_unready(supervisor),
                "stopping": self._stopping(),
                **describe_reload(self._trees),
            }
        )

    async def _await_stop(self, request: web.Request) -> web.Response:
        await asyncio.wait([self._stop_reason], timeout=_LONG_POLL_S)
        return json({"stopping": self._stopping()})

    def _stopping(self) -> str | None:
        return self._stop_reason.result() if self._stop_reason.done() else None


def _read(name: str) -> str:
    return resources.files("supervisor.admin").joinpath(name).read_text("utf-8")


def _hash(inline: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(inline.encode()).digest()).decode()}'"


def _why_unready(supervisor: Supervisor) -> str | None:
    """Why /ready fails, as the dispatchers last reported it."""
    dispatchers = [
        incarnation for incarnation in supervisor.registry.serving() if incarnation.spec.dispatches
    ]
    answering = [incarnation for incarnation in dispatchers if symptom(incarnation) is None]
    if not answering:
        return "the API does not answer" if dispatchers else "the API is not running"
    reasons = [incarnation.load.unready for incarnation in answering]
    return reasons[0] if all(reasons) else None


def _paths(node: Node, above: tuple[str, ...] = ()) -> dict[str, tuple[str, ...]]:
    """The groups that each actor is in, from the root down."""
    if isinstance(node, ActorSpec):
        return {node.name: above}
    below = (_paths(child, (*above, node.name)) for child in node.children)
    return {name: path for paths in below for name, path in paths.items()}
