"""Random draws that depend on the logits, the seed and the position alone."""

import numpy as np
from numpy.random import SFC64  # by name, or numpy would put this import off until after the fork
from numpy.typing import NDArray

from npu.batch import Sampling

_MIN_TEMPERATURE = 1e-30  # keeps 1 / temperature within float32


def sample(logits: NDArray[np.float32], sampling: Sampling, position: int) -> int:
    """Draws from logits whose maximum is finite, at a temperature above zero.

    The tokens run a race: each divides its weight by its own exponential noise, and the largest
    quotient wins. Unlike a walk along the cumulative sum, this keeps its winner when rounding
    moves the logits a little, as it does between a batch and a lone request.
    """
    with np.errstate(over="ignore", under="ignore"):
        weights = logits - logits.max()
        weights *= np.float32(1 / max(sampling.temperature, _MIN_TEMPERATURE))
        np.exp(weights, out=weights)
        # As in vLLM, top_p then measures what these two leave. Equals of the k-th token stay.
        if sampling.min_p > 0:
            weights *= weights >= min(sampling.min_p, 1)
        if 0 < sampling.top_k < len(logits):
            weights *= logits >= _kth_largest(logits, sampling.top_k)
        uniform = _uniform(sampling.seed, position, len(logits))
        token = _race(weights, uniform)
        if sampling.top_p >= 1:
            return token

        # A winner inside the nucleus would also have won a race of the nucleus alone. One outside
        # it rules out itself and all that are no likelier, so a few rounds replace a sort.
        nucleus = sampling.top_p * float(weights.sum())
        while True:
            likelier = np.flatnonzero(weights > weights[token])
            mass = float(weights[likelier].sum())
            if mass == 0 or mass < nucleus:
                return token
            token = int(likelier[_race(weights[likelier], uniform[likelier])])


def _race(weights: NDArray[np.float32], uniform: NDArray[np.float32]) -> int:
    """The noise is never below its uniform draw, so only a few tokens need its logarithm."""
    bounds = weights / uniform
    lead = bounds.argmax()
    close = np.flatnonzero(bounds >= 0.999 * weights[lead] / -np.log1p(-uniform[lead]))
    return int(close[(weights[close] / -np.log1p(-uniform[close])).argmax()])


def _kth_largest(logits: NDArray[np.float32], k: int) -> float:
    # A partition is slow over the many equal values that a mask leaves.
    finite = logits[logits > -np.inf]
    return float(np.partition(finite, -k)[-k]) if k < len(finite) else -np.inf


def _uniform(seed: int, position: int, size: int) -> NDArray[np.float32]:
    """Between 0 and 1. Built on raw bits, which numpy keeps stable across its versions."""
    bits = SFC64(position << 64 | seed).random_raw((size + 1) // 2).view(np.uint32)
    # The winners are the smallest values, so the draw is kept precise near zero.
    uniform = bits[:size].astype(np.float32)
    uniform += np.float32(0.5)
    uniform *= np.float32(0.9999999 * 2**-32)
    return uniform
