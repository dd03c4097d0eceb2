"""Injected faults. Each imitates a cause, which the ordinary detectors must then find."""

import ctypes
import resource
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Any actor can be given these faults. An actor imitates any others itself, through `Faults.take`.
COMMON = ("crash", "hang", "spin", "slow")
SLOWDOWN = 10
SLOW_S = 30.0
# Work is cut into pieces of half this length. A longer wait means a stop or a lack of CPU.
_LONGEST_DEVICE_WAIT_S = 0.1


class Faults:
    def __init__(self) -> None:
        self._armed: set[str] = set()
        self._handlers: dict[str, Callable[[int | None], object]] = {}
        self._is_suspended = False
        self._slow_until: float | None = None
        self._piece_began = self._piece_began_cpu_s = 0.0

    def arm(self, kind: str, seed: int | None = None) -> None:
        if kind in self._handlers:
            self._handlers[kind](seed)
        else:
            self._armed.add(kind)

    def handle(self, kind: str, handler: Callable[[int | None], object]) -> None:
        """For a fault that needs no work to act on. `handler` gets its seed, on the event loop."""
        self._handlers[kind] = handler

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Keeps armed faults for later work. The working thread enters this block."""
        self._is_suspended = True
        try:
            yield
        finally:
            self._is_suspended = False

    def take(self, kind: str) -> bool:
        """True once for each time that `kind` was armed."""
        if kind not in self._armed:
            return False
        self._armed.remove(kind)
        return True

    def begin_work(self) -> None:
        self.end_wait()
        self.trigger()

    def end_wait(self) -> None:
        """Leaves a wait out of the slowdown, or two slow actors could wait for ever."""
        if self._slow_until is not None:
            self._begin_piece()

    def trigger(self) -> None:
        """Acts out an armed fault. The working thread calls this between pieces of work."""
        if self._is_suspended:
            return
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
        """The piece's time, less any pause: the watchdog excuses a pause, but not a long sleep."""
        cpu_s = time.thread_time() - self._piece_began_cpu_s
        return min(time.monotonic() - self._piece_began, max(cpu_s, _LONGEST_DEVICE_WAIT_S))
