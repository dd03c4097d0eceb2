"""Runs an engine's steps on its model's thread, and retries a failed step in smaller parts."""

import logging
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any

from actors.engine_core.model_worker import ModelWorker
from actors.engine_core.parallel.leader import Leader
from actors.engine_core.request_state import EngineRequest
from actors.engine_core.sequence import State
from actors.engine_core.step import (
    InjectedOom,
    Outcome,
    is_refused_allocation,
    require_sound,
    run_step,
    smaller_steps,
)
from actors.engine_core.step_size import StepSize
from actors.failure_streak import FailureStreak
from actors.stopwatch import Stopwatch
from npu.batch import Chunk, SampledToken
from supervisor.ipc.messages import Working
from supervisor.runtime.context import Context

log = logging.getLogger(__name__)

# Requests, each with the number of its tokens to compute.
RequestBatch = list[tuple[EngineRequest, int]]
Results = list[tuple[EngineRequest, Chunk, Outcome]]


class Executor:
    def __init__(
        self, context: Context, model_worker: ModelWorker, leader: Leader, spare_block: int
    ) -> None:
        self._context = context
        self._model_worker = model_worker
        self._leader = leader
        self._spare_block = spare_block
        self._streak = FailureStreak()
        self._injected_oom = InjectedOom(context.faults)
        self._reported: RequestBatch = []
        self.step_size = StepSize()
        self.busy_us = 0
        self.retries = 0

    async def run(
        self, batch: RequestBatch, group: str, apply: Callable[[Results], Coroutine[Any, Any, None]]
    ) -> None:
        """Computes one step, and passes the results of each of its parts to `apply` at once.

        `group` names the suspects that have this step to themselves, if any.
        """
        pending, refused, has_failed = [batch], [], False
        for request, _ in batch:
            request.working += 1
        while pending:
            # The blocks of a request that has ended since may be another's by now.
            part = [each for each in pending.pop() if each[0].sequence.state is not State.GONE]
            if not part:
                continue
            chunks = [request.chunk(count) for request, count in part]
            outcomes = await self._attempt(part, chunks, group)
            if isinstance(error := outcomes, Exception):
                if is_refused_allocation(error):
                    refused.append([count for _, count in part])
                smaller = smaller_steps(part, error)
                _log_and_strip(error, part, is_final=not smaller)
                if smaller:
                    self.retries += 1
                    pending += reversed(smaller)
                    continue
                outcomes, has_failed = [error], True
            assert not isinstance(outcomes, Exception)
            await apply(list(zip((request for request, _ in part), chunks, outcomes, strict=True)))
            await self._review(outcomes)
        for request, _ in batch:
            request.working -= 1
        if not refused:
            self.step_size.fitted()
        elif not has_failed:  # or else that request was the cause, and not the step's size
            self.step_size.refused(refused)

    def rest(self) -> None:
        self._report([])

    async def _attempt(
        self, batch: RequestBatch, chunks: list[Chunk], group: str
    ) -> list[Outcome] | Exception:
        self._report(batch)
        subject = batch[0][0].id if len(batch) == 1 else group
        step = partial(run_step, partial(self._model, subject), chunks, self._context.faults)
        watch = Stopwatch()
        outcomes = await self._model_worker.worker.run(step, subject=subject)
        self.busy_us += (step_us := watch.lap_us())
        if not isinstance(outcomes, Exception):
            counts = [count for _, count in batch]
            self.step_size.observe(sum(counts), sum(counts) - counts.count(1), step_us / 1e6)
        return outcomes

    async def _review(self, outcomes: Sequence[Outcome]) -> None:
        """Raises Unsound if steps keep failing, and it is not their requests' fault."""
        if any(isinstance(outcome, SampledToken) for outcome in outcomes):
            self._streak.succeeded()
        elif any(outcomes) and self._streak.failed():
            trial = partial(require_sound, partial(self._model, ""), self._spare_block)
            await self._model_worker.worker.run(trial)

    def _report(self, batch: RequestBatch) -> None:
        """Ahead of the step, since an actor that hangs in it can no longer say what it held."""
        if batch != self._reported or any(count > 1 for _, count in batch):
            self._reported = batch
            self._context.tell_supervisor(Working([each.work(count) for each, count in batch]))

    def _model(self, subject: str, chunks: Sequence[Chunk]) -> list[SampledToken | None]:
        if self._injected_oom.refuses(chunks):
            raise MemoryError("out of memory (injected)")
        self._leader.announce(chunks, subject)
        return self._model_worker.runner.step(chunks)


def _log_and_strip(error: Exception, batch: RequestBatch, *, is_final: bool) -> None:
    """The error loses its frames, which would keep the step's activations through the retry."""
    if is_final:
        log.error("a step failed, and its request with it", exc_info=error)
    else:
        tokens = sum(count for _, count in batch)
        message = "a step of %d tokens of %d requests failed (%s); trying smaller steps"
        log.warning(message, tokens, len(batch), repr(error))
    error.__traceback__ = error.__cause__ = error.__context__ = None
