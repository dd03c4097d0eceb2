"""The little of Linux's process interface that the standard library lacks."""

import ctypes
import os
import resource
import signal
import time
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

import setproctitle

from supervisor.health.watchdog import Usage

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Only the supervisor acts on these, also when they are sent to the whole process group.
GROUP_SIGNALS = (*STOP_SIGNALS, signal.SIGHUP)

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_POLICY = 38  # the index of the scheduling policy in the result of `_stat`
_CLOCK_TICKS_PER_S = os.sysconf("SC_CLK_TCK")


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def reap_orphans(known: Container[int]) -> None:
    """Reaps dead children, and stops at the first one that is in `known`."""
    with suppress(ChildProcessError):  # there are no children at all
        peek = os.WEXITED | os.WNOHANG | os.WNOWAIT
        while (dead := os.waitid(os.P_ALL, 0, peek)) and dead.si_pid not in known:
            os.waitpid(dead.si_pid, 0)


def raise_file_limit() -> None:
    """The usual soft limit, 1,024, is less than a full queue's connections. Children inherit it."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # a hard limit above fs.nr_open cannot be set again
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def die_with_parent(parent: int) -> None:
    """Has the kernel send SIGKILL when `parent` dies, which also ends a stopped or hung process."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def limit_memory(more_bytes: int) -> None:
    """For a process that works on clients' input: it may grow by this much, and dumps no core."""
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    _, ceiling = resource.getrlimit(resource.RLIMIT_AS)
    limit = in_use + more_bytes
    if ceiling == resource.RLIM_INFINITY or limit < ceiling:
        resource.setrlimit(resource.RLIMIT_AS, (limit, ceiling))
    # A client can make such a process crash, and must not fill the disk that way.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def set_title(title: str) -> None:
    """Sets the process title that `ps` and `top` show."""
    os.environ["SPT_NOENV"] = "1"  # or else the title overwrites /proc/PID/environ
    setproctitle.setproctitle(f"vigil {title}")


def _prctl(option: int, value: int) -> None:
    arguments = map(ctypes.c_ulong, (value, 0, 0, 0))
    if ctypes.CDLL(None, use_errno=True).prctl(option, *arguments) != 0:
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


class UsageMeter:
    """Measures a process from /proc. A runnable thread with no CPU is queued or throttled."""

    def __init__(self, pid: int) -> None:
        self._folder = Path(f"/proc/{pid}")
        self._at = -float("inf")
        self._cpu_s = 0.0
        self._disk_faults = 0

    def measure(self) -> Usage:
        try:
            return self._measure()
        except OSError:  # no descriptor is free, which is reported elsewhere
            return Usage()

    def _measure(self) -> Usage:
        if not (fields := _stat(self._folder)):
            return Usage()
        # Ignore threads of another scheduling policy, such as Gloo's low-priority poller. Such a
        # thread is often queued in a hung process, which does not mean that work is waiting for a
        # CPU.
        threads = filter(None, map(_stat, self._folder.glob("task/*")))
        states = {thread[0] for thread in threads if thread[_POLICY] == fields[_POLICY]}
        at = time.monotonic()
        cpu_s = (int(fields[11]) + int(fields[12])) / _CLOCK_TICKS_PER_S
        disk_faults = int(fields[9])
        usage = Usage(
            cpu_share=(cpu_s - self._cpu_s) / (at - self._at) if "R" in states else None,
            # A call that hangs in a driver is in state D too, but it brings no pages in.
            reading_disk="D" in states and disk_faults > self._disk_faults,
            stopped=bool(states & {"T", "t"}),
        )
        self._at, self._cpu_s, self._disk_faults = at, cpu_s, disk_faults
        return usage


def _stat(folder: Path) -> list[str]:
    """The fields of `stat` after the name, or none if the thread has just ended."""
    try:
        return (folder / "stat").read_bytes().rpartition(b")")[2].decode().split()
    except (FileNotFoundError, ProcessLookupError):
        return []
