"""Rank 0's side of a replica: commands the followers. Without tensor parallel there are none.

No wait here handles a follower's death, since the supervisor then ends rank 0 as well.
"""

import asyncio
import threading
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from msgspec.structs import replace

from actors.args import EngineArgs
from actors.engine_core.parallel.messages import (
    BlocksVerified,
    CheckOrder,
    CommitBlocks,
    FromRank,
    Join,
    KvMoved,
    MoveKv,
    RankChecked,
    Step,
    VerifyBlocks,
)
from actors.messages import Abort, Audit, Failed, Message, RequestStatus, StatusReport
from npu.batch import Batch
from npu.distributed.outline import Outline
from npu.distributed.ranks import RankError
from supervisor.ipc.link import Link, hand_out, listen
from supervisor.ipc.memfd import memfd_create
from supervisor.ipc.messages import Notice, Up
from supervisor.runtime.context import Context


@dataclass
class _Move:
    ranks_left: int
    done: asyncio.Event = field(default_factory=asyncio.Event)


class Leader:
    def __init__(
        self, context: Context, args: EngineArgs, failed: Callable[[Failed], None]
    ) -> None:
        """`failed` is called when a rank cannot move a request's KV, and must `abort` it."""
        self._context = context
        self._names = args.ranks[1:]
        self._failed = failed
        self._loop = asyncio.get_running_loop()
        # Each follower's link, with the Audits that it has yet to answer.
        self._links: dict[Link, deque[asyncio.Future[StatusReport]]] = {}
        self._moves: dict[str, _Move] = {}
        self._verified = asyncio.Queue[BlocksVerified]()
        # A standby hears of its followers twice: when they stand by, and when they take over.
        self._heard_of: set[str] = set()
        self._checked = asyncio.Queue[RankChecked]()
        self._announced = threading.Semaphore(0)
        if self._names:
            self.rendezvous = memfd_create("vigil-rendezvous")
            listener, self._address = listen()
            context.spawn(hand_out(listener, self.rendezvous))

    def __len__(self) -> int:
        return len(self._names)

    def notice(self, notice: Notice) -> None:
        if isinstance(notice, Up) and notice.who.name in {*self._names} - self._heard_of:
            self._heard_of.add(notice.who.name)
            self._context.spawn(self._connect(notice))

    def announce(self, batch: Batch | None, subject: str, *, keeps_running: bool) -> None:
        """Sends the step to the followers, on the model's thread just before it runs the step.

        Returns once the message is sent, so that no rank is blamed for a step that it never got.
        """
        if self._names:
            step = Step(None if batch is None else Outline.of(batch), keeps_running, subject)
            self._loop.call_soon_threadsafe(self._post_step, step)
            self._announced.acquire()

    def order_check(self, order: CheckOrder) -> None:
        self._post(order)

    async def check_results(self) -> list[RankChecked]:
        """The followers' answers to the last order, by rank."""
        return sorted([await self._checked.get() for _ in self._names], key=lambda each: each.rank)

    def commit(self, order: CommitBlocks) -> None:
        self._post(order)

    def order_verification(self, order: VerifyBlocks) -> None:
        self._post(order)

    async def verifications(self) -> list[BlocksVerified]:
        """The followers' answers to the last order."""
        return [await self._verified.get() for _ in self._names]

    def failure(self, error: RankError, id: str) -> Failed:
        name = self._names[error.rank - 1]
        return Failed(id, "device_error", f"{name} could not compute it: {error}")

    @asynccontextmanager
    async def moving(self, command: MoveKv) -> AsyncIterator[None]:
        """The followers move their heads during the block, which ends when they all have."""
        if not self._names:
            yield
            return
        move = self._moves[command.id] = _Move(len(self._names))
        self._post(command)
        try:
            yield
            await move.done.wait()
        finally:
            self.abort(command.id)

    def abort(self, id: str) -> None:
        """Aborts a transfer. Call it before any message that reuses the request's blocks."""
        if (move := self._moves.pop(id, None)) is not None and move.ranks_left:
            self._post(Abort(id))

    def audit(self, own: Callable[[], StatusReport], reply: Callable[[StatusReport], None]) -> None:
        """Replies with rank 0's status report, merged with what the followers do for each request.

        While a rank does not answer, neither does the replica, and so no request is charged.
        """
        if not self._moves:
            reply(own())
            return
        answers = [asyncio.Future[StatusReport]() for _ in self._links]
        for unanswered, answer in zip(self._links.values(), answers, strict=True):
            unanswered.append(answer)
        self._post(Audit([]))

        async def collect() -> None:
            theirs = [each for answer in answers for each in (await answer).statuses]
            reply(_merged(own(), theirs))

        self._context.spawn(collect())

    async def _connect(self, up: Up) -> None:
        unanswered = deque[asyncio.Future[StatusReport]]()
        link = await self._context.connect(up, FromRank, lambda got: self._hear(unanswered, got))
        if link is not None:
            self._links[link] = unanswered
            link.post(Join(self._address))

    def _hear(self, unanswered: deque[asyncio.Future[StatusReport]], message: FromRank) -> None:
        match message:
            case StatusReport():
                unanswered.popleft().set_result(message)
            case BlocksVerified():
                self._verified.put_nowait(message)
            case RankChecked():
                self._checked.put_nowait(message)
            case _ if message.id not in self._moves:
                pass  # the move was aborted while the message was on its way
            case Failed():
                self._failed(message)
            case KvMoved(id):
                self._moves[id].ranks_left -= 1
                if not self._moves[id].ranks_left:
                    self._moves[id].done.set()

    def _post_step(self, step: Step) -> None:
        self._post(step)
        self._announced.release()

    def _post(self, message: Message) -> None:
        for link in self._links:
            link.post(message)


def _merged(status_report: StatusReport, others: Sequence[RequestStatus]) -> StatusReport:
    working = {each.id for each in others if each.working}
    progress = Counter[str]()
    for each in others:
        progress[each.id] += each.progress
    statuses = [
        replace(
            each,
            progress=each.progress + progress[each.id],
            working=each.working or each.id in working,
        )
        for each in status_report.statuses
    ]
    return replace(status_report, statuses=statuses)
