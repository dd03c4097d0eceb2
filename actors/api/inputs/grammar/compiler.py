"""Compiles a request's constraint before an engine sees it, so that no schema can stall a step.

llguidance cannot be interrupted, and some schemas keep it busy for hours, so it runs in disposable
processes. Every compile starts in the quick pool. The few that exceed its limit start again in the
slow pool, one at a time and at low priority, where they hold up neither cheap compiles nor the
engines. The limits are on CPU time, so a busy host refuses no schema that an idle one accepts.
"""

import asyncio
import hashlib
from collections import OrderedDict
from dataclasses import dataclass

import msgspec

from actors.api.errors import ApiError
from actors.api.inputs.grammar.constraint import Constraint, FinishedAnswer
from actors.api.inputs.grammar.worker import MAX_COMPILE_MEMORY_BYTES, Compiled, Refused, Setup
from actors.api.inputs.grammar.worker_pool import OverLimit, WorkerPool
from npu.config.spec import ModelSpec
from supervisor.process.auxiliary import Auxiliaries
from supervisor.process.auxiliary_process import AuxiliaryLost


@dataclass(frozen=True, slots=True)
class CompileLimits:
    quick_cpu_s: float = 0.5
    slow_cpu_s: float = 5.0
    # The time from request to grammar, including waits for a worker, its start and a CPU.
    deadline_s: float = 60.0
    cached_grammars: int = 1024
    cached_chars: int = 64 * 2**20


@dataclass(slots=True)
class _Shared:
    task: asyncio.Task[Compiled | Refused]
    waiters: int = 0


class GrammarCompiler:
    def __init__(
        self, model: ModelSpec, auxiliaries: Auxiliaries, limits: CompileLimits | None = None
    ) -> None:
        """Starts nothing yet. Its processes die with this one."""
        self._clock = auxiliaries.clock
        self._limits = limits = limits or CompileLimits()
        quick = Setup(model, limits.quick_cpu_s, niceness=0)
        slow = Setup(model, limits.slow_cpu_s, niceness=5)
        self._quick = WorkerPool(auxiliaries, "grammar", quick, width=2)
        self._slow = WorkerPool(auxiliaries, "slow-grammar", slow, width=1)
        self._running: dict[bytes, _Shared] = {}
        # Refusals are cached too, so a client that retries a costly schema costs nothing.
        self._cache: OrderedDict[bytes, Compiled | Refused] = OrderedDict()
        self._cached_chars = 0

    async def compile(self, constraint: Constraint, cache_scope: str = "", tenant: str = "") -> str:
        """The grammar for Request.grammar. Raises ApiError.

        Identical constraints of one cache scope share one compile, which is killed once all who
        wait are cancelled.
        """
        source = msgspec.json.encode(constraint)
        key = hashlib.sha256(cache_scope.encode() + source).digest()
        if (outcome := self._cache.get(key)) is not None:
            self._cache.move_to_end(key)
        else:
            outcome = await self._share(key, source, constraint.param, tenant)
        if isinstance(outcome, Refused):
            param = outcome.param or constraint.param
            raise ApiError(400, outcome.message, code=outcome.code, param=param)
        return outcome.grammar

    async def validate(self, answer: FinishedAnswer, tenant: str = "") -> None:
        """Raises ApiError unless the answer is valid. A check has the same limits as a compile."""
        outcome = await self._within_deadline(msgspec.json.encode(answer), answer.param, tenant)
        if isinstance(outcome, Refused):
            raise ApiError(400, outcome.message, code=outcome.code, param=answer.param)

    async def _share(
        self, key: bytes, source: bytes, param: str, tenant: str
    ) -> Compiled | Refused:
        if (shared := self._running.get(key)) is None:
            task = asyncio.create_task(self._compile(key, source, param, tenant))
            shared = self._running[key] = _Shared(task)
        shared.waiters += 1
        try:
            return await asyncio.shield(shared.task)
        finally:
            shared.waiters -= 1
            if shared.waiters == 0:
                shared.task.cancel()
                del self._running[key]

    async def _compile(
        self, key: bytes, source: bytes, param: str, tenant: str
    ) -> Compiled | Refused:
        self._remember(key, outcome := await self._within_deadline(source, param, tenant))
        return outcome

    async def _within_deadline(self, source: bytes, param: str, tenant: str) -> Compiled | Refused:
        deadline_s = self._limits.deadline_s
        try:
            async with self._clock.timeout(deadline_s):
                return await self._through_the_pools(source, param, tenant)
        except TimeoutError:
            message = f"The server is too busy to compile {param} within {deadline_s:g} s"
            raise ApiError(429, message, code="overloaded") from None
        except (AuxiliaryLost, OSError) as error:
            message = f"The API's grammar compiler failed: {error}"
            raise ApiError(503, message, code="actor_crashed") from None

    async def _through_the_pools(
        self, source: bytes, param: str, tenant: str
    ) -> Compiled | Refused:
        for pool in (self._quick, self._slow):
            try:
                return await pool.compile(source, tenant)
            except OverLimit as limit:
                if not limit.of_cpu:
                    memory = f"{MAX_COMPILE_MEMORY_BYTES >> 30} GiB of memory"
                    return _too_complex(param, f"overflows the stack, or needs over {memory}")
        return _too_complex(param, f"takes more than {self._limits.slow_cpu_s:g} s of CPU time")

    def _remember(self, key: bytes, outcome: Compiled | Refused) -> None:
        self._cache[key] = outcome
        self._cached_chars += _size(outcome)
        limits = self._limits
        while len(self._cache) > limits.cached_grammars or self._cached_chars > limits.cached_chars:
            self._cached_chars -= _size(self._cache.popitem(last=False)[1])


def _too_complex(param: str, cost: str) -> Refused:
    advice = "Deep nests of oneOf, allOf or anyOf are the usual cause in a schema"
    return Refused(f"{param} is too complex: compiling it {cost}. {advice}", None, param)


def _size(outcome: Compiled | Refused) -> int:
    return len(outcome.grammar if isinstance(outcome, Compiled) else outcome.message)
