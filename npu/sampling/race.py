"""Random draws for a whole batch, with a number of launches that does not depend on its size.

In a race each entrant divides its weight by its own exponential noise, and the largest quotient
wins. Unlike a walk along the cumulative sum, a race keeps its winner when rounding moves the logits
a little, as it does between a batch and a lone request.

One race of all tokens would need noise for the whole vocabulary. So the vocabulary is a cube, and
three races choose a plane, a line in it, and a token in that. The distribution is the same, and a
row of 152,064 tokens needs 162 random numbers, which the host hashes from its seed and position.
"""

from collections.abc import Callable
from functools import lru_cache
from math import cbrt, ceil
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from npu.runner.progress import Pace

_ROUNDS = 3
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MIXING = [
    (np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)),
    (np.uint64(27), np.uint64(0x94D049BB133111EB)),
]
_LAST_SHIFT = np.uint64(31)


class Device(Protocol):
    """What a race needs of an accelerator's back end."""

    device: torch.device

    @property
    def pace(self) -> Pace: ...
    def upload(self, tensor: Tensor, out: Tensor | None = None) -> Tensor: ...
    def download(self, tensor: Tensor) -> Tensor: ...
    def capture_fixed(self, work: Callable[[], object]) -> Callable[[], object]: ...


class _Rows(NamedTuple):
    """The first rows of a Race's tensors."""

    cube: Tensor
    padding: Tensor
    # The cube, with a row for each line.
    tokens: Tensor
    lines: Tensor
    uniform: Tensor
    winners: Tensor


class Race:
    """Draws for up to `capacity` rows, in tensors that keep their addresses.

    The rounds are many operators on few numbers. They always run on all rows, so one graph serves
    every batch.
    """

    def __init__(self, backend: Device, capacity: int, vocab: int) -> None:
        self._backend, self.capacity, self._vocab = backend, capacity, vocab
        side = self._side = ceil(cbrt(vocab))

        def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(capacity, *shape, dtype=dtype, device=backend.device)

        self._cube, self._padding = zeros(side**_ROUNDS), zeros(side**_ROUNDS - vocab)
        self._lines, self._uniform = zeros(side * side), zeros(_ROUNDS * side)
        self._winners = zeros(dtype=torch.int64)
        self._numbers = backend.upload(torch.arange(capacity))
        self._random = _Uniform(capacity, _ROUNDS * side)
        self._replay: Callable[[], object] | None = None
        self._rows = lru_cache(4)(self._first_rows)

    def enter(self, weights: Tensor) -> None:
        """Takes each row's weights, of which some is above zero."""
        rows = self._rows(weights.shape[0])
        # No operator is given an empty tensor, as the padding of a perfect cube is.
        parts = [weights, rows.padding] if rows.padding.shape[1] else [weights]
        torch.cat(parts, dim=1, out=rows.cube)
        torch.sum(rows.tokens, dim=1, out=rows.lines)

    def run(self, seeds: NDArray[np.uint64], positions: NDArray[np.uint64]) -> Tensor:
        """An index into each row of the weights, in proportion to them.

        The next call overwrites the result.
        """
        rows = self._rows(len(seeds))
        self._backend.upload(self._random.negated(seeds, positions), rows.uniform)
        (self._replay or self._rounds)()
        return rows.winners

    def capture(self) -> bool:
        """Captures the rounds. Keeps the graph only if it draws what they do, and says if so."""
        backend, keys = self._backend, np.arange(self.capacity, dtype=np.uint64)
        weights = self._cube.new_ones(self.capacity, self._vocab)

        def winners(positions: NDArray[np.uint64]) -> Tensor:
            self.enter(weights)
            return backend.download(self.run(keys, positions))

        expected = winners(keys)
        # A graph that keeps these values, or does nothing, will give other winners.
        winners(keys + np.uint64(1))
        backend.pace.finish("capture")
        with backend.pace.capturing():
            self._replay = backend.capture_fixed(self._rounds)
        agrees = False
        try:
            agrees = torch.equal(winners(keys), expected)
        finally:
            if not agrees:
                self._replay = None
        return agrees

    def _rounds(self) -> None:
        side, index = self._side, self._numbers
        tokens, lines = self._cube.view(-1, side), self._lines.view(-1, side)
        planes = lines.sum(dim=1).view(-1, side)
        # The noise is negated, so the least quotient wins. No device may round it to zero.
        noise = self._uniform.log1p().clamp_(max=-1e-30)
        by_round = noise.view(-1, _ROUNDS, side).unbind(1)
        for level, own in zip((planes, lines, tokens), by_round, strict=True):
            entrants = level if level is planes else level.index_select(0, index)
            # Over NaN a device may name any index, and one out of range would end the process.
            winner = entrants.div_(own).argmin(dim=1).clamp_(0, side - 1)
            index = winner.add_(index, alpha=side)
        torch.sub(index, self._numbers, alpha=side**_ROUNDS, out=self._winners)

    def _first_rows(self, rows: int) -> _Rows:
        cube, lines = self._cube[:rows], self._lines[:rows].view(-1)
        tokens, uniform = cube.view(-1, self._side), self._uniform[:rows]
        return _Rows(cube, self._padding[:rows], tokens, lines, uniform, self._winners[:rows])


class _Uniform:
    """Keeps its arrays: for a large batch, new ones would cost as much as the hashing."""

    def __init__(self, capacity: int, count: int) -> None:
        self._steps = np.arange(1, (count + 1) // 2 + 1, dtype=np.uint64) * _GOLDEN
        self._bits, self._shifted = np.empty((2, capacity, len(self._steps)), np.uint64)
        self._values = np.empty((capacity, count), np.float32)

    def negated(self, seeds: NDArray[np.uint64], positions: NDArray[np.uint64]) -> Tensor:
        """[rows, count] between -1 and 0: a SplitMix64 stream for each seed and position."""
        rows = len(seeds)
        bits, shifted, values = self._bits[:rows], self._shifted[:rows], self._values[:rows]
        scratch = np.empty_like(seeds)
        keys = _mix(_mix(seeds + _GOLDEN, scratch) + positions * _GOLDEN, scratch)
        _mix(np.add(keys[:, None], self._steps, out=bits), shifted)
        # The winners are the smallest values, so the draw is kept precise near zero.
        values[:] = bits.view(np.uint32)[:, : values.shape[1]]
        values += np.float32(0.5)
        values *= np.float32(-0.9999999 * 2**-32)
        return torch.from_numpy(values)


def _mix(bits: NDArray[np.uint64], shifted: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Mixes the bits in place, and overwrites `shifted`."""
    for shift, factor in _MIXING:
        bits ^= np.right_shift(bits, shift, out=shifted)
        bits *= factor
    bits ^= np.right_shift(bits, _LAST_SHIFT, out=shifted)
    return bits
