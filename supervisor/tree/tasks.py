"""The supervisor's own tasks, and what the failure of each one costs."""

import asyncio
import traceback
from collections.abc import Callable, Coroutine
from typing import Any

from supervisor.telemetry.events import Events

Job = Coroutine[Any, Any, None]

_FIRST_RETRY_S = 1.0
_LONGEST_RETRY_S = 60.0


class Tasks:
    """Every task runs until it returns or until `cancel`."""

    def __init__(self, events: Events, stop_tree: Callable[[BaseException], None]) -> None:
        self._events = events
        self._stop_tree = stop_tree
        self._running: set[asyncio.Task[None]] = set()

    def vital(self, job: Job) -> asyncio.Task[None]:
        """For work that supervision depends on. If it raises, the tree stops with that error."""
        return self._start(job, self._stop_tree)

    def temporary(self, name: str, job: Job) -> asyncio.Task[None]:
        """For work that only informs people. If it raises, that is an event."""
        return self._start(job, lambda error: self._record(name, error))

    def permanent(self, name: str, make_job: Callable[[], Job]) -> None:
        """As `temporary`, but a job that raises is started again, with a back-off."""

        async def keep_running() -> None:
            retry_s = _FIRST_RETRY_S
            while True:
                try:
                    return await make_job()
                except Exception as error:
                    self._record(name, error)
                await asyncio.sleep(retry_s)
                retry_s = min(2 * retry_s, _LONGEST_RETRY_S)

        self.vital(keep_running())

    async def cancel(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    def _start(self, job: Job, failed: Callable[[BaseException], None]) -> asyncio.Task[None]:
        def done(task: asyncio.Task[None]) -> None:
            self._running.discard(task)
            if not task.cancelled() and (error := task.exception()) is not None:
                failed(error)

        task = asyncio.create_task(job)
        self._running.add(task)
        task.add_done_callback(done)
        return task

    def _record(self, name: str, error: BaseException) -> None:
        detail = f"{name}: {type(error).__name__}: {error}"
        event = self._events.record("task_failed", "supervisor", detail)
        self._events.add_stack(event, "".join(traceback.format_exception(error)))
