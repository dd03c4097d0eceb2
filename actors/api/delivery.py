"""Writes an answer to its client, whole or as server-sent events."""

import asyncio
from collections.abc import Coroutine
from typing import Any

import msgspec
from aiohttp import web

from actors.api.answer import Answer
from actors.api.chat_response import ChatResponse, Usage
from actors.api.errors import ApiError
from actors.api.flight import Flight
from supervisor.clock import AwakeClock

# The status line waits this long for the first token, so that an early failure is an HTTP error.
HOLD_S = 10.0
KEEP_ALIVE_S = 5.0
# A client that takes no bytes for this long is gone.
WRITE_TIMEOUT_S = 60.0

Generation = Coroutine[Any, Any, None]


class Delivery:
    def __init__(
        self,
        request: web.Request,
        flight: Flight,
        answer: Answer,
        response: ChatResponse,
        clock: AwakeClock,
    ) -> None:
        self._request = request
        self._flight = flight
        self._answer = answer
        self._response = response
        self._clock = clock
        self._written_at = clock.now()
        self._writing = False
        self._timer: asyncio.TimerHandle | None = None

    async def whole(self, generation: Generation) -> web.StreamResponse:
        await generation
        answer = self._answer
        assert answer.finish_reason is not None
        body = self._response.whole(*answer.take(), answer.finish_reason, self._usage())
        http = web.StreamResponse(headers={"Content-Type": "application/json"})
        http.content_length = len(body)
        self._watch(WRITE_TIMEOUT_S)
        try:
            await self._finish(http, body)
        finally:
            self._unwatch()
        return http

    async def stream(self, generation: Generation, *, with_usage: bool) -> web.StreamResponse:
        """Raises ApiError only while the status line is still held back."""
        answer = self._answer
        task = asyncio.create_task(generation)
        task.add_done_callback(lambda _: answer.changed.set())
        self._watch(max(0.0, self._flight.arrived_at + HOLD_S - self._clock.now()))
        try:
            await answer.changed.wait()
            if task.done() and not answer.tokens:
                task.result()
            headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
            http = web.StreamResponse(headers=headers)
            await http.prepare(self._request)
            while not task.done():
                answer.changed.clear()
                if answer.has_text_to_send and answer.finish_reason is None:
                    await self._write(http, _event(self._response.chunk(*answer.take())))
                elif self._clock.now() - self._written_at >= KEEP_ALIVE_S:
                    await self._write(http, b": keep-alive\n\n")
                await answer.changed.wait()
            await self._finish(http, b"".join(map(_event, self._last_events(task, with_usage))))
            return http
        finally:
            self._unwatch()
            if task.cancel() is False and not task.cancelled():
                task.exception()  # raised or written above, unless the client has left

    def _last_events(self, task: asyncio.Task[None], with_usage: bool) -> list[bytes]:
        answer, response = self._answer, self._response
        try:
            task.result()
        except ApiError as error:
            events = [response.chunk(*answer.take())] if answer.has_text_to_send else []
            return [*events, msgspec.json.encode(error.body()), b"[DONE]"]
        events = [response.chunk(*answer.take(), answer.finish_reason)]
        if with_usage:
            events.append(response.usage_chunk(self._usage()))
        return [*events, b"[DONE]"]

    def _usage(self) -> Usage:
        answer = self._answer
        cached = min(self._flight.cached_tokens or 0, answer.prompt_tokens)
        return Usage(answer.prompt_tokens, len(answer.tokens), cached)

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
            self._answer.changed.set()
            stuck = self._writing and self._clock.now() - self._written_at >= WRITE_TIMEOUT_S
            if stuck and self._request.transport is not None:
                self._request.transport.abort()
            self._watch(KEEP_ALIVE_S / 2)

        self._timer = asyncio.get_running_loop().call_later(delay_s, look)

    def _unwatch(self) -> None:
        assert self._timer is not None
        self._timer.cancel()


def _event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"
