"""A thread for an actor's blocking work, whose progress the supervisor watches."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from supervisor.faults import Faults
from supervisor.page import Lane

T = TypeVar("T")


@dataclass(frozen=True)
class Phase:
    """Work that is announced as slow: its ticks may be `allowance_s` apart."""

    name: str
    allowance_s: float


class Worker:
    """Runs jobs one at a time, in the order of the calls to `run`."""

    def __init__(self, name: str, lane: Lane, faults: Faults, stall_timeout_s: float) -> None:
        self._name = name
        self._lane = lane
        self._faults = faults
        self._unannounced = Phase("", stall_timeout_s)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=name)
        self.busy = False

    async def run(self, job: Callable[[], T], phase: Phase | None = None, subject: str = "") -> T:
        """If cancelled, a job that has begun runs to its end, still ahead of all later ones.

        Should the actor die during the job, its `Down` carries `subject`.
        """
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._thread, self._run, job, phase, subject)

    def tick(self, where: str) -> None:
        """A job calls this about every 50 ms."""
        self._lane.tick(where)
        self._faults.strike()

    def _run(self, job: Callable[[], T], phase: Phase | None, subject: str) -> T:
        lane, phase = self._lane, phase or self._unannounced
        self.busy = True
        lane.work_on(subject)
        lane.tick(self._name)
        lane.expect(self._unannounced.allowance_s)
        try:
            self._faults.begin_work()
            lane.expect(phase.allowance_s, phase.name)
            return job()
        finally:
            lane.expect(None)
            lane.work_on("")
            self.busy = False
