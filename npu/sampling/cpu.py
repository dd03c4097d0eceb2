"""The CPU's sampler. A random draw depends on the logits, the seed and the position alone."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.random import SFC64  # by name, or numpy would put this import off until after the fork
from numpy.typing import NDArray
from torch import Tensor

from npu.batch import LogitsConstraints, SampledToken, Sampling
from npu.runner.progress import Pace
from npu.sampling.sampler import SampleRequest

Logits = NDArray[np.float32]

# However extreme a penalty, it leaves a logit finite, so that only a mask or a ban rules one out.
_LARGEST = 1e30
_MIN_TEMPERATURE = 1e-30  # keeps 1 / temperature within float32


class CpuSampler:
    """`greedy` gives each row's likeliest token and its log-probability."""

    def __init__(self, greedy: Callable[[Tensor], list[tuple[int, float]]], pace: Pace) -> None:
        self._greedy, self._pace = greedy, pace

    def draw(self, logits: Tensor, requests: Sequence[SampleRequest]) -> list[SampledToken]:
        rows = zip(self._rows(logits, "sampling"), requests, strict=True)
        return [_draw(*row, request) for row, request in rows]

    def score(self, logits: Tensor, targets: Sequence[int], top: int) -> list[SampledToken]:
        rows = zip(self._rows(logits, "scoring"), targets, strict=True)
        return [_rate(*row, target, top) for row, target in rows]

    def collect(self, results: Sequence[list[SampledToken]]) -> list[SampledToken]:
        return [token for tokens in results for token in tokens]

    def _rows(self, logits: Tensor, label: str) -> Iterator[tuple[Logits, SampledToken]]:
        for row, best in zip(logits.numpy(), self._greedy(logits), strict=True):
            self._pace.mark(label)
            yield row, SampledToken(*best)


def _draw(logits: Logits, best: SampledToken, request: SampleRequest) -> SampledToken:
    """`best` is the likeliest token."""
    if math.isnan(best.logprob):
        return best
    sampling, rules, mask, position = request
    token, scores = best.token, logits
    if rules is not None:
        scores = adjust(logits, sampling, rules, mask)
    if sampling.temperature > 0 and sampling.top_p > 0:
        token = sample(scores, sampling, position)
    elif rules is not None:
        token = int(scores.argmax())
    return _rate(logits, best, token, sampling.top_logprobs)


def _rate(logits: Logits, best: SampledToken, token: int, top: int) -> SampledToken:
    """The model's own log-probabilities of `token`, and of the `top` likeliest tokens."""
    if math.isnan(best.logprob) or (token == best.token and not top):
        return best
    shift = best.logprob - float(logits[best.token])
    likeliest = tuple((each, float(logits[each]) + shift) for each in _likeliest(logits, top))
    return SampledToken(token, float(logits[token]) + shift, likeliest)


def adjust(
    logits: Logits, sampling: Sampling, rules: LogitsConstraints, mask: bytes | None
) -> Logits:
    """A copy with the bias and then the penalties, as in vLLM. Its maximum is finite."""
    scores: Logits = logits.clip(-_LARGEST, _LARGEST)
    with np.errstate(over="ignore"):
        if bias := sampling.logit_bias:
            tokens = _ids(list(bias))
            _assign(scores, tokens, scores[tokens].astype(np.float64) + list(bias.values()))
        if (penalty := sampling.repetition_penalty) != 1:
            tokens = _ids(rules.tokens)
            seen = scores[tokens].astype(np.float64)
            _assign(scores, tokens, np.where(seen > 0, seen / penalty, seen * penalty))
        if rules.generated and (sampling.frequency_penalty or sampling.presence_penalty):
            tokens, counts = np.unique(_ids(rules.tokens[-rules.generated :]), return_counts=True)
            costs = counts * sampling.frequency_penalty + sampling.presence_penalty
            _assign(scores, tokens, scores[tokens].astype(np.float64) - costs)
    if mask is not None:
        allowed = np.unpackbits(np.frombuffer(mask, np.uint8), count=len(scores), bitorder="little")
        np.putmask(scores, allowed == 0, -np.inf)
    if rules.banned:
        tokens = _ids(rules.banned)
        before = scores[tokens]
        scores[tokens] = -np.inf
        if scores.max() == -np.inf:
            scores[tokens] = before
    return scores


def _likeliest(logits: Logits, count: int) -> list[int]:
    """Of equals the lowest id comes first, as in a greedy draw."""
    if not (count := min(count, len(logits))):
        return []
    tokens = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    return [int(token) for token in tokens[np.argsort(-logits[tokens], kind="stable")[:count]]]


def _ids(tokens: Sequence[int]) -> NDArray[np.intp]:
    return np.fromiter(tokens, np.intp, len(tokens))


def _assign(scores: Logits, tokens: NDArray[np.intp], values: NDArray[np.float64]) -> None:
    scores[tokens] = values.clip(-_LARGEST, _LARGEST)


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
