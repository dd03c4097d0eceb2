"""The state of one request's tensor transfer. A follower knows nothing else about a request."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from supervisor.runtime.work_thread import WorkThread

T = TypeVar("T")


class TransferState:
    def __init__(self, id: str) -> None:
        self.id = id
        # Moves its tensors to or from the store.
        self.task: asyncio.Task[None] | None = None
        # Counts the chunks that have been transferred.
        self.shipped = 0
        # Its jobs that are on the worker thread, or that wait for it or for staging memory.
        self.working = 0

    async def run(self, worker: WorkThread, work: Callable[[], T], *, is_alone: bool = True) -> T:
        """A death during `work` counts against this request only if it has the device alone."""
        with self.at_work():
            return await worker.run(work, subject=self.id if is_alone else "")

    @contextmanager
    def at_work(self) -> Iterator[None]:
        self.working += 1
        try:
            yield
        finally:
            self.working -= 1

    def cancel(self) -> None:
        if self.task is not None:
            self.task.cancel()
            self.task = None  # the task's frames would keep this request and its tensors alive
