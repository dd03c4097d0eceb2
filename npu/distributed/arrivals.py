"""Tracks which collective a card has really reached, since the host only launches them.

When one rank's kernel hangs, every host has launched equally far. But that rank's card never
arrives at the next collective, and the others' cards do.
"""

import time
from collections import deque
from typing import Any

import torch

from npu.backends.base import Backend

# A graph's count is read only when a wait lasts this long, and then this often.
_READ_INTERVAL_S = 0.1
_MOST_EVENTS = 256


class Arrivals:
    """An event before each collective completes when the card arrives there.

    A graph can hold no event, so it counts its collectives in the card's memory instead.
    """

    def __init__(self, backend: Backend) -> None:
        self._runtime: Any = torch.get_device_module(backend.device)
        # (an event, the number of the collective that it marks, whether a graph follows it)
        self._events: deque[tuple[Any, int, bool]] = deque()
        self._completed, self._is_in_graph = 0, False
        self._count = torch.zeros(1, dtype=torch.int32, device=backend.device)
        self._host_count = torch.empty(1, dtype=torch.int32, pin_memory=True)
        # The step's own stream is stuck, so the count is read on another.
        self._stream = self._runtime.Stream()
        self._reading: Any = None
        self._in_graph, self._read_at = 0, 0.0

    def before_collective(self, number: int) -> None:
        self._record(number, is_graph=False)

    def before_captured_collective(self) -> None:
        self._count.add_(1)

    def before_graph(self, launched: int) -> None:
        """`launched` collectives came before the graph's own."""
        self._count.zero_()
        self._record(launched, is_graph=True)

    def latest(self) -> int:
        """The number of the last collective at which the card has arrived. It never waits."""
        while self._events and self._events[0][0].query():
            _, self._completed, self._is_in_graph = self._events.popleft()
            self._in_graph, self._reading, self._read_at = 0, None, time.monotonic()
        if self._is_in_graph:
            self._read_count()
        return self._completed + self._in_graph

    def _record(self, number: int, *, is_graph: bool) -> None:
        if len(self._events) > _MOST_EVENTS:
            self.latest()  # or events pile up on a card that is never waited for
        (event := self._runtime.Event()).record()
        self._events.append((event, number, is_graph))

    def _read_count(self) -> None:
        if self._reading is None:
            if time.monotonic() - self._read_at > _READ_INTERVAL_S:
                with self._runtime.stream(self._stream):
                    self._host_count.copy_(self._count, non_blocking=True)
                    self._reading = self._runtime.Event()
                    self._reading.record()
        elif self._reading.query():
            self._in_graph = int(self._host_count)
            self._reading, self._read_at = None, time.monotonic()
