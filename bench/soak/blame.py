"""Matches the injected faults, the verdicts and the errors of a chaos soak to each other. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass

from supervisor.drill.faults import Fault
from supervisor.tree.restart_policy import LONGEST_BACKOFF_S

MAX_MOVES = 2
LOST, BACKING_OFF = "lost", "backing off"
_SIGNAL_FOUND_S = 10.0
# An injected fault waits for work, and a spin that gets little CPU is charged slowly.
_INJECTION_FOUND_S = 60.0
# The time from a verdict to its clients' errors. A hung API closes connections only when killed.
_NEAR_S = 5.0
_RESTART_S = 30.0
_BACK_OFF_S = LONGEST_BACKOFF_S + _RESTART_S
_LOSSES_BEFORE_RESTART, _LOSS_WINDOW_S = 3, 60.0
_REASONS = {"exit": "crashed", "heartbeat": "silent", "progress": "stalled", "check": "corrupt"}


@dataclass(frozen=True)
class InjectedFault:
    at: float
    actor: str
    fault: Fault

    @property
    def deadline(self) -> float:
        return self.at + (_SIGNAL_FOUND_S if self.fault.is_signal else _INJECTION_FOUND_S)

    @property
    def reason(self) -> str | None:
        """The reason of the verdict that this fault should lead to."""
        return LOST if self.fault.kind == "drop" else _REASONS.get(self.fault.detector or "")


@dataclass(frozen=True)
class Verdict:
    """A verdict that an actor is dead, has LOST a request, or is BACKING_OFF after many deaths."""

    at: float
    actor: str
    reason: str
    detail: str
    # The requests that a dead actor held.
    requests: Sequence[str] = ()

    @property
    def is_death(self) -> bool:
        return self.reason not in (LOST, BACKING_OFF)


@dataclass(frozen=True)
class Failure:
    id: str
    sent_at: float
    at: float
    code: str
    message: str


def false_verdicts(
    injected_faults: Sequence[InjectedFault], verdicts: Sequence[Verdict]
) -> list[str]:
    """The verdicts that no injected fault explains.

    A fault explains one verdict: on its own actor, soon after, and from the right detector.
    """
    unspent, problems = list(injected_faults), []
    for verdict in verdicts:
        causes = [
            injected
            for injected in unspent
            if (injected.actor, injected.reason) == (verdict.actor, verdict.reason)
            and injected.at <= verdict.at <= injected.deadline
        ]
        if causes:
            unspent.remove(causes[0])
        elif verdict.reason not in ("sibling", BACKING_OFF) and not _lost_too_many(
            verdict, verdicts
        ):
            problems.append(
                f"no injected fault explains the verdict on {verdict.actor}: {verdict.detail}"
            )
    return problems


def missed_injected_faults(
    injected_faults: Sequence[InjectedFault], verdicts: Sequence[Verdict], end: float
) -> list[str]:
    """The faults whose actor did not die in time, of any fault. Traffic stopped at `end`."""
    deaths = [verdict for verdict in verdicts if verdict.is_death]
    return [
        f"{injected.fault.kind} of {injected.actor} was not found "
        f"within {injected.deadline - injected.at:g} s"
        for injected in injected_faults
        if injected.fault.kills
        and injected.deadline < end
        and not any(
            d.actor == injected.actor and injected.at <= d.at <= injected.deadline for d in deaths
        )
    ]


def unexplained(
    injected_faults: Sequence[InjectedFault],
    verdicts: Sequence[Verdict],
    failures: Sequence[Failure],
    *,
    resume: bool,
) -> list[str]:
    return [
        f"{failure.id} got {failure.code}: {failure.message}"
        for failure in failures
        if not _is_early_sign_of_corruption(failure, injected_faults, verdicts)
        and (
            not _has_cause(failure, injected_faults, verdicts)
            or (resume and not _could_not_resume(failure, injected_faults, verdicts))
        )
    ]


def _is_early_sign_of_corruption(
    failure: Failure, injected_faults: Sequence[InjectedFault], verdicts: Sequence[Verdict]
) -> bool:
    """Until its verdict, a corrupt worker may give NaN, also to the stages after it."""
    is_nan = failure.code == "device_error" and "NaN" in failure.message
    return is_nan and any(
        (verdict.actor, verdict.reason) == (injected.actor, "corrupt")
        and injected.at <= failure.at <= verdict.at + _NEAR_S
        and injected.at <= verdict.at <= injected.deadline
        for injected in injected_faults
        if injected.reason == "corrupt"
        for verdict in verdicts
    )


def _lost_too_many(death: Verdict, verdicts: Sequence[Verdict]) -> bool:
    ages_s = (death.at - v.at for v in verdicts if (v.actor, v.reason) == (death.actor, LOST))
    losses = sum(-1 <= age_s <= _LOSS_WINDOW_S for age_s in ages_s)
    return death.reason != LOST and losses >= _LOSSES_BEFORE_RESTART


def _has_cause(
    failure: Failure, injected_faults: Sequence[InjectedFault], verdicts: Sequence[Verdict]
) -> bool:
    near = [verdict for verdict in verdicts if abs(failure.at - verdict.at) <= _NEAR_S]
    named = [verdict.reason for verdict in near if failure.message.startswith(verdict.actor)]
    armed = [
        b
        for b in injected_faults
        if b.fault.code == failure.code and b.at <= failure.at <= b.deadline
    ]
    match failure.code:
        case "connection_error":
            return any(verdict.actor == "api-0" and verdict.reason != LOST for verdict in near)
        case "actor_crashed" | "actor_hung":
            return any(reason != LOST for reason in named)
        case "request_lost":
            return LOST in named
        case "device_error":
            return any(failure.message.startswith(injected.actor) for injected in armed)
        case "transfer_failed":
            return bool(armed)
        case "stage_unavailable":
            stage = _stage_of(failure)
            recent = (v for v in verdicts if 0 <= failure.at - v.at <= _RESTART_S)
            dead = {v.actor for v in recent if v.is_death and v.actor.startswith(stage)}
            away = dead | _backing_off(failure, verdicts)
            return len(away) >= (2 if stage in ("encoder", "prefill", "decode") else 1)
    return False


def _stage_of(failure: Failure) -> str:
    """The stage named by a `stage_unavailable`. The supervisor sends one for a failed API."""
    return failure.message.split()[1] if failure.message.startswith("no ") else "api"


def _backing_off(failure: Failure, verdicts: Sequence[Verdict]) -> set[str]:
    recent = (v for v in verdicts if -1 <= failure.at - v.at <= _BACK_OFF_S)
    return {
        v.actor
        for v in recent
        if v.reason == BACKING_OFF and v.actor.startswith(_stage_of(failure))
    }


def _could_not_resume(
    failure: Failure, injected_faults: Sequence[InjectedFault], verdicts: Sequence[Verdict]
) -> bool:
    """Whether it met an API fault, corruption, a back-off, a new keeper, or too many faults."""
    if failure.code == "device_error" and " is corrupt: " in failure.message:
        return True
    if failure.code == "connection_error" or failure.message.startswith("api-0"):
        return True
    if failure.code == "stage_unavailable" and _backing_off(failure, verdicts):
        return True
    recent = (v for v in verdicts if 0 <= failure.at - v.at <= _RESTART_S)
    if failure.code == "stage_unavailable" and any(
        v.actor.startswith("keeper") and v.at - _NEAR_S <= failure.sent_at for v in recent
    ):
        return True  # a new request waits only so long for workers that load from their files
    hits = sum(failure.id in verdict.requests for verdict in verdicts)
    # Nothing records which requests the non-fatal faults hit, so count them all.
    hits += sum(
        not b.fault.kills and failure.sent_at <= b.at <= failure.at for b in injected_faults
    )
    return hits > MAX_MOVES
