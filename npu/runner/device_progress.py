"""Progress on an accelerator, where to launch work is not to do it."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from npu.runner.progress import SLICE_ROWS, Pace

# Enough to keep the device busy. With more, a full launch queue could block with the GIL held.
MARKS_AHEAD = 4
_UNCUT = 1 << 40


class EventPace(Pace):
    """Ticks when the device has reached a mark. Work is never cut: a layer takes milliseconds."""

    rows_at_once = _UNCUT

    def __init__(self, tick: Callable[[str], None], new_event: Callable[[], Any]) -> None:
        super().__init__(tick)
        # Surrounds each wait for the device.
        self.waiting: Callable[[], AbstractContextManager[object]] = nullcontext
        self._new_event = new_event
        self._ahead: deque[tuple[Any, str]] = deque()
        self._capturing = False

    def mark(self, label: str) -> None:
        if not self._capturing:
            self._record(label)
            self._catch_up(MARKS_AHEAD)

    def finish(self, label: str) -> None:
        """Returns when the device has done all that was launched. `label` names what follows."""
        self._record(label)
        self._catch_up(0)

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

    def _catch_up(self, lead: int) -> None:
        # Of the ways to wait, only an event's neither drains the launch queue nor holds the GIL.
        while self._ahead and (len(self._ahead) > lead or self._ahead[0][0].query()):
            event, label = self._ahead.popleft()
            with self.waiting():
                event.synchronize()
            self.tick(label)
