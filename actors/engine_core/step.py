"""One model step, on the worker thread, with an outcome for each request in it."""

import logging
import math
from collections.abc import Callable, Sequence

from actors.failure_streak import Unsound
from npu.batch import Chunk, SampledToken, Sampling
from supervisor.runtime.fault_injection import Faults

log = logging.getLogger(__name__)

Model = Callable[[Sequence[Chunk]], list[SampledToken | None]]
# A chunk's token, the error that ends its request, or nothing: its prompt goes on, or its mask
# was not ready.
Outcome = SampledToken | Exception | None


def run_step(model: Model, chunks: list[Chunk], faults: Faults) -> list[Outcome]:
    try:
        if faults.take("oom"):
            raise MemoryError("out of memory (injected)")
        draws = model(chunks)
    except MemoryError as error:
        return [_bare(error)] * len(chunks)
    except Exception as error:
        if len(chunks) == 1:
            log.exception("a step failed, and its request with it")
            return [_bare(error)]
        # A step can be repeated, and doing so singly spares the guilty one's batch-mates.
        log.warning("a step of %d requests failed (%r); running each alone", len(chunks), error)
        return [run_step(model, [chunk], faults)[0] for chunk in chunks]
    drawn = iter(draws)
    outcomes = [next(drawn) if chunk.sampling is not None else None for chunk in chunks]
    if any(draws) and faults.take("nan"):
        outcomes = [draw and SampledToken(draw.token, math.nan) for draw in outcomes]
    return [_checked(chunk, draw) for chunk, draw in zip(chunks, outcomes, strict=True)]


def require_sound(model: Model, spare_block: int) -> None:
    """Raises Unsound unless a step of one plain token succeeds."""
    [outcome] = run_step(model, [Chunk([0], 0, [spare_block], Sampling())], Faults())
    if isinstance(outcome, Exception):
        raise Unsound(f"its steps keep failing, and so did a trial: {outcome!r}") from outcome


def _bare(error: Exception) -> Exception:
    """Without its frames, which would keep the step's activations until a garbage collection."""
    error.__traceback__ = error.__cause__ = error.__context__ = None
    return error


def _checked(chunk: Chunk, draw: SampledToken | None) -> Outcome:
    scores = chunk.scoring.scores if chunk.scoring is not None else ()
    if any(each is not None and math.isnan(each.logprob) for each in (*scores, draw)):
        return FloatingPointError("the logits were NaN")
    return draw
