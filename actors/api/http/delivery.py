"""Writes a request's choices to its client, whole or as server-sent events."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from actors.api.errors import ApiError
from actors.api.http.app import note_error
from actors.api.lifecycle.choices import Choices
from actors.api.lifecycle.output import OutputDelta
from actors.api.openai.response.base import Response
from supervisor.runtime.clock import AwakeClock

# The status line waits this long for the first token, so that an early failure is an HTTP error.
HOLD_S = 10.0
KEEP_ALIVE_S = 5.0
# A client that takes no bytes for this long is gone.
WRITE_TIMEOUT_S = 60.0
# A few milliseconds of JSON. More is written on a thread, while the other streams go on.
_MOST_COST_ON_THE_LOOP = 2000

T = TypeVar("T")
U = TypeVar("U")
Generation = Coroutine[Any, Any, None]


class Delivery:
    def __init__(
        self, request: web.Request, choices: Choices, response: Response, clock: AwakeClock
    ) -> None:
        self._request = request
        self._choices = choices
        self._response = response
        self._clock = clock
        self._written_at = clock.now()
        self._writing = False
        self._timer: asyncio.TimerHandle | None = None

    async def whole(self, generation: Generation) -> web.StreamResponse:
        await generation
        pieces = [answer.take(last=True) for answer in self._choices.answers]
        body = await self._render(self._response.whole, pieces, self._choices.usage())
        http = web.StreamResponse(headers={"Content-Type": "application/json"})
        http.content_length = len(body)
        self._watch(WRITE_TIMEOUT_S)
        try:
            await self._finish(http, body)
        finally:
            self._unwatch()
        return http

    async def stream(self, generation: Generation) -> web.StreamResponse:
        """Raises ApiError only while the status line is still held back."""
        changed = self._choices.changed
        task = asyncio.create_task(generation)
        task.add_done_callback(lambda _: changed.set())
        arrived_at = self._choices.requests[0].arrived_at
        self._watch(max(0.0, arrived_at + HOLD_S - self._clock.now()))
        try:
            await changed.wait()
            if task.done():
                task.result()
            # The last header keeps nginx from holding events back.
            http = web.StreamResponse(
                headers={
                    "Content-Type": "text/event-stream",
                    "Cache-Control": "no-cache",
                    "X-Accel-Buffering": "no",
                }
            )
            await http.prepare(self._request)
            while not task.done():
                changed.clear()
                if self._choices.unfinished and (chunks := await self._chunks(last=False)):
                    await self._write(http, _events(chunks))
                elif self._clock.now() - self._written_at >= KEEP_ALIVE_S:
                    await self._write(http, b": keep-alive\n\n")
                await changed.wait()
            await self._finish(http, _events([*await self._last_chunks(task), b"[DONE]"]))
            return http
        finally:
            self._unwatch()
            if task.cancel() is False and not task.cancelled():
                task.exception()  # raised or written above, unless the client has left

    async def _chunks(self, *, last: bool) -> list[bytes]:
        answers, response = self._choices.answers, self._response
        pieces = [each.take(last=last) for each in answers if last or each.has_text_to_send]
        usage = self._choices.usage() if response.options.continuous_usage else None
        return await self._render(response.chunks, pieces, usage)

    async def _last_chunks(self, task: asyncio.Task[None]) -> list[bytes]:
        """No choice has a finish reason until all have, since a failed request has none."""
        try:
            task.result()
        except ApiError as error:
            note_error(self._request, error)
            return [*await self._chunks(last=False), msgspec.json.encode(error.body())]
        chunks = await self._chunks(last=True)
        if self._response.options.include_usage:
            chunks.append(self._response.usage_chunk(self._choices.usage()))
        return chunks

    async def _render(
        self, render: Callable[[list[OutputDelta], U], T], pieces: list[OutputDelta], usage: U
    ) -> T:
        if sum(map(self._response.cost, pieces)) <= _MOST_COST_ON_THE_LOOP:
            return render(pieces, usage)
        return await asyncio.to_thread(render, pieces, usage)

    async def _finish(self, http: web.StreamResponse, data: bytes) -> None:
        await http.prepare(self._request)
        await self._write(http, data)
        self._writing = True
        await http.write_eof()

    async def _write(self, http: web.StreamResponse, data: bytes) -> None:
        self._written_at, self._writing = self._clock.now(), True
        await http.write(data)
        self._writing = False

    def _watch(self, delay_s: float) -> None:
        """One slow timer serves the hold, the keep-alives and the write deadline."""

        def look() -> None:
            self._choices.changed.set()
            stuck = self._writing and self._clock.now() - self._written_at >= WRITE_TIMEOUT_S
            if stuck and self._request.transport is not None:
                self._request.transport.abort()
            self._watch(KEEP_ALIVE_S / 2)

        self._timer = asyncio.get_running_loop().call_later(delay_s, look)

    def _unwatch(self) -> None:
        assert self._timer is not None
        self._timer.cancel()


def _events(chunks: list[bytes]) -> bytes:
    return b"data: %b\n\n" % b"\n\ndata: ".join(chunks)
