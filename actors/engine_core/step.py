"""The outcome of a model step, and the smaller steps to try if it failed."""

import math
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from actors.failure_streak import Unsound
from npu.batch import Batch, Chunk, SampledToken, Sampling
from npu.config.spec import ModelError
from npu.platform.errors import is_refused_allocation
from supervisor.runtime.fault_injection import Faults

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# A sequence's new tokens, or the error that ends its request. It has no tokens if its prompt goes
# on, or if its mask was not ready.
Outcome = list[SampledToken] | Exception


def attempt(work: Callable[[*Arguments], T], *arguments: *Arguments) -> T | Exception:
    try:
        return work(*arguments)
    except ModelError:
        raise  # the weights have changed, so no later step could succeed
    except Exception as error:
        return error


def checked(batch: Batch, drawn: list[list[SampledToken]], faults: Faults) -> list[Outcome]:
    """Each sequence's outcome. A NaN among its tokens or scores is an error."""
    if any(drawn) and faults.take("nan"):
        drawn = [[SampledToken(each.token, math.nan) for each in tokens] for tokens in drawn]
    spoiled = [at for at, tokens in enumerate(drawn) for each in tokens if math.isnan(each.logprob)]
    for at, chunk in enumerate(batch.prompts, len(batch.slots)):
        if chunk.scoring and any(math.isnan(each.logprob) for each in chunk.scoring.scores):
            spoiled.append(at)
    outcomes = list[Outcome](drawn)
    for at in spoiled:
        outcomes[at] = FloatingPointError("the logits were NaN")
    return outcomes


def smaller_steps(batch: list[tuple[T, int]], error: Exception) -> list[list[tuple[T, int]]]:
    """The steps to run in place of a failed one. With none, its only request has failed.

    A failed step has changed no Sequence, and its parts write the same KV again. It has only
    read the recurrent states that they start from.
    """
    streams = [each for each in batch if each[1] == 1]
    prompts = [each for each in batch if each[1] > 1]
    if streams and prompts:
        return [streams, prompts]
    if half := len(batch) // 2:
        return [batch[:half], batch[half:]]
    if prompts and is_refused_allocation(error):
        return [[(request, count // 2) for request, count in prompts]]
    return []


def require_sound(model: Callable[[Batch], list[list[SampledToken]]], spare_block: int) -> None:
    """Raises Unsound unless a step of one plain token succeeds."""
    drawn = attempt(model, batch := Batch.of([Chunk([0], 0, [spare_block], Sampling())]))
    outcome = drawn if isinstance(drawn, Exception) else checked(batch, drawn, Faults())[0]
    if isinstance(outcome, Exception):
        raise Unsound(f"its steps keep failing, and so did a trial: {outcome!r}") from outcome


class InjectedOom:
    """Imitates a request for which there is no memory, however small its step is made."""

    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        # A slot and a position, which name a chunk on any rank, whatever its length.
        self._victim: tuple[int, int] | None = None

    def refuses(self, batch: Batch) -> bool:
        is_new = self._faults.take("oom")
        if not is_new and self._victim is None:
            return False
        lengths = dict.fromkeys(zip(batch.slots, batch.positions, strict=True), 1)
        lengths |= {(chunk.slot, chunk.start): len(chunk.tokens) for chunk in batch.prompts}
        if is_new:
            self._victim = max(reversed(lengths), key=lengths.__getitem__)
        if self._victim not in lengths:
            return False
        if batch.rows == 1:
            self._victim = None  # no smaller step is left to try
        return True
