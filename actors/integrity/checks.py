"""Runs a replica's rounds of checks between its steps, and asks for the verdict if one fails.

A round is a canary, and then a scrub of the weights and of the KV blocks, a piece at a time.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple, NoReturn, Protocol

import msgspec

from actors.failure_streak import Unsound
from actors.integrity.canary import Expectation, Reading
from actors.integrity.schedule import Cost, Schedule
from npu.platform.errors import is_refused_allocation
from supervisor.ipc.messages import Checked, Corrupt, Note
from supervisor.runtime.actor import CannotStart
from supervisor.runtime.context import Context

log = logging.getLogger(__name__)

# The runs that show whether a canary repeats exactly, and those that measure how far it does not.
_REPEATS, _INEXACT_REPEATS = 3, 8
_RECHECKS = 2


class Finding(NamedTuple):
    # None if no rank can be named.
    rank: int | None
    detail: str


class Replica(Protocol):
    """What is checked. No step is in flight during any of these calls."""

    # All that the canary's result depends on.
    baseline_key: str
    # The names of its actors, by rank.
    members: tuple[str, ...]

    async def canary(self, *, traced: bool) -> Reading | Exception:
        """`traced` asks for `Reading.shares`."""

    def scrub(self) -> AsyncIterator[Finding | None]:
        """Covers all once, and yields after each piece."""

    def take_cost(self) -> Cost:
        """The cost of the calls since the last time."""


class Checks:
    """The actor's loop calls `advance` whenever `is_due`, and `wake` tells it to look."""

    def __init__(
        self, context: Context, interval_s: float, dtype: str, wake: Callable[[], None]
    ) -> None:
        self._context, self._dtype, self._wake = context, dtype, wake
        self.is_on = interval_s > 0
        self._schedule = Schedule(interval_s)
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._pieces: AsyncIterator[Finding | None] | None = None
        self._began_at, self._has_canary_run = time.monotonic(), False
        # The first work since the latest round began.
        self._worked_at = math.inf
        self._is_piece_due = False
        self._first: list[Callable[[], Awaitable[Finding | None]]] = []
        self.counters = {"check_rounds": 0, "check_us": 0}

    @property
    def is_due(self) -> bool:
        return self._is_piece_due or bool(self._first)

    async def start(self, replica: Replica) -> None:
        """Runs the canary, unless the replica has passed before: a restart must stay quick."""
        if not self.is_on:
            return
        self._replica, self._began_at = replica, time.monotonic()
        known = await self._context.ask_baseline(replica.baseline_key)
        baseline = known.value or await self._record_baseline()
        self._expected = msgspec.msgpack.decode(baseline, type=Expectation)
        if not (known.has_passed and known.value):
            if not await self._run_canary():
                raise CannotStart("it has no memory left for its canary")
            self._context.tell_supervisor(Checked(0.0))
        replica.take_cost()
        self._set_timer()

    def worked(self) -> None:
        """Notes that the model has served a request. An idle replica is checked less often."""
        if self._worked_at == math.inf and self.is_on:
            self._worked_at = time.monotonic()
            if not self._is_piece_due and self._pieces is None:
                self._set_timer()

    def do_first(self, check: Callable[[], Awaitable[Finding | None]]) -> None:
        """Runs a check before the next step, whatever the budget. The actor's loop calls this."""
        self._first.append(check)

    async def advance(self) -> None:
        """Does the next piece of a round. If that finds corruption, it never returns."""
        while self._first:
            if (finding := await self._first.pop()()) is not None:
                await self._condemn(finding)
        if not self._is_piece_due:
            return
        self._is_piece_due = False
        if self._pieces is None:
            self._began_at, self._worked_at = time.monotonic(), math.inf
            self._has_canary_run = await self._run_canary()
            self._pieces = self._replica.scrub()
        else:
            try:
                if (finding := await anext(self._pieces)) is not None:
                    await self._condemn(finding)
            except StopAsyncIteration:
                self._end_round()
                return
        self._loop.call_soon(self._fall_due)  # a step that is waiting goes first

    async def before_giving_up(self, work: Callable[[], Awaitable[None]]) -> None:
        """Runs the actor's work. If that ends as Unsound, a canary first looks for corruption.

        A mere crash would keep the damaged weights, and let spoiled streams be resumed.
        """
        try:
            await work()
        except Unsound:
            if self.is_on:
                await self._run_canary()
            raise

    def _end_round(self) -> None:
        self._pieces = None
        self._schedule.observe(cost := self._replica.take_cost(), self._context.sharers)
        self.counters["check_rounds"] += 1
        self.counters["check_us"] += round(cost.device_s * 1e6)
        if self._has_canary_run:
            self._context.tell_supervisor(Checked(time.monotonic() - self._began_at))
        self._set_timer()

    def _set_timer(self) -> None:
        schedule = self._schedule
        due_at = min(self._began_at + schedule.idle_s, self._worked_at + schedule.busy_s)
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self._loop.call_later(max(0.0, due_at - time.monotonic()), self._fall_due)

    def _fall_due(self) -> None:
        self._is_piece_due = True
        self._wake()

    async def _record_baseline(self) -> bytes:
        """Returns the baseline, which is another replica's if that one was quicker."""
        repeats = [await self._sound_reading() for _ in range(_REPEATS)]
        if any(repeats[0].distance(each) for each in repeats):
            repeats += [await self._sound_reading() for _ in range(_INEXACT_REPEATS - _REPEATS)]
        own = Expectation.of(repeats, self._dtype, self._context.who.name)
        if own.tolerance:
            log.info("its canary does not repeat exactly, so it may be off by %.3g", own.tolerance)
        proposal = msgspec.msgpack.encode(own)
        agreed = await self._context.ask_baseline(self._replica.baseline_key, proposal)
        return agreed.value or proposal

    async def _sound_reading(self) -> Reading:
        reading = await self._replica.canary(traced=True)
        if isinstance(reading, Exception):
            raise CannotStart(f"its canary failed: {reading!r}")
        if not reading.is_finite:
            raise CannotStart("its canary gave NaN: the weights are damaged, or overflow the dtype")
        return reading

    async def _run_canary(self) -> bool:
        """False if there was no memory for it. If it keeps failing, this never returns."""
        expected, finding = self._expected, None
        for _ in range(1 + _RECHECKS):
            reading = await self._replica.canary(traced=finding is not None)
            if isinstance(reading, Exception) and is_refused_allocation(reading):
                self._note("canary_skipped", f"there was no memory for it: {reading}")
                return False
            if isinstance(reading, Exception):
                finding = Finding(None, f"its canary failed: {reading!r}")
            elif not expected.allows(reading):
                rank = expected.rank_at_fault(reading) if reading.shares else None
                finding = Finding(rank, expected.describe(reading))
            else:
                if finding is not None:
                    self._note("canary_unconfirmed", f"{finding.detail}, but then it passed")
                return True
        assert finding is not None
        return await self._condemn(await self._with_rank(finding))

    async def _with_rank(self, finding: Finding) -> Finding:
        """Damaged memory names its rank, also where the canary cannot."""
        if len(self._replica.members) == 1:
            return finding._replace(rank=0)
        if finding.rank is None:
            async for damage in self._replica.scrub():
                if damage is not None:
                    return damage
        return finding

    async def _condemn(self, finding: Finding) -> NoReturn:
        """Waits to be killed. The actor's loop is the caller, so no further step runs."""
        member = None if finding.rank is None else self._replica.members[finding.rank]
        self._context.tell_supervisor(Corrupt(member, finding.detail))
        while True:
            await asyncio.Future()

    def _note(self, event: str, detail: str) -> None:
        self._context.tell_supervisor(Note(event, self._context.who.name, detail))
