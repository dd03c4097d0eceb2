"""A request while the API owns it: what it holds at which actor, and what it waits for."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

import msgspec

from actors.api.errors import ApiError, Fault
from actors.api.memory.budget import MemoryAccount
from actors.api.routing.policies import History
from actors.api.telemetry.timeline import Timeline
from actors.messages import (
    Abort,
    Collected,
    Embedded,
    Failed,
    GrammarFailed,
    ImageRefused,
    Isolation,
    Measured,
    Message,
    Preempted,
    Prefilled,
    Reply,
    Segment,
    Started,
    Token,
)
from supervisor.ipc.link import Link
from supervisor.ipc.messages import Identity

# Each of these ends one piece of work that was given to a replica.
_LAST_WORDS = (Failed, Measured, Embedded, ImageRefused, Prefilled, Preempted, GrammarFailed)


class Rerouted(Exception):
    """The attempt is given up through nobody's fault, and the request sets out again."""


@dataclass(eq=False)
class Replica:
    """One incarnation of a worker or of the transfer actor, as the API sees it."""

    who: Identity
    role: str
    link: Link
    host: str = ""
    # The requests that it holds, or that have claimed it, by the id of their attempt.
    requests: "dict[str, RequestState]" = field(default_factory=dict)
    # Those that its next Roster has to list.
    audited: set[str] = field(default_factory=set)
    history: History = field(default_factory=History)

    @property
    def load(self) -> int:
        return len(self.requests)


class RequestState:
    # Its HTTP request's share of api.max_memory_mb. The route sets it.
    memory: MemoryAccount

    def __init__(self, name: str, arrival: int, now: float, queue: "set[RequestState]") -> None:
        """It is in `queue` until an engine begins to work on it, its images encoded or not."""
        self._queue = queue
        queue.add(self)
        self.name = name  # the client's x-request-id
        self.tenant = ""  # names the client's API key, if the server has keys
        self.arrival = arrival
        self.arrived_at = now
        self.timeline = Timeline(time.monotonic())
        # One for each choice of its HTTP request, itself included.
        self.siblings = [self]
        self.content_hash = b""
        self.isolation: Isolation | None = None
        # The tokens of its output that have come from engines.
        self.generated = 0
        # The part of its age in which a model worked on it, as against waiting.
        self.served_s = 0.0
        self.cached_tokens = 0
        # Whether an attempt of it was cut short after work on it had begun.
        self.resumed = False
        # Whether its body is still coming. It is not in the queue until that has ended.
        self.uploading = False
        # For the admin port, and for naming the actor that has lost it.
        self.stage = "api"
        self.actor: Identity | None = None
        self.waiting_for = "the client"
        # Whether the wait is the API's own, with a bound of its own, and no actor's to answer for.
        self._waits_here = False

        # Of the present attempt.
        self.id = ""
        self.holds: Counter[Replica] = Counter()
        self.running_at: set[Replica] = set()
        self.has_data_in_store = False
        self.sending = False
        # The transfer actors between which its parcels cross now: from, and to.
        self.way: tuple[Replica, Replica] | None = None
        self._claimed: Replica | None = None
        self._attempts = 0
        self._inbox: deque[Reply | Token] = deque()
        self._mail = asyncio.Event()
        self._scope: asyncio.Timeout | None = None
        self._error: ApiError | Rerouted | None = None

    @asynccontextmanager
    async def attempt(self) -> AsyncIterator[None]:
        """The block that `fail` interrupts. However it is left, all that it held is released."""
        self._attempts += 1
        self.id = f"{self.arrival}.{self._attempts}"
        self.has_data_in_store, self.way, self._error = False, None, None
        try:
            async with asyncio.timeout(None) as self._scope:
                yield
        except TimeoutError:
            if self._error is None:
                raise
            raise self._error from None
        finally:
            self._scope = None
            self.unclaim()
            for replica in list(self.holds):
                self.release(replica)
            self._inbox.clear()
            self.stage, self.actor, self.waiting_for = "api", None, "the client to read"

    @property
    def started(self) -> bool:
        return self not in self._queue and not self.uploading

    @property
    def waits_on_actors(self) -> bool:
        return self._scope is not None and not (self._waits_here or self.sending)

    def fail(self, error: ApiError) -> None:
        """Raises `error` out of the running attempt, wherever it waits. The first error wins."""
        # The death of a replica that had none of its work yet has cost it nothing.
        forestalled = self._claimed is not None and self._claimed.link.closed
        self._interrupt(Rerouted() if forestalled and isinstance(error, Fault) else error)

    def move(self) -> None:
        """Raises Moved out of the running attempt."""
        self._interrupt(Rerouted())

    def claim(self, replica: Replica) -> None:
        """Counts as the replica's load while the way to it is prepared, until `give`."""
        self._claimed, replica.requests[self.id] = replica, self

    def unclaim(self) -> None:
        if (claimed := self._claimed) is not None and claimed not in self.holds:
            del claimed.requests[self.id]
        self._claimed = None

    def wait_on(self, replica: Replica, waiting_for: str) -> None:
        self.stage, self.actor, self.waiting_for = replica.role, replica.who, waiting_for

    @contextmanager
    def waiting_here(self, waiting_for: str) -> Iterator[None]:
        self.stage, self.actor, self.waiting_for = "api", None, waiting_for
        self._waits_here = True
        try:
            yield
        finally:
            self._waits_here = False
        self.waiting_for = "its next stage"

    async def give(self, replica: Replica, work: Message, waiting_for: str) -> None:
        """From now until the work ends, the replica's death fails this attempt."""
        self.wait_on(replica, waiting_for)
        self.holds[replica] += 1
        if replica is self._claimed:
            self.unclaim()
        replica.requests[self.id] = self
        replica.audited.discard(self.id)  # the Audit went out before this work
        self.sending = True
        try:
            await replica.link.send(work)
        finally:
            self.sending = False

    def release(self, replica: Replica) -> None:
        if replica in self.holds:
            replica.link.post(Abort(self.id))
            self._forget(replica)

    async def next(self) -> Reply | Token:
        """Its wait is ended by a monitor or by an audit, through `fail`."""
        while not self._inbox:
            self._mail.clear()
            await self._mail.wait()
        message = self._inbox.popleft()
        if isinstance(message, Failed):
            raise Fault(message)
        return message

    def relay(self, message: Segment | Collected) -> None:
        assert self.way is not None
        source, sink = self.way
        (sink if isinstance(message, Segment) else source).link.post(message)

    def deliver(self, replica: Replica, message: Reply | Token) -> None:
        if isinstance(message, Started):
            self.running_at.add(replica)
            self.has_data_in_store |= replica.role == "prefill"
            if replica.role != "encoder" and not self.started:
                self._queue.remove(self)
                self.cached_tokens = message.cached_tokens
            return
        if isinstance(message, Token):
            self.running_at.add(replica)
            self.generated += 1
        if isinstance(message, Failed) and not message.actor:
            message = msgspec.structs.replace(message, actor=replica.who.name)
        if isinstance(message, Failed) and replica.role == "transfer":
            self.release(replica)  # it keeps the lease, so that its word on the cause comes first
        elif message.finish if isinstance(message, Token) else isinstance(message, _LAST_WORDS):
            self.holds[replica] -= 1
            if not self.holds[replica]:
                self._forget(replica)
        self._inbox.append(message)
        self._mail.set()

    def _interrupt(self, error: ApiError | Rerouted) -> None:
        if self._scope is not None and self._error is None:
            self._error = error
            self._scope.reschedule(0)

    def _forget(self, replica: Replica) -> None:
        del self.holds[replica], replica.requests[self.id]
        replica.audited.discard(self.id)
        self.running_at.discard(replica)
