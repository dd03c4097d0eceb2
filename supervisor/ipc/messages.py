"""The messages between the supervisor and an actor. Their link carries no request data."""

from typing import Any, Literal

import msgspec

from supervisor.tree.spec import Timeouts

Reason = Literal["crashed", "silent", "stalled", "unreachable", "corrupt", "sibling", "requested"]
# The most requests that a report or an event lists by name. It counts all of them.
MOST_NAMES = 100


class Identity(msgspec.Struct, frozen=True):
    """One incarnation of an actor."""

    name: str
    incarnation: int


class Control(msgspec.Struct, frozen=True, tag=True):
    pass


# Supervisor to actor.


class Boot(Control, frozen=True):
    who: Identity
    entry: str
    args: bytes
    timeouts: Timeouts
    # The last `SaveState` of an actor of this name.
    saved_state: bytes = b""
    # Its replica has passed no check since a `corrupt` verdict.
    is_distrusted: bool = False
    # By role: the latest `Down.corruptions`.
    corruptions: dict[str, int] = {}
    # An incarnation may inherit what those of its lineage left with an owner. Unless it is a
    # standby, they have all been reaped.
    lineage: int = 0
    # It starts beside the incarnation that serves, and then waits for `Promote`.
    is_standby: bool = False


class Up(Control, frozen=True):
    """A monitored actor is ready, with its mailbox at `address`."""

    who: Identity
    role: str
    address: str
    host: str = ""


class Down(Control, frozen=True):
    """An actor was declared dead. Its process may still run, and still write to shared memory."""

    who: Identity
    role: str
    reason: Reason
    detail: str
    # What the actor last reported that it was working on, if anything.
    subject: str = ""
    # If it went down with its group: the verdict on the guilty member, or on the group itself.
    cause: "Down | None" = None
    # The cause lay outside the work that it was doing, as with a signal that was sent to it.
    external: bool = False
    # If the origin is `corrupt`: the time since this actor's last good check, and how many actors
    # of its role have gone down that way, itself included.
    suspect_s: float = 0.0
    corruptions: int = 0

    @property
    def origin(self) -> "Down":
        return self.cause or self


class Reaped(Control, frozen=True):
    """A dead actor's process is gone."""

    who: Identity


class Leaving(Control, frozen=True):
    """Tells a dispatcher to give `who`, which may be itself, no new work and answer `Released`."""

    who: Identity


class TakeOver(Control, frozen=True):
    """Tells a dispatcher that the port is its own. It comes again as its predecessor counts on."""

    # The `totals` of the predecessor's HandOver.
    totals: bytes = b""


# The topic of an Ask that has a dispatcher leave the port to its successor.
HAND_OVER = "hand_over"


class HandOver(msgspec.Struct, frozen=True):
    """The answer to HAND_OVER."""

    # The requests that still need the dispatcher's workers.
    requests: int
    totals: bytes


class Row(msgspec.Struct, frozen=True):
    """One actor in the census."""

    name: str
    role: str
    state: str
    # True for a group's leader, which is its first member, and for an actor outside a group.
    leads: bool
    in_flight: int
    mailbox_depth: int
    # The counters of its Load: their current values, and their sums over all its incarnations.
    counters: dict[str, int]
    totals: dict[str, int]
    restarts: dict[str, int]  # by reason


class Census(Control, frozen=True):
    """The whole tree in numbers. A dispatcher gets it several times a second."""

    actors: list[Row] = []
    # By role: the replicas that ought to take work, and the sum of their leaders' totals. That sum
    # includes the replicas that were scaled away, so it never falls.
    replicas: dict[str, int] = {}
    totals: dict[str, dict[str, int]] = {}
    # (role, reason, verdicts within each of counters.DETECTION_BOUNDS_S and in all, seconds in all)
    detections: list[tuple[str, str, list[int], float]] = []
    # The roles in which an actor of the tree as it began has never been ready.
    starting: list[str] = []
    # By role: why one of its replicas is down or cannot start, as a sentence that names it.
    why_down: dict[str, str] = {}
    # By role: the age of a start that is making progress, and how long the last start took.
    loading_s: dict[str, float] = {}
    last_load_s: dict[str, float] = {}


class Dependents(Control, frozen=True):
    """Tells an owner of other actors' state which of it is still wanted."""

    # The lineages that go on. Any other has ended, unless it began after `newest`.
    lineages: list[int]
    newest: int
    # The dependents that are meant to run.
    names: list[str]


class Promote(Control, frozen=True):
    """A standby's predecessor has been reaped, so it takes over."""


class Drain(Control, frozen=True):
    pass


class Stop(Control, frozen=True):
    why: str


class Inject(Control, frozen=True):
    kind: str
    # Chooses where the fault strikes, if it has a choice.
    seed: int | None = None


class Baseline(Control, frozen=True):
    """The answer to `AskBaseline`."""

    value: bytes | None
    # Whether the asker's replica has passed a check before, and not been found corrupt since.
    has_passed: bool


class Sharers(Control, frozen=True):
    """The answer to `Checked`: among how many the checks' budgets are shared, as of now."""

    # The replicas on the sender's device, and the workers of the whole tree.
    on_device: int = 1
    in_tree: int = 1


class Ask(Control, frozen=True):
    ticket: int
    topic: str


Notice = Up | Down | Reaped | Leaving | TakeOver | Census | Dependents
ToActor = Notice | Promote | Drain | Stop | Inject | Ask | Baseline | Sharers


# Actor to supervisor.


class Ready(Control, frozen=True):
    address: str
    faults: tuple[str, ...]


class StandingBy(Control, frozen=True):
    """A standby has started. It sends `Ready` once it has taken over."""

    address: str


class Implicate(Control, frozen=True):
    """Why the sender's death would cast doubt on its owner's memory. Empty once it would not."""

    why: str


class Load(Control, frozen=True):
    in_flight: int = 0
    # Work that was accepted and has not begun.
    mailbox_depth: int = 0
    counters: dict[str, int] = {}
    # From a dispatcher: why /ready fails, if it does.
    unready: str = ""
    # From a dispatcher, which cannot report them after its death: the requests that it holds.
    names: list[str] = []
    request_count: int = 0


class Working(Control, frozen=True):
    """What the actor is about to work on, for the incident folder should it die.

    An item is any struct with an `id`, as in a subject. The supervisor reads only that field.
    """

    batch: list[Any]


class SaveState(Control, frozen=True):
    """A little state that the supervisor keeps for the sender's successors."""

    state: bytes


class Drained(Control, frozen=True):
    pass


class Released(Control, frozen=True):
    """None of the sender's work is left with `who`."""

    who: Identity


class Cost(Control, frozen=True):
    """From a dispatcher: the requests that `who` held at its death. Their names, by attempt id."""

    who: Identity
    requests: dict[str, str]
    # A request with several choices has several attempts, and counts once.
    count: int


class Resumed(Control, frozen=True):
    """From a dispatcher: the requests of a `Cost` that were resumed on another replica."""

    who: Identity
    names: list[str]
    count: int


class Failures(Control, frozen=True):
    """From a dispatcher: requests that have just ended with one error, by the server's fault."""

    actor: str
    code: str
    detail: str
    names: list[str]
    count: int
    # A verdict or another event has already reported the cause.
    has_own_event: bool


class Answer(Control, frozen=True):
    ticket: int
    json: bytes


class Accuse(Control, frozen=True):
    """Asks for a verdict on an actor, for a fault that only its peers can see."""

    who: Identity
    reason: Reason
    detail: str


class AskBaseline(Control, frozen=True):
    """Asks for the canary's result under `key`. If there is none yet, `proposal` becomes it."""

    key: str
    proposal: bytes | None = None


class Checked(Control, frozen=True):
    """The sender's replica has passed a round of checks, which began `age_s` ago."""

    age_s: float


class Corrupt(Control, frozen=True):
    """Asks for the verdict `corrupt` on a member of the sender's replica, or else on all of it."""

    member: str | None
    detail: str


class Suspects(Control, frozen=True):
    """From a dispatcher: the requests that got output of `who` since its last good check."""

    who: Identity
    names: list[str]


class Stranded(Control, frozen=True):
    """A collective of the sender's group has broken. The sender waits for the verdict."""

    detail: str


class Note(Control, frozen=True):
    """An entry for the log of events."""

    event: str
    actor: str
    detail: str


class LastExit(msgspec.Struct, frozen=True):
    reason: str | None
    detail: str
    stack: str = ""


class AuxiliaryStatus(Control, frozen=True):
    """From the owner of an auxiliary process, at each change. Each loss sends one "restarting"."""

    name: str
    kind: str
    owner: str
    # "starting", "ready", "restarting", or "stopped" when its owner needs it no more.
    state: str
    pid: int | None
    restarts: int
    last_exit: LastExit | None


Report = AuxiliaryStatus | Load | Working | Cost | Resumed | Failures | Note
Integrity = AskBaseline | Checked | Corrupt | Suspects
Succession = Ready | StandingBy | Implicate | SaveState
FromActor = Integrity | Succession | Drained | Released | Answer | Accuse | Stranded | Report
