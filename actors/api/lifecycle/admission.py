"""Decides which requests are admitted, and enforces their deadlines."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from actors.api.errors import ApiError
from actors.api.lifecycle.request_state import RequestState
from actors.api.lifecycle.timeline import Timeline
from conf.schema import ApiConf
from supervisor.runtime.clock import AwakeClock

# Arrival numbers name requests at every actor, so no two incarnations of the API may share one.
_ARRIVALS_PER_INCARNATION = 1 << 40
_SHUTDOWN_FLUSH_S = 2.0


class Admission:
    def __init__(self, conf: ApiConf, clock: AwakeClock, incarnation: int) -> None:
        self.requests: dict[int, RequestState] = {}
        self.draining = False
        self.uploads = 0
        self.on_end: Callable[[RequestState], None] = lambda state: None
        self._queue: set[RequestState] = set()
        self._conf = conf
        self._clock = clock
        self._arrivals = itertools.count(incarnation * _ARRIVALS_PER_INCARNATION)
        self._enforced_at = clock.now()
        self._accepting = True
        self._why_shut: str | None = None
        self._empty = asyncio.Event()

    @property
    def queued(self) -> int:
        """The requests on which no engine has begun to work."""
        return len(self._queue)

    @contextmanager
    def admit(self, name: str, tenant: str = "") -> Iterator[RequestState]:
        """Admits a request for the block. Raises ApiError if the queue is full."""
        if not self._accepting:
            raise ApiError(503, "The server is shutting down", code="shutting_down")
        self._check_capacity(tenant, 1)
        state = self._add(name, tenant, self._clock.now())
        try:
            yield state
        finally:
            for sibling in state.siblings:
                del self.requests[sibling.arrival]
                self._queue.discard(sibling)
                self.on_end(sibling)
            state.siblings.clear()  # a cycle, which would keep them until a collection
            if not self.requests:
                self._empty.set()

    @contextmanager
    def uploading(self, state: RequestState) -> Iterator[None]:
        """Takes a request out of the queue during its upload. It needs a place again afterwards."""
        self._queue.remove(state)
        state.uploading = True
        self.uploads += 1
        try:
            yield
            self._check_capacity(state.tenant, 1, own=state)
        finally:
            self.uploads -= 1
            state.uploading = False
            state.served_s += self._clock.now() - state.arrived_at
            self._queue.add(state)

    def widen(self, first: RequestState, count: int) -> list[RequestState]:
        """Gives an admitted request a state for each of its choices, until `admit` ends.

        Raises ApiError if there is no place for them all.
        """
        if count > 1:
            self._check_capacity(first.tenant, count, own=first)
        for _ in range(count - 1):
            sibling = self._add(first.name, first.tenant, first.arrived_at)
            sibling.timeline = Timeline(first.timeline.arrived_at)
            sibling.siblings = first.siblings
            first.siblings.append(sibling)
        return list(first.siblings)

    def enforce_deadlines(self) -> None:
        now = self._clock.now()
        elapsed_s, self._enforced_at = now - self._enforced_at, now
        for state in self.requests.values():
            if state.running:
                state.served_s += elapsed_s
            if (error := self._overdue(state, now - state.arrived_at)) is not None:
                state.fail(error)

    async def drain(self, delay_s: float, drain_s: float) -> None:
        self.draining = True
        await asyncio.sleep(delay_s)
        self._accepting = False
        if not await self._empties_within(drain_s):
            await self.shut(
                "The server shut down before the request could finish (supervisor.drain_s)"
            )

    async def shut(self, message: str) -> None:
        """Ends every request with `message`, and waits a little for it to reach the clients."""
        self._accepting, self._why_shut = False, message
        self.enforce_deadlines()
        await self._empties_within(_SHUTDOWN_FLUSH_S)

    def _check_capacity(self, tenant: str, count: int, own: RequestState | None = None) -> None:
        """Raises ApiError unless the queue can take `count` more choices.

        An empty queue takes any request, or a request larger than the queue could never run. No
        client can shut others out: one request's choices take at most half of the places, and a
        full queue still takes an API key that has less than an equal share.
        """
        places = self._conf.max_queue
        if len(self.requests) - (own is not None) + count <= places:
            return
        by_tenant = Counter({tenant: 0})
        queued = Counter(each.siblings[0] for each in self._queue if each is not own)
        for first, choices in queued.items():
            by_tenant[first.tenant] += min(choices, max(1, places // 2))
        if not queued or by_tenant.total() + count <= places:
            return
        if len(by_tenant) > 1 and by_tenant[tenant] + count <= max(1, places // len(by_tenant)):
            return
        size = f", and this one has {count} choices" if count > 1 else ""
        message = f"{queued.total()} requests are waiting to start already{size} (api.max_queue)"
        raise ApiError(429, message, code="overloaded")

    def _add(self, name: str, tenant: str, arrived_at: float) -> RequestState:
        state = RequestState(name, next(self._arrivals), arrived_at, self._queue)
        state.tenant = tenant
        self.requests[state.arrival] = state
        return state

    async def _empties_within(self, timeout_s: float) -> bool:
        self._empty.clear()
        try:
            async with self._clock.timeout(timeout_s):
                return not self.requests or await self._empty.wait()
        except TimeoutError:
            return False

    def _overdue(self, state: RequestState, age_s: float) -> ApiError | None:
        conf = self._conf
        if self._why_shut is not None:
            return ApiError(503, self._why_shut, code="shutting_down")
        if conf.request_timeout_s is not None and age_s >= conf.request_timeout_s:
            message = f"The request took over {conf.request_timeout_s:g} s (api.request_timeout_s)"
            return ApiError(504, message, code="deadline_exceeded")
        # The first choice has the images encoded, and the others wait for it.
        waited_s = age_s - state.siblings[0].served_s
        if waited_s >= conf.queue_timeout_s and not any(
            each.started or each.uploading for each in state.siblings
        ):
            message = (
                f"The request could not start within {conf.queue_timeout_s:g} s "
                f"(api.queue_timeout_s); it was waiting for {state.waiting_for}"
            )
            return ApiError(429, message, code="overloaded")
        return None
