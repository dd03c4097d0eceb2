"""Reports a step's progress at a steady rate.

The CPU cuts its work into slices, however slow the machine. An accelerator only launches work, so
it reports the events that the device has completed.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

TICK_INTERVAL_S = 0.05

# Matmuls are efficient at multiples of this many rows, which is worth a few late ticks.
SLICE_ROWS = 48
_MAX_OVERRUN = 4
# So few rows cost about as much as one. Their sums then never depend on the measured speed.
UNCUT_ROWS = 4
# Enough to keep the device busy. With more, a full launch queue could block with the GIL held.
MARKS_AHEAD = 4
_FEW_ROWS = 256
_UNCUT = 1 << 40


class Abandoned(Exception):
    """What a tick raises to end work that nobody wants any more. It is not a device fault."""


class Pace:
    """Counts floating-point operations, and ticks whenever an interval's worth is done."""

    # The rows at a time for work that is not paced by its arithmetic. A large image has tens of
    # thousands.
    rows_at_once = 4096

    def __init__(self, tick: Callable[[str], None]) -> None:
        self.tick = tick
        # Waits for one of the device's events. A tensor-parallel group has its own way.
        self.wait: Callable[[Any], object] = lambda event: event.synchronize()
        self._label = "start"
        self._flops_per_tick = 10e9 * TICK_INTERVAL_S  # a slow machine, until one is measured
        self._flops = 0
        self._flops_at_tick = 0

    def mark(self, label: str) -> None:
        """Ticks, and names the work that follows."""
        self._label, self._flops_at_tick = label, self._flops
        self.tick(label)

    def layers_per_mark(self, rows: int) -> int:
        return 1

    def finish(self, label: str) -> None:
        """Returns when the device has done all that was launched, which the CPU always has."""

    def checkpoint(self, label: str) -> Callable[[], None]:
        """Returns a function that waits until the device has done all that is launched by now."""
        return lambda: None

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Surrounds the capture of a graph."""
        yield

    def slice_rows(self, flops_per_row: int, multiple: int) -> int:
        """A multiple of `multiple`, unless that many rows would take several intervals."""
        fitting = self._flops_per_tick / flops_per_row
        if fitting >= multiple:
            return int(fitting) // multiple * multiple
        return max(min(int(_MAX_OVERRUN * fitting), multiple), 1)

    def slices(self, rows: int, flops_per_row: int, multiple: int = SLICE_ROWS) -> Iterator[slice]:
        """Covers `rows` rows. The caller does each slice's work before it asks for the next."""
        step = rows if rows <= UNCUT_ROWS else self.slice_rows(flops_per_row, multiple)
        # A few last rows would be summed in another order, so they join the previous slice if it is
        # short.
        shortest = multiple // 2 if step * flops_per_row <= self._flops_per_tick else 0
        stop = 0
        while (start := stop) < rows:
            stop = start + step if rows - start - step >= shortest else rows
            yield slice(start, stop)
            self._flops += (stop - start) * flops_per_row
            if self._flops - self._flops_at_tick > self._flops_per_tick / 2:
                self.mark(self._label)

    @property
    def flops_per_s(self) -> float:
        return self._flops_per_tick / TICK_INTERVAL_S

    @flops_per_s.setter
    def flops_per_s(self, speed: float) -> None:
        self._flops_per_tick = speed * TICK_INTERVAL_S

    def calibrate(self, work: Callable[[], object], runs: int = 1) -> None:
        """Sets the machine's speed from the best run of `work`, so that a stall is not kept."""
        self.flops_per_s = max(self._measure(work) for _ in range(runs))

    def _measure(self, work: Callable[[], object]) -> float:
        flops, started = self._flops, time.perf_counter()
        work()
        return (self._flops - flops) / (time.perf_counter() - started)


class EventPace(Pace):
    """Ticks when the device has reached a mark. Work is never cut: a layer takes milliseconds."""

    rows_at_once = _UNCUT

    def __init__(self, tick: Callable[[str], None], new_event: Callable[[], Any]) -> None:
        super().__init__(tick)
        self._new_event = new_event
        self._ahead: deque[tuple[Any, str]] = deque()
        self._recorded = 0
        self._capturing = False

    def mark(self, label: str) -> None:
        if not self._capturing:
            self._record(label)
            self._catch_up(MARKS_AHEAD)

    def layers_per_mark(self, rows: int) -> int:
        """With few rows a layer is short, and its event would be much of the host's work."""
        return 8 if rows <= _FEW_ROWS else 1

    def finish(self, label: str) -> None:
        """Returns when the device has done all that was launched. `label` names what follows."""
        self._record(label)
        self._catch_up(0)

    def checkpoint(self, label: str) -> Callable[[], None]:
        self._record(label)
        own = self._recorded
        return lambda: self._catch_up(self._recorded - own)

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """An event cannot be waited for while a graph is being captured. `finish` comes first."""
        self._capturing = True
        try:
            yield
        finally:
            self._capturing = False

    def slice_rows(self, flops_per_row: int, multiple: int = SLICE_ROWS) -> int:
        return _UNCUT

    def slices(self, rows: int, flops_per_row: int, multiple: int = SLICE_ROWS) -> Iterator[slice]:
        if rows:
            yield slice(0, rows)

    def _record(self, label: str) -> None:
        event = self._new_event()
        event.record()
        self._ahead.append((event, label))
        self._recorded += 1

    def _catch_up(self, lead: int) -> None:
        """Waits for events until the host is at most `lead` marks ahead.

        An event's wait releases the GIL. But torch_npu before 2.7.1.post2 first drains its launch
        queue, so an event that has completed is not waited for.
        """
        while self._ahead:
            event, label = self._ahead[0]
            if not event.query():
                if len(self._ahead) <= lead:
                    return
                self.wait(event)
            self._ahead.popleft()
            self.tick(label)
