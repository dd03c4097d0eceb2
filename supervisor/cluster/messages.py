"""The messages between the supervisor and the agent of another host. They share one link."""

import hashlib
from functools import cache
from pathlib import Path

import msgspec

from supervisor import __version__
from supervisor.health.watchdog import Usage
from supervisor.ipc.messages import AuxiliaryStatus
from supervisor.ipc.tcp import Site
from supervisor.process.host import Ending
from supervisor.runtime.progress import Vitals
from supervisor.tree.spec import ActorSpec, Environment, Timeouts


@cache
def version() -> str:
    """The release and a digest of its source: two checkouts of one release may differ."""
    digest, root = hashlib.sha256(), Path(__file__).parents[2]
    for package in ("actors", "conf", "npu", "supervisor"):
        for file in sorted((root / package).rglob("*.py")):
            digest.update(file.read_bytes())
    return f"{__version__}+{digest.hexdigest()[:8]}"


def report_interval_s(site: Site) -> float:
    return min(0.1, site.timeout_s / 10)


class Invitation(msgspec.Struct, frozen=True):
    """What an agent is started with."""

    site: Site
    supervisor: str
    log_format: str | None = None


class Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Relayed(Message, frozen=True):
    """Bytes of a process's control link, in either direction. Empty bytes mean that it closed."""

    process: int
    data: bytes


# Supervisor to agent.


class Welcome(Message, frozen=True):
    """Asks the agent to prepare its host, if `entry` is set.

    `entry` names `async def (args: bytes, clock) -> bytes`, which may raise CannotStart.
    """

    entry: str = ""
    args: bytes = b""


class Provide(Message, frozen=True):
    """As a Welcome, for another generation. A failure leaves the agent and its processes alone."""

    ticket: int
    welcome: Welcome


class Dismiss(Message, frozen=True):
    """Tells the agent to exit. Its successor sees whatever has been fixed on the host by then."""

    why: str


class Recipe(msgspec.Struct, frozen=True):
    """The part of a spec that concerns a host."""

    name: str
    environment: Environment
    timeouts: Timeouts

    @classmethod
    def of(cls, spec: ActorSpec) -> "Recipe":
        return cls(spec.name, spec.environment, spec.timeouts)

    def spec(self) -> ActorSpec:
        return ActorSpec(self.name, "", environment=self.environment, timeouts=self.timeouts)


class Prepare(Message, frozen=True):
    recipe: Recipe


class Forget(Message, frozen=True):
    recipe: Recipe


class Launch(Message, frozen=True):
    process: int
    recipe: Recipe


class Measure(Message, frozen=True):
    process: int


class Dump(Message, frozen=True):
    process: int
    wake: bool


class Kill(Message, frozen=True):
    process: int


ToAgent = Welcome | Provide | Dismiss | Prepare | Forget | Launch | Measure | Dump | Kill | Relayed


# Agent to supervisor.


class Hello(Message, frozen=True):
    """The first message. Every release must be able to read it."""

    host: str
    version: str


class Joined(Message, frozen=True):
    facts: bytes
    # The variables that name the cards which were reserved for it.
    cards: dict[str, str]


class Unfit(Message, frozen=True):
    why: str


class Provided(Message, frozen=True):
    ticket: int
    facts: bytes = b""
    why_not: str | None = None


class Report(Message, frozen=True):
    """The agent's heartbeat, with the vitals that have changed."""

    vitals: dict[int, Vitals]


class Launched(Message, frozen=True):
    process: int
    pid: int


class NotLaunched(Message, frozen=True):
    process: int
    why: str


class Measured(Message, frozen=True):
    process: int
    usage: Usage


class Dumped(Message, frozen=True):
    process: int
    stacks: str


class Exited(Message, frozen=True):
    process: int
    ending: Ending
    vitals: Vitals


class Output(Message, frozen=True):
    """A line that a process of that host has logged."""

    line: bytes


AboutProcess = Launched | NotLaunched | Measured | Dumped | Exited | Relayed
FromAgent = Joined | Unfit | Provided | Report | AuxiliaryStatus | Output | AboutProcess
