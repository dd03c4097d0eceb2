"""The status page, and the numbers that it polls. Their shape is the page's own business."""

import asyncio
import base64
import hashlib
import re
import time
from collections import deque
from collections.abc import Mapping
from importlib import resources

from aiohttp import web

from supervisor import __version__
from supervisor.admin.answers import json
from supervisor.admin.entries import describe
from supervisor.spec import ActorSpec, Node
from supervisor.tree import Supervisor

_SAMPLE_S = 1.0
_SAMPLES = 300
_EVENTS = 120


class Status:
    def __init__(self, supervisor: Supervisor, title: str, charted_role: str) -> None:
        """The charts show the counters of the actors of `charted_role`."""
        self._supervisor = supervisor
        self._title = title
        self._charted_role = charted_role
        self._began = time.time()
        # Kept here, so that a page that is opened after a fault still shows it.
        self._history: deque[tuple[float, Mapping[str, int]]] = deque(maxlen=_SAMPLES)
        self._html = resources.files("supervisor.admin").joinpath("status.html").read_text("utf-8")

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/", self._page), web.get("/status.json", self._numbers)]

    async def keep_history(self) -> None:
        while True:
            totals = self._supervisor.census().totals.get(self._charted_role, {})
            self._history.append((time.time(), totals))
            await asyncio.sleep(_SAMPLE_S)

    async def _page(self, request: web.Request) -> web.Response:
        # Only its own script runs, and no other page may frame its buttons.
        policy = (
            f"default-src 'none'; script-src {self._hash('script')}; "
            f"style-src {self._hash('style')}; connect-src 'self'; img-src data:; "
            "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
        )
        headers = {"Content-Security-Policy": policy, "Cache-Control": "no-cache"}
        return web.Response(text=self._html, content_type="text/html", headers=headers)

    async def _numbers(self, request: web.Request) -> web.Response:
        supervisor = self._supervisor
        return json(
            {
                "title": self._title,
                "version": __version__,
                "began": self._began,
                "now": time.time(),
                "actors": list(describe(supervisor).values()),
                "paths": _paths(supervisor.roll.root),
                "replica_of": supervisor.roll.replica_of,
                "events": list(supervisor.events.latest)[-_EVENTS:],
                "history": list(self._history),
            }
        )

    def _hash(self, tag: str) -> str:
        [inline] = re.findall(f"<{tag}>(.*?)</{tag}>", self._html, re.DOTALL)
        return f"'sha256-{base64.b64encode(hashlib.sha256(inline.encode()).digest()).decode()}'"


def _paths(node: Node, above: tuple[str, ...] = ()) -> dict[str, tuple[str, ...]]:
    """The groups that each actor is in, from the root down."""
    if isinstance(node, ActorSpec):
        return {node.name: above}
    below = (_paths(child, (*above, node.name)) for child in node.children)
    return {name: path for paths in below for name, path in paths.items()}
