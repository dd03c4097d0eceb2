"""Planned removals: lets a replica go once it holds no request, and hands over to a new API."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from aiohttp import hdrs, web

from actors.api.lifecycle.admission import Admission
from actors.api.routing.router import Router
from supervisor.ipc.messages import Identity, Released
from supervisor.runtime.context import Context

_POLL_S = 0.05
# A client that reuses its connection within this time is told to close it, and never finds it cut.
_QUIET_S = 1.0
_FLUSH_S = 60.0


class Draining:
    def __init__(self, context: Context, router: Router, admission: Admission) -> None:
        self._context = context
        self._router = router
        self._admission = admission
        self._connecting: set[asyncio.Task[None]] = set()
        self._handing_over = False

    def watch(self, runner: web.AppRunner, relayed: Callable[[], int]) -> None:
        """Call this before `runner` listens. `relayed` counts the requests that it passes on."""
        self._runner, self._relayed = runner, relayed
        runner.app.on_response_prepare.append(self._end_keep_alive)

    def connecting(self, task: asyncio.Task[None]) -> None:
        self._connecting.add(task)
        task.add_done_callback(self._connecting.discard)

    async def connected(self) -> None:
        """Waits until the notices so far have taken effect."""
        await asyncio.gather(*self._connecting)

    def stop_accepting(self) -> None:
        """Leaves the socket to the successor API, which has it too, so no client is refused."""
        if not self._handing_over:
            self._handing_over = True
            for site in self._runner.sites:
                self._context.spawn(site.stop())

    async def release(self, who: Identity) -> None:
        """Answers Released once `who` is idle.

        The supervisor bounds the wait if requests can move.
        """
        if who == self._context.who:
            await self._hand_over()
        else:
            # Let earlier notices take effect first: the Up of its successor, or even its own Up.
            await self.connected()
            if (replica := self._router.retire(who)) is not None:
                await _until(lambda: not replica.attempts)
        self._context.tell_supervisor(Released(who))

    async def _hand_over(self) -> None:
        def is_idle() -> bool:
            return not (self._admission.requests or self._relayed())

        self.stop_accepting()
        server, seen = self._runner.server, None
        assert server is not None
        while seen != server.requests_count or not is_idle():
            await _until(is_idle)
            seen = server.requests_count
            await asyncio.sleep(_QUIET_S)
        for connection in server.connections:
            connection.force_close()  # which first sends what is buffered
        with suppress(TimeoutError):  # a client that reads nothing is disconnected anyway
            async with self._context.clock.timeout(_FLUSH_S):
                await _until(lambda: not server.connections)

    async def _end_keep_alive(self, request: web.Request, response: web.StreamResponse) -> None:
        if self._handing_over:
            response.force_close()
            response.headers[hdrs.CONNECTION] = "close"


async def _until(condition: Callable[[], bool]) -> None:
    """Polls `condition`, so that the request path pays nothing for so rare an event."""
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(_POLL_S)
