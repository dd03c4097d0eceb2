"""One process's part in the checks: it times their jobs, scrubs weights and imitates faults."""

import logging
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Protocol, TypeVar

from torch import Tensor

from actors.integrity.schedule import Cost
from npu.config.identity import reread_weights
from npu.config.spec import ModelError, ModelSpec
from npu.weights.cache import distrust_cache
from npu.weights.scrub import WeightScrubber
from supervisor.runtime.actor import CannotStart
from supervisor.runtime.context import Context
from supervisor.runtime.work_thread import WorkThread

log = logging.getLogger(__name__)

T = TypeVar("T")

# The longest that scrubbing holds up a step, give or take one group of slices.
PIECE_S = 0.02
_SUBJECT = "its integrity checks"


class Runner(Protocol):
    scrubber: WeightScrubber

    @property
    def is_asynchronous(self) -> bool: ...

    def miscompute(self, add_error: Callable[[Tensor], None]) -> None: ...


class Inspector:
    def __init__(self, context: Context, worker: WorkThread, runner: Runner, ranks: int) -> None:
        self._worker, self._runner, self._is_alone = worker, runner, ranks == 1
        self._context = context
        self._device_clock = time.CLOCK_MONOTONIC
        self._cost = Cost()
        self._next_group = 0
        context.faults.handle("flip_weight", partial(self.inject, self._flip_weight))
        context.faults.handle("miscompute", partial(self.inject, self._miscompute))

    async def run(self, job: Callable[[], T]) -> T:
        """Runs a job on the model's thread, and counts its time."""

        def timed() -> T:
            if self._is_alone and not self._runner.is_asynchronous:
                # A worker on the CPU sleeps while others have the cores, which costs them nothing.
                self._device_clock = time.pthread_getcpuclockid(threading.get_ident())
            with self.timed():
                return job()

        return await self._worker.run_own(timed, _SUBJECT)

    @contextmanager
    def timed(self) -> Iterator[None]:
        """Counts the model's thread's time during the block. Any thread may enter it."""
        device_s, core_s = self.device_time(), time.process_time()
        yield
        self._cost.device_s += self.device_time() - device_s
        self._cost.core_s += time.process_time() - core_s

    def device_time(self) -> float:
        return time.clock_gettime(self._device_clock)

    def take_cost(self) -> Cost:
        cost, self._cost = self._cost, Cost()
        return cost

    async def scrub(self, *, from_start: bool) -> tuple[bool, str | None]:
        """Scrubs the next piece of the weights. Returns whether that was all, and any damage."""
        if from_start:
            self._next_group = 0
        damage = await self.run(self._scrub_piece)
        return self._next_group == len(self._runner.scrubber), damage

    def inject(self, fault: Callable[[int | None], None], seed: int | None) -> None:
        self._context.spawn(self._worker.run_own(partial(fault, seed), _SUBJECT))

    def _scrub_piece(self) -> str | None:
        scrubber = self._runner.scrubber
        with scrubber.time_slice(is_alone=self._is_alone):
            deadline = self.device_time() + PIECE_S
            while (group := self._next_group) < len(scrubber):
                # A mismatch is checked again, since the first sum may be what went wrong.
                if scrubber.damaged(group) and (name := scrubber.damaged(group)):
                    return f"its weights have changed in {name}"
                self._next_group += 1
                if self.device_time() > deadline:
                    break
        return None

    def _flip_weight(self, seed: int | None) -> None:
        log.warning("flipped %s (injected)", self._runner.scrubber.flip_bit(seed))

    def _miscompute(self, seed: int | None) -> None:
        draw = random.Random(seed)
        first, error = draw.randrange(8), 2.0 ** -(4 if seed is None else draw.randint(4, 8))

        def add_error(result: Tensor) -> None:
            result[..., first::8].add_(error)

        self._runner.miscompute(add_error)
        log.warning("every eighth result of an operator is now off by %g (injected)", error)


async def reread_if_distrusted(context: Context, worker: WorkThread, model: ModelSpec) -> None:
    """After a `corrupt` verdict no file is taken on trust.

    Each rank reads them all. Otherwise it could give its keeper a shard of a damaged file before
    another rank had found the damage.
    """

    def reread() -> None:
        distrust_cache()
        reread_weights(model, sorted(model.weights), worker.tick)

    if context.is_distrusted:
        try:
            await worker.run(reread, context.loading)
        except ModelError as error:
            raise CannotStart(str(error)) from None
