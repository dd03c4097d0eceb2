"""A stand-in for AwakeClock, for tests of long waits."""

import asyncio
from contextlib import asynccontextmanager


class SteppedClock:
    """Time passes only in `advance`, which also ends the waits that are due."""

    def __init__(self):
        self._now, self._scopes = 0.0, {}

    def now(self):
        return self._now

    @asynccontextmanager
    async def timeout(self, seconds):
        async with asyncio.timeout(None) as scope:
            self._scopes[scope] = self._now + seconds
            try:
                yield
            finally:
                self._scopes.pop(scope, None)

    async def advance(self, seconds):
        self._now += seconds
        for scope in [scope for scope, at in self._scopes.items() if at <= self._now]:
            del self._scopes[scope]
            scope.reschedule(0)
        for _ in range(5):
            await asyncio.sleep(0)
