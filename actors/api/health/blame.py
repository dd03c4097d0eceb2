"""Decides which requests a death counts against, and keeps the quarantine's records current."""

import time
from collections.abc import Iterable

from actors.api.health.quarantine import WINDOW_TOKENS, Quarantine, Witness
from actors.api.lifecycle.attempt import Replica
from actors.api.lifecycle.request_state import RequestState
from actors.failure_streak import Unsound
from actors.messages import Failed
from npu.platform.errors import is_memory_fault
from supervisor.ipc.messages import Down, Note, SaveState
from supervisor.runtime.context import Context


class Blame:
    """Assigns blame. It uses the host's monotonic clock, which survives a restart of the API."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.quarantine = Quarantine(context.saved_state)

    def died(self, replica: Replica, down: Down) -> None:
        down = down.origin  # the rank that failed, and the step that it was in
        if not could_be_a_requests_fault(down):
            return
        death = Failed.by(down, "").message
        witnesses = _witnesses(replica, down.subject)
        if barred := self.quarantine.died(witnesses, death, time.monotonic()):
            detail = f"request {barred.name!a} was running alone: {death}"
            self._context.tell_supervisor(Note("quarantined", down.who.name, detail))
        self.save()

    def review(self, requests: Iterable[RequestState]) -> None:
        for state in requests:
            self.quarantine.progressed(state.content_hash, state.generated)
        self.quarantine.expire(time.monotonic())
        self.save()

    def save(self) -> None:
        if (snapshot := self.quarantine.snapshot()) is not None:
            self._context.tell_supervisor(SaveState(snapshot))


def could_be_a_requests_fault(down: Down) -> bool:
    if down.external or down.reason not in ("crashed", "silent", "stalled"):
        return False
    # The detail of a crash by an exception is that exception's type and message.
    return not (is_memory_fault(down.detail) or down.detail.startswith(f"{Unsound.__name__}:"))


def _witnesses(replica: Replica, subject: str) -> list[Witness]:
    """The requests that may have been in the fatal step.

    The subject of a step is its only request, its group of suspects, or nothing.
    """
    witnesses = []
    for id, attempt in replica.attempts.items():
        state = attempt.request
        isolation = state.isolation
        group = isolation.group if isolation and state.generated < isolation.end else ""
        if subject:
            # The engine may hold a member of the group that is still far from its crash point.
            has_reached = not isolation or state.generated + WINDOW_TOKENS > isolation.start
            was_there = subject == id or (subject == group and has_reached)
        else:
            was_apart = bool(isolation and group and isolation.start == 0)
            was_there, group = replica in attempt.running_at and not was_apart, ""
        if was_there:
            witnesses.append(Witness(state.content_hash, state.name, state.generated, group))
    return witnesses
