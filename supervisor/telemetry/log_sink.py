"""Writes the log's lines without ever waiting for their reader."""

import os
import select
import threading
from collections import deque
from collections.abc import Callable

_MOST_BACKLOG_BYTES = 4 << 20
_FLUSH_S = 0.5


class Sink:
    """Writes a line at once if the descriptor can take it, so that a crash cannot lose it.

    Otherwise a thread writes it later: a stalled log collector must not stall an event loop.
    """

    def __init__(self, fd: int, loss: Callable[[int], str]) -> None:
        """`loss` makes the line that reports how many lines a full backlog dropped."""
        self._fd = fd
        self._loss = loss
        self._writable = select.poll()
        self._writable.register(fd, select.POLLOUT)
        self._is_file = os.path.isfile(fd)
        self._changed = threading.Condition()
        self._backlog: deque[bytes] = deque()
        self._backlog_bytes = 0
        self._dropped = 0

    def write(self, line: str) -> None:
        data = f"{line}\n".encode(errors="backslashreplace")
        with self._changed:
            if self._backlog:
                self._keep(data)
            elif self._is_file or (len(data) <= select.PIPE_BUF and self._writable.poll(0)):
                self._write(data)
            else:
                self._keep(data)
                threading.Thread(target=self._catch_up, name="log", daemon=True).start()

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._backlog, _FLUSH_S)

    def _keep(self, data: bytes) -> None:
        if self._backlog_bytes < _MOST_BACKLOG_BYTES and not self._dropped:
            self._backlog.append(data)
            self._backlog_bytes += len(data)
        else:
            self._dropped += 1

    def _catch_up(self) -> None:
        while True:
            self._write(self._backlog[0])
            with self._changed:
                self._backlog_bytes -= len(self._backlog.popleft())
                if self._dropped and not self._backlog:
                    dropped, self._dropped = self._dropped, 0
                    self._keep(f"{self._loss(dropped)}\n".encode())
                if not self._backlog:
                    self._changed.notify_all()
                    return

    def _write(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._fd, data) :]
            except BlockingIOError:  # another process made the descriptor non-blocking
                waiter = select.poll()
                waiter.register(self._fd, select.POLLOUT)
                waiter.poll()
            except OSError:
                return  # the reader has gone or the disk is full, and there is nowhere to say so
