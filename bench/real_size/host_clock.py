"""A rank's virtual clock, which other processes' use of the cores cannot move."""

import threading
import time
from collections.abc import Sequence


class HostClock:
    """Counts the CPU time of the event loop and of the model's thread, and the waits for the card.

    The two threads add up, since they share the GIL. It is made and used on the model's thread.
    `with clock as now:` surrounds the stand-in's own work, which does not count.
    """

    def __init__(self, dilation: Sequence[float]) -> None:
        self._dilation = dilation
        self._loop = time.pthread_getcpuclockid(threading.main_thread().ident or 0)
        self._stand_in_s = self._waited_s = self._entered = 0.0
        self._is_inside = 0
        # A real time, and the virtual time that belongs to it.
        self._anchor = time.monotonic(), 0.0

    def __enter__(self) -> float:
        if not self._is_inside:
            self._entered = time.thread_time()
        self._is_inside += 1
        return self.host_s + self._waited_s

    def __exit__(self, *_: object) -> None:
        self._is_inside -= 1
        if not self._is_inside:
            self._stand_in_s += time.thread_time() - self._entered

    @property
    def host_s(self) -> float:
        return time.clock_gettime(self._loop) + self._entered - self._stand_in_s

    def wait_until(self, moment: float) -> None:
        """Really sleeps, so that the event loop and the other actors get their share of time."""
        with self as now:
            real, scale = time.monotonic(), self._dilation[0]
            if self._anchor[0] + (moment - self._anchor[1]) * scale < real:
                self._anchor = real, now  # the rank was idle, or the machine cannot keep up
            time.sleep(max(self._anchor[0] + (moment - self._anchor[1]) * scale - real, 0))
            self._anchor = time.monotonic(), max(moment, now)
            self._waited_s = max(self._waited_s, moment - self.host_s)
