"""Random draws for a whole batch, with a number of launches that does not depend on its size.

In a race each entrant divides its weight by its own exponential noise, and the largest quotient
wins. Unlike a walk along the cumulative sum, a race keeps its winner when rounding moves the logits
a little, as it does between a batch and a lone request.

One race of all tokens would need noise for the whole vocabulary. So the vocabulary is a cube, and
three races choose a plane, a line in it, and a token in that. The distribution is the same, and a
row of 152,064 tokens needs 162 random numbers, which the host hashes from its seed and position.
"""

from collections.abc import Callable
from math import cbrt, ceil

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

_ROUNDS = 3
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MIXING = [
    (np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)),
    (np.uint64(27), np.uint64(0x94D049BB133111EB)),
]
_LAST_SHIFT = np.uint64(31)


def race(
    weights: Tensor,
    numbers: Tensor,
    seeds: NDArray[np.uint64],
    positions: NDArray[np.uint64],
    upload: Callable[[Tensor], Tensor],
) -> Tensor:
    """An index into each row of `weights`, in proportion to them. Some weight is above zero.

    `numbers` counts the rows from zero, as int64 on the device.
    """
    rows, vocab = weights.shape
    side = ceil(cbrt(vocab))
    tokens = functional.pad(weights, (0, side**_ROUNDS - vocab)).view(-1, side)
    lines = tokens.sum(dim=1).view(-1, side)
    planes = lines.sum(dim=1).view(-1, side)
    uniform = _uniform(seeds, positions, _ROUNDS * side).reshape(rows, _ROUNDS, side)
    # The noise is negated here, so the least quotient wins. No device may round it to zero.
    noise = upload(torch.from_numpy(np.negative(uniform, out=uniform))).log1p_().clamp_(max=-1e-30)
    index = numbers
    for level, own in zip((planes, lines, tokens), noise.unbind(1), strict=True):
        entrants = level if level is planes else level.index_select(0, index)
        # Over NaN a device may name any index, and one out of range would end the process.
        winner = entrants.div_(own).argmin(dim=1).clamp_(0, side - 1)
        index = winner.add_(index, alpha=side)
    return index.sub_(numbers, alpha=side**_ROUNDS)


def _uniform(
    seeds: NDArray[np.uint64], positions: NDArray[np.uint64], count: int
) -> NDArray[np.float32]:
    """[rows, count] between 0 and 1: a SplitMix64 stream for each seed and position."""
    keys = _mix(_mix(seeds + _GOLDEN) + positions * _GOLDEN)
    steps = np.arange(1, (count + 1) // 2 + 1, dtype=np.uint64) * _GOLDEN
    # The winners are the smallest values, so the draw is kept precise near zero.
    uniform = _mix(keys[:, None] + steps).view(np.uint32)[:, :count].astype(np.float32)
    uniform += np.float32(0.5)
    uniform *= np.float32(0.9999999 * 2**-32)
    return uniform


def _mix(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Mixes the bits in place."""
    shifted = np.empty_like(bits)
    for shift, factor in _MIXING:
        bits ^= np.right_shift(bits, shift, out=shifted)
        bits *= factor
    bits ^= np.right_shift(bits, _LAST_SHIFT, out=shifted)
    return bits
