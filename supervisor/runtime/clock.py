"""Time that stands still while this process does not run."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

_PULSE_S = 0.2
_LONGEST_GAP_S = 0.4


class AwakeClock:
    """A clock that skips time in which this process was stopped or had no CPU.

    Peers are therefore not blamed for that time. A timer on the running loop samples the clock, and
    a longer gap between samples counts as `_LONGEST_GAP_S`.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._awake_s = 0.0
        self._pulse_at = time.monotonic()
        self._pulse()

    def now(self) -> float:
        return self._awake_s + min(time.monotonic() - self._pulse_at, _LONGEST_GAP_S)

    @asynccontextmanager
    async def timeout(self, seconds: float) -> AsyncIterator[None]:
        """`asyncio.timeout`, on this clock."""
        deadline = self.now() + seconds
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            if (left := deadline - self.now()) > 0:
                timer = self._loop.call_later(max(left, 0.005), check)
            else:
                scope.reschedule(self._loop.time())

        async with asyncio.timeout(None) as scope:
            timer = self._loop.call_later(seconds, check)
            try:
                yield
            finally:
                timer.cancel()

    async def sleep(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with self.timeout(seconds):
                await self._loop.create_future()

    def _pulse(self) -> None:
        self._awake_s, self._pulse_at = self.now(), time.monotonic()
        self._loop.call_later(_PULSE_S, self._pulse)
