"""Runs an engine's steps on its model's thread, and keeps watch on how they go."""

from collections.abc import Sequence
from functools import partial

from actors.engine_core.model_worker import ModelWorker
from actors.engine_core.parallel.leader import Leader
from actors.engine_core.request_state import Job
from actors.engine_core.step import Outcome, require_sound, run_step
from actors.engine_core.step_size import StepSize
from actors.failure_streak import FailureStreak
from actors.stopwatch import Stopwatch
from npu.batch import Chunk, SampledToken
from supervisor.ipc.messages import Working
from supervisor.runtime.context import Context

# Jobs, each with the number of its tokens to compute.
JobBatch = list[tuple[Job, int]]


class Executor:
    def __init__(
        self, context: Context, share: ModelWorker, leader: Leader, spare_block: int
    ) -> None:
        self._context = context
        self._share = share
        self._leader = leader
        self._spare_block = spare_block
        self._streak = FailureStreak()
        self._reported: JobBatch = []
        self.step_size = StepSize()
        self.busy_us = 0

    async def run(self, work: JobBatch) -> list[tuple[Job, Chunk, Outcome]]:
        self._report(work)
        jobs, counts = zip(*work, strict=True)
        chunks = [job.chunk(count) for job, count in work]
        subject = jobs[0].id if len(jobs) == 1 else ""
        step = partial(run_step, partial(self._model, subject), chunks, self._context.faults)
        for job in jobs:
            job.working += 1
        watch = Stopwatch()
        outcomes = await self._share.worker.run(step, subject=subject)
        self.busy_us += (step_us := watch.lap_us())
        if not any(isinstance(outcome, Exception) for outcome in outcomes):
            self.step_size.observe(sum(counts), sum(counts) - counts.count(1), step_us / 1e6)
        for job in jobs:
            job.working -= 1
        return list(zip(jobs, chunks, outcomes, strict=True))

    async def review(self, outcomes: Sequence[Outcome]) -> None:
        """Raises Unsound if steps keep failing, and it is not their requests' fault."""
        if any(isinstance(outcome, SampledToken) for outcome in outcomes):
            self._streak.succeeded()
        elif any(outcomes) and self._streak.failed():
            trial = partial(require_sound, partial(self._model, ""), self._spare_block)
            await self._share.worker.run(trial)

    def rest(self) -> None:
        self._report([])

    def _report(self, work: JobBatch) -> None:
        """Ahead of the step, since an actor that hangs in it can no longer say what it held."""
        if work != self._reported or any(count > 1 for _, count in work):
            self._reported = work
            self._context.tell_supervisor(Working([job.work(count) for job, count in work]))

    def _model(self, subject: str, chunks: Sequence[Chunk]) -> list[SampledToken | None]:
        self._leader.announce(chunks, subject)
        return self._share.runner.step(chunks)
