"""Tracks where the time of one choice went, from the actors' messages about it. Pure."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from actors.messages import (
    About,
    Embedded,
    Leased,
    Measured,
    Preempted,
    Prefilled,
    Reserved,
    Started,
)

Phase = Literal["intake", "queue", "encode", "prefill", "transfer", "decode"]
PHASES: tuple[Phase, ...] = get_args(Phase)

Outcome = Literal["finished", "failed", "rerouted", "cancelled"]

# A request that is preempted again and again keeps the records of its latest attempts.
MOST_ATTEMPTS = 8


class Stage(NamedTuple):
    began_at: float
    phase: Phase
    # The actor that worked on it, if one did.
    actor: str = ""


@dataclass(slots=True)
class AttemptRecord:
    """What a trace shows of one attempt. Each stage lasts until the next one begins."""

    number: int
    stages: list[Stage]
    ended_at: float | None = None
    outcome: Outcome = "cancelled"
    code: str | None = None
    # If a fault ended it: where that arose, and what was found.
    actor: str = ""
    verdict: str = ""

    @property
    def began_at(self) -> float:
        return self.stages[0].began_at


class Timeline:
    """A choice is in one phase at a time, so its phases add up to its age over all attempts."""

    __slots__ = (
        "_since",
        "_worker_by_phase",
        "actors",
        "arrived_at",
        "attempts",
        "first_token_at",
        "last_token_at",
        "phase",
        "spent_s",
    )

    def __init__(self, now: float) -> None:
        self.arrived_at = self._since = now
        self.phase: Phase = "intake"
        self.spent_s = dict.fromkeys(PHASES, 0.0)
        self.first_token_at: float | None = None
        self.last_token_at: float | None = None
        # The actors that have worked on the choice, in order.
        self.actors: list[str] = []
        self._worker_by_phase: dict[Phase, str] = {}
        self.attempts: list[AttemptRecord] = []

    def begin_attempt(self, now: float) -> AttemptRecord:
        number = self.attempts[-1].number + 1 if self.attempts else 1
        record = AttemptRecord(number, [Stage(now, "queue")])
        self.attempts = [*self.attempts[1 - MOST_ATTEMPTS :], record]
        return record

    def enter(self, phase: Phase, now: float) -> None:
        self._account(now)
        self.phase = phase
        if self.attempts and (stages := self.attempts[-1].stages)[-1].phase != phase:
            stages.append(Stage(now, phase, self._worker_by_phase.get(phase, "")))

    def end(self, now: float) -> None:
        self._account(max(now, self._since))

    def _account(self, now: float) -> None:
        self.spent_s[self.phase] += now - self._since
        self._since = now

    def heard(self, actor: str, role: str, reply: About, now: float, *, working: bool) -> None:
        """Records a reply.

        `working` is whether any model is still at work on the choice after it.
        """
        if isinstance(reply, Reserved):  # decode's first token may come before its Started
            self._worker_by_phase["decode"] = actor
        match reply:
            case Started():
                self._worker_by_phase["encode" if role == "encoder" else "prefill"] = actor
                if actor not in self.actors:
                    self.actors.append(actor)
                if role == "encoder":
                    if self.phase != "prefill":  # which a video's later batches overlap
                        self.enter("encode", now)
                elif self.phase in ("queue", "encode"):  # decode also starts after a hand-over
                    self.enter("prefill", now)
            case Prefilled():
                self.enter("transfer", now)
            case Embedded() | Measured() | Leased() | Reserved() | Preempted() if not working:
                self.enter("queue", now)

    def token(self, now: float) -> float | None:
        """Records a token, and returns the seconds since the previous one, if there was one."""
        last, self.last_token_at = self.last_token_at, now
        if self.phase != "decode":
            self.enter("decode", now)
        if last is None:
            self.first_token_at = now
            return None
        return now - last
