"""Injected faults. Each imitates a cause, and leaves it to the ordinary detectors to find."""

import ctypes
import resource
import threading
import time

# Any actor can suffer these. Others are an actor's own to imitate, through `Faults.take`.
COMMON = ("crash", "hang", "spin", "slow")
SLOWDOWN = 10
SLOW_S = 30.0
# Work is cut into pieces of half this. One that waited for longer was stopped, or had no CPU.
_LONGEST_DEVICE_WAIT_S = 0.1


class Faults:
    def __init__(self) -> None:
        self._armed: set[str] = set()
        self._slow_until: float | None = None
        self._piece_began = self._piece_began_cpu_s = 0.0

    def arm(self, kind: str) -> None:
        self._armed.add(kind)

    def take(self, kind: str) -> bool:
        """True once for each time that `kind` was armed."""
        if kind not in self._armed:
            return False
        self._armed.remove(kind)
        return True

    def begin_work(self) -> None:
        self.end_wait()
        self.strike()

    def end_wait(self) -> None:
        """Only work is slowed. Two slow actors that wait for each other would never finish."""
        if self._slow_until is not None:
            self._begin_piece()

    def strike(self) -> None:
        """Called between pieces of work, on the thread that does them."""
        if self._armed:
            if self.take("crash"):
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                ctypes.string_at(0)
            if self.take("hang"):
                threading.Event().wait()
            if self.take("spin"):
                while True:
                    pass
            if self.take("slow"):
                self._begin_piece()
                self._slow_until = self._piece_began + SLOW_S
        if self._slow_until is not None:
            time.sleep((SLOWDOWN - 1) * self._piece_s())
            self._begin_piece()
            if self._piece_began > self._slow_until:
                self._slow_until = None

    def _begin_piece(self) -> None:
        self._piece_began, self._piece_began_cpu_s = time.monotonic(), time.thread_time()

    def _piece_s(self) -> float:
        """Ten times a pause that the watchdog excuses would be a sleep that it does not."""
        cpu_s = time.thread_time() - self._piece_began_cpu_s
        return min(time.monotonic() - self._piece_began, max(cpu_s, _LONGEST_DEVICE_WAIT_S))
