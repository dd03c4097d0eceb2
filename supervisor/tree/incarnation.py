"""The supervisor's record of one incarnation of an actor."""

import asyncio
import itertools
from typing import Any

from supervisor.health.watchdog import Usage, Verdict, Watchdog
from supervisor.ipc.link import Link
from supervisor.ipc.messages import Ask, Boot, Down, Identity, Load, ToActor, Up
from supervisor.process.host import Process
from supervisor.telemetry.events import Event
from supervisor.tree.spec import STANDBY, ActorSpec


class Unavailable(Exception):
    """The actor is not running, so it cannot answer."""


class Incarnation:
    def __init__(self, spec: ActorSpec, incarnation: int, now: float) -> None:
        self.spec = spec
        self.who = Identity(spec.name, incarnation)
        self.born_at = now
        # See `Boot`.
        self.lineage = 0
        self.is_standby = False
        # See `Implicate`.
        self.implicates = ""
        self.host = ""
        self.process: Process | None = None
        self.link: Link | None = None
        self.watchdog = Watchdog(spec.timeouts)
        self.load = Load()
        self.batch: list[dict[str, Any]] = []
        self.faults: tuple[str, ...] = ()
        self.up: Up | None = None
        self.down: Down | None = None
        self.verdict: asyncio.Future[Event] = asyncio.get_running_loop().create_future()
        # It died because its host was lost.
        self.blameless = False
        # The group member whose verdict also ended this incarnation.
        self.fell_with: Incarnation | None = None
        # Set once the attempt to add its stacks to its verdict has finished.
        self.examined = asyncio.Event()
        # Its process is reaped, or has been given up on.
        self.gone = False
        # While it is leaving: the dispatchers that have no work left with it.
        self.released_by: set[Identity] | None = None
        # The requests that its death cost: their names, by attempt id.
        self.cost: dict[str, str] = {}
        # Set when it has drained, and also when it dies, since nothing is left to wait for.
        self.drained = asyncio.Event()
        # Whether its current hang has been reported, when hangs are reported and not restarted.
        self.reported = False
        self._tickets = itertools.count()
        self._answers: dict[int, asyncio.Future[bytes]] = {}

    @property
    def label(self) -> str:
        """Its name for operators. The plain name is that of the incarnation that serves."""
        return self.who.name + STANDBY if self.is_standby else self.who.name

    @property
    def is_up(self) -> bool:
        return self.up is not None and self.down is None

    @property
    def serving(self) -> bool:
        return self.is_up and not self.is_standby

    @property
    def running(self) -> bool:
        return self.process is not None and self.down is None

    def tell(self, message: Boot | ToActor) -> None:
        if self.link is not None:
            self.link.post(message)

    async def ask(self, topic: str, timeout_s: float) -> bytes:
        if not self.serving:
            raise Unavailable(f"{self.who.name} is not ready")
        ticket = next(self._tickets)
        answer = self._answers[ticket] = asyncio.Future[bytes]()
        self.tell(Ask(ticket, topic))
        try:
            return await asyncio.wait_for(answer, timeout_s)
        except TimeoutError:
            raise Unavailable(f"{self.who.name} gave no answer in {timeout_s:g} s") from None
        finally:
            del self._answers[ticket]

    def answered(self, ticket: int, json: bytes) -> None:
        if (answer := self._answers.get(ticket)) is not None and not answer.done():
            answer.set_result(json)

    def examine(self, elapsed_s: float) -> Verdict | None:
        if self.process is None or self.down is not None:
            return None
        usage = self.process.usage() if self.watchdog.suspicious else Usage()
        return self.watchdog.observe(self.process.vitals(), elapsed_s, usage, ready=self.is_up)

    def subject(self) -> str:
        """What the actor is working on.

        Empty if that is several things, since any may be innocent.
        """
        workers = self.process.vitals().slots[1:] if self.process is not None else ()
        subjects = {slot.subject for slot in workers if slot.allowance_s is not None}
        return subjects.pop() if len(subjects) == 1 else ""
