"""The engine actor. Its event loop handles messages, and a worker thread runs the model.

With tensor parallel this is rank 0, and its followers repeat each step and each move of KV.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import chain, repeat

from msgspec.structs import replace

from actors.args import EngineArgs
from actors.engine_core.executor import Executor
from actors.engine_core.integrity.replica import CheckedEngine
from actors.engine_core.kept.commits import Commits
from actors.engine_core.kept.pool import KeptPool
from actors.engine_core.kept.tails import Tails, keeps_tails
from actors.engine_core.kv_transfer.connector import KvConnector, fetch_embeddings
from actors.engine_core.model_worker import ModelWorker
from actors.engine_core.parallel.leader import Leader
from actors.engine_core.request_state import EngineRequest
from actors.engine_core.scheduler import Limits, Scheduler, Step
from actors.engine_core.sequence import State
from actors.engine_core.slots import RequestBatch, Slots
from actors.engine_core.speculation.speculator import Speculator
from actors.engine_core.step import Outcome
from actors.engine_core.structured.mask_pool import MaskPool
from actors.engine_core.structured.matcher import GrammarCursor, GrammarError
from actors.engine_core.structured.token_rules import TokenRulesCursor
from actors.integrity.checks import Checks
from actors.messages import (
    Abort,
    Audit,
    Compute,
    Failed,
    Fetch,
    Fetched,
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
from npu.batch import Batch, PromptChunk, SampledToken
from npu.config.identity import cache_key
from npu.distributed.ranks import RankError
from supervisor.ipc.link import Link
from supervisor.ipc.messages import Down, Identity, Load, Notice
from supervisor.runtime.actor import Actor
from supervisor.runtime.context import Context

_COUNTERS = (
    *("preemptions", "late_masks"),
    # Requests that have had their first step, and their time waiting for blocks and for it.
    *("started", "queue_us"),
    # The prompt tokens that the engine has begun to compute, and those that the cache served.
    *("prefix_queries", "prefix_hits"),
    # Hand-overs, and this side's share of their time after the prompt was computed.
    *("transfers", "transfer_us"),
)


class EngineCore(Actor):
    args_type = EngineArgs
    inbox = ToEngine
    faults = ("drop", "nan", "oom", "flip_weight", "flip_kv", "miscompute")

    def __init__(self, context: Context, args: EngineArgs) -> None:
        super().__init__(context, args)
        engine = args.engine
        limits = Limits(
            args.num_blocks,
            args.model.block_size,
            engine.batch_tokens_on(args.model.device),
            engine.max_sequences,
            engine.prefix_cache,
            cache_key(args.model),
            args.state_pages,
            args.model.eos_tokens,
        )
        self._args = args
        has_checks = args.integrity_interval_s > 0
        pools = {"kv": KeptPool(args.num_blocks, has_checks=has_checks)}
        if args.state_pages:
            pools["states"] = KeptPool(args.state_pages, has_checks=has_checks)
        self._scheduler = Scheduler(
            limits, decodes=args.decodes, pool=pools["kv"], pages=pools.get("states")
        )
        self._model_worker = ModelWorker(context, args)
        self._leader = Leader(context, args, lambda why: self._end(self._requests[why.id], why))
        tails = Tails(self._scheduler, pools["kv"], limits.block_size)
        self._commits = Commits(
            context,
            self._model_worker,
            self._leader,
            pools,
            tails if keeps_tails(args) else None,
            is_needed=args.has_keeper or has_checks,
        )
        self._slots = Slots(engine.max_sequences)
        self._masks = MaskPool(context, args.model)
        parts = self._model_worker, self._leader, self._scheduler, self._slots
        self._speculator = Speculator(args, *parts, self._masks)
        self._executor = Executor(context, *parts, self._deliver, self._speculator)
        # The links that have been sent tokens since the last wait for their buffers to drain.
        self._links_used: set[Link] = set()
        self._stores = Stores(context)
        self._requests: dict[str, EngineRequest] = {}
        self._has_work = asyncio.Event()
        self._checks = Checks(
            context, args.integrity_interval_s, args.model.dtype, self._has_work.set
        )
        self._counters = Counter(dict.fromkeys(_COUNTERS, 0))

    async def start(self) -> None:
        """The ranks warm up together, so when rank 0 is ready, all are."""
        worker = self._model_worker
        await worker.load(worker.worker.tick)
        await self._commits.open()
        await self._speculator.open()
        if self._leader:
            await worker.join(self._leader.rendezvous)
        await worker.warm_up()
        self._connector = KvConnector(worker.mover, self._leader, worker.state_mover)
        await self.context.stand_by()
        self._commits.inherit()
        parts = worker, self._leader, self._slots, self._commits
        self._checked = CheckedEngine(self.context, self._args, *parts)
        await self._checks.start(self._checked)
        self.context.spawn(self._checks.before_giving_up(self._run_steps))

    def receive(self, message: ToEngine, sender: Identity, link: Link) -> None:
        match message:
            case Reserve() | Prefill() if self.context.faults.take("drop"):
                pass
            case Reserve():
                self._accept(message.request, sender, link)
            case Prefill(store=store, skip=skip):
                request = self._accept(message.request, sender, link)
                request.task = self._move(request, partial(self._prefill, request, store, skip))
            case Audit():
                self._leader.audit(self._status_report, link.post)
            case _ if message.id not in self._requests:
                pass  # the request ended here while the message was on its way
            case Compute(id, store):
                request = self._requests[id]
                request.task = self._move(request, partial(self._compute, request, store))
            case Receive(id, store):
                request = self._requests[id]
                request.task = self._move(request, partial(self._receive, request, store))
            case Fetch(id, store, images):
                request = self._requests[id]
                request.fetching = self._move(request, partial(self._fetch, request, store, images))
            case FirstToken(id, first):
                self._requests[id].drew_first(first)
            case Abort(id):
                self._end(self._requests[id])
        self._admit()

    def notice(self, notice: Notice) -> None:
        self._stores.notice(notice)
        self._leader.notice(notice)
        self._model_worker.memory.notice(notice)
        if isinstance(notice, Down):
            for request in [each for each in self._requests.values() if each.owner == notice.who]:
                self._end(request)

    def load(self) -> Load:
        pool = self._scheduler.pool
        counters = {"kv_blocks": pool.size, "kv_blocks_used": pool.size - pool.free}
        counters |= {"busy_us": self._executor.busy_us, "step_retries": self._executor.retries}
        counters |= {"steps": self._executor.steps, "step_tokens": self._executor.step_tokens}
        counters |= {**self._counters, **self._checks.counters, **self._commits.counters}
        counters |= self._speculator.counters
        return Load(len(self._requests), len(self._scheduler.waiting), counters)

    def _status_report(self) -> StatusReport:
        statuses = [request.request_status() for request in self._requests.values()]
        worker = self._model_worker.worker
        return StatusReport(statuses, self._executor.steps, worker.busy, worker.ticks)

    # What happens to a request before it decodes.

    async def _compute(self, request: EngineRequest, store: Identity | None) -> None:
        await request.until(lambda: request.sequence.state is State.HELD)
        if self._commits.tails:  # not at admission, since a hand-over begins at a block's start
            self._commits.tails.adopt(request.sequence)
        sent = request.sequence.request
        await self._fetch(request, store, sent.first_batch or len(sent.images))
        request.watch.lap_us()

    async def _fetch(self, request: EngineRequest, store: Identity | None, images: int) -> None:
        """Lets the prompt go on through so many images. It holds two batches of them at most."""
        sequence, later = request.sequence, request.sequence.request.images[images:]
        await request.until(lambda: sequence.computed >= request.batch_start)
        if store is not None:
            await fetch_embeddings(request, self._stores[store], images)
        request.batch_start = sequence.stop or 0
        self._scheduler.begin_prompt(sequence, later[0].start if later else None)
        if later:
            request.link.post(Fetched(request.id, sequence.computed))
        self._has_work.set()

    async def _prefill(self, request: EngineRequest, store: Identity, skip: int) -> None:
        await self._compute(request, store)
        first = await self._connector.send(request, self._stores[store], skip)
        self._counters.update(transfers=1, transfer_us=request.watch.lap_us())
        self._end(request, Prefilled(request.id, first))

    async def _receive(self, request: EngineRequest, store: Identity) -> None:
        self._scheduler.begin_hand_over(request.sequence)
        first = await self._connector.receive(request, self._stores[store])
        self._scheduler.advance(request.sequence, request.sequence.left)
        self._counters.update(transfers=1, transfer_us=request.watch.lap_us())
        request.link.post(Tokens([self._append(request, first)]))
        self._has_work.set()

    def _move(
        self, request: EngineRequest, move: Callable[[], Awaitable[None]]
    ) -> asyncio.Task[None]:
        async def run() -> None:
            try:
                await move()
            except StoreError as error:
                self._end(request, error.failure(request.id))
            except MemoryError as error:
                self._fail(request, error)

        return self.context.spawn(run())

    # The steps.

    async def _run_steps(self) -> None:
        executor, can_overlap = self._executor, self._model_worker.runner.is_asynchronous
        while True:
            await self._commits.commit_if_due(executor.steps, executor.last_step_us)
            if self._checks.is_due:
                await executor.drain()
                await self._checks.advance()
            is_ahead = can_overlap and self._scheduler.can_plan_ahead()
            is_ahead = is_ahead and not self._speculator.wants_step()
            if executor.is_running and not is_ahead:
                await executor.drain()
                continue
            step = self._scheduler.plan(executor.step_size)
            self._has_work.clear()
            self._admit()
            if batch := self._requests_of(step):
                self._checks.worked()
                await (executor.run_ahead(batch) if is_ahead else executor.run(batch, step.group))
            elif executor.is_running:
                await executor.drain()
            elif not step.batch:
                executor.rest()
                await self._commits.commit()
                await self._has_work.wait()
            while self._links_used:
                await self._links_used.pop().writable()
            # Let the hand-overs that this step woke queue their copies ahead of the next step.
            await asyncio.sleep(0)

    def _requests_of(self, step: Step) -> RequestBatch:
        """The step's requests, without those that have been preempted since it was planned."""
        batch = []
        for sequence, count in step.batch:
            if (request := self._requests.get(sequence.request.id)) is not None:
                batch.append((request, count))
                if not request.started:
                    self._start(request)
        return batch

    def _deliver(self, requests: RequestBatch, batch: Batch, outcomes: list[Outcome]) -> bool:
        tokens: defaultdict[Link, list[Token]] = defaultdict(list)
        chunks = chain(repeat(None, len(batch.slots)), batch.prompts)
        gone, advance, has_failed = State.GONE, self._scheduler.advance, False
        for (request, _), chunk, outcome in zip(requests, chunks, outcomes, strict=True):
            sequence = request.sequence
            if sequence.state is gone:
                continue
            if isinstance(outcome, Exception):
                self._fail(request, outcome)
                has_failed = True
            elif chunk is not None:
                if token := self._apply_chunk(request, chunk, outcome):
                    tokens[request.link].append(token)
            elif not outcome:
                self._sit_out(request, 1)
            else:
                for draw in outcome:
                    advance(sequence, 1)
                    tokens[request.link].append(token := self._append(request, draw))
                    if token.finish:
                        break
        # Post at once, so that no status report omits a request before its last token is sent.
        for link, drawn in tokens.items():
            link.post(Tokens(drawn))
        self._links_used.update(tokens)
        return has_failed

    def _start(self, request: EngineRequest) -> None:
        request.started, sequence = True, request.sequence
        self._counters.update(started=1, queue_us=request.watch.lap_us())
        if sequence.state is State.PROMPT:
            self._counters.update(prefix_queries=len(sequence.tokens), prefix_hits=sequence.cached)
        request.link.post(Started(request.id, sequence.cached))

    def _apply_chunk(
        self, request: EngineRequest, chunk: PromptChunk, drawn: list[SampledToken]
    ) -> Token | None:
        if chunk.scoring is not None:
            request.link.post(Scored(request.id, chunk.start + 1, chunk.scoring.scores))
        if chunk.draws and not drawn:
            self._sit_out(request, len(chunk.tokens))
        else:
            self._scheduler.advance(request.sequence, len(chunk.tokens))
        request.wake()
        if not drawn:
            return None
        [first] = drawn
        request.embeddings.clear()
        if self._args.decodes:
            return self._append(request, first)
        request.drew_first(first)
        self._scheduler.drew(request.sequence, first.token)
        return None

    def _append(self, request: EngineRequest, draw: SampledToken) -> Token:
        finish = self._scheduler.drew(request.sequence, draw.token)
        if finish is not None:
            self._end(request)
        elif request.cursor is not None:
            self._masks.advance(request.cursor, draw.token)
        return Token(request.id, draw.token, draw.logprob, finish, draw.top)

    # Grammars. A sequence enters a step while its mask is still being computed.

    def _follow(self, request: EngineRequest) -> None:
        sequence, sent = request.sequence, request.sequence.request
        output = sequence.tokens[len(sequence.tokens) - sequence.generated :]
        if sent.grammar is not None:
            request.cursor = GrammarCursor(sent.grammar, output)
        elif sent.token_rules is not None:
            request.cursor = TokenRulesCursor(sent.token_rules, output)
        else:
            return
        self._masks.follow(request.cursor, partial(self._mask_settled, request))

    def _sit_out(self, request: EngineRequest, tokens: int) -> None:
        """Handles a mask that was late for sampling: the last token is recomputed when it comes."""
        assert request.cursor is not None
        self._counters["late_masks"] += 1
        self._scheduler.missed_draw(request.sequence, tokens, pause=request.cursor.mask() is None)

    def _mask_settled(self, request: EngineRequest, error: GrammarError | None) -> None:
        if error is not None:
            self._end(request, GrammarFailed(request.id, str(error)))
        elif request.sequence.paused:
            self._scheduler.resume(request.sequence)
            self._has_work.set()

    # Accepting and ending requests.

    def _accept(self, sent: Request, owner: Identity, link: Link) -> EngineRequest:
        if sent.grammar is not None:
            # A grammar allows EOS tokens only where it is complete, and no other token may end it.
            sent = replace(sent, stop_tokens=self._args.model.eos_tokens)
        request = self._requests[sent.id] = EngineRequest(self._scheduler.add(sent), owner, link)
        if self._commits.has_unverified:
            self._verify_inherited(request)
        return request

    def _verify_inherited(self, request: EngineRequest) -> None:
        """Admission waits for this, so that the request finds the blocks that are sound."""

        def verified() -> None:
            request.working -= 1
            self._admit()

        blocks = range(len(request.sequence.tokens) // self._args.model.block_size)
        hashes = [self._scheduler.hash_of(request.sequence, index) for index in blocks]
        hashes += tails.hashes(request.sequence) if (tails := self._commits.tails) else ()
        request.working += self._commits.verify(hashes, verified)

    def _admit(self) -> None:
        admitted = [] if self._commits.pending else self._scheduler.admit()
        # Do this first, so that the followers drop these requests before their blocks are reused.
        for sequence in self._scheduler.take_preempted():
            self._counters["preemptions"] += 1
            self._end(self._requests[sequence.request.id], Preempted(sequence.request.id))
        for sequence in admitted:
            request = self._requests[sequence.request.id]
            self._counters["queue_us"] += request.watch.lap_us()
            self._follow(request)
            request.wake()
            if self._args.decodes:
                beyond = len(sequence.borrowed) * self._args.model.block_size
                request.link.post(Reserved(request.id, sequence.cached, beyond))

    def _fail(self, request: EngineRequest, error: Exception) -> None:
        if isinstance(error, FloatingPointError) and self._checks.is_on:
            # A damaged block may be the cause, and it is about to leave the cache unseen.
            blocks = self._checked.blocks
            self._checks.do_first(partial(blocks.check_held, blocks.hold(request.sequence.blocks)))
        self._scheduler.remove(request.sequence, spoiled=isinstance(error, FloatingPointError))
        if isinstance(error, RankError):
            self._end(request, self._leader.failure(error, request.id))
        else:
            self._end(request, Failed.on_device(self.context.who, error, request.id))

    def _end(self, request: EngineRequest, reply: Reply | None = None) -> None:
        if self._requests.pop(request.id, None) is None:
            return  # its transfer failed just as it was being cancelled
        self._leader.abort(request.id)
        self._scheduler.remove(request.sequence)
        self._slots.release(request)
        self._speculator.release(request)
        if request.cursor is not None:
            self._masks.drop(request.cursor)
        request.cancel()
        if reply is not None:
            request.link.post(reply)
        self._has_work.set()  # others may be admitted now
