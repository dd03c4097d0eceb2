"""Sampling options in the form that a device's operators take, for each slot and for a batch."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from npu.batch import SlotState

# Keeps every product and quotient of logits, penalties and temperatures from being NaN.
LARGEST = 1e30

_FLOATS = ("sharpness", "log_min_p", "top_p", "reward", "repetition", "frequency", "presence")
_OPTIONS = np.dtype(
    [
        *((name, np.float32) for name in _FLOATS),
        *((name, np.int32) for name in ("top_k", "top_logprobs", "banned_until")),
        *((name, np.bool_) for name in ("is_random", "has_penalties", "has_bias")),
        ("seed", np.uint64),
    ],
    align=True,
)
# Some tokens, and a value for each.
_Entries = tuple[NDArray[np.int64], NDArray[np.float32]]


class SlotOptions:
    def __init__(self, slots: int, vocab: int, upload: Callable[[Tensor], Tensor]) -> None:
        self.vocab, self._upload = vocab, upload
        self.table = np.zeros(slots, _OPTIONS)
        self.biases: dict[int, _Entries] = {}
        self.bans: dict[int, _Entries] = {}
        self._latest: BatchOptions | None = None

    def assign(self, state: SlotState) -> None:
        self.table[state.slot] = _options_of(state, self.vocab)
        self.biases[state.slot] = _entries(state.sampling.logit_bias)
        self.bans[state.slot] = _entries(dict.fromkeys(state.banned, 0.0))
        self._latest = None

    def of(self, slots: Sequence[int]) -> "BatchOptions":
        """The options of `slots`.

        Most steps repeat the last step's slots, and then send nothing.
        """
        if self._latest is None or self._latest.slots != slots:
            self._latest = BatchOptions(self, slots)
        return self._latest

    def send(self, values: Sequence[int] | NDArray[np.generic], dtype: type[np.generic]) -> Tensor:
        return self._upload(torch.from_numpy(np.array(values, dtype)))


class BatchOptions:
    """The options of some slots, a row for each. Tensors are on the device, and are only read."""

    def __init__(self, options: SlotOptions, slots: Sequence[int]) -> None:
        self._options, self.slots = options, slots
        rows, send = options.table.take(slots), options.send
        self.index, top_k = send(np.array([slots, rows["top_k"]]), np.int64).unbind()
        # Each is [rows, 1]. `reward` is the inverse of `repetition`.
        floats = send(np.array([rows[name] for name in _FLOATS])[:, :, None], np.float32).unbind()
        self.sharpness, self.log_min_p, top_p, self.reward, self.repetition = floats[:5]
        self.frequency, self.presence = floats[5:]

        self.seeds, self.tops = rows["seed"], rows["top_logprobs"].tolist()
        self.has_penalties = bool(rows["has_penalties"].any())
        self.has_repetition = bool((rows["repetition"] != 1).any())
        self.counts_output = bool(rows["frequency"].any() or rows["presence"].any())
        self.has_min_p = bool((rows["log_min_p"] > -math.inf).any())
        self.bias = self._placed(options.biases, rows["has_bias"])
        self._banned_until = rows["banned_until"]
        self._has_bans = bool(self._banned_until.any())

        # The arguments of `keep_likeliest`, if any row has a top_k or a top_p.
        self.filters: tuple[Tensor, Tensor, int] | None = None
        largest_k = int(rows["top_k"].max(initial=0, where=rows["top_k"] < options.vocab))
        if largest_k or rows["top_p"].min() < 1:
            self.filters = top_k.int(), top_p.view(-1), largest_k

        self.any_random = bool(rows["is_random"].any())
        # Set if the batch has both random rows and greedy ones.
        self.is_random: Tensor | None = None
        if self.any_random and not rows["is_random"].all():
            self.is_random = send(rows["is_random"], np.bool_)

    def bans(self, positions: NDArray[np.uint64]) -> tuple[Tensor, Tensor] | None:
        if not self._has_bans:
            return None
        return self._placed(self._options.bans, positions < self._banned_until)

    def _placed(
        self, by_slot: Mapping[int, _Entries], rows: NDArray[np.bool_]
    ) -> tuple[Tensor, Tensor] | None:
        """The entries of some rows: their places among the flattened logits, and their values."""
        if not (chosen := {row: by_slot[self.slots[row]] for row in np.flatnonzero(rows).tolist()}):
            return None
        vocab, send = self._options.vocab, self._options.send
        index = np.concatenate([tokens + row * vocab for row, (tokens, _) in chosen.items()])
        values = np.concatenate([values for _, values in chosen.values()])
        return send(index, np.int64), send(values, np.float32)


def _options_of(state: SlotState, vocab: int) -> tuple[float, ...]:
    """A row in the order of _OPTIONS. A greedy row has no filter, so no batch pays for one."""
    sampling, is_random = state.sampling, state.sampling.is_random
    return (
        1 / _positive(sampling.temperature),
        math.log(min(sampling.min_p, 1)) if is_random and sampling.min_p > 0 else -math.inf,
        min(_positive(sampling.top_p), 1) if is_random else 1,
        1 / _positive(sampling.repetition_penalty),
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
    return min(max(value, 1 / LARGEST), LARGEST)


def _entries(values: Mapping[int, float]) -> _Entries:
    bounded = np.fromiter(values.values(), float).clip(-LARGEST, LARGEST)
    return np.fromiter(values, np.int64), bounded.astype(np.float32)
