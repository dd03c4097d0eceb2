"""The engine actor. Its event loop handles messages, and a worker thread runs the model.

With tensor parallel this is rank 0, and its crew repeats each step and each move of KV.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from functools import partial

from msgspec.structs import replace

from actors.args import EngineArgs
from actors.engine_core.executor import Executor
from actors.engine_core.kv_transfer.connector import KvConnector, fetch_embeddings
from actors.engine_core.model_worker import ModelWorker
from actors.engine_core.parallel.leader import Leader
from actors.engine_core.request_state import Job
from actors.engine_core.scheduler import Batch, Limits, Scheduler, State
from actors.engine_core.step import Outcome
from actors.engine_core.structured.mask_pool import MaskPool
from actors.engine_core.structured.matcher import GrammarCursor, GrammarError
from actors.messages import (
    Abort,
    Audit,
    Compute,
    Failed,
    FirstToken,
    GrammarFailed,
    Preempted,
    Prefill,
    Prefilled,
    Receive,
    Reply,
    Request,
    Reserve,
    Reserved,
    Scored,
    Started,
    StatusReport,
    ToEngine,
    Token,
    Tokens,
)
from actors.transfer.client import StoreError, Stores
from npu.batch import Chunk, SampledToken
from npu.distributed.ranks import RankError
from supervisor.ipc.link import Link
from supervisor.ipc.messages import Down, Identity, Load, Notice
from supervisor.runtime.actor import Actor
from supervisor.runtime.context import Context

_COUNTERS = (
    *("steps", "preemptions", "late_masks"),
    # Requests that have had their first step, and their waits for blocks and for that step.
    *("started", "queue_us"),
    # The tokens of the prompts that it has begun to compute, and those that the cache gave.
    *("prefix_queries", "prefix_hits"),
    # Hand-overs, and this side's share of what they took once the prompt was computed.
    *("transfers", "transfer_us"),
)


class EngineCore(Actor):
    args_type = EngineArgs
    inbox = ToEngine
    faults = ("drop", "nan", "oom")

    def __init__(self, context: Context, args: EngineArgs) -> None:
        super().__init__(context, args)
        engine = args.engine
        limits = Limits(
            args.num_blocks,
            args.model.block_size,
            engine.max_batch_tokens,
            engine.max_sequences,
            engine.prefix_cache,
        )
        self._args = args
        self._scheduler = Scheduler(limits, decodes=args.decodes)
        self._share = ModelWorker(context, args)
        self._leader = Leader(context, args, lambda why: self._end(self._jobs[why.id], why))
        self._executor = Executor(context, self._share, self._leader, spare_block=args.num_blocks)
        self._masks = MaskPool(context, args.model)
        self._stores = Stores(context)
        self._jobs: dict[str, Job] = {}
        self._has_work = asyncio.Event()
        self._counters = Counter(dict.fromkeys(_COUNTERS, 0))

    async def start(self) -> None:
        """The ranks warm up together, so this one's being ready says that all are."""
        share = self._share
        await share.load(share.worker.tick)
        if self._leader:
            await share.join(self._leader.rendezvous)
        await share.warm_up()
        self._handover = KvConnector(share.mover, self._leader)
        self.context.spawn(self._run_rounds())

    def receive(self, message: ToEngine, sender: Identity, link: Link) -> None:
        match message:
            case Reserve() | Prefill() if self.context.faults.take("drop"):
                pass
            case Reserve(request):
                self._accept(request, sender, link)
            case Prefill(request, store, skip):
                job = self._accept(request, sender, link)
                self._move_tensors(job, partial(self._prefill, job, store, skip))
            case Audit():
                self._leader.audit(self._status_report, link.post)
            case _ if message.id not in self._jobs:
                pass  # it ended here while the message was on its way
            case Compute(id, store):
                self._move_tensors(self._jobs[id], partial(self._compute, self._jobs[id], store))
            case Receive(id, store):
                self._move_tensors(self._jobs[id], partial(self._receive, self._jobs[id], store))
            case FirstToken(id, first):
                self._jobs[id].drew_first(first)
            case Abort(id):
                self._end(self._jobs[id])
        self._admit()

    def notice(self, notice: Notice) -> None:
        self._stores.notice(notice)
        self._leader.notice(notice)
        if isinstance(notice, Down):
            for job in [job for job in self._jobs.values() if job.owner == notice.who]:
                self._end(job)

    def load(self) -> Load:
        pool = self._scheduler.pool
        counters = {"kv_blocks": pool.size, "kv_blocks_used": pool.size - pool.free}
        counters |= {"busy_us": self._executor.busy_us, **self._counters}
        return Load(len(self._jobs), len(self._scheduler.waiting), counters)

    def _status_report(self) -> StatusReport:
        statuses = [job.request_status() for job in self._jobs.values()]
        return StatusReport(statuses, self._counters["steps"], self._share.worker.busy)

    # What happens to a request before it decodes.

    async def _compute(self, job: Job, store: Identity | None) -> None:
        await job.until(lambda: job.sequence.state is State.HELD)
        if store is not None:
            await fetch_embeddings(job, self._stores[store])
        job.watch.lap_us()
        self._scheduler.begin_prompt(job.sequence)
        self._has_work.set()

    async def _prefill(self, job: Job, store: Identity, skip: int) -> None:
        await self._compute(job, store)
        first = await self._handover.send(job, self._stores[store], skip)
        self._counters.update(transfers=1, transfer_us=job.watch.lap_us())
        self._end(job, Prefilled(job.id, first))

    async def _receive(self, job: Job, store: Identity) -> None:
        first = await self._handover.receive(job, self._stores[store])
        self._counters.update(transfers=1, transfer_us=job.watch.lap_us())
        job.link.post(Tokens([self._append(job, first)]))
        self._has_work.set()

    def _move_tensors(self, job: Job, move: Callable[[], Awaitable[None]]) -> None:
        async def run() -> None:
            try:
                await move()
            except StoreError as error:
                self._end(job, error.failure(job.id))
            except MemoryError as error:
                self._fail(job, error)

        job.task = self.context.spawn(run())

    # The steps.

    async def _run_rounds(self) -> None:
        while True:
            batches, preempted = self._scheduler.plan(self._executor.step_size)
            for sequence in preempted:
                self._counters["preemptions"] += 1
                self._end(self._jobs[sequence.request.id], Preempted(sequence.request.id))
            self._admit()
            if not batches:
                self._executor.rest()
                self._has_work.clear()
                await self._has_work.wait()
                continue
            for batch in batches:
                await self._step(batch)
            self._counters["steps"] += 1
            # The hand-overs that this round woke get their copies in ahead of the next step.
            await asyncio.sleep(0)

    async def _step(self, batch: Batch) -> None:
        work = [(self._jobs[s.request.id], n) for s, n in batch if s.state is not State.GONE]
        if not work:
            return
        for job, _ in work:
            if not job.started:
                self._start(job)
        results = await self._executor.run(work)
        tokens: defaultdict[Link, list[Token]] = defaultdict(list)
        for job, chunk, outcome in results:
            if job.id in self._jobs and (token := self._apply(job, chunk, outcome)):
                tokens[job.link].append(token)
        # Posted at once, so that no Roster can miss a finished request ahead of its last token.
        for link, drawn in tokens.items():
            link.post(Tokens(drawn))
        for link in tokens:
            await link.room()
        await self._executor.review([outcome for _, _, outcome in results])

    def _start(self, job: Job) -> None:
        job.started, sequence = True, job.sequence
        self._counters.update(started=1, queue_us=job.watch.lap_us())
        if sequence.state is State.PROMPT:
            self._counters.update(prefix_queries=len(sequence.tokens), prefix_hits=sequence.cached)
        job.link.post(Started(job.id, sequence.cached))

    def _apply(self, job: Job, chunk: Chunk, outcome: Outcome) -> Token | None:
        if isinstance(outcome, Exception):
            self._fail(job, outcome)
            return None
        if chunk.scoring is not None:
            job.link.post(Scored(job.id, chunk.start + 1, chunk.scoring.scores))
        job.sequence.computed += len(chunk.tokens)
        if outcome is None and chunk.sampling is not None:
            self._sit_out(job)
        job.wake()
        if outcome is None:
            return None
        job.embeddings.clear()
        if self._args.decodes:
            return self._append(job, outcome)
        job.drew_first(outcome)
        self._scheduler.drew(job.sequence, outcome.token)
        return None

    def _append(self, job: Job, draw: SampledToken) -> Token:
        finish = self._scheduler.drew(job.sequence, draw.token)
        if finish is not None:
            self._end(job)
        elif job.cursor is not None:
            self._masks.advance(job.cursor, draw.token)
        return Token(job.id, draw.token, draw.logprob, finish, draw.top)

    # Grammars. A sequence enters a step while its mask is still being worked out.

    def _follow(self, job: Job, grammar: str) -> None:
        request = job.sequence.request
        output = request.tokens[len(request.tokens) - request.generated :]
        job.cursor = GrammarCursor(grammar, output)
        self._masks.follow(job.cursor, partial(self._mask_settled, job))

    def _sit_out(self, job: Job) -> None:
        """The mask missed the draw, so the last token is computed again once it is there."""
        assert job.cursor is not None
        self._counters["late_masks"] += 1
        job.sequence.computed -= 1
        job.sequence.paused = job.cursor.mask() is None

    def _mask_settled(self, job: Job, error: GrammarError | None) -> None:
        if error is not None:
            self._end(job, GrammarFailed(job.id, str(error)))
        elif job.sequence.paused:
            job.sequence.paused = False
            self._has_work.set()

    # A request's coming and going.

    def _accept(self, request: Request, owner: Identity, link: Link) -> Job:
        if request.grammar is not None:
            # Its masks allow these only where it is complete, and no other token may end it.
            request = replace(request, stop_tokens=self._args.model.eos_tokens)
        job = self._jobs[request.id] = Job(self._scheduler.add(request), owner, link)
        return job

    def _admit(self) -> None:
        for sequence in self._scheduler.admit():
            job = self._jobs[sequence.request.id]
            self._counters["queue_us"] += job.watch.lap_us()
            if sequence.request.grammar is not None:
                self._follow(job, sequence.request.grammar)
            job.wake()
            if self._args.decodes:
                job.link.post(Reserved(job.id, sequence.cached))

    def _fail(self, job: Job, error: Exception) -> None:
        self._scheduler.remove(job.sequence, spoiled=isinstance(error, FloatingPointError))
        if isinstance(error, RankError):
            self._end(job, self._leader.failure(error, job.id))
        else:
            self._end(job, Failed.on_device(self.context.who, error, job.id))

    def _end(self, job: Job, reply: Reply | None = None) -> None:
        if self._jobs.pop(job.id, None) is None:
            return  # its transfer failed just as it was being cancelled
        self._leader.abort(job.id)
        self._scheduler.remove(job.sequence)
        if job.cursor is not None:
            self._masks.drop(job.cursor)
        job.cancel()
        if reply is not None:
            job.link.post(reply)
        self._has_work.set()  # others may be admitted now
