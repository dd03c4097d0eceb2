"""Watches the supervisor, and replaces its watchdog while the supervisor is hung.

The supervisor's heartbeat is its census. Time is the API's awake time, so a pause of the whole tree
is no fault.
"""

import logging
import os
from collections.abc import Collection
from dataclasses import dataclass

from actors.api.errors import ApiError
from actors.api.lifecycle.attempt import Replica
from actors.messages import StatusReport
from conf.schema import SupervisorConf
from supervisor.ipc.messages import Note
from supervisor.process.linux import UsageMeter
from supervisor.runtime.context import Context

log = logging.getLogger(__name__)

# Ten censuses. The actors' heartbeat time-out may be shorter than the census interval allows.
_SHORTEST_SILENCE_S = 2.0


@dataclass
class _Progress:
    ticks: int | None = None
    still_s: float = 0.0


class SupervisorWatch:
    def __init__(self, context: Context, conf: SupervisorConf) -> None:
        self._context = context
        self._conf = conf
        self._meter = UsageMeter(os.getppid())
        self._silent_s = 0.0
        self._heard = False
        self._stands_still = False
        self._progress: dict[Replica, _Progress] = {}

    def unready(self) -> ApiError | None:
        """The error for /ready while the supervisor is hung."""
        if not self._stands_still or self._conf.on_hang == "report":
            return None
        message = f"The supervisor has been silent for {self._silent_s:.0f} s"
        return ApiError(503, message, code="actor_hung")

    def heard_census(self) -> None:
        if self._stands_still:
            detail = f"the API heard nothing from it for {self._silent_s:.1f} s"
            self._context.tell_supervisor(Note("supervisor_stalled", "supervisor", detail))
        self._silent_s, self._heard, self._stands_still = 0.0, True, False

    def heard_status(self, replica: Replica, report: StatusReport) -> None:
        """An idle replica that answers is healthy.

        If it forgets a request, the audit finds that.
        """
        progress = self._progress.get(replica)
        if progress is None or not report.busy or report.ticks != progress.ticks:
            self._progress[replica] = _Progress(report.ticks)

    def round(self, replicas: Collection[Replica], elapsed_s: float) -> None:
        self._progress = {
            replica: self._progress.get(replica) or _Progress()
            for replica in replicas
            if replica.attempts
        }
        for replica, progress in self._progress.items():
            progress.still_s = min(progress.still_s, replica.since_full_step_s) + elapsed_s
        heard, self._heard = self._heard, False
        if not heard:
            # As with an actor, time in which the supervisor waits for a CPU is not held against it.
            self._silent_s += self._meter.measure().charge(elapsed_s)
        if self._silent_s < max(self._conf.heartbeat_timeout_s, _SHORTEST_SILENCE_S):
            return
        if not self._stands_still:
            self._stands_still = True
            log.warning("the supervisor has been silent for %.1f s", self._silent_s)
        if self._conf.on_hang == "restart":
            self._end_stuck_requests()

    def _end_stuck_requests(self) -> None:
        """Fails them without resuming: with no verdict, the router could pick the same replica."""
        for replica, progress in self._progress.items():
            if progress.still_s >= self._conf.stall_timeout_s:
                message = (
                    f"{replica.who.name} has made no progress for {progress.still_s:.1f} s, and "
                    f"the supervisor, which would restart it, has been silent for "
                    f"{self._silent_s:.1f} s"
                )
                for attempt in replica.attempts.values():
                    attempt.fail(ApiError(503, message, code="actor_hung"))
