"""Supervises auxiliary processes: fork servers, grammar workers, store clients and Ray's client.

An auxiliary does blocking work for one owner, which is an actor, a host agent or the supervisor. It
holds no state that matters. In OTP's terms it is a permanent child of its owner: it is replaced
when it dies or freezes, and it dies with its owner.
"""

import asyncio
from collections.abc import Callable

from supervisor.ipc.messages import AuxiliaryStatus, LastExit
from supervisor.process.auxiliary_process import AuxiliaryProcess, AuxiliarySpec
from supervisor.runtime.clock import AwakeClock

Report = Callable[[AuxiliaryStatus], None]

FIRST_BACKOFF_S = 1.0
_LONGEST_BACKOFF_S = 60.0
# A process that fails sooner than this after its start counts towards the back-off.
_STEADY_S = 10.0
_REAP_S = 5.0


class Auxiliaries:
    """One owner's auxiliaries. Use it on the main thread: a child dies with its parent thread."""

    def __init__(self, owner: str, clock: AwakeClock, report: Report = lambda status: None) -> None:
        self.owner = owner
        self.clock = clock
        self.report = report
        self.children: list[Auxiliary] = []
        self._exits: set[asyncio.Future[int]] = set()

    def start(self, spec: AuxiliarySpec) -> "Auxiliary":
        self.children.append(child := Auxiliary(spec, self))
        child.start_or_back_off()
        return child

    def report_to(self, report: Report) -> None:
        """Reports each auxiliary's present status, and from then on every change."""
        self.report = report
        for child in self.children:
            report(child.status())

    def await_at_close(self, exit: asyncio.Future[int]) -> None:
        self._exits.add(exit)
        exit.add_done_callback(self._exits.discard)

    async def close(self) -> None:
        for child in self.children.copy():
            child.stop()
        if self._exits:
            await asyncio.wait(self._exits, timeout=_REAP_S)


class Auxiliary:
    def __init__(self, spec: AuxiliarySpec, siblings: Auxiliaries) -> None:
        self._spec = spec
        self._siblings = siblings
        self._name = f"{siblings.owner}.{spec.name}"
        self._process: AuxiliaryProcess | None = None
        self._started_at = 0.0
        self._restarts = 0
        self._last_exit: LastExit | None = None
        self._backoff_s = 0.0
        self._retry: asyncio.TimerHandle | None = None
        self._stopped = False

    def process(self) -> AuxiliaryProcess:
        """The current process, started at once even during a back-off. Raises OSError."""
        if self._process is None:
            if self._stopped:
                raise ChildProcessError(f"{self._name} has been stopped")
            clock = self._siblings.clock
            self._process = AuxiliaryProcess(self._spec, self._name, clock, self._changed)
            self._started_at = clock.now()
            self._siblings.await_at_close(self._process.child.status)
            self._siblings.report(self.status())
        return self._process

    def start_or_back_off(self) -> None:
        if self._process is None and not self._stopped:
            self._started_at = self._siblings.clock.now()
            try:
                self.process()
            except OSError as error:
                self._backoff_s = self._backoff_s or FIRST_BACKOFF_S
                self._lost(LastExit("crashed", f"could not be launched: {error}"))

    def stop(self) -> None:
        if self._stopped:
            return
        self._stopped = True
        self._siblings.children.remove(self)
        if self._process is not None:
            self._process.kill("requested", "its owner stopped it")
        self._siblings.report(self.status())

    def status(self) -> AuxiliaryStatus:
        if (process := self._process) is not None:
            state = "ready" if process.was_ready else "starting"
        else:
            state = "stopped" if self._stopped else "restarting"
        name, kind, pid = self._name, self._spec.kind, process.pid if process else None
        owner = self._siblings.owner
        return AuxiliaryStatus(name, kind, owner, state, pid, self._restarts, self._last_exit)

    def _changed(self) -> None:
        assert self._process is not None
        if (last_exit := self._process.last_exit) is None:
            self._siblings.report(self.status())
            return
        self._process = None
        if not self._stopped:
            self._lost(last_exit)

    def _lost(self, last_exit: LastExit) -> None:
        self._last_exit = last_exit
        self._restarts += 1
        self._siblings.report(self.status())
        wait_s = 0.0
        if last_exit.reason != "requested":
            if self._siblings.clock.now() - self._started_at >= _STEADY_S:
                self._backoff_s = 0.0
            wait_s = self._backoff_s
            self._backoff_s = min(2 * wait_s or FIRST_BACKOFF_S, _LONGEST_BACKOFF_S)
        if self._retry is not None:
            self._retry.cancel()
        self._retry = asyncio.get_running_loop().call_later(wait_s, self.start_or_back_off)
