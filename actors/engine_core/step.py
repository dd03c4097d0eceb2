"""One model step, on the worker thread, and the smaller steps to try if it fails."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from actors.failure_streak import Unsound
from npu.batch import Chunk, SampledToken, Sampling
from npu.config.spec import ModelError
from supervisor.runtime.fault_injection import Faults

T = TypeVar("T")

Model = Callable[[Sequence[Chunk]], list[SampledToken | None]]
# A chunk's token, the error that ends its request, or nothing: its prompt goes on, or its mask
# was not ready.
Outcome = SampledToken | Exception | None


def run_step(model: Model, chunks: list[Chunk], faults: Faults) -> list[Outcome] | Exception:
    """An outcome for each chunk, or the error of the step as a whole."""
    try:
        draws = model(chunks)
    except ModelError:
        raise  # the weights have changed, so no later step could succeed
    except Exception as error:
        return error
    drawn = iter(draws)
    outcomes = [next(drawn) if chunk.sampling is not None else None for chunk in chunks]
    if any(draws) and faults.take("nan"):
        outcomes = [draw and SampledToken(draw.token, math.nan) for draw in outcomes]
    return [_checked(chunk, draw) for chunk, draw in zip(chunks, outcomes, strict=True)]


def smaller_steps(batch: list[tuple[T, int]], error: Exception) -> list[list[tuple[T, int]]]:
    """What to run, in order, in place of a failed step. If nothing, its one request has failed.

    A failed step has changed no sequence, and its parts write the same KV again.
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


def is_refused_allocation(error: Exception) -> bool:
    # On the CPU, torch raises a plain RuntimeError.
    return isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)


def require_sound(model: Model, spare_block: int) -> None:
    """Raises Unsound unless a step of one plain token succeeds."""
    result = run_step(model, [Chunk([0], 0, [spare_block], Sampling())], Faults())
    outcome = result if isinstance(result, Exception) else result[0]
    if isinstance(outcome, Exception):
        raise Unsound(f"its steps keep failing, and so did a trial: {outcome!r}") from outcome


class InjectedOom:
    """Imitates a request for which there is no memory, however small its step is made."""

    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self._victim: tuple[int, int] | None = None

    def refuses(self, chunks: Sequence[Chunk]) -> bool:
        if self._faults.take("oom"):
            self._victim = _place(max(reversed(chunks), key=lambda chunk: len(chunk.tokens)))
        if self._victim is None or self._victim not in map(_place, chunks):
            return False
        if len(chunks) == len(chunks[0].tokens) == 1:
            self._victim = None  # no smaller step is left to try
        return True


def _place(chunk: Chunk) -> tuple[int, int]:
    """Names a chunk on any rank, whatever its length. No two sequences share a last block."""
    return chunk.blocks[-1], chunk.start


def _checked(chunk: Chunk, draw: SampledToken | None) -> Outcome:
    scores = chunk.scoring.scores if chunk.scoring is not None else ()
    if any(each is not None and math.isnan(each.logprob) for each in (*scores, draw)):
        return FloatingPointError("the logits were NaN")
    return draw
