"""Steady mixed traffic against a Vigil of our own, for the fault benchmarks."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp

from supervisor.drill.client import LoadError, Outcome, stream_chat
from supervisor.drill.prompts import Prompts, made_up_photo
from supervisor.drill.server import Server

# A request with no outcome after this long has waited in silence.
TIMEOUT_S = 900.0


@dataclass(frozen=True)
class Result:
    sent_at: float
    outcome: Outcome

    @property
    def ended_at(self) -> float:
        return self.sent_at + self.outcome.end_s


class Traffic:
    """No two requests are alike, so no cache spares an actor its work."""

    def __init__(self, server: Server, session: aiohttp.ClientSession) -> None:
        self.server = server
        self.results: list[Result] = []
        self._session = session
        self._texts = Prompts()
        self._images = Prompts([made_up_photo()])

    def send(self, words: int, tokens: int, *, image: bool = False) -> asyncio.Task[Result]:
        messages = (self._images if image else self._texts).messages(words)
        body = {"messages": messages, "max_tokens": tokens, "ignore_eos": True, "temperature": 0}

        async def run() -> Result:
            sent_at = time.perf_counter()
            outcome = await stream_chat(self._session, self.server.url, body, TIMEOUT_S)
            self.results.append(result := Result(sent_at, outcome))
            return result

        return asyncio.create_task(run())

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Three clients of text and one of images. On leaving, their last requests finish."""
        done = False

        async def client(image: bool) -> None:
            while not done:
                result = await self.send(48, random.randrange(8, 32), image=image)
                if result.outcome.error is not None:
                    await asyncio.sleep(0.1)

        async with asyncio.TaskGroup() as clients:
            for image in (False, False, False, True):
                clients.create_task(client(image))
            yield
            done = True

    async def actors(self) -> dict[str, dict[str, Any]]:
        return await asyncio.to_thread(self.server.actors)

    async def inject(self, actor: str, kind: str) -> None:
        await asyncio.to_thread(self.server.admin, f"/admin/actors/{actor}/fault", {"kind": kind})

    async def until(self, what: str, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + 120
        while not await asyncio.to_thread(condition):
            if time.monotonic() > deadline:
                raise LoadError(f"gave up waiting for {what}")
            await asyncio.sleep(0.03)
