"""Asks one route again and again while a scenario runs, as an orchestrator's probe would."""

import asyncio
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any, Self

import aiohttp

_EVERY_S = 0.25
_TIMEOUT_S = 10


class Probe:
    """`async with Probe(url, 200) as probe:` sends no key. With a `body`, it posts."""

    def __init__(self, url: str, status: int, body: Mapping[str, Any] | None = None) -> None:
        self._url = url
        self._status = status
        self._body = body
        self._answers: Counter[int | str] = Counter()
        self._slowest_s = 0.0
        self._over = False

    async def __aenter__(self) -> Self:
        self._task = asyncio.create_task(self._run())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._over = True  # Not a cancel, which would hide a call that is going unanswered.
        await self._task

    def summary(self) -> str:
        good, calls = self._answers[self._status], self._answers.total()
        return f"{self._status} in {good} of {calls} calls, the slowest in {self._slowest_s:.2f} s"

    def problems(self) -> list[str]:
        return [
            f"{self._url} gave {answer} in place of {self._status}, {count} times"
            for answer, count in self._answers.items()
            if answer != self._status
        ]

    async def _run(self) -> None:
        while not (self._over and self._answers):
            began = time.monotonic()
            self._answers[await self._ask()] += 1
            self._slowest_s = max(self._slowest_s, time.monotonic() - began)
            await asyncio.sleep(_EVERY_S)

    async def _ask(self) -> int | str:
        method = "GET" if self._body is None else "POST"
        timeout = aiohttp.ClientTimeout(total=_TIMEOUT_S)
        try:
            async with aiohttp.request(method, self._url, json=self._body, timeout=timeout) as got:
                return got.status
        except TimeoutError:
            return f"no answer within {_TIMEOUT_S} s"
        except aiohttp.ClientError as error:
            return type(error).__name__
