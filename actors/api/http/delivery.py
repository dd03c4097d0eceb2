"""Writes a request's choices to its client, whole or as server-sent events."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from aiohttp import web

from actors.api.dialect import Response
from actors.api.errors import ApiError
from actors.api.generation.choices import Choices
from actors.api.http.app import note_error
from actors.api.memory.budget import MemoryAccount
from actors.api.outputs.delta import OutputDelta
from supervisor.runtime.clock import AwakeClock

# The status line waits this long for the first token, so that an early failure is an HTTP error.
HOLD_S = 10.0
KEEP_ALIVE_S = 5.0
# A client that takes no bytes for this long is gone.
WRITE_TIMEOUT_S = 60.0
# A few milliseconds of JSON. More is written on a thread, while the other streams go on.
_MOST_COST_ON_THE_LOOP = 2000
# A few megabytes of JSON. A larger answer is built a batch of choices at a time, as it is read.
_MOST_COST_AT_ONCE = 50_000

# One thread, so the only memory outside the budget is the working memory of one batch.
_renderer = ThreadPoolExecutor(1, thread_name_prefix="render")

T = TypeVar("T")
Generation = Coroutine[Any, Any, None]


class Delivery:
    def __init__(
        self, request: web.Request, choices: Choices, response: Response, clock: AwakeClock
    ) -> None:
        self._request = request
        self._choices = choices
        self._response = response
        self._memory = choices.requests[0].memory
        self._clock = clock
        self._written_at = clock.now()
        self._writing = False
        self._timer: asyncio.TimerHandle | None = None

    async def whole(self, generation: Generation) -> web.StreamResponse:
        await generation
        response, usage = self._response, self._choices.usage()
        batches = list(self._batches([each.take(last=True) for each in self._choices.answers]))
        http = web.StreamResponse(headers={"Content-Type": "application/json"})
        self._watch(WRITE_TIMEOUT_S)
        try:
            for index, batch in enumerate(batches):
                first, last = index == 0, index == len(batches) - 1
                render = partial(response.whole, usage=usage, first=first, last=last)
                data = await self._render(render, batch)
                if first:
                    http.content_length = len(data) if last else None
                    await http.prepare(self._request)
                await (self._finish if last else self._write)(http, data)
                del data
                self._sent(batch)
            return http
        finally:
            self._unwatch()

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
                if self._choices.unfinished:
                    await self._write_chunks(http, last=False)
                if self._clock.now() - self._written_at >= KEEP_ALIVE_S:
                    await self._write(http, self._response.keep_alive())
                await changed.wait()
            await self._finish(http, await self._end_choices(http, task))
            return http
        finally:
            self._unwatch()
            if task.cancel():
                # The choices use the request's memory and its siblings, which end on return.
                await asyncio.wait([task])
            if not task.cancelled():
                task.exception()  # raised or written above, unless the client has left

    async def _write_chunks(self, http: web.StreamResponse, *, last: bool) -> None:
        answers, response = self._choices.answers, self._response
        pieces = (each.take(last=last) for each in answers if last or each.has_text_to_send)
        usage = self._choices.usage() if response.needs_usage else None
        events = partial(response.events, usage=usage)
        for batch in list(self._batches(pieces)):  # all are taken now, to agree with the usage
            if data := await self._render(events, batch):
                await self._write(http, data)
            self._sent(batch)

    async def _end_choices(self, http: web.StreamResponse, task: asyncio.Task[None]) -> bytes:
        """Writes the rest of each choice, and returns the events that end the stream.

        No choice has a finish reason until all have, since a failed request has none.
        """
        try:
            task.result()
        except ApiError as error:
            note_error(self._request, error)
            await self._write_chunks(http, last=False)
            return self._response.failure(error)
        await self._write_chunks(http, last=True)
        return self._response.closing(self._choices.usage())

    def _batches(self, pieces: Iterable[OutputDelta]) -> Iterator[list[OutputDelta]]:
        batch: list[OutputDelta] = []
        total = 0
        for piece in pieces:
            total += (cost := self._response.cost(piece))
            if batch and total > _MOST_COST_AT_ONCE:
                yield batch
                batch, total = [], cost
            batch.append(piece)
        if batch:
            yield batch

    async def _render(
        self, render: Callable[[list[OutputDelta]], T], batch: list[OutputDelta]
    ) -> T:
        if sum(map(self._response.cost, batch)) <= _MOST_COST_ON_THE_LOOP:
            return render(batch)
        return await asyncio.get_running_loop().run_in_executor(_renderer, render, batch)

    def _sent(self, batch: list[OutputDelta]) -> None:
        self._memory.sent(sum(piece.size for piece in batch))
        batch.clear()

    async def _finish(self, http: web.StreamResponse, data: bytes) -> None:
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


async def send_json(
    request: web.Request, body: bytes, memory: MemoryAccount, clock: AwakeClock
) -> web.StreamResponse:
    """Returns once the client has read it, since until then it counts against the budget."""
    await memory.resize(len(body), "the answer")
    http = web.StreamResponse(headers={"Content-Type": "application/json"})
    http.content_length = len(body)
    await http.prepare(request)
    try:
        async with clock.timeout(WRITE_TIMEOUT_S):
            await http.write_eof(body)
    except TimeoutError:
        if request.transport is not None:
            request.transport.abort()
    return http
