"""Runs grammars beside the model's step, on two threads, so that a costly one delays no other.

The quick thread computes masks that take microseconds, all of a step's in one job. The slow one
builds matchers, replays the output of a resumed request, and takes over any grammar whose latest
mask was costly, one turn at a time.
"""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from llguidance import LLMatcher

from actors.engine_core.grammar import Follower, GrammarError, Matchers
from actors.grammar_tokens import grammar_tokenizer
from npu.spec import ModelSpec
from supervisor.context import Context
from supervisor.worker import Phase, Worker

QUICK_MASK_CPU_S = 0.01

_REPLAY_TURN_S = 0.05
# On the slow thread a turn gives way to cheaper ones for up to this many times its own cost.
_PATIENCE = 50
# A mask cannot tick, and may take this many stall time-outs before it counts as a hang.
_MASK_ALLOWANCE = 10

Settled = Callable[[GrammarError | None], None]


class _Line:
    """A thread, and the followers that wait for it, each with the time at which it is due."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.due: dict[Follower, float] = {}
        self._joined = asyncio.Event()

    def join(self, follower: Follower) -> None:
        self.due[follower] = time.monotonic() + _PATIENCE * (follower.cost_s or 0)
        self._joined.set()

    async def wait(self) -> None:
        while not self.due:
            self._joined.clear()
            await self._joined.wait()


class Masks:
    """Keeps each follower's mask up with its output. To be called on the event loop."""

    def __init__(self, context: Context, model: ModelSpec) -> None:
        self._model = model
        self._compiling = context.compiling
        # It has no name, since an announced phase would also excuse a frozen process.
        self._masking = Phase("", _MASK_ALLOWANCE * context.timeouts.stall_timeout_s)
        self._quick = _Line(context.worker("masks"))
        self._slow = _Line(context.worker("grammars"))
        self._matchers: Matchers | None = None
        self._settled: dict[Follower, Settled] = {}
        # Those in a line or on a thread.
        self._pending: set[Follower] = set()
        context.spawn(self._run_quick())
        context.spawn(self._run_slow())

    def follow(self, follower: Follower, settled: Settled) -> None:
        """Until `drop`, `settled` is called whenever a mask is ready, or once with an error."""
        self._settled[follower] = settled
        self._enqueue(follower)

    def advance(self, follower: Follower, token: int) -> None:
        follower.output.append(token)
        if follower not in self._pending:
            self._enqueue(follower)

    def drop(self, follower: Follower) -> None:
        self._settled.pop(follower, None)
        self._pending.discard(follower)
        self._quick.due.pop(follower, None)
        self._slow.due.pop(follower, None)

    def _enqueue(self, follower: Follower) -> None:
        is_quick = follower.cost_s is not None and follower.cost_s <= QUICK_MASK_CPU_S
        self._pending.add(follower)
        (self._quick if is_quick else self._slow).join(follower)

    async def _run_quick(self) -> None:
        line = self._quick
        while True:
            await line.wait()
            followers, line.due = list(line.due), {}
            errors = await line.worker.run(partial(self._quick_turns, followers), self._masking)
            for follower in followers:
                self._settle(follower, errors.get(follower))

    async def _run_slow(self) -> None:
        line = self._slow
        while True:
            await line.wait()
            follower = min(line.due, key=line.due.__getitem__)
            del line.due[follower]
            phase = self._masking if follower.is_built else self._compiling
            try:
                await line.worker.run(partial(self._slow_turn, follower), phase)
            except GrammarError as error:
                self._settle(follower, error)
            else:
                self._settle(follower, None)

    def _settle(self, follower: Follower, error: GrammarError | None) -> None:
        if (settled := self._settled.get(follower)) is None:
            return  # it was dropped during its turn
        if error is not None:
            self.drop(follower)
            settled(error)
        elif follower.mask() is None:
            self._enqueue(follower)
        else:
            self._pending.remove(follower)
            settled(None)

    # On the threads.

    def _quick_turns(self, followers: list[Follower]) -> dict[Follower, GrammarError]:
        errors = {}
        for follower in followers:
            self._quick.worker.tick("a grammar's mask")
            try:
                follower.catch_up(LLMatcher.consume_token, time.monotonic() + _REPLAY_TURN_S)
            except GrammarError as error:
                errors[follower] = error
        return errors

    def _slow_turn(self, follower: Follower) -> None:
        # Built on first use, so that a restart does not wait for it.
        matchers = self._matchers = self._matchers or self._load()
        if not follower.is_built:
            follower.build(matchers)
        self._slow.worker.tick("a grammar's mask")
        follower.catch_up(matchers.consume, time.monotonic() + _REPLAY_TURN_S)

    def _load(self) -> Matchers:
        if not self._model.eos_tokens:
            raise GrammarError("the model names no EOS token with which an output could end")
        try:
            return Matchers(grammar_tokenizer(self._model))
        except (OSError, ValueError) as error:
            raise GrammarError(f"the model's tokenizer.json cannot be used: {error}") from None
