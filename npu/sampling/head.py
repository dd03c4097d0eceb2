"""From a step's hidden states to its sampled tokens, and to the scores of its prompts."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from npu.backends.base import Backend
from npu.backends.self_test.findings import Disagreement
from npu.batch import Batch, Mask, SampledToken, Scoring, require_in_vocabulary
from npu.distributed.ranks import Collective, Ranks
from npu.models.layers import Dense
from npu.runner.progress import SLICE_ROWS
from npu.sampling import drafts
from npu.sampling.sampler import Draws

# How often, and how far apart, the host looks for masks while a card runs the forward pass.
_MASK_POLLS, _MASK_POLL_S = 10, 0.0005

# Waits for a step, and gives the tokens of each of its sequences.
Results = Callable[[], list[list[SampledToken]]]


class Head:
    """With several ranks, each computes its part of the logits, and rank 0 alone uses them."""

    def __init__(
        self, projection: Dense, backend: Backend, ranks: Ranks, widths: Sequence[int], slots: int
    ) -> None:
        """`widths` has each rank's share of the vocabulary."""
        self._projection = projection
        self._backend = backend
        self._ranks = ranks
        self._widths = widths
        # For the most rows so far, and the part of it that the latest call used.
        self._room = self._logits = torch.empty(0, projection.outputs)
        self._sampler = backend.sampler(slots, sum(widths))

    def capture_graph(self, rows: int) -> None:
        """Captures the sampler's graph. If it disagrees with eager execution, it raises."""
        if not self._ranks.rank and not self._sampler.capture(rows):
            raise Disagreement("it draws other tokens")

    def begin(self, batch: Batch) -> Tensor | None:
        """Fills the new slots. Returns the tokens of the rows that decode, on rank 0's device."""
        if self._ranks.rank:
            return None
        for state in batch.assigned:
            for tokens in (state.tokens, state.banned, list(state.sampling.logit_bias)):
                require_in_vocabulary(tokens, sum(self._widths))
        if batch.assigned:
            self._sampler.assign(batch.assigned)
        if batch.drafts:
            return self._last_and_guessed(drafts.draws_of(batch, {}))
        return self._sampler.last_tokens(batch.slots) if batch.slots else None

    def wanted_rows(self, batch: Batch) -> list[int]:
        """The rows that decode, then each prompt's rows to score and its row to sample."""
        wanted = list(range(row := batch.decode_rows))
        for chunk in batch.prompts:
            if chunk.scoring is not None:
                wanted += range(row, row + len(chunk.scoring.targets))
            row += len(chunk.tokens)
            if chunk.draws:
                wanted.append(row - 1)
        return wanted

    def collectives(self, batch: Batch) -> Iterator[Collective]:
        """The collectives of `launch`."""
        scored = (len(each.scoring.targets) for each in batch.prompts if each.scoring is not None)
        counts = [min(SLICE_ROWS, left) for rows in scored for left in range(rows, 0, -SLICE_ROWS)]
        counts.append(batch.draws)
        return (Collective("gather", count, max(self._widths)) for count in counts if count)

    def launch(self, hidden: Tensor, batch: Batch) -> Results:
        """`hidden` has the `wanted_rows`."""
        if batch.drafts:
            return self._verify(hidden, batch)
        pending: list[object] = []
        drawing = list(range(row := len(batch.slots)))
        for chunk in batch.prompts:
            if chunk.scoring is not None:
                pending += self._score(hidden[row:], chunk.scoring)
                row += len(chunk.scoring.targets)
            if chunk.draws:
                drawing.append(row)
                row += 1
        late: list[int] = []
        if drawing:
            if len(drawing) < hidden.shape[0]:
                hidden = hidden.index_select(0, self._backend.upload(torch.tensor(drawing)))
            if (logits := self._logits_of(hidden)) is not None:
                draws = self._draws(batch)
                late = [row for row, mask in draws.masks.items() if mask is None]
                pending.append(self._sampler.draw(logits, draws))
        fetched = self._sampler.fetch(pending)

        def results() -> list[list[SampledToken]]:
            rated = fetched()
            return [] if self._ranks.rank else _by_sequence(batch, rated, late)

        return results

    def _last_and_guessed(self, draws: Draws) -> Tensor:
        require_in_vocabulary(list(draws.guesses.values()), sum(self._widths))
        listed = [draws.guesses.get(row, -1) for row in range(len(draws.slots))]
        guesses = self._backend.upload(torch.tensor(listed, dtype=torch.int32))
        return torch.where(guesses < 0, self._sampler.last_tokens(draws.slots), guesses)

    def _verify(self, hidden: Tensor, batch: Batch) -> Results:
        if (logits := self._logits_of(hidden)) is None:
            finished = self._sampler.fetch([])
            return lambda: [[each] for each in finished()]
        if batch.masks is not None and self._backend.is_asynchronous:
            self._backend.pace.checkpoint("masks")()  # the drafts' masks have until then
        draws = drafts.draws_of(batch, batch.masks() if batch.masks else {})
        fetched = self._sampler.fetch([self._sampler.draw(logits, draws)])

        def results() -> list[list[SampledToken]]:
            by_slot = drafts.accepted(draws, fetched())
            ids = {slot: [each.token for each in own] for slot, own in by_slot.items() if own}
            self._sampler.accept(ids)
            return list(by_slot.values())

        return results

    def _draws(self, batch: Batch) -> Draws:
        prompts = [chunk for chunk in batch.prompts if chunk.draws]
        slots = batch.slots + [chunk.slot for chunk in prompts]
        positions = [each + 1 for each in batch.positions] + [chunk.end for chunk in prompts]
        if batch.masks is None:
            return Draws(slots, positions, {})
        masks = self._await_masks(batch.masks)
        by_row = {row: masks[slot] for row, slot in enumerate(slots) if slot in masks}
        return Draws(slots, positions, by_row)

    def _await_masks(self, ask: Callable[[], Mapping[int, Mask]]) -> Mapping[int, Mask]:
        """Waits for the masks. On any device, a mask has until the end of the forward pass."""
        if not self._backend.is_asynchronous:
            return ask()
        forward_finished = self._backend.pace.checkpoint("masks")
        for _ in range(_MASK_POLLS):
            if None not in (masks := ask()).values():
                return masks
            time.sleep(_MASK_POLL_S)
        forward_finished()
        return ask()

    def _score(self, hidden: Tensor, scoring: Scoring) -> Iterator[object]:
        """Only a few rows' logits exist at a time."""
        targets = scoring.targets
        require_in_vocabulary(targets, sum(self._widths))
        for start in range(0, len(targets), SLICE_ROWS):
            some = targets[start : start + SLICE_ROWS]
            if (logits := self._logits_of(hidden[start : start + len(some)])) is not None:
                yield self._sampler.score(logits, some, scoring.top_logprobs)

    def _logits_of(self, hidden: Tensor) -> Tensor | None:
        """The logits, which the next call overwrites. Only rank 0 gets any."""
        self._backend.pace.mark("logits")
        if (rows := hidden.shape[0]) != self._logits.shape[0]:
            if len(self._room) < rows:
                self._room = self._backend.empty(rows, self._projection.outputs)
            self._logits = self._room[:rows]
        logits = self._projection(hidden, self._logits)
        if self._ranks.size == 1:
            return logits
        widest = max(self._widths)
        if padding := widest - self._projection.outputs:
            logits = torch.nn.functional.pad(logits, (0, padding))
        if not (parts := self._ranks.gather(logits)):
            return None
        shares = zip(parts, self._widths, strict=True)
        return torch.cat([part if own == widest else part[:, :own] for part, own in shares], dim=1)


def _by_sequence(
    batch: Batch, rated: list[SampledToken], late: list[int]
) -> list[list[SampledToken]]:
    """`rated` has the prompts' scores, and then the draws."""
    at = 0
    for chunk in batch.prompts:
        if chunk.scoring is not None:
            chunk.scoring.scores = rated[at : (at := at + len(chunk.scoring.targets))]
    drawn = [[token] for token in rated[at:]]
    for row in late:
        # The token is dropped, but a NaN among its logits is still reported.
        if not math.isnan(drawn[row][0].logprob):
            drawn[row] = []
    of_prompts = iter(drawn[len(batch.slots) :])
    drawn[len(batch.slots) :] = [next(of_prompts) if each.draws else [] for each in batch.prompts]
    return drawn
