"""Passes the API's port from one API to the next, with the totals behind /metrics."""

import asyncio
import math
from contextlib import suppress

import msgspec

from supervisor.ipc.messages import HAND_OVER, Census, HandOver, TakeOver
from supervisor.tree.incarnation import Incarnation, Unavailable

# New connections wait in the port's backlog meanwhile, so a hung API is not waited for long.
_ANSWER_S = 1.0
_INTERVAL_S = 0.1


class PortHandOver:
    def __init__(self, old: Incarnation | None) -> None:
        self._old = old
        self._totals = b""
        self._requests = math.inf

    @property
    def is_drained(self) -> bool:
        """Whether the old API has no request left for its own workers."""
        return self._old is None or not self._old.serving or not self._requests

    async def release(self) -> None:
        """Has the old API stop accepting. It is done first, so no client goes back and forth."""
        if self._old is not None:
            with suppress(Unavailable):  # it has died, or the watchdog is about to find it hung
                json = await self._old.ask(HAND_OVER, _ANSWER_S)
                answer = msgspec.json.decode(json, type=HandOver)
                self._totals, self._requests = answer.totals, answer.requests

    async def follow(self, new: Incarnation | None, census: Census) -> None:
        """Has `new` accept, and passes on what the old API counts until that has stopped.

        Without a `census` newer than the old API's last, the workers' counters would fall.
        """
        if new is not None:
            new.tell(census)
        while True:
            if new is not None:
                new.tell(TakeOver(self._totals))
            if self._old is None or not self._old.serving:
                return
            await asyncio.sleep(_INTERVAL_S)
            await self.release()
