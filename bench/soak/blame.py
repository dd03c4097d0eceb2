"""Holds each death and each error of a chaos soak to a strike that explains it. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass

from supervisor.drill.faults import Fault

MAX_MOVES = 2
# An injected fault waits for work, and a spin that gets little CPU is charged slowly.
_STRIKE_LASTS_S = 90.0
# Between a verdict and its clients' errors. A hung API closes its connections only when killed.
_NEAR_S = 5.0
_RESTART_S = 30.0
_REASONS = {"exit": "crashed", "heartbeat": "silent", "progress": "stalled"}


@dataclass(frozen=True)
class Blow:
    at: float
    actor: str
    fault: Fault


@dataclass(frozen=True)
class Death:
    at: float
    actor: str
    reason: str
    detail: str
    # The requests that the actor held.
    requests: Sequence[str] = ()


@dataclass(frozen=True)
class Failure:
    id: str
    sent_at: float
    at: float
    code: str
    message: str


def false_restarts(blows: Sequence[Blow], deaths: Sequence[Death]) -> list[str]:
    """A blow explains one death: that of its actor, soon after, as its detector would find it."""
    unspent, problems = [blow for blow in blows if blow.fault.kills], []
    for death in deaths:
        causes = [
            blow
            for blow in unspent
            if blow.actor == death.actor
            and 0 <= death.at - blow.at <= _STRIKE_LASTS_S
            and _REASONS[blow.fault.detector or ""] == death.reason
        ]
        if causes:
            unspent.remove(causes[0])
        elif death.reason != "sibling":
            problems.append(f"{death.actor} was restarted for no strike: {death.detail}")
    return problems


def unexplained(
    blows: Sequence[Blow], deaths: Sequence[Death], failures: Sequence[Failure], *, resume: bool
) -> list[str]:
    return [
        f"{failure.id} got {failure.code}: {failure.message}"
        for failure in failures
        if not _has_cause(failure, blows, deaths)
        or (resume and not _could_not_resume(failure, blows, deaths))
    ]


def _has_cause(failure: Failure, blows: Sequence[Blow], deaths: Sequence[Death]) -> bool:
    near = [death.actor for death in deaths if abs(failure.at - death.at) <= _NEAR_S]
    match failure.code:
        case "connection_error":
            return "api-0" in near
        case "actor_crashed" | "actor_hung":
            return any(failure.message.startswith(actor) for actor in near)
        case "stage_unavailable":
            return any(0 <= failure.at - death.at <= _RESTART_S for death in deaths)
    return any(
        blow.fault.code == failure.code and 0 <= failure.at - blow.at <= _STRIKE_LASTS_S
        for blow in blows
    )


def _could_not_resume(failure: Failure, blows: Sequence[Blow], deaths: Sequence[Death]) -> bool:
    """It met a fault of the API, or was struck more often than it can move."""
    if failure.code == "connection_error" or failure.message.startswith("api-0"):
        return True
    struck = sum(failure.id in death.requests for death in deaths)
    # Whom these have hit is not recorded.
    struck += sum(not b.fault.kills and failure.sent_at <= b.at <= failure.at for b in blows)
    return struck > MAX_MOVES
