"""What the API knows about one choice of a request, from its admission to its end."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from actors.api.errors import ApiError
from actors.api.lifecycle.timeline import Timeline
from actors.api.memory.budget import MemoryAccount
from actors.messages import Isolation
from supervisor.ipc.messages import Identity

if TYPE_CHECKING:
    from actors.api.lifecycle.attempt import Attempt


class RequestState:
    """The state that outlives an attempt. `Attempt` owns what one try holds at the actors."""

    # Its HTTP request's share of api.max_memory_mb. The route sets it.
    memory: MemoryAccount

    def __init__(self, name: str, arrival: int, now: float, queue: "set[RequestState]") -> None:
        """The request is in `queue` until an engine begins to work on it."""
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
        # The part of its age that was not spent in the queue, such as a model's work on it.
        self.served_s = 0.0
        self.cached_tokens = 0
        self.has_images = False
        # Whether any token or score has come, and so may have reached the client.
        self.has_output = False
        # When it last used each worker's results, by name, and each stage's cached ones, by role.
        self.sources: dict[str, float] = {}
        # Set if its output so far may be wrong. No attempt may then go on from there.
        self.spoiled_by: ApiError | None = None
        # Whether an attempt was cut short after work on the request had begun.
        self.resumed = False
        # While it is being resumed: the decode replica that gave it its last token.
        self.lost_decode: Identity | None = None
        # Whether its body is still coming. It is not in the queue until that has ended.
        self.uploading = False
        self.attempt: Attempt | None = None
        self.attempts_begun = 0
        # For the admin port, and for naming the actor that has lost it.
        self.stage = "api"
        self.actor: Identity | None = None
        self.waiting_for = "the client"
        # Whether the wait is the API's own. Such a wait has its own bound, and is not audited.
        self.waits_here = False

    @property
    def started(self) -> bool:
        return self not in self._queue and not self.uploading

    @property
    def running(self) -> bool:
        """Whether a model is working on it now."""
        return self.attempt is not None and bool(self.attempt.running_at)

    def start(self, cached_tokens: int) -> None:
        """An engine has begun to work on it. Only the first call counts."""
        if not self.started:
            self._queue.remove(self)
            self.cached_tokens = cached_tokens

    def fail(self, error: ApiError) -> None:
        """Raises `error` out of the running attempt, if there is one."""
        if self.attempt is not None:
            self.attempt.fail(error)

    def spoil(self, error: ApiError) -> None:
        self.spoiled_by = error
        self.fail(error)

    def used_caches(self, cached_tokens: int) -> None:
        """Notes that decode has taken it on. A cache does not say which replica filled it."""
        if cached_tokens:
            self.sources["prefill"] = time.monotonic()
        if self.has_images:
            self.sources["encoder"] = time.monotonic()

    def wait_for(self, what: str, stage: str = "api", actor: Identity | None = None) -> None:
        self.stage, self.actor, self.waiting_for = stage, actor, what

    @contextmanager
    def waiting_here(self, what: str) -> Iterator[None]:
        self.wait_for(what)
        self.waits_here = True
        try:
            yield
        finally:
            self.waits_here = False
        self.waiting_for = "its next stage"
