"""Times for an actor's counters, which are whole microseconds."""

import time


class Stopwatch:
    def __init__(self) -> None:
        self._since_ns = time.monotonic_ns()

    def lap_us(self) -> int:
        """The time since the last lap, or since it was made."""
        since_ns, self._since_ns = self._since_ns, time.monotonic_ns()
        return (self._since_ns - since_ns) // 1000
