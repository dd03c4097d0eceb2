"""The passes of a draw over the whole vocabulary, on tensors that keep their addresses.

A batch that is nearly full replays each pass as a graph, since its step costs the host most. A
smaller one launches the same operators on its own rows: padding it would cost the card more than
the launches cost the host.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from npu.sampling.options import LARGEST, BatchOptions
from npu.sampling.race import Device, Race

# The share of the rows that a batch must fill to replay the graphs.
_NEARLY_FULL = 7 / 8


class Rows(NamedTuple):
    """Each tensor has a row for each draw."""

    logits: Tensor
    # The logits as the options change them. At the end, the model's own log-probabilities.
    scores: Tensor
    scratch: Tensor
    # The slots whose counts are read, and those that take the tokens.
    slots: Tensor
    targets: Tensor
    sharpness: Tensor
    reward: Tensor
    repetition: Tensor
    ones: Tensor
    tokens: Tensor
    # A token and its logprob.
    results: Tensor


Pass = Callable[[Rows], None]
# Places in a flattened tensor, and what to add at each.
Additions = tuple[Tensor, Tensor]


class Passes:
    """`last` has each slot's last token. Its final slot is a spare one, which nobody reads."""

    def __init__(self, backend: Device, capacity: int, vocab: int, last: Tensor) -> None:
        self._backend, self.capacity, self._vocab, self._last = backend, capacity, vocab, last
        self.race = Race(backend, capacity, vocab)
        # The penalty counts, as [slots + 1, vocab], once a slot has needed them.
        self.counts: Tensor | None = None

        def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(capacity, *shape, dtype=dtype, device=backend.device)

        self._all = Rows(
            *(zeros(vocab), zeros(vocab), zeros(vocab)),
            *(zeros(dtype=torch.int64), zeros(dtype=torch.int64)),
            *(zeros(1), zeros(1), zeros(1), zeros().fill_(1)),
            *(zeros(dtype=torch.int64), zeros(2)),
        )
        self._first = lru_cache(2)(lambda count: Rows(*(each[:count] for each in self._all)))
        self._loaded: BatchOptions | None = None
        self._graphs: dict[Pass, Callable[[], object]] = {}

    def load(self, logits: Tensor, options: BatchOptions, late: list[int]) -> Rows:
        """The `late` rows draw into the spare slot. Most steps send only their logits."""
        count = len(options.slots)
        rows = self._first(count)
        rows.logits.copy_(logits)
        if options is not self._loaded:
            rows.slots.copy_(options.index)
            rows.sharpness.copy_(options.sharpness)
            rows.reward.copy_(options.reward)
            rows.repetition.copy_(options.repetition)
        if options is not self._loaded or late:
            targets = np.full(self.capacity, len(self._last) - 1)
            targets[:count] = options.slots
            targets[late] = len(self._last) - 1
            self._backend.upload(torch.from_numpy(targets), self._all.targets)
        self._loaded = None if late else options
        return rows

    def run(self, work: Pass, rows: Rows) -> None:
        if rows.ones.shape[0] >= _NEARLY_FULL * self.capacity and work in self._graphs:
            self._graphs[work]()
        else:
            work(rows)

    def counts_of(self, rows: Rows, guessed: Additions | None) -> Tensor:
        """Each row's penalty counts, in its scratch."""
        assert self.counts is not None
        counts = torch.index_select(self.counts, 0, rows.slots, out=rows.scratch)
        if guessed is not None:
            counts.view(-1).index_add_(0, *guessed)
        return counts

    def penalize_repetition(self, rows: Rows, guessed: Additions | None = None) -> None:
        is_new = self.counts_of(rows, guessed) == 0
        factors = torch.where(rows.scores > 0, rows.reward, rows.repetition, out=rows.scratch)
        rows.scores.mul_(factors.masked_fill_(is_new, 1)).clamp_(-LARGEST, LARGEST)

    def sharpen(self, rows: Rows) -> None:
        rows.scores.sub_(rows.scores.amax(dim=1, keepdim=True)).mul_(rows.sharpness)

    def enter_race(self, rows: Rows) -> None:
        self.race.enter(rows.scores.exp_())

    def commit(self, rows: Rows) -> None:
        """Gives the tokens to their slots, and rates them."""
        # Over NaN a device may name any index, and one out of range would end the process.
        tokens = rows.tokens.clamp_(0, self._vocab - 1)
        self._last.index_copy_(0, rows.targets, tokens.int())
        torch.log_softmax(rows.logits, 1, out=rows.scores)
        torch.cat(rate(rows.scores, tokens), dim=1, out=rows.results)

    def count(self, rows: Rows) -> None:
        assert self.counts is not None
        places = rows.tokens.add(rows.targets, alpha=self._vocab)
        self.counts.view(-1).index_add_(0, places, rows.ones)

    def capture(self) -> bool:
        """Captures the graphs, keeps them only if they do what the operators do, and says if so.

        It overwrites the slots.
        """
        backend = self._backend
        if not self.race.capture():
            return False
        expected = self._trial(seed=0)
        self._trial(seed=1)  # a graph that does nothing will leave these values
        graphs: dict[Pass, Callable[[], object]] = {}
        passes = (self.penalize_repetition, self.sharpen, self.enter_race)
        for work in (*passes, self.commit, self.count):
            backend.pace.finish("capture")
            with backend.pace.capturing():
                graphs[work] = backend.capture_fixed(partial(work, self._all))
        self._graphs, agrees = graphs, False
        try:
            agrees = all(map(torch.equal, self._trial(seed=0), expected))
        finally:
            if not agrees:
                self._graphs = {}
        return agrees

    def _trial(self, seed: int) -> list[Tensor]:
        """A draw of all rows through every pass. Gives what it has written, on the host."""
        rows, backend, counts = self._all, self._backend, self.counts
        assert counts is not None
        random, self._loaded = np.random.default_rng(seed), None

        def fill(tensor: Tensor, values: NDArray[np.generic]) -> None:
            tensor.copy_(backend.upload(torch.from_numpy(values)))

        fill(rows.logits, 4 * random.standard_normal(self._vocab, np.float32))
        fill(counts, random.integers(0, 2, self._vocab).astype(np.float32))
        for slots in (rows.slots, rows.targets):
            fill(slots, np.arange(self.capacity) % len(self._last))
        for factors in (rows.sharpness, rows.reward, rows.repetition):
            fill(factors, 1 + random.random(factors.shape, np.float32))
        rows.scores.copy_(rows.logits)
        for work in (self.penalize_repetition, self.sharpen, self.enter_race):
            self.run(work, rows)
        keys = np.arange(self.capacity, dtype=np.uint64)
        rows.tokens.copy_(self.race.run(keys, keys))
        self.run(self.commit, rows)
        self.run(self.count, rows)
        written = (rows.results, self._last[: self.capacity], counts.sum(dim=1))
        return [backend.download(each) for each in written]


def rate(logprobs: Tensor, tokens: Tensor) -> list[Tensor]:
    """Columns of the tokens and of their logprobs. A logprob is NaN if any logit is not finite."""
    tokens = tokens[:, None]
    return [tokens.float(), logprobs.gather(1, tokens) + logprobs.amin(dim=1, keepdim=True) * 0]
