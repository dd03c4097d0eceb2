"""Runs an engine's steps on its model's thread, and retries a failed step in smaller parts.

On a card, a decode step is launched before the one ahead of it is collected, so the card never
waits for the host. A step that follows a failed one is discarded, and planned again.
"""

import asyncio
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from actors.engine_core.model_worker import ModelWorker
from actors.engine_core.parallel.leader import Leader
from actors.engine_core.scheduler import Scheduler
from actors.engine_core.sequence import Sequence, State
from actors.engine_core.slots import RequestBatch, Slots
from actors.engine_core.speculation.speculator import Drafts, Speculator
from actors.engine_core.step import (
    InjectedOom,
    Outcome,
    attempt,
    checked,
    require_sound,
    smaller_steps,
)
from actors.engine_core.step_size import StepSize
from actors.failure_streak import FailureStreak
from actors.stopwatch import Stopwatch
from npu.batch import Batch, Draft, Mask, SampledToken
from npu.platform.errors import is_refused_allocation
from npu.runner.language import StepHandle
from supervisor.ipc.messages import Working
from supervisor.runtime.context import Context

log = logging.getLogger(__name__)

# Applies a step's outcomes, and says whether that failed a request.
Deliver = Callable[[RequestBatch, Batch, list[Outcome]], bool]


@dataclass(eq=False)
class _Step:
    requests: RequestBatch
    sequences: list[Sequence]
    batch: Batch
    # The group of suspects that has the step to itself, if any.
    group: str
    # The model's thread sets these two.
    handle: StepHandle | None = None
    outcomes: list[Outcome] | Exception | None = None
    is_delivered: bool = False
    # Whether it failed a request that had not ended already, as by a NaN in the step before.
    has_new_failure: bool = False

    @property
    def subject(self) -> str:
        return self.requests[0][0].id if len(self.requests) == 1 else self.group

    @property
    def counts(self) -> list[int]:
        if self.batch.drafts:
            return [1 + len(draft.tokens) for draft in self.batch.drafts]
        return [count for _, count in self.requests]


class Executor:
    def __init__(
        self,
        context: Context,
        model_worker: ModelWorker,
        leader: Leader,
        scheduler: Scheduler,
        slots: Slots,
        deliver: Deliver,
        speculator: Speculator,
    ) -> None:
        self._context = context
        self._model_worker = model_worker
        self._leader = leader
        self._scheduler = scheduler
        self._slots = slots
        self._deliver = deliver
        self._speculator = speculator
        self._loop = asyncio.get_running_loop()
        self._streak = FailureStreak()
        self._injected_oom = InjectedOom(context.faults)
        self._reported: RequestBatch = []
        # Launched, and not yet collected.
        self._running: _Step | None = None
        self._watch = Stopwatch()
        # From the start of the latest step, or from the end of the one that it overlapped.
        self._step_us = 0
        self.step_size = StepSize()
        self.busy_us = self.steps = self.step_tokens = self.retries = 0

    @property
    def last_step_us(self) -> int:
        return self._step_us

    @property
    def is_running(self) -> bool:
        return self._running is not None

    async def run(self, requests: RequestBatch, group: str) -> None:
        """Computes one step, and delivers it. No step may be running."""
        self._watch.lap_us()
        drafts = await self._speculator.propose(requests)
        self.busy_us += self._watch.lap_us()
        if requests := _without_ended(requests):
            await self._conclude(await self._compute(requests, group, drafts))

    async def run_ahead(self, requests: RequestBatch) -> None:
        """Launches a decode step, and meanwhile delivers the one before it."""
        previous = self._running
        step = self._running = self._prepare(requests, "", previous)
        await self._work(launch=step, collect=previous)
        if previous is not None:
            self._observe(previous)
            await self._conclude(previous)
        if step.outcomes is not None:  # its launch failed
            await self.drain()

    async def drain(self) -> None:
        """Delivers the step that is running, if one is."""
        if (step := await self._collect_running()) is not None:
            await self._conclude(step)

    def rest(self) -> None:
        self._report([])

    def _prepare(
        self,
        requests: RequestBatch,
        group: str,
        previous: _Step | None,
        drafts: Drafts | None = None,
    ) -> _Step:
        if previous is None:
            self._watch.lap_us()
        batch = self._slots.batch(requests)
        self._report(requests, has_chunks=batch.rows > len(batch))
        if drafts:
            batch.drafts = [drafts.get(request, Draft()) for request, _ in requests]
        masks = {
            self._slots.of[request]: request.next_mask()
            for request, count in requests
            if request.cursor is not None and count == request.sequence.left
        }
        if masks:
            # A list that is emptied, or each step would keep all those before it alive.
            batch.masks = partial(self._masks, masks, [previous] if previous else [])
        step = _Step(requests, [request.sequence for request, _ in requests], batch, group)
        if (states := self._scheduler.states) is not None:
            counts = list(zip(step.sequences, step.counts, strict=True))
            batch.states = states.pages_for(counts, self._scheduler.holders)
        self._scheduler.launched(step.sequences)
        return step

    async def _compute(
        self, requests: RequestBatch, group: str, drafts: Drafts | None = None
    ) -> _Step:
        assert self._running is None
        step = self._prepare(requests, group, None, drafts)
        await self._work(launch=step, collect=step)
        self._observe(step)
        return step

    async def _collect_running(self) -> _Step | None:
        step, self._running = self._running, None
        if step is not None:
            await self._work(launch=None, collect=step)
        return step

    async def _work(self, launch: _Step | None, collect: _Step | None) -> None:
        """Launches one step and collects another. A death has a subject only if both share it."""
        subjects = {step.subject for step in (launch, collect) if step is not None}
        subject = subjects.pop() if len(subjects) == 1 else ""
        job = partial(self._launch_and_collect, launch, collect, subject)
        await self._model_worker.step(job, subject, keeps_running=launch not in (None, collect))
        self._step_us = self._watch.lap_us()
        self.busy_us += self._step_us

    def _observe(self, step: _Step) -> None:
        if isinstance(step.outcomes, list):
            self._speculator.observe(step.batch, step.outcomes, self._step_us / 1e6)
            lengths = [len(chunk.tokens) for chunk in step.batch.prompts]
            prompt_tokens = sum(lengths) - lengths.count(1)
            self.step_size.observe(step.batch.rows, prompt_tokens, self._step_us / 1e6)

    async def _conclude(self, step: _Step) -> None:
        if isinstance(step.outcomes, Exception):
            await self._retry(step)
        else:
            await self._deliver_and_review(step)
            self.step_size.fitted()
        self.steps += 1
        self.step_tokens += step.batch.rows

    async def _retry(self, failed: _Step) -> None:
        """Runs ever smaller parts, until each has succeeded or is one request that fails."""
        await self._discard_running()
        for request, _ in failed.requests:
            request.working += 1
        pending: list[RequestBatch] = []
        step: _Step | None = failed
        refused, has_failed = [], False
        while step is not None:
            if isinstance(error := step.outcomes, Exception):
                self._slots.invalidate()
                smaller = smaller_steps(step.requests, error)
                if step.batch.drafts:
                    self._speculator.pause()
                    smaller = [step.requests]
                elif is_refused_allocation(error):
                    refused.append(step.counts)
                _log_and_strip(error, step.requests, is_final=not smaller)
                if smaller:
                    self._scheduler.landed(step.sequences)
                    self.retries += 1
                    pending += reversed(smaller)
                else:
                    step.outcomes, has_failed = [error], True
            if not isinstance(step.outcomes, Exception):
                await self._deliver_and_review(step)
            step = await self._next_part(pending, failed.group)
        for request, _ in failed.requests:
            request.working -= 1
        if not refused:
            self.step_size.fitted()
        elif not has_failed:  # otherwise that request was the cause, not the step's size
            self.step_size.refused(refused)

    async def _next_part(self, pending: list[RequestBatch], group: str) -> _Step | None:
        while pending:
            if part := _without_ended(pending.pop()):
                return await self._compute(part, group)
        return None

    async def _discard_running(self) -> None:
        if (step := await self._collect_running()) is not None:
            self._scheduler.landed(step.sequences)

    def _deliver_once(self, step: _Step) -> None:
        if isinstance(step.outcomes, list) and not step.is_delivered:
            step.is_delivered = True
            self._scheduler.landed(step.sequences)
            step.has_new_failure = self._deliver(step.requests, step.batch, step.outcomes)
            if step.batch.drafts and (states := self._scheduler.states) is not None:
                for sequence in step.sequences:
                    states.discard(sequence)

    async def _deliver_and_review(self, step: _Step) -> None:
        """Raises Unsound if steps keep failing, and it is not their requests' fault."""
        assert isinstance(step.outcomes, list)
        self._deliver_once(step)
        if any(outcome and isinstance(outcome, list) for outcome in step.outcomes):
            self._streak.succeeded()
        elif step.has_new_failure and self._streak.failed():
            await self._discard_running()
            self._slots.invalidate()  # the trial step overwrites one of the slots
            spare_block = self._scheduler.pool.size
            await self._model_worker.worker.run(partial(require_sound, self._trial, spare_block))

    def _report(self, requests: RequestBatch, *, has_chunks: bool = False) -> None:
        """Reports the requests before the step, since an actor that hangs cannot report them."""
        if has_chunks or requests != self._reported:
            self._reported = requests
            self._context.tell_supervisor(Working([each.work(count) for each, count in requests]))

    # On the model's thread.

    def _launch_and_collect(
        self, launch: _Step | None, collect: _Step | None, subject: str
    ) -> None:
        if launch is None:
            self._leader.announce(None, subject, keeps_running=False)
        else:
            launched = attempt(self._launch, launch.batch, subject, launch is not collect)
            if isinstance(launched, Exception):
                launch.outcomes = launched
            else:
                launch.handle = launched
        if collect is not None:
            self._collect(collect)

    def _launch(self, batch: Batch, subject: str, keeps_running: bool) -> StepHandle:
        if self._injected_oom.refuses(batch):
            raise MemoryError("out of memory (injected)")
        self._leader.announce(batch, subject, keeps_running=keeps_running)
        return self._model_worker.runner.launch(batch)

    def _collect(self, step: _Step) -> None:
        if (handle := step.handle) is not None:
            step.handle = None
            drawn = attempt(self._model_worker.runner.collect, handle)
            if isinstance(drawn, Exception):
                step.outcomes = drawn
            else:
                step.outcomes = checked(step.batch, drawn, self._context.faults)

    def _trial(self, batch: Batch) -> list[list[SampledToken]]:
        return self._model_worker.runner.collect(self._launch(batch, "", keeps_running=False))

    def _masks(
        self, masks: Mapping[int, Callable[[], Mask]], previous: list[_Step]
    ) -> dict[int, Mask]:
        """The step's grammar masks, each of which depends on the previous step's token.

        The previous step is therefore delivered now, and the masks are computed while the card runs
        this step's forward pass.
        """

        async def deliver(step: _Step) -> None:
            self._deliver_once(step)

        if previous:
            self._collect(step := previous.pop())
            asyncio.run_coroutine_threadsafe(deliver(step), self._loop).result()
        return {slot: mask() for slot, mask in masks.items()}


def _without_ended(requests: RequestBatch) -> RequestBatch:
    """The blocks of a request that has ended since it was planned may be another's by now."""
    gone = State.GONE
    return [each for each in requests if each[0].sequence.state is not gone]


def _log_and_strip(error: Exception, requests: RequestBatch, *, is_final: bool) -> None:
    """Logs the error and drops its frames, which would hold activations through the retry."""
    if is_final:
        log.error("a step failed, and its request with it", exc_info=error)
    else:
        tokens = sum(count for _, count in requests)
        message = "a step of %d tokens of %d requests failed (%s); trying smaller steps"
        log.warning(message, tokens, len(requests), repr(error))
    error.__traceback__ = error.__cause__ = error.__context__ = None
