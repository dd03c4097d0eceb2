"""Ends a worker whose mapped weights have changed, also while it has nothing to do."""

import asyncio
from functools import partial

from npu.weights.watch import Watch
from supervisor.runtime.work_thread import WorkThread

_INTERVAL_S = 1.0


async def watch_weights(watch: Watch, worker: WorkThread) -> None:
    """Raises ModelError. A file that was only touched is accepted, between two jobs."""
    while True:
        await asyncio.sleep(_INTERVAL_S)
        if await asyncio.to_thread(watch.is_touched):
            await worker.run(partial(watch.check, was_read=False))
