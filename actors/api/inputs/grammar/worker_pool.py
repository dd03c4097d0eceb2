"""The API's side of the processes that compile grammars."""

import asyncio
import signal

from actors.api.inputs.grammar.worker import Compiled, Refused, Setup, serve
from actors.api.inputs.tenancy import FairSemaphore
from supervisor.process.auxiliary import Auxiliaries, Auxiliary
from supervisor.process.auxiliary_process import AuxiliaryLost, AuxiliarySpec

# The CPU limit. Rust aborts when it runs out of memory, and faults when it runs out of stack.
_LIMIT_SIGNALS = (signal.SIGPROF, signal.SIGABRT, signal.SIGSEGV)


class OverLimit(Exception):
    """The compile needed more CPU time, memory or stack than the worker has."""

    def __init__(self, *, of_cpu: bool) -> None:
        self.of_cpu = of_cpu


class WorkerPool:
    """Up to `width` workers with the same limits, each started when it is first needed.

    The caller bounds every wait. Cancelling a compile kills its worker, as nothing else stops one.
    """

    def __init__(self, auxiliaries: Auxiliaries, name: str, setup: Setup, width: int) -> None:
        self._auxiliaries = auxiliaries
        self._slots = FairSemaphore(width)
        self._idle: list[Auxiliary] = []
        entry = f"{serve.__module__}:{serve.__name__}"
        self._unstarted = (
            AuxiliarySpec(
                f"{name}-{index}", "grammar_worker", entry, setup, limit_signals=_LIMIT_SIGNALS
            )
            for index in range(width)
        )

    async def compile(self, constraint: bytes, tenant: str) -> Compiled | Refused:
        """Waits for a free worker.

        Raises OverLimit, AuxiliaryLost, or OSError if none can start.
        """
        async with self._slots.hold(tenant):
            if not self._idle:
                self._idle.append(self._auxiliaries.start(next(self._unstarted)))
            worker = self._idle.pop()
            try:
                return await _compile(worker, constraint)
            # the worker froze or was killed, which is not the constraint's fault
            except AuxiliaryLost:
                return await _compile(worker, constraint)
            finally:
                self._idle.append(worker)


async def _compile(worker: Auxiliary, constraint: bytes) -> Compiled | Refused:
    process = worker.process()
    # A cancel during the start keeps the worker, or impatient clients would keep every worker cold.
    await process.ready()
    try:
        await process.send(constraint)
        outcome: Compiled | Refused = await process.receive(Compiled | Refused)
    except asyncio.CancelledError:
        process.kill("requested", "nobody waits for its compile any more")
        raise
    except AuxiliaryLost as lost:
        if lost.signal in _LIMIT_SIGNALS:
            raise OverLimit(of_cpu=lost.signal == signal.SIGPROF) from None
        raise
    return outcome
