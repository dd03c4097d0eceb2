"""Runs grammars beside the model's step, on two threads, so that a costly one delays no other.

The quick thread computes masks that take microseconds, all of a step's in one job. The slow one
builds matchers, replays the output of a resumed request, and takes over any grammar whose latest
mask was costly, one time slice at a time.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial

from llguidance import LLMatcher

from actors.engine_core.structured.matcher import (
    GrammarCursor,
    GrammarError,
    LookAhead,
    MaskCursor,
    Matchers,
)
from actors.grammar_tokens import grammar_tokenizer
from npu.config.spec import ModelSpec
from supervisor.runtime.context import Context
from supervisor.runtime.work_thread import Phase, WorkThread

QUICK_MASK_CPU_S = 0.01

_REPLAY_SLICE_S = 0.05
# On the slow thread, a job yields to cheaper ones for up to this many times its own cost.
_PATIENCE = 50
# A mask cannot tick, and may take this many stall time-outs before it counts as a hang.
_MASK_ALLOWANCE = 10

Settled = Callable[[GrammarError | None], None]


class _WorkQueue:
    """A thread, and the cursors that wait for it, each with the time at which it is due."""

    def __init__(self, worker: WorkThread) -> None:
        self.worker = worker
        self.due: dict[MaskCursor, float] = {}
        self._joined = asyncio.Event()

    def join(self, cursor: MaskCursor) -> None:
        self.due[cursor] = time.monotonic() + _PATIENCE * (cursor.cost_s or 0)
        self._joined.set()

    async def wait(self) -> None:
        while not self.due:
            self._joined.clear()
            await self._joined.wait()


class MaskPool:
    """Keeps each cursor's mask up to date with its output. Call it on the event loop."""

    def __init__(self, context: Context, model: ModelSpec) -> None:
        self._model = model
        self._compiling = context.compiling
        # The phase has no name, since an announced phase would also excuse a frozen process.
        self._masking = Phase("", _MASK_ALLOWANCE * context.timeouts.stall_timeout_s)
        self._quick = _WorkQueue(context.worker("masks"))
        self._slow = _WorkQueue(context.worker("grammars"))
        self._matchers: Matchers | None = None
        self._settled: dict[MaskCursor, Settled] = {}
        # The cursors that are queued or running on a thread.
        self._pending: set[MaskCursor] = set()
        context.spawn(self._run_quick())
        context.spawn(self._run_slow())

    def follow(self, cursor: MaskCursor, settled: Settled) -> None:
        """Until `drop`, `settled` is called whenever a mask is ready, or once with an error."""
        self._settled[cursor] = settled
        self._enqueue(cursor)

    def advance(self, cursor: MaskCursor, token: int) -> None:
        cursor.output.append(token)
        if cursor not in self._pending:
            self._enqueue(cursor)

    def look_ahead(self, cursor: MaskCursor, draft: Sequence[int]) -> Callable[[], list[bytes]]:
        """Begins the masks after each token of a draft. The result gives those that are ready."""
        ahead = cursor.ahead = LookAhead(len(cursor.output), draft)
        if cursor not in self._pending:
            self._enqueue(cursor)
        return ahead.masks.copy

    def drop(self, cursor: MaskCursor) -> None:
        self._settled.pop(cursor, None)
        self._pending.discard(cursor)
        self._quick.due.pop(cursor, None)
        self._slow.due.pop(cursor, None)

    def _enqueue(self, cursor: MaskCursor) -> None:
        is_quick = cursor.cost_s is not None and cursor.cost_s <= QUICK_MASK_CPU_S
        self._pending.add(cursor)
        (self._quick if is_quick else self._slow).join(cursor)

    async def _run_quick(self) -> None:
        queue = self._quick
        while True:
            await queue.wait()
            cursors, queue.due = list(queue.due), {}
            errors = await queue.worker.run(partial(self._quick_job, cursors), self._masking)
            for cursor in cursors:
                self._settle(cursor, errors.get(cursor))

    async def _run_slow(self) -> None:
        queue = self._slow
        while True:
            await queue.wait()
            cursor = min(queue.due, key=queue.due.__getitem__)
            del queue.due[cursor]
            assert isinstance(cursor, GrammarCursor)  # only grammars are costly
            phase = self._masking if cursor.is_built else self._compiling
            try:
                await queue.worker.run(partial(self._slow_job, cursor), phase)
            except GrammarError as error:
                self._settle(cursor, error)
            else:
                self._settle(cursor, None)

    def _settle(self, cursor: MaskCursor, error: GrammarError | None) -> None:
        if (settled := self._settled.get(cursor)) is None:
            return  # the cursor was dropped while it ran
        if error is not None:
            self.drop(cursor)
            settled(error)
        elif cursor.is_behind:
            self._enqueue(cursor)
        else:
            self._pending.remove(cursor)
            settled(None)

    # On the threads.

    def _quick_job(self, cursors: list[MaskCursor]) -> dict[MaskCursor, GrammarError]:
        errors = {}
        for cursor in cursors:
            self._quick.worker.tick("a grammar's mask")
            try:
                cursor.catch_up(LLMatcher.consume_token, time.monotonic() + _REPLAY_SLICE_S)
            except GrammarError as error:
                errors[cursor] = error
        for cursor in cursors:  # only now, since a sequence skips a step for want of its first mask
            if cursor not in errors:
                cursor.look_ahead()
        return errors

    def _slow_job(self, cursor: GrammarCursor) -> None:
        # Built on first use, so that a restart does not wait for it.
        matchers = self._matchers = self._matchers or self._load()
        if not cursor.is_built:
            cursor.build(matchers)
        self._slow.worker.tick("a grammar's mask")
        cursor.catch_up(matchers.consume, time.monotonic() + _REPLAY_SLICE_S)

    def _load(self) -> Matchers:
        if not self._model.eos_tokens:
            raise GrammarError("the model names no EOS token with which an output could end")
        try:
            return Matchers(grammar_tokenizer(self._model))
        except (OSError, ValueError) as error:
            raise GrammarError(f"the model's tokenizer.json cannot be used: {error}") from None
