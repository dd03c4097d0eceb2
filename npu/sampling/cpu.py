"""The CPU's sampler. A random draw depends on the logits, the seed and the position alone."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch

# imported by name, or numpy would delay this import until after the fork
from numpy.random import SFC64
from numpy.typing import NDArray
from torch import Tensor

from npu.batch import SampledToken, Sampling, SlotState
from npu.runner.progress import Pace
from npu.sampling.sampler import Draws

Logits = NDArray[np.float32]

# However extreme a penalty, it leaves a logit finite, so that only a mask or a ban rules one out.
_LARGEST = 1e30
_MIN_TEMPERATURE = 1e-30  # keeps 1 / temperature within float32


class Slot:
    """What one sequence's draws depend on. Its size grows with the distinct tokens alone."""

    def __init__(self, state: SlotState) -> None:
        self.sampling, self.last = state.sampling, state.tokens[-1] if state.tokens else 0
        self._banned, self._banned_until = state.banned, state.banned_until
        self._has_penalties = self.sampling.has_penalties
        self.adjusts = self._has_penalties or bool(self.sampling.logit_bias)
        tokens = state.tokens if self._has_penalties else ()
        output = Counter(tokens[len(tokens) - state.generated :])
        # The distinct tokens so far, each one's place among them, and how often it is output.
        self._places = {token: place for place, token in enumerate(set(tokens))}
        self.seen = _ids(list(self._places))
        self.counts = _ids([output[token] for token in self._places])

    def banned_at(self, position: int) -> Sequence[int]:
        return self._banned if position < self._banned_until else ()

    def append(self, token: int) -> None:
        self.last = token
        if self._has_penalties:
            if (place := self._places.setdefault(token, len(self.seen))) == len(self.seen):
                self.seen, self.counts = np.append(self.seen, token), np.append(self.counts, 0)
            self.counts[place] += 1


class CpuSampler:
    """`greedy` gives each row's likeliest token and its log-probability."""

    def __init__(self, greedy: Callable[[Tensor], list[tuple[int, float]]], pace: Pace) -> None:
        self._greedy, self._pace = greedy, pace
        self._slots: dict[int, Slot] = {}

    def capture(self, rows: int) -> bool:
        return True  # it launches nothing

    def assign(self, states: Sequence[SlotState]) -> None:
        self._slots |= {state.slot: Slot(state) for state in states}

    def last_tokens(self, slots: Sequence[int]) -> Tensor:
        return torch.from_numpy(np.array([self._slots[slot].last for slot in slots], np.int32))

    def draw(self, logits: Tensor, draws: Draws) -> list[SampledToken]:
        tokens, drawn = [], None
        for row, (own, token) in enumerate(self._rows(logits, "sampling")):
            slot, mask = self._slots[draws.slots[row]], draws.masks.get(row)
            is_late = mask is None and row in draws.masks
            counts, drawn = draws.guesses.get(row, drawn) == drawn, None
            if counts and not is_late and not math.isnan(token.logprob):
                token = _draw(own, token, slot, mask, draws.positions[row])
                slot.append(drawn := token.token)
            tokens.append(token)
        return tokens

    def accept(self, tokens: Mapping[int, Sequence[int]]) -> None:
        pass  # `draw` has stopped at each slot's first wrong guess

    def score(self, logits: Tensor, targets: Sequence[int], top: int) -> list[SampledToken]:
        rows = zip(self._rows(logits, "scoring"), targets, strict=True)
        return [_rate(*row, target, top) for row, target in rows]

    def fetch(self, results: Sequence[list[SampledToken]]) -> Callable[[], list[SampledToken]]:
        return lambda: [token for tokens in results for token in tokens]

    def _rows(self, logits: Tensor, label: str) -> Iterator[tuple[Logits, SampledToken]]:
        for row, best in zip(logits.numpy(), self._greedy(logits), strict=True):
            self._pace.mark(label)
            yield row, SampledToken(*best)


def _draw(
    logits: Logits, best: SampledToken, slot: Slot, mask: bytes | None, position: int
) -> SampledToken:
    """`best` is the likeliest token."""
    token, scores, banned = best.token, logits, slot.banned_at(position)
    if slot.adjusts or banned or mask is not None:
        scores = adjust(logits, slot, mask, banned)
    if slot.sampling.is_random:
        token = sample(scores, slot.sampling, position)
    elif scores is not logits:
        token = int(scores.argmax())
    return _rate(logits, best, token, slot.sampling.top_logprobs)


def _rate(logits: Logits, best: SampledToken, token: int, top: int) -> SampledToken:
    """The model's own log-probabilities of `token`, and of the `top` likeliest tokens."""
    if math.isnan(best.logprob) or (token == best.token and not top):
        return best
    shift = best.logprob - float(logits[best.token])
    likeliest = tuple((each, float(logits[each]) + shift) for each in _likeliest(logits, top))
    return SampledToken(token, float(logits[token]) + shift, likeliest)


def adjust(logits: Logits, slot: Slot, mask: bytes | None, banned: Sequence[int]) -> Logits:
    """A copy with the bias and then the penalties, as in vLLM. Its maximum is finite."""
    sampling = slot.sampling
    scores: Logits = logits.clip(-_LARGEST, _LARGEST)
    with np.errstate(over="ignore"):
        if bias := sampling.logit_bias:
            tokens = _ids(list(bias))
            _assign(scores, tokens, scores[tokens].astype(np.float64) + list(bias.values()))
        if (penalty := sampling.repetition_penalty) != 1:
            tokens = slot.seen
            seen = scores[tokens].astype(np.float64)
            _assign(scores, tokens, np.where(seen > 0, seen / penalty, seen * penalty))
        if sampling.frequency_penalty or sampling.presence_penalty:
            tokens, counts = slot.seen[slot.counts > 0], slot.counts[slot.counts > 0]
            costs = counts * sampling.frequency_penalty + sampling.presence_penalty
            _assign(scores, tokens, scores[tokens].astype(np.float64) - costs)
    if mask is not None:
        allowed = np.unpackbits(np.frombuffer(mask, np.uint8), count=len(scores), bitorder="little")
        np.putmask(scores, allowed == 0, -np.inf)
    if banned:
        tokens = _ids(banned)
        before = scores[tokens]
        scores[tokens] = -np.inf
        if scores.max() == -np.inf:
            scores[tokens] = before
    return scores


def _likeliest(logits: Logits, count: int) -> list[int]:
    """The likeliest tokens. Among equals the lowest id comes first, as in greedy sampling."""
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
    """The race's winner. Noise is never below its uniform draw, so few tokens need a log."""
    bounds = weights / uniform
    lead = bounds.argmax()
    close = np.flatnonzero(bounds >= 0.999 * weights[lead] / -np.log1p(-uniform[lead]))
    return int(close[(weights[close] / -np.log1p(-uniform[close])).argmax()])


def _kth_largest(logits: NDArray[np.float32], k: int) -> float:
    # A partition is slow over the many equal values that a mask leaves.
    finite = logits[logits > -np.inf]
    return float(np.partition(finite, -k)[-k]) if k < len(finite) else -np.inf


def _uniform(seed: int, position: int, size: int) -> NDArray[np.float32]:
    """Values between 0 and 1, built on raw bits, which numpy keeps stable across versions."""
    bits = SFC64(position << 64 | seed).random_raw((size + 1) // 2).view(np.uint32)
    # The winners are the smallest values, so the draw is kept precise near zero.
    uniform = bits[:size].astype(np.float32)
    uniform += np.float32(0.5)
    uniform *= np.float32(0.9999999 * 2**-32)
    return uniform
