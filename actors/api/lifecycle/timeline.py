"""Where the time of one choice went, as told by the actors' words about it. Pure."""

from typing import Literal, get_args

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


class Timeline:
    """It is in one phase at a time, so the phases add up to its age, over all of its attempts."""

    __slots__ = (
        "_since",
        "actors",
        "arrived_at",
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
        # Those that have worked on it, in order.
        self.actors: list[str] = []

    def enter(self, phase: Phase, now: float) -> None:
        self.spent_s[self.phase] += now - self._since
        self.phase, self._since = phase, now

    def end(self, now: float) -> None:
        self.enter(self.phase, max(now, self._since))

    def heard(self, actor: str, role: str, reply: About, now: float, *, working: bool) -> None:
        """`working` is whether any model is still at work on it, after these words."""
        match reply:
            case Started():
                if actor not in self.actors:
                    self.actors.append(actor)
                if role == "encoder":
                    self.enter("encode", now)
                elif self.phase in ("queue", "encode"):  # decode also starts after a hand-over
                    self.enter("prefill", now)
            case Prefilled():
                self.enter("transfer", now)
            case Embedded() | Measured() | Leased() | Reserved() | Preempted() if not working:
                self.enter("queue", now)

    def token(self, now: float) -> float | None:
        """The seconds since the token before it, if there was one."""
        last, self.last_token_at = self.last_token_at, now
        if self.phase != "decode":
            self.enter("decode", now)
        if last is None:
            self.first_token_at = now
            return None
        return now - last
