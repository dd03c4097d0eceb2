"""The latest starts, verdicts and restarts, for the log and for the admin port."""

import logging
import time
from collections import deque
from collections.abc import Iterable

import msgspec

from supervisor.ipc.messages import MOST_NAMES, Failures
from supervisor.telemetry.logs import about

log = logging.getLogger(__name__)

_KEPT = 1000
# Similar failures share one event for this long, so that a flood cannot push the verdicts out.
_MERGE_S = 60.0
_ROUTINE = ("start", "restart", "ready", "standby", "stop", "change", "incident", "host_joined")


class Event(msgspec.Struct):
    time: float
    event: str
    actor: str
    detail: str
    reason: str | None = None
    stack: str = ""
    # The requests that a verdict's actor held, or that failed: the first names, and the count.
    requests: list[str] = []
    request_count: int = 0
    # The requests of a verdict that were resumed on another replica.
    resumed: list[str] = []
    resumed_count: int = 0
    # For a `corrupt` verdict: the time of the last good check, and the requests answered since.
    suspect_since: float | None = None
    suspects: list[str] = []
    generation: int = 1

    def add_requests(self, names: Iterable[str], count: int) -> None:
        self.requests = [*dict.fromkeys([*self.requests, *names])][:MOST_NAMES]
        self.request_count += count

    def add_suspects(self, names: Iterable[str], since: float) -> None:
        self.suspects = [*dict.fromkeys([*self.suspects, *names])]
        self.suspect_since = min(since, self.suspect_since or since)

    def add_resumed(self, names: Iterable[str], count: int) -> None:
        self.resumed = [*dict.fromkeys([*self.resumed, *names])][:MOST_NAMES]
        self.resumed_count += count


class LastFailure(msgspec.Struct):
    time: float
    actor: str
    code: str
    detail: str
    has_own_event: bool


class Events:
    def __init__(self, generation: int = 1) -> None:
        self.generation = generation
        self.latest: deque[Event] = deque(maxlen=_KEPT)
        self.last_failure: LastFailure | None = None
        self._open_failures: dict[tuple[str, str], Event] = {}

    def of_generation(self, generation: int) -> "Events":
        """Records into the same list, for another tree whose actors have the same names."""
        events = Events(generation)
        events.latest = self.latest
        return events

    def record(self, event: str, actor: str, detail: str, reason: str | None = None) -> Event:
        self.latest.append(
            Event(time.time(), event, actor, detail, reason, generation=self.generation)
        )
        level = logging.INFO if event in _ROUTINE else logging.WARNING
        what = f"{event} {reason}" if reason else event
        if self.generation > 1 and actor != "reload":
            what += f" in generation {self.generation}"
        log.log(level, "%s: %s", what, detail, extra=about(actor=actor, event=event))
        return self.latest[-1]

    def record_failures(self, report: Failures) -> None:
        now, actor, code = time.time(), report.actor, report.code
        self.last_failure = LastFailure(now, actor, code, report.detail, report.has_own_event)
        if report.has_own_event:
            return
        event = self._open_failures.get((actor, code))
        if event is None or now - event.time > _MERGE_S:
            event = self.record("requests_failed", actor, report.detail, code)
            self._open_failures[actor, code] = event
        event.add_requests(report.names, report.count)

    def add_stack(self, event: Event, stack: str) -> None:
        event.stack = stack
        if stack:
            log.warning("was here", extra=about(actor=event.actor, stack=stack.rstrip()))
