"""An accelerator's sampler. It launches as many operators for a batch as for one row.

Logits, last tokens and penalty counts stay on the device. A step's results cross in one copy.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from npu.batch import SampledToken, SlotState
from npu.runner.progress import Pace
from npu.sampling.race import race
from npu.sampling.sampler import Draws

# Keeps every product and quotient of logits, penalties and temperatures from being NaN.
_LARGEST = 1e30
# In the penalty counts, each token of the output adds one, and a token of the prompt has this.
_IN_PROMPT = 0.5

# A slot's Sampling, in the form that the operators take.
_OPTIONS = np.dtype(
    [
        *((name, np.float32) for name in ("sharpness", "log_min_p", "top_p")),
        *((name, np.float32) for name in ("repetition", "frequency", "presence")),
        *((name, np.int32) for name in ("top_k", "top_logprobs", "banned_until")),
        *((name, np.bool_) for name in ("is_random", "has_penalties", "has_bias")),
        ("seed", np.uint64),
    ],
    align=True,
)
Options = NDArray[np.void]
# Some tokens, and a value for each.
Entries = tuple[NDArray[np.int64], NDArray[np.float32]]


class Device(Protocol):
    """What the sampler needs of an accelerator's back end."""

    device: torch.device

    @property
    def pace(self) -> Pace: ...
    def upload(self, tensor: Tensor) -> Tensor: ...
    def start_download(self, tensor: Tensor) -> Callable[[], Tensor]: ...
    def keep_likeliest(
        self, logits: Tensor, top_k: Tensor, top_p: Tensor, largest_k: int
    ) -> Tensor: ...


class Rated(NamedTuple):
    """Results on the device, in float32, which is exact for any token."""

    # A row has a token, its logprob, the likeliest tokens, and their logprobs.
    rows: Tensor
    # How many of the likeliest tokens each row is to list.
    tops: list[int]


class DeviceSampler:
    def __init__(self, backend: Device, slots: int, vocab: int) -> None:
        self._backend, self._vocab = backend, vocab
        self._options = np.zeros(slots, _OPTIONS)
        self._biases: dict[int, Entries] = {}
        self._bans: dict[int, Entries] = {}
        # One more slot takes the tokens that are drawn without their masks.
        self._spare_slot = slots
        self._last = torch.zeros(slots + 1, dtype=torch.int32, device=backend.device)
        # [slots + 1, vocab]. The warm-up allocates it, on rank 0 alone.
        self._counts: Tensor | None = None

    def assign(self, states: Sequence[SlotState]) -> None:
        for state in states:
            self._options[state.slot] = _options_of(state, self._vocab)
            self._biases[state.slot] = _entries(state.sampling.logit_bias)
            self._bans[state.slot] = _entries(dict.fromkeys(state.banned, 0.0))
            if state.sampling.has_penalties:
                self._count(state)
        slots = self._send([state.slot for state in states], np.int64)
        last = [state.tokens[-1] if state.tokens else 0 for state in states]
        self._last.index_copy_(0, slots, self._send(last, np.int32))

    def last_tokens(self, slots: Sequence[int]) -> Tensor:
        return self._last.index_select(0, self._send(slots, np.int64))

    def draw(self, logits: Tensor, draws: Draws) -> Rated:
        self._backend.pace.mark("sampling")
        slots, logits = np.array(draws.slots, np.int64), logits.float()
        options, positions = self._options.take(slots), np.array(draws.positions, np.uint64)
        masks = {row: mask for row, mask in draws.masks.items() if mask is not None}
        slots[[row for row in draws.masks if row not in masks]] = self._spare_slot
        on_device = self._send(slots, np.int64)
        scores = self._adjust(logits, draws.slots, on_device, options)
        scores = self._restrict(scores, draws.slots, masks, positions < options["banned_until"])
        # Over NaN a device may name any index, and one out of range would end the process.
        tokens = self._choose(scores, options, positions).clamp_(0, self._vocab - 1)
        self._last.index_copy_(0, on_device, tokens.int())
        if self._counts is not None and options["has_penalties"].any():
            places = tokens.add(on_device, alpha=self._vocab)
            self._counts.view(-1).index_add_(0, places, logits.new_ones(len(slots)))
        return _rate(logits, tokens, options["top_logprobs"].tolist())

    def score(self, logits: Tensor, targets: Sequence[int], top: int) -> Rated:
        return _rate(logits.float(), self._send(targets, np.int64), [top] * len(targets))

    def fetch(self, results: Sequence[Rated]) -> Callable[[], list[SampledToken]]:
        if not results:
            finished = self._backend.pace.checkpoint("results")

            def no_tokens() -> list[SampledToken]:
                finished()
                return []

            return no_tokens
        flat = [part.rows.flatten() for part in results]
        landed = self._backend.start_download(flat[0] if len(flat) == 1 else torch.cat(flat))
        parts = [(rows.shape, tops) for rows, tops in results]

        def tokens() -> list[SampledToken]:
            host, at = landed().numpy(), 0
            tokens: list[SampledToken] = []
            for shape, tops in parts:
                rows = host[at : (at := at + shape.numel())].reshape(shape)
                if any(tops):
                    tokens += map(_sampled_token, rows.tolist(), tops)
                else:
                    tokens += map(
                        SampledToken, rows[:, 0].astype(int).tolist(), rows[:, 1].tolist()
                    )
            return tokens

        return tokens

    def _count(self, state: SlotState) -> None:
        if self._counts is None:
            shape = (self._spare_slot + 1, self._vocab)
            self._counts = torch.zeros(shape, dtype=torch.float32, device=self._backend.device)
        tokens, counts = np.array(state.tokens, np.int64), np.zeros(self._vocab, np.float32)
        counts[tokens] = _IN_PROMPT
        np.add.at(counts, tokens[len(tokens) - state.generated :], 1)
        self._counts[state.slot].copy_(self._send(counts, np.float32))

    def _adjust(
        self, logits: Tensor, slots: Sequence[int], on_device: Tensor, options: Options
    ) -> Tensor:
        """A copy with the bias and then the penalties, as in vLLM. Each logit stays finite."""
        scores = logits.clamp(-_LARGEST, _LARGEST)
        if options["has_bias"].any():
            scores.view(-1).index_add_(0, *self._placed(self._biases, slots, options["has_bias"]))
        if self._counts is None or not options["has_penalties"].any():
            return scores
        counts = self._counts.index_select(0, on_device)
        if (options["repetition"] != 1).any():
            up, down = self._columns(1 / options["repetition"], options["repetition"])
            factors = torch.where(scores > 0, up, down).masked_fill_(counts == 0, 1)
            scores.mul_(factors).clamp_(-_LARGEST, _LARGEST)
        if options["frequency"].any() or options["presence"].any():
            frequency, presence = self._columns(options["frequency"], options["presence"])
            scores.sub_(counts.floor_() * frequency).sub_(counts.clamp_(max=1).mul_(presence))
        return scores

    def _restrict(
        self,
        scores: Tensor,
        slots: Sequence[int],
        masks: Mapping[int, bytes],
        has_bans: NDArray[np.bool_],
    ) -> Tensor:
        """Applies masks and bans. Each row's maximum stays finite."""
        if masks:
            rows = self._send(list(masks), np.int64)
            forbidden = self._forbidden(masks.values())
            masked = scores.index_select(0, rows).masked_fill_(forbidden, -torch.inf)
            scores.index_copy_(0, rows, masked)
        if has_bans.any():
            # On an NPU, index_fill brings each index to the host, and index_copy may work in place.
            index, values = self._placed(self._bans, slots, has_bans)
            banned = scores.clone()
            banned.view(-1).index_copy_(0, index, values.fill_(-torch.inf))
            scores = torch.where(banned.amax(dim=1, keepdim=True) > -torch.inf, banned, scores)
        return scores

    def _choose(self, scores: Tensor, options: Options, positions: NDArray[np.uint64]) -> Tensor:
        """Overwrites `scores`."""
        is_random = options["is_random"]
        if not is_random.any():
            return scores.argmax(dim=1)
        greedy = None if is_random.all() else scores.argmax(dim=1)
        weights = self._narrow(scores, options).exp_()
        drawn = race(weights, options["seed"], positions, self._backend.upload)
        if greedy is None:
            return drawn
        return torch.where(self._send(is_random, np.bool_), drawn, greedy)

    def _narrow(self, scores: Tensor, options: Options) -> Tensor:
        """Applies the temperature and the filters. Each row's maximum becomes zero."""
        names = ("sharpness", "log_min_p", "top_p")
        sharpness, least, top_p = self._columns(*(options[name] for name in names))
        scores.sub_(scores.amax(dim=1, keepdim=True)).mul_(sharpness)
        if (options["log_min_p"] > -math.inf).any():
            scores.masked_fill_(scores < least, -torch.inf)
        top_k = options["top_k"]
        largest_k = int(top_k.max(initial=0, where=top_k < self._vocab))
        if not largest_k and options["top_p"].min() == 1:
            return scores
        counts = self._send(top_k, np.int32)
        return self._backend.keep_likeliest(scores, counts, top_p.view(-1), largest_k)

    def _placed(
        self, by_slot: Mapping[int, Entries], slots: Sequence[int], rows: NDArray[np.bool_]
    ) -> tuple[Tensor, Tensor]:
        """The entries of some rows: their places among the flattened logits, and their values."""
        chosen = {row: by_slot[slots[row]] for row in np.flatnonzero(rows).tolist()}
        index = np.concatenate([tokens + row * self._vocab for row, (tokens, _) in chosen.items()])
        values = np.concatenate([values for _, values in chosen.values()])
        return self._send(index, np.int64), self._send(values, np.float32)

    def _forbidden(self, masks: Iterable[bytes]) -> Tensor:
        """The masks cross as bits, in int32 words: Ascend would unpack bytes on its slow AI CPU."""
        words = -(-self._vocab // 32)
        bits = bytearray((1 << np.arange(32, dtype=np.uint32)).tobytes())
        rows = (mask[: 4 * words].ljust(4 * words, b"\0") for mask in masks)
        packed = self._backend.upload(torch.frombuffer(bits + b"".join(rows), dtype=torch.int32))
        return (packed[32:].view(-1, words, 1) & packed[:32]).flatten(1)[:, : self._vocab] == 0

    def _columns(self, *values: NDArray[Any]) -> tuple[Tensor, ...]:
        """Each as float32 [rows, 1] on the device, from one copy."""
        return self._send(np.array(values)[:, :, None], np.float32).unbind()

    def _send(self, values: Sequence[int] | NDArray[Any], dtype: type[np.generic]) -> Tensor:
        return self._backend.upload(torch.from_numpy(np.array(values, dtype)))


def _options_of(state: SlotState, vocab: int) -> tuple[float, ...]:
    """In the order of _OPTIONS. A greedy row has no filter, so it makes no batch pay for one."""
    sampling, is_random = state.sampling, state.sampling.is_random
    return (
        1 / _positive(sampling.temperature),
        math.log(min(sampling.min_p, 1)) if is_random and sampling.min_p > 0 else -math.inf,
        min(_positive(sampling.top_p), 1) if is_random else 1,
        _positive(sampling.repetition_penalty),
        sampling.frequency_penalty,
        sampling.presence_penalty,
        sampling.top_k if is_random and 0 < sampling.top_k < vocab else vocab,
        sampling.top_logprobs,
        min(state.banned_until, 2**31 - 1) if state.banned else 0,
        is_random,
        sampling.has_penalties,
        bool(sampling.logit_bias),
        sampling.seed,
    )


def _positive(value: float) -> float:
    return min(max(value, 1 / _LARGEST), _LARGEST)


def _entries(values: Mapping[int, float]) -> Entries:
    bounded = np.fromiter(values.values(), float).clip(-_LARGEST, _LARGEST)
    return np.fromiter(values, np.int64), bounded.astype(np.float32)


def _rate(logits: Tensor, tokens: Tensor, tops: list[int]) -> Rated:
    logprobs, tokens = functional.log_softmax(logits, dim=1), tokens[:, None]
    # NaN if any logit is not finite.
    own = logprobs.gather(1, tokens) + logprobs.amin(dim=1, keepdim=True) * 0
    columns = [tokens.float(), own]
    if top := min(max(tops), logits.shape[1]):
        likeliest = logprobs.topk(top, dim=1)
        columns += [likeliest.indices.float(), likeliest.values]
    return Rated(torch.cat(columns, dim=1), tops)


def _sampled_token(row: list[float], top: int) -> SampledToken:
    token, logprob, *rest = row
    if not top or math.isnan(logprob):
        return SampledToken(int(token), logprob)
    # Of equals the lowest id comes first, as in a greedy draw, whichever the device listed.
    count = len(rest) // 2
    listed = dict(zip(map(int, rest[:count]), rest[count:], strict=True)) | {int(token): logprob}
    ordered = sorted(listed.items(), key=lambda entry: (-entry[1], entry[0]))
    return SampledToken(int(token), logprob, tuple(ordered[:top]))
