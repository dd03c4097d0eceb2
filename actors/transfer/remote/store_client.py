"""The transfer actor's side of a process that talks to the outside store."""

import math
import os

from actors.transfer.remote.store_calls import DEADLINE_S, Outcome, Report, StoreCall
from conf.schema import TransferConf
from supervisor.process.auxiliary import Auxiliaries
from supervisor.process.auxiliary_process import AuxiliaryLost, AuxiliaryProcess, AuxiliarySpec

_START_S = 20.0
# A client that fails for this long may itself be what is wrong.
_FAILING_S = 5.0
_REAP_S = 2.0
# Without these, glibc frees a segment's buffers after each call, and page faults triple its time.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(8 << 20), "MALLOC_TRIM_THRESHOLD_": str(32 << 20)}


class StoreClient:
    """Runs one store call at a time, in an auxiliary process that it can kill."""

    def __init__(
        self, conf: TransferConf, arena_fd: int, auxiliaries: Auxiliaries, name: str = "store"
    ) -> None:
        spec = AuxiliarySpec(
            name,
            "store_client",
            "actors.transfer.remote.store_process:serve",
            conf,
            fds=(arena_fd,),
            variables={key: os.environ.get(key, value) for key, value in _KEEP_MEMORY.items()},
        )
        self.auxiliary = auxiliaries.start(spec)
        self._clock = auxiliaries.clock
        self._failing_since = math.inf

    async def run(self, store_call: StoreCall) -> Outcome:
        """Once this returns, the call will touch the arena no more, however it went.

        Raises TimeoutError if the process will not die. Only a new arena is safe from it then.
        """
        try:
            process = self.auxiliary.process()
        except OSError as error:
            return f"its client's process could not be launched: {error}"
        report = await self._call(process, store_call)
        failure, now = report.failure, self._clock.now()
        self._failing_since = math.inf if failure is None else min(self._failing_since, now)
        if report.spent or now - self._failing_since > _FAILING_S:
            self._failing_since = math.inf
            process.kill("requested", f"its calls fail: {failure}")
            async with self._clock.timeout(_REAP_S):
                await process.reaped()
        return failure

    async def _call(self, process: AuxiliaryProcess, store_call: StoreCall) -> Report:
        try:
            async with self._clock.timeout(deadline_s := _START_S):
                await process.ready()
            async with self._clock.timeout(deadline_s := DEADLINE_S):
                await process.send(store_call)
                report: Report = await process.receive(Report)
                return report
        except TimeoutError:
            failure = f"no answer came within {deadline_s:g} s"
            process.kill("stalled", failure)
        except AuxiliaryLost as lost:
            failure = f"no answer came, since its client's process was lost: {lost}"
        return Report(failure, spent=True)
