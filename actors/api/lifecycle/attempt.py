"""One try at serving a request: the work that it has at each replica, and their replies."""

import asyncio
import math
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

import msgspec

from actors.api.errors import ApiError, Fault
from actors.api.lifecycle.prefix_key import History
from actors.api.lifecycle.request_state import RequestState
from actors.api.lifecycle.timeline import Timeline
from actors.messages import (
    Abort,
    Embedded,
    Failed,
    GrammarFailed,
    ImageRefused,
    Measured,
    Message,
    Preempted,
    Prefilled,
    Reply,
    Scored,
    Started,
    Token,
    Tokens,
)
from supervisor.ipc.link import Link
from supervisor.ipc.messages import Down, Identity

# Each of these ends one piece of work that was given to a replica.
_FINAL_REPLIES = (Failed, Measured, Embedded, ImageRefused, Prefilled, Preempted, GrammarFailed)


class Rerouted(Exception):
    """The attempt ended through nobody's fault, and the request needs a new one."""


@dataclass(eq=False)
class Replica:
    """One incarnation of a worker or of the transfer actor, as the API sees it."""

    who: Identity
    role: str
    link: Link
    host: str = ""
    # The attempts whose work it holds, or that have claimed it, by id.
    attempts: "dict[str, Attempt]" = field(default_factory=dict)
    # The attempts that its next status report has to list.
    audited: set[str] = field(default_factory=set)
    # The time since its latest step, if that step gave every attempt a token. Audits add to it.
    since_full_step_s: float = math.inf
    history: History = field(default_factory=History)

    @property
    def load(self) -> int:
        return len(self.attempts)

    def receive(self, message: Reply | Tokens) -> None:
        """Passes a message to its attempt. A message about an attempt that has ended is ignored."""
        if isinstance(message, Tokens):
            served = set()
            for token in message.tokens:
                if (attempt := self.attempts.get(token.id)) is not None:
                    attempt.deliver(self, token)
                    served.add(token.id)
            self.since_full_step_s = 0.0 if self.attempts.keys() <= served else math.inf
        elif (attempt := self.attempts.get(message.id)) is None:
            pass
        else:
            attempt.deliver(self, message)
            working, timeline = bool(attempt.running_at), attempt.request.timeline
            timeline.heard(self.who.name, self.role, message, time.monotonic(), working=working)

    def fail_attempts(self, down: Down) -> None:
        for attempt in self.attempts.values():
            attempt.fail(Fault(Failed.by(down, attempt.id), down.origin.who))


@contextmanager
def recorded(timeline: Timeline) -> Iterator[None]:
    """Goes around `new_attempt`, and notes for the request's trace how that ended."""
    record = timeline.begin_attempt(time.monotonic())
    try:
        yield
        record.outcome = "finished"
    except Rerouted:
        record.outcome = "rerouted"
        raise
    except ApiError as error:
        record.outcome, record.code = "failed", error.code
        if isinstance(error, Fault):  # another error's message may quote the request
            record.actor, record.verdict = error.actor, error.message
        raise
    finally:
        record.ended_at = time.monotonic()


@asynccontextmanager
async def new_attempt(request: RequestState) -> AsyncIterator["Attempt"]:
    """Runs a block that `Attempt.fail` can interrupt. On any exit, its work is aborted."""
    if request.spoiled_by is not None:
        raise request.spoiled_by
    attempt = request.attempt = Attempt(request)
    try:
        async with asyncio.timeout(None) as attempt.scope:
            yield attempt
    except TimeoutError:
        if attempt.error is None:
            raise
        raise attempt.error from None
    finally:
        request.attempt = None
        attempt.release_all()
        request.wait_for("the client to read")


class Attempt:
    # Interrupts the block of `new_attempt`, which sets it.
    scope: asyncio.Timeout

    def __init__(self, request: RequestState) -> None:
        request.attempts_begun += 1
        self.request = request
        # Actors know the request by this id, so a late reply to an earlier attempt is ignored.
        self.id = f"{request.arrival}.{request.attempts_begun}"
        self.holds: Counter[Replica] = Counter()
        self.running_at: set[Replica] = set()
        self.has_data_in_store = False
        # False while it only reads or tokenizes its request, which nothing could begin again.
        self.generates = False
        self.sending = False
        # The decode replica, once that has given a token.
        self.decode: Identity | None = None
        self.error: ApiError | Rerouted | None = None
        self._claimed: Replica | None = None
        self._inbox: deque[Reply | Token] = deque()
        self._mail = asyncio.Event()

    @property
    def waits_on_actors(self) -> bool:
        return not (self.request.waits_here or self.sending)

    def fail(self, error: ApiError) -> None:
        """Raises `error` out of the attempt's block, wherever it waits. The first error wins."""
        if self.error is not None:
            return
        # If the claimed replica died before it got any work, the request has lost nothing.
        lost_nothing = self._claimed is not None and self._claimed.link.closed
        self.error = Rerouted() if lost_nothing and isinstance(error, Fault) else error
        self.scope.reschedule(0)

    def reroute(self) -> None:
        """Ends the attempt as `fail` does, so that the request begins another."""
        if self.error is None:
            self.error = Rerouted()
            self.scope.reschedule(0)

    def claim(self, replica: Replica) -> None:
        """Counts this attempt in the replica's load while the route is prepared, until `give`."""
        self._claimed, replica.attempts[self.id] = replica, self

    def unclaim(self) -> None:
        if (claimed := self._claimed) is not None and claimed not in self.holds:
            del claimed.attempts[self.id]
        self._claimed = None

    def wait_on(self, replica: Replica, what: str) -> None:
        self.request.wait_for(what, replica.role, replica.who)

    async def give(self, replica: Replica, work: Message, waiting_for: str) -> None:
        """Sends work. Until the work ends, the replica's death fails this attempt."""
        self.wait_on(replica, waiting_for)
        self.holds[replica] += 1
        if replica is self._claimed:
            self.unclaim()
        replica.attempts[self.id] = self
        replica.audited.discard(self.id)  # the Audit went out before this work
        replica.since_full_step_s = math.inf
        self.sending = True
        try:
            await replica.link.send(work)
        finally:
            self.sending = False

    def release(self, replica: Replica) -> None:
        if replica in self.holds:
            replica.link.post(Abort(self.id))
            self._forget(replica)

    def release_all(self) -> None:
        self.unclaim()
        for replica in list(self.holds):
            self.release(replica)

    async def next(self) -> Reply | Token:
        """The next reply. If none comes, a monitor or an audit ends this wait through `fail`."""
        while not self._inbox:
            self._mail.clear()
            await self._mail.wait()
        message = self._inbox.popleft()
        if isinstance(message, Failed):
            raise Fault(message)
        return message

    def deliver(self, replica: Replica, message: Reply | Token) -> None:
        if isinstance(message, Started):
            self.running_at.add(replica)
            self.has_data_in_store |= replica.role == "prefill"
            if replica.role != "encoder":
                self.request.start(message.cached_tokens)
            if replica.role == "decode":
                self.request.used_caches(message.cached_tokens)
            return
        if isinstance(message, Token):
            self.running_at.add(replica)
            self.request.generated += 1
            self.request.has_output = True
        elif isinstance(message, Scored):
            self.request.has_output = True
        if isinstance(message, Failed) and not message.actor:
            message = msgspec.structs.replace(message, actor=replica.who.name)
        if isinstance(message, Failed) and replica.role == "transfer":
            # The transfer actor keeps the lease until now, so that its report of the cause comes
            # first.
            self.release(replica)
        elif message.finish if isinstance(message, Token) else isinstance(message, _FINAL_REPLIES):
            self.holds[replica] -= 1
            if not self.holds[replica]:
                self._forget(replica)
        self._inbox.append(message)
        self._mail.set()

    def _forget(self, replica: Replica) -> None:
        del self.holds[replica], replica.attempts[self.id]
        replica.audited.discard(self.id)
        if replica in self.running_at:
            self.running_at.remove(replica)
            self.request.sources[replica.who.name] = time.monotonic()
