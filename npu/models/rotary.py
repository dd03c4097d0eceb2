"""The language model's rotary embedding: its frequencies, their scalings, and M-RoPE."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from npu.config.text_spec import Llama3Scaling, TextSpec, Yarn

# The table is filled so many positions at a time, so that no step waits for all of it.
_PAGE = 256


class Rotary:
    def __init__(self, text: TextSpec) -> None:
        self._frequencies = frequencies(text.rope_theta, text.rotary_dim)
        self._gain = 1.0
        match scaling := text.rope_scaling:
            case Llama3Scaling():
                self._slow_down(scaling.factor, _kept_by_llama3(self._frequencies, scaling))
            case Yarn():
                self._slow_down(scaling.factor, _kept_by_yarn(text, scaling))
                self._gain = scaling.attention_factor or 1 + 0.1 * math.log(scaling.factor)
        # Under M-RoPE: which of time, row and column rotates each pair.
        self._axes = (
            _axes(text.mrope_section, text.mrope_interleaved) if text.mrope_section else None
        )
        # A row for each position, which is far cheaper to look up than to compute. A page takes
        # memory only once it is filled.
        self._is_filled = np.zeros(-(-text.max_positions // _PAGE), np.bool_)
        self._table = np.empty((len(self._is_filled) * _PAGE, text.rotary_dim), np.float32)

    def __call__(self, places: Tensor) -> Tensor:
        """A row of `places` is a position, or under M-RoPE perhaps a time, a row and a column.

        A result's row is cosines, then sines.
        """
        if self._axes is not None and places.shape[1] > 1:
            return self._compute(torch.from_numpy(places.numpy().take(self._axes, axis=1)))
        positions = places.numpy()[:, 0]
        if positions.max() >= len(self._table):  # a video's time may run ahead of its tokens
            return self._compute(places)
        if not (is_filled := self._is_filled.take(pages := positions // _PAGE)).all():
            for page in set(pages[~is_filled].tolist()):
                first, end = page * _PAGE, (page + 1) * _PAGE
                self._table[first:end] = self._compute(torch.arange(first, end)[:, None]).numpy()
                self._is_filled[page] = True
        return torch.from_numpy(self._table.take(positions, axis=0))

    def _compute(self, turns: Tensor) -> Tensor:
        angles = turns * self._frequencies
        table = torch.cat([angles.cos(), angles.sin()], dim=1)
        return table if self._gain == 1 else table.mul_(self._gain)

    def _slow_down(self, factor: float, kept: Tensor) -> None:
        """A frequency stays where `kept` is 1, is divided where it is 0, and is blended between."""
        self._frequencies = (1 - kept) * self._frequencies / factor + kept * self._frequencies


def frequencies(theta: float, width: int) -> Tensor:
    """Radians per position for each pair of `width` features, rounded as transformers does."""
    result: Tensor = 1.0 / theta ** (torch.arange(0, width, 2).float() / width)
    return result


def _axes(section: tuple[int, int, int], is_interleaved: bool) -> NDArray[np.int64]:
    """Interleaved, the pairs take turns, until the row's and the column's sections are used up."""
    if not is_interleaved:
        return np.repeat(range(3), section)
    turn, axes = np.divmod(np.arange(sum(section)), 3)
    return np.where(turn < np.take(section, axes), axes, 0)


def _kept_by_llama3(frequencies: Tensor, scaling: Llama3Scaling) -> Tensor:
    """How much of each frequency is kept, by the turns its pair makes in the trained context."""
    turns: Tensor = scaling.trained_positions / (2 * math.pi / frequencies)
    low, high = scaling.low_freq_factor, scaling.high_freq_factor
    return ((turns - low) / (high - low)).clamp(0, 1)


def _kept_by_yarn(text: TextSpec, scaling: Yarn) -> Tensor:
    """As `_kept_by_llama3`, but the blend is linear in the pair's index."""

    def pair_making(turns: float) -> float:
        wavelength = scaling.trained_positions / (turns * 2 * math.pi)
        return text.rotary_dim * math.log(wavelength) / (2 * math.log(text.rope_theta))

    first = max(math.floor(pair_making(scaling.beta_fast)), 0)
    last = min(math.ceil(pair_making(scaling.beta_slow)), text.rotary_dim - 1)
    ramp = (torch.arange(text.rotary_dim // 2).float() - first) / (last - first or 0.001)
    return 1 - ramp.clamp(0, 1)
