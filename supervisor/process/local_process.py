"""A process of this host, seen from outside: its signals, vitals, stacks and end."""

import asyncio
import os
import signal
import socket

import msgspec

from supervisor.health.watchdog import Usage
from supervisor.process.host import Ending
from supervisor.process.linux import UsageMeter
from supervisor.process.pid import Pid, describe_exit
from supervisor.runtime.bootstrap import CAUSE_MARK, REFUSED
from supervisor.runtime.progress import ProgressPage, Vitals

_STACKS_S = 0.5
_MAX_STACK_BYTES = 64 << 10
# A process causes these signals itself. Any other signal was sent to it.
_OWN_SIGNALS = (
    *(signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE),
    *(signal.SIGABRT, signal.SIGTRAP, signal.SIGSYS),
)


class LocalProcess:
    host: str
    args: msgspec.Struct | None

    def __init__(
        self, process: Pid, control: socket.socket, page: ProgressPage, stacks_fd: int
    ) -> None:
        self.pid = process.pid
        self.control = control
        self._process = process
        self._page: ProgressPage | Vitals = page
        self._meter = UsageMeter(self.pid)
        # Where the process writes its stacks, or the traceback that ended it.
        self._stacks_file = os.fdopen(stacks_fd, "rb", buffering=0)
        self._read_bytes = 0
        self._ending: Ending | None = None

    def vitals(self) -> Vitals:
        return self._page.read() if isinstance(self._page, ProgressPage) else self._page

    def usage(self) -> Usage:
        return self._meter.measure()

    async def stacks(self, *, wake: bool) -> str:
        self._read()  # what a stopped process dumped too late for an earlier call
        self._process.signal(signal.SIGUSR1)
        if wake:
            self._process.signal(signal.SIGCONT)
        text, meter = "", UsageMeter(self.pid)
        meter.measure()
        for _ in range(round(_STACKS_S / 0.01)):
            await asyncio.sleep(0.01)
            # A pause ends the dump, unless the process has spent it waiting for a core.
            more, is_starved = self._read(), meter.measure().cpu_share == 0
            if not more and not is_starved and (text or self._process.status.done()):
                break
            text += more
        return text

    def kill(self) -> None:
        self._process.signal(signal.SIGKILL)

    async def wait(self) -> Ending:
        status = await asyncio.shield(self._process.status)
        if self._ending is None:
            self._ending = _explain(status, self._read())
            self._stacks_file.close()
            self._page = self.vitals()  # the mapping holds a descriptor
        return self._ending

    def _read(self) -> str:
        if self._stacks_file.closed:
            return ""
        data = os.pread(self._stacks_file.fileno(), _MAX_STACK_BYTES, self._read_bytes)
        self._read_bytes += len(data)
        return data.decode(errors="replace")


def _explain(status: int, output: str) -> Ending:
    if status < 0:
        return Ending(describe_exit(status), output, external=-status not in _OWN_SIGNALS)
    if CAUSE_MARK not in output:
        return Ending(describe_exit(status), "")
    cause, _, stack = output.partition(CAUSE_MARK)[2].partition("\n")
    return Ending(cause, stack, refused=status == REFUSED)
