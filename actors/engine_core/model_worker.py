"""One rank's shard of the model and of the KV cache, and the thread that works on them."""

import asyncio
import gc
import logging
from collections.abc import Callable
from functools import partial

import torch

from actors.args import EngineArgs
from actors.engine_core.kv_transfer.mover import Mover
from actors.engine_core.kv_transfer.resharding import own_slices
from actors.engine_core.kv_transfer.state_mover import StateMover
from actors.engine_core.parallel.messages import BlocksVerified, CommitBlocks, VerifyBlocks
from actors.integrity.inspector import reread_if_distrusted
from actors.keeper.client.memory import KeptMemory
from actors.transfer.staging import Staging
from actors.weight_watch import watch_weights
from npu.batch import Steps
from npu.config.identity import cache_key
from npu.config.spec import ModelError, ModelSpec
from npu.distributed.group import Group, share_threads
from npu.distributed.ranks import ALONE, RankError, Ranks
from npu.runner.language import LanguageRunner
from supervisor.ipc.messages import SaveState, Stranded
from supervisor.runtime.actor import CannotStart
from supervisor.runtime.context import Context

log = logging.getLogger(__name__)

# The saved state while graphs are captured. A failed capture can leave a card unusable.
_CAPTURING = b"capturing graphs"
# More than the containers that the steps in flight hold for one sequence.
_OBJECTS_PER_SEQUENCE = 16
_CHECKSUMS = "its KV checksums"


class ModelWorker:
    runner: LanguageRunner
    # A draft model's, which rank 0 holds whole. Otherwise the model's, for its MTP head.
    drafting_runner: LanguageRunner
    mover: Mover
    state_mover: StateMover | None = None

    def __init__(self, context: Context, args: EngineArgs) -> None:
        self._context = context
        self._args = args
        self.worker = context.worker("model")
        self.memory = KeptMemory(context, args.model, self.worker.tick, has_keeper=args.has_keeper)
        self._has_graphs = args.engine.graphs and args.decodes and args.model.device != "cpu"
        if context.saved_state == _CAPTURING:
            log.warning("an earlier start ended while it captured graphs, so decoding is eager")
            self._has_graphs = False
        self._keeps_running = False
        self.ranks: Ranks = ALONE
        if args.size > 1:
            reporter = self.worker.collective_reporter(
                lambda cause: context.tell_supervisor(Stranded(cause))
            )
            self.ranks = Group(args.rank, args.size, reporter)

    async def load(self, tick: Callable[[str], None]) -> None:
        args = self._args

        def load() -> LanguageRunner:
            if args.size > 1:
                share_threads(args.size)
            tokens = args.engine.batch_tokens_on(args.model.device)
            return LanguageRunner(
                args.model,
                num_blocks=args.num_blocks + 1,  # the last is for `require_sound`
                tick=tick,
                ranks=self.ranks,
                card=args.card or 0,
                steps=Steps(tokens, args.slots, self._has_graphs, args.state_pages),
                memory=self.memory,
                scrubs=args.integrity_interval_s > 0,
            )

        await self.memory.attach()
        await reread_if_distrusted(self._context, self.worker, args.model)
        try:
            self.runner = await self.worker.run(load, self._context.loading)
        except ModelError as error:
            raise CannotStart(str(error)) from None
        self.drafting_runner = self.runner
        if args.model.draft is not None and args.decodes and not args.rank:
            await self._load_draft(args.model.draft)
        self.memory.implicate_keeper()
        self._context.spawn(watch_weights(self.runner.watch, self.worker))
        head_slices = own_slices(args, lambda shard: shard.kv_heads)
        head_bytes = args.model.kv_head_bytes()
        chunk_bytes = (
            args.chunk_tokens
            * head_bytes
            * sum(len(head_slice.heads) for head_slice in head_slices)
        )
        staging_bytes = args.staging_chunks * chunk_bytes + args.model.state_bytes // args.size
        allocate = partial(self.runner.new_kv_staging, staging_bytes)
        staging = Staging(await self.worker.run(allocate, self._context.loading))
        self.mover = Mover(
            self.runner,
            self.worker,
            self._context.spawn,
            staging,
            head_slices,
            head_bytes,
            args.chunk_tokens,
            is_step_running=lambda: self._keeps_running,
            cache_key=cache_key(args.model),
        )
        if args.model.state_bytes:
            self.state_mover = StateMover(self.runner, self.mover, args)

    async def step(self, job: Callable[[], None], subject: str, *, keeps_running: bool) -> None:
        """Runs a job that launches or collects steps, and perhaps leaves one on the card."""
        completes_a_step = self._keeps_running or not keeps_running
        self._keeps_running = keeps_running
        await self.worker.run(job, subject=subject)
        if completes_a_step:
            self.memory.absolve_keeper()

    async def new_index(self, cache: str, size: int) -> memoryview:
        """Bytes on the host that outlive this worker as its cache does."""
        layout = (size,), torch.uint8, torch.device("cpu")
        allocate = partial(self.memory.allocate, f"{cache} index", *layout)
        return (await self.worker.run(allocate, self._context.loading)).numpy().data

    async def commit(self, order: CommitBlocks) -> None:
        try:
            commit = partial(self.runner.commit_blocks, order.cache, order.blocks, order.copies)
            await self.worker.run_own(commit, _CHECKSUMS)
        except MemoryError as error:
            log.warning("%d blocks will not survive this worker: %s", len(order.blocks), error)

    async def verify(self, order: VerifyBlocks) -> BlocksVerified:
        try:
            check = partial(self.runner.damaged_blocks, order.cache, order.blocks)
            return BlocksVerified(self._args.rank, await self.worker.run_own(check, _CHECKSUMS))
        except MemoryError:
            return BlocksVerified(self._args.rank, None)

    async def join(self, rendezvous: int) -> None:
        """Returns when every rank has loaded its shard."""
        assert isinstance(self.ranks, Group)
        await self.worker.run(partial(self.ranks.connect, rendezvous), self._context.loading)

    async def warm_up(self) -> None:
        """Warms up the model. All ranks do so together."""
        try:
            await self._warm_up(self.runner)
        except ModelError as error:
            raise CannotStart(str(error)) from None
        except RankError:
            await asyncio.Future()  # that rank crashes with its own error, which ends this one
        # Steps alone must not start the collector, whose full pass walks every context's tokens.
        gc.set_threshold(1000 + _OBJECTS_PER_SEQUENCE * self._args.engine.max_sequences)
        tokens = self._args.num_blocks * self._args.model.block_size
        log.info("%s; KV for %d tokens", self.runner.description, tokens)

    async def _load_draft(self, draft: ModelSpec) -> None:
        args = self._args
        tokens = args.engine.batch_tokens_on(draft.device)
        load = partial(
            LanguageRunner,
            draft,
            num_blocks=args.num_blocks,
            tick=self.worker.tick,
            card=args.card or 0,
            steps=Steps(tokens, args.slots, self._has_graphs),
            memory=self.memory.beside("draft"),
        )
        try:
            runner = self.drafting_runner = await self.worker.run(load, self._context.loading)
            # A card reports one peak for both.
            runner.planned_bytes = self.runner.planned_bytes = (
                runner.planned_bytes + self.runner.planned_bytes
            )
            await self._warm_up(runner)
        except ModelError as error:
            raise CannotStart(f"speculation.model: {error}") from None
        self._context.spawn(watch_weights(runner.watch, self.worker))

    async def _warm_up(self, runner: LanguageRunner) -> None:
        await self.worker.run(runner.warm_up, self._context.warming_up)
        self._save_if_capturing(_CAPTURING)
        await self.worker.run(runner.capture_graphs, self._context.compiling)
        self._save_if_capturing(b"")

    def _save_if_capturing(self, state: bytes) -> None:
        if self._has_graphs:
            self._context.tell_supervisor(SaveState(state))
