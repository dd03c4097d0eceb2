"""A tensor-parallel rank other than the first. It decides nothing, and follows rank 0."""

import logging
from contextlib import suppress
from functools import partial

from actors.args import EngineArgs
from actors.engine_core.integrity.rank import CheckedRank
from actors.engine_core.kv_transfer.transfer_state import TransferState
from actors.engine_core.model_worker import ModelWorker
from actors.engine_core.parallel.messages import (
    CheckOrder,
    CommitBlocks,
    GetKv,
    Join,
    KvMoved,
    PutKv,
    RunCanary,
    ScrubWeights,
    Step,
    ToRank,
    VerifyBlocks,
)
from actors.engine_core.step import InjectedOom
from actors.messages import Abort, Audit, Failed, RequestStatus, StatusReport, Wait
from actors.transfer.client import StoreError, Stores
from npu.batch import Batch
from npu.distributed.group import Group
from npu.runner.language import StepHandle
from supervisor.ipc.link import Link, fetch_fd
from supervisor.ipc.messages import Identity, Load, Notice
from supervisor.runtime.actor import Actor
from supervisor.runtime.context import Context

log = logging.getLogger(__name__)


class Follower(Actor):
    args_type = EngineArgs
    inbox = ToRank
    faults = ("drop", "nan", "oom", "flip_weight", "flip_kv", "miscompute")

    def __init__(self, context: Context, args: EngineArgs) -> None:
        super().__init__(context, args)
        self._args = args
        self._model_worker = ModelWorker(context, args)
        self._stores = Stores(context)
        # The requests whose KV this rank is moving.
        self._transfers: dict[str, TransferState] = {}
        self._steps = 0
        self._last_committed: list[int] = []
        # Launched and not yet collected. The model's thread alone uses it.
        self._running: StepHandle | None = None
        self._injected_oom = InjectedOom(context.faults)
        self._short_of_memory = False

    async def start(self) -> None:
        await self._model_worker.load(self._tick)
        self._checked = CheckedRank(
            self.context, self._args, self._model_worker, lambda: self._last_committed
        )

    def receive(self, message: ToRank, sender: Identity, link: Link) -> None:
        match message:
            case Join(address):
                self.context.spawn(self._join(address))
            case Step() if self.context.faults.take("drop"):
                pass
            case Step():
                self.context.spawn(self._step(message))
            case CommitBlocks():
                lasting = message.blocks.keys() - {target for _, target in message.copies}
                if message.cache == "kv" and lasting:
                    self._last_committed = sorted(lasting)
                self.context.spawn(self._model_worker.commit(message))
            case VerifyBlocks():
                self.context.spawn(self._verify(message, link))
            case RunCanary() | ScrubWeights():
                self.context.spawn(self._check(message, link))
            case PutKv(id) | GetKv(id):
                transfer = self._transfers[id] = TransferState(id)
                transfer.task = self.context.spawn(self._move(message, transfer, link))
            case Abort(id):
                if id in self._transfers:
                    self._transfers.pop(id).cancel()
            case Audit():
                link.post(
                    StatusReport(
                        [_request_status(transfer) for transfer in self._transfers.values()]
                    )
                )

    def notice(self, notice: Notice) -> None:
        self._stores.notice(notice)
        self._model_worker.memory.notice(notice)

    def load(self) -> Load:
        return Load(len(self._transfers), counters={"steps": self._steps})

    async def _join(self, address: str) -> None:
        with suppress(ConnectionError):  # rank 0 has died, which ends this rank too
            await self._model_worker.join(await fetch_fd(address))
            await self._model_worker.warm_up()

    async def _step(self, step: Step) -> None:
        job = partial(self._compute, step)
        await self._model_worker.step(job, step.subject, keeps_running=step.keeps_running)
        self._steps += step.batch is not None

    async def _verify(self, order: VerifyBlocks, link: Link) -> None:
        link.post(await self._model_worker.verify(order))

    async def _check(self, order: CheckOrder, link: Link) -> None:
        link.post(await self._checked.obey(order))

    async def _move(self, command: PutKv | GetKv, transfer: TransferState, link: Link) -> None:
        worker, store = self._model_worker, self._stores[command.store]
        states = worker.state_mover if command.is_state else None
        mover = states.mover if states else worker.mover
        reply: KvMoved | Failed = KvMoved(command.id)
        try:
            if isinstance(command, PutKv):
                await mover.put(command, store, transfer)
            else:
                await mover.get(command, store, transfer)
        except StoreError as error:
            reply = error.failure(command.id)
        except MemoryError as error:
            reply = Failed.on_device(self.context.who, error, command.id)
        self._transfers.pop(command.id, None)
        link.post(reply)

    # On the model's thread.

    def _compute(self, step: Step) -> None:
        """Runs the step as rank 0 does. Rank 0 learns of a failure in the last collective."""
        runner = self._model_worker.runner
        handles, self._running = [self._running], None
        if step.batch is not None:
            try:
                handles.append(self._launch(step.batch.batch()))
            except Exception:
                log.exception("a step failed")
            else:
                self._running = handles.pop() if step.keeps_running else None
        for handle in filter(None, handles):
            runner.collect(handle)

    def _launch(self, batch: Batch) -> StepHandle:
        faults, ranks = self.context.faults, self._model_worker.ranks
        assert isinstance(ranks, Group)
        if not batch.is_draft:  # a fault there would fail no request
            self._short_of_memory = self._injected_oom.refuses(batch)
            ranks.spoil = batch.draws > 0 and faults.take("nan")
        return self._model_worker.runner.launch(batch)

    def _tick(self, where: str) -> None:
        self._model_worker.worker.tick(where)
        if self._short_of_memory:
            self._short_of_memory = False
            raise MemoryError("out of memory (injected)")


def _request_status(transfer: TransferState) -> RequestStatus:
    return RequestStatus(transfer.id, 0, Wait.PEER, transfer.shipped, transfer.working > 0)
