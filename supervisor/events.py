"""The latest starts, verdicts and restarts, for the log and for the admin port."""

import logging
import time
from collections import deque

import msgspec

from supervisor.logs import about

log = logging.getLogger(__name__)

_KEPT = 1000
_ROUTINE = ("start", "restart", "ready", "stop", "change", "incident", "host_joined")


class Event(msgspec.Struct):
    time: float
    event: str
    actor: str
    detail: str
    reason: str | None = None
    stack: str = ""
    # Those that a verdict's actor held, by their x-request-id.
    requests: list[str] = []


class Events:
    def __init__(self) -> None:
        self.latest: deque[Event] = deque(maxlen=_KEPT)

    def record(self, event: str, actor: str, detail: str, reason: str | None = None) -> Event:
        self.latest.append(Event(time.time(), event, actor, detail, reason))
        level = logging.INFO if event in _ROUTINE else logging.WARNING
        what = f"{event} {reason}" if reason else event
        log.log(level, "%s: %s", what, detail, extra=about(actor=actor, event=event))
        return self.latest[-1]

    def add_stack(self, event: Event, stack: str) -> None:
        event.stack = stack
        if stack:
            log.warning("was here", extra=about(actor=event.actor, stack=stack.rstrip()))
