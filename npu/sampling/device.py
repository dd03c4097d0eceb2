"""An accelerator's sampler. It launches as many operators for a batch as for one row.

Logits, last tokens and penalty counts stay on the device. A step's results cross in one copy.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from npu.batch import SampledToken, SlotState
from npu.sampling import race
from npu.sampling.options import LARGEST, BatchOptions, SlotOptions
from npu.sampling.passes import Additions, Passes, Rows, rate
from npu.sampling.sampler import Draws

# In the penalty counts, each output token adds one, and a prompt token has this value.
_IN_PROMPT = 0.5


class Device(race.Device, Protocol):
    """What the sampler needs of an accelerator's back end."""

    def start_download(self, tensor: Tensor) -> Callable[[], Tensor]: ...
    def keep_likeliest(
        self, logits: Tensor, top_k: Tensor, top_p: Tensor, largest_k: int
    ) -> Tensor: ...


class Rated(NamedTuple):
    """Results on the device, in float32, which is exact for any token.

    Those of a draw may be overwritten by the next draw.
    """

    # A row has a token, its logprob, the likeliest tokens, and their logprobs.
    rows: Tensor
    # How many of the likeliest tokens each row is to list.
    tops: list[int]


class DeviceSampler:
    def __init__(self, backend: Device, slots: int, vocab: int) -> None:
        self._backend, self._vocab = backend, vocab
        self._options = SlotOptions(slots, vocab, backend.upload)
        self._send = self._options.send
        # One more slot takes the tokens that are drawn without their masks.
        self._last = torch.zeros(slots + 1, dtype=torch.int32, device=backend.device)
        # [slots + 1, vocab]. The warm-up allocates it, on rank 0 alone.
        self._counts: Tensor | None = None
        # For the most rows so far, which the warm-up reaches.
        self._passes: Passes | None = None

    def capture(self, rows: int) -> bool:
        self._all_counts()
        return self._passes_for(rows).capture()

    def assign(self, states: Sequence[SlotState]) -> None:
        for state in states:
            self._options.assign(state)
            if state.sampling.has_penalties:
                self._count(state)
        slots = self._send([state.slot for state in states], np.int64)
        last = [state.tokens[-1] if state.tokens else 0 for state in states]
        self._last.index_copy_(0, slots, self._send(last, np.int32))

    def last_tokens(self, slots: Sequence[int]) -> Tensor:
        return self._last.index_select(0, self._options.of(slots).index)

    def draw(self, logits: Tensor, draws: Draws) -> Rated:
        self._backend.pace.mark("sampling")
        options, positions = self._options.of(draws.slots), np.array(draws.positions, np.uint64)
        masks = {row: mask for row, mask in draws.masks.items() if mask is not None}
        passes = self._passes_for(len(positions))
        # Only the host learns which guesses were right, so until `accept` no slot takes a token.
        late = [row for row in draws.masks if row not in masks]
        rows = passes.load(logits, options, list(range(len(positions))) if draws.guesses else late)
        self._adjust(passes, rows, options, self._guessed(draws) if options.has_penalties else None)
        self._restrict(rows.scores, masks, options.bans(positions))
        self._choose(passes, rows, options, positions)
        passes.run(passes.commit, rows)
        if options.has_penalties:
            passes.run(passes.count, rows)
        return _with_likeliest([rows.results], rows.scores, options.tops)

    def accept(self, tokens: Mapping[int, Sequence[int]]) -> None:
        if not tokens:
            return
        last = self._send([own[-1] for own in tokens.values()], np.int32)
        self._last.index_copy_(0, self._send(list(tokens), np.int64), last)
        counted = [slot for slot in tokens if self._options.table["has_penalties"][slot]]
        if places := [slot * self._vocab + token for slot in counted for token in tokens[slot]]:
            self._all_counts().view(-1).index_add_(0, *self._ones_at(places))

    def score(self, logits: Tensor, targets: Sequence[int], top: int) -> Rated:
        logprobs = functional.log_softmax(logits.float(), dim=1)
        columns = rate(logprobs, self._send(targets, np.int64))
        return _with_likeliest(columns, logprobs, [top] * len(targets))

    def fetch(self, results: Sequence[Rated]) -> Callable[[], list[SampledToken]]:
        if not results:
            finished = self._backend.pace.checkpoint("results")

            def no_tokens() -> list[SampledToken]:
                finished()
                return []

            return no_tokens
        joined = results[0].rows
        if len(results) > 1:
            joined = torch.cat([part.rows.flatten() for part in results])
        landed = self._backend.start_download(joined)
        parts = [(rows.shape, tops) for rows, tops in results]

        def tokens() -> list[SampledToken]:
            host, at = landed().numpy().reshape(-1), 0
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

    def _all_counts(self) -> Tensor:
        if self._counts is None:
            shape = (len(self._last), self._vocab)
            self._counts = torch.zeros(shape, dtype=torch.float32, device=self._backend.device)
        return self._counts

    def _count(self, state: SlotState) -> None:
        tokens, counts = np.array(state.tokens, np.int64), np.zeros(self._vocab, np.float32)
        counts[tokens] = _IN_PROMPT
        np.add.at(counts, tokens[len(tokens) - state.generated :], 1)
        self._all_counts()[state.slot].copy_(self._send(counts, np.float32))

    def _guessed(self, draws: Draws) -> Additions | None:
        """Adds to each row's penalty counts the guesses that come before it."""
        places, before = list[int](), list[int]()
        for row, guess in draws.guesses.items():
            before = [*before, guess] if row - 1 in draws.guesses else [guess]
            places += [row * self._vocab + token for token in before]
        return self._ones_at(places) if places else None

    def _ones_at(self, places: list[int]) -> Additions:
        return self._send(places, np.int64), self._send([1] * len(places), np.float32)

    def _adjust(
        self, passes: Passes, rows: Rows, options: BatchOptions, guessed: Additions | None
    ) -> None:
        """Scores the logits with the bias and then the penalties, as in vLLM. Each stays finite."""
        scores = torch.clamp(rows.logits, -LARGEST, LARGEST, out=rows.scores)
        if options.bias is not None:
            scores.view(-1).index_add_(0, *options.bias)
        if options.has_repetition and guessed is not None:
            passes.penalize_repetition(rows, guessed)
        elif options.has_repetition:
            passes.run(passes.penalize_repetition, rows)
        if options.counts_output:
            counts = passes.counts_of(rows, guessed)
            scores.sub_(counts.floor_() * options.frequency)
            scores.sub_(counts.clamp_(max=1).mul_(options.presence))

    def _restrict(
        self, scores: Tensor, masks: Mapping[int, bytes], bans: tuple[Tensor, Tensor] | None
    ) -> None:
        """Applies masks and bans. Each row's maximum stays finite."""
        if masks:
            rows = self._send(list(masks), np.int64)
            forbidden = self._forbidden(masks.values())
            masked = scores.index_select(0, rows).masked_fill_(forbidden, -torch.inf)
            scores.index_copy_(0, rows, masked)
        if bans is not None:
            # On an NPU, index_fill brings each index to the host, and index_copy may work in place.
            index, values = bans
            banned = scores.clone()
            banned.view(-1).index_copy_(0, index, values.fill_(-torch.inf))
            scores.copy_(torch.where(banned.amax(dim=1, keepdim=True) > -torch.inf, banned, scores))

    def _choose(
        self, passes: Passes, rows: Rows, options: BatchOptions, positions: NDArray[np.uint64]
    ) -> None:
        """Writes the tokens, and overwrites the scores."""
        scores = rows.scores
        if not options.any_random or options.is_random is not None:
            torch.argmax(scores, dim=1, out=rows.tokens)
        if not options.any_random:
            return
        passes.run(passes.sharpen, rows)
        if options.has_min_p:
            scores.masked_fill_(scores < options.log_min_p, -torch.inf)
        if options.filters is not None:
            scores.copy_(self._backend.keep_likeliest(scores, *options.filters))
        passes.run(passes.enter_race, rows)
        tokens = passes.race.run(options.seeds, positions)
        if options.is_random is not None:
            tokens = torch.where(options.is_random, tokens, rows.tokens)
        rows.tokens.copy_(tokens)

    def _passes_for(self, rows: int) -> Passes:
        if self._passes is None or self._passes.capacity < rows:
            self._passes = None  # free its memory first
            self._passes = Passes(self._backend, rows, self._vocab, self._last)
        self._passes.counts = self._counts
        return self._passes

    def _forbidden(self, masks: Iterable[bytes]) -> Tensor:
        """The masks cross as bits, in int32 words: Ascend would unpack bytes on its slow AI CPU."""
        words = -(-self._vocab // 32)
        bits = bytearray((1 << np.arange(32, dtype=np.uint32)).tobytes())
        rows = (mask[: 4 * words].ljust(4 * words, b"\0") for mask in masks)
        packed = self._backend.upload(torch.frombuffer(bits + b"".join(rows), dtype=torch.int32))
        return (packed[32:].view(-1, words, 1) & packed[:32]).flatten(1)[:, : self._vocab] == 0


def _with_likeliest(columns: list[Tensor], logprobs: Tensor, tops: list[int]) -> Rated:
    if top := min(max(tops), logprobs.shape[1]):
        likeliest = logprobs.topk(top, dim=1)
        columns += [likeliest.indices.float(), likeliest.values]
    return Rated(torch.cat(columns, dim=1) if len(columns) > 1 else columns[0], tops)


def _sampled_token(row: list[float], top: int) -> SampledToken:
    token, logprob, *rest = row
    if not top or math.isnan(logprob):
        return SampledToken(int(token), logprob)
    # Among equals the lowest id comes first, as in greedy sampling, whichever the device listed.
    count = len(rest) // 2
    listed = dict(zip(map(int, rest[:count]), rest[count:], strict=True)) | {int(token): logprob}
    ordered = sorted(listed.items(), key=lambda entry: (-entry[1], entry[0]))
    return SampledToken(int(token), logprob, tuple(ordered[:top]))
