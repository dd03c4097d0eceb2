"""What a request does to the model's logits before a draw, and what it is told about them."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from npu.batch import LogitsConstraints, SampledToken, Sampling
from npu.sampling.cpu import sample

Logits = NDArray[np.float32]

# However extreme a penalty, it leaves a logit finite, so that only a mask or a ban rules one out.
_LARGEST = 1e30


def draw(
    logits: Logits,
    best: SampledToken,
    sampling: Sampling,
    rules: LogitsConstraints | None,
    position: int,
) -> SampledToken | None:
    """The token at `position`, or None if its mask is not ready. `best` is the likeliest one."""
    if math.isnan(best.logprob):
        return best
    token, scores = best.token, logits
    if rules is not None:
        mask = None
        if rules.mask is not None and (mask := rules.mask()) is None:
            return None
        scores = adjust(logits, sampling, rules, mask)
    if sampling.temperature > 0 and sampling.top_p > 0:
        token = sample(scores, sampling, position)
    elif rules is not None:
        token = int(scores.argmax())
    return rate(logits, best, token, sampling.top_logprobs)


def rate(logits: Logits, best: SampledToken, token: int, top: int) -> SampledToken:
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
