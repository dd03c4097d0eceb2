"""A thread for an actor's blocking work, whose progress the supervisor watches."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NoReturn, TypeVar

from supervisor.runtime.fault_injection import Faults
from supervisor.runtime.progress import ProgressSlot

T = TypeVar("T")


@dataclass(frozen=True)
class Phase:
    """Work that is announced as slow: its ticks may be `allowance_s` apart."""

    name: str
    allowance_s: float


class WorkThread:
    """Runs jobs one at a time, in the order of the calls to `run`."""

    def __init__(
        self, name: str, slot: ProgressSlot, faults: Faults, stall_timeout_s: float
    ) -> None:
        self._name = name
        self._slot = slot
        self._faults = faults
        self._unannounced = Phase("", stall_timeout_s)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=name)
        self.busy = False

    @property
    def ticks(self) -> int:
        """The progress that the supervisor sees."""
        return self._slot.ticks

    async def run(self, job: Callable[[], T], phase: Phase | None = None, subject: str = "") -> T:
        """Runs `job`. If cancelled, a job that has begun still ends before any later one starts.

        If the actor dies during the job, its `Down` carries `subject`.
        """
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._thread, self._run, job, phase, subject)

    async def run_own(self, job: Callable[[], T], name: str, phase: Phase | None = None) -> T:
        """Runs a job that serves no request.

        No request is blamed for a death during it, and it uses up no injected fault.
        """

        def run() -> T:
            with self._faults.suspended():
                return self._run(job, phase, name)

        return await asyncio.get_running_loop().run_in_executor(self._thread, run)

    def tick(self, where: str) -> None:
        """Reports progress. A job calls this about every 50 ms."""
        self._slot.tick(where)
        self._faults.trigger()

    def collective_reporter(self, stranded: Callable[[str], None]) -> "CollectiveReporter":
        """For a group member's first work thread. `stranded` is called on the event loop."""
        return CollectiveReporter(self._slot, self._faults, stranded)

    def _run(self, job: Callable[[], T], phase: Phase | None, subject: str) -> T:
        slot, phase = self._slot, phase or self._unannounced
        self.busy = True
        slot.work_on(subject)
        slot.tick(self._name)
        slot.expect(self._unannounced.allowance_s)
        try:
            self._faults.begin_work()
            slot.expect(phase.allowance_s, phase.name)
            return job()
        finally:
            slot.expect(None)
            slot.work_on("")
            self.busy = False


class CollectiveReporter:
    """Shows the supervisor that a work thread is waiting for the rest of its group."""

    def __init__(self, slot: ProgressSlot, faults: Faults, stranded: Callable[[str], None]) -> None:
        self._slot = slot
        self._faults = faults
        self._stranded = stranded
        self._loop = asyncio.get_running_loop()

    def reach(self, collective: int) -> None:
        self._faults.trigger()
        self._slot.reach(collective)

    def leave(self) -> None:
        self._slot.leave()
        self._faults.end_wait()

    def strand(self, cause: str) -> NoReturn:
        """Reports a broken collective and waits to be killed.

        If this process exited, the supervisor might see that before the exit that caused it.
        """
        self._loop.call_soon_threadsafe(self._stranded, cause)
        while True:
            threading.Event().wait()
