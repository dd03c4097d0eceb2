"""How large a step may be, going by the last ones, and how prompts share it. Pure."""

import math
import sys

from actors.engine_core.sequence import Sequence
from npu.runner.progress import SLICE_ROWS

# A step's time is the gap in every stream that shares it, and the wait of a prompt that arrives.
BESIDE_STREAMS_S = 0.15
PROMPTS_ALONE_S = 0.5
# A prompt that comes to a backlog waits anyway. On a CPU, decode reads all its weights between any
# two of these steps, so fewer of them finish the backlog sooner.
BACKLOG_S, BACKLOG_PROMPTS = 0.8, 3
# Where even the smallest step is slow, shorter chunks would only pay that fixed cost more often.
_QUICKEST_STEPS = 4
# Preemption loses work, so it waits until the streams have not fitted in so many steps in a row.
_REFUSALS_BEFORE_PREEMPTION = 3
# After so many steps without a refused allocation, the limits that refusals set are raised.
RECOVERY_STEPS = 256
_UNLIMITED = sys.maxsize
# Kernels may take a different path for a few rows than for many. A prompt's last chunk has at least
# this many, so that its answer does not depend on where timing happened to cut it.
SHORTEST_TAIL = 24


class StepSize:
    def __init__(self) -> None:
        self._token_s: float | None = None
        self._quickest_s = math.inf
        # The limits that the device's memory has imposed.
        self.most_sequences = _UNLIMITED
        self._most_prompt_tokens = _UNLIMITED
        self._refusals = self._clean_steps = 0

    def observe(self, tokens: int, prompt_tokens: int, seconds: float) -> None:
        """Records a step of `tokens` tokens, of which `prompt_tokens` were from prompts."""
        self._quickest_s = min(self._quickest_s, seconds)
        if prompt_tokens >= SLICE_ROWS:
            token_s = seconds / tokens
            self._token_s = (token_s + (self._token_s or token_s)) / 2

    def refused(self, attempts: list[list[int]]) -> None:
        """Records a step that succeeded only in parts, with each refused try's token counts."""
        self._clean_steps, streams = 0, 0
        for counts in attempts:
            if prompt_tokens := sum(counts) - counts.count(1):
                self._most_prompt_tokens = min(self._most_prompt_tokens, prompt_tokens // 2)
            else:
                streams = max(streams, len(counts))
        self._refusals = self._refusals + 1 if streams else 0
        if self._refusals >= _REFUSALS_BEFORE_PREEMPTION:
            self.most_sequences = max(1, streams * 7 // 8)

    def fitted(self) -> None:
        """Records a step that succeeded whole."""
        self._refusals = 0
        self._clean_steps += 1
        if self._clean_steps % RECOVERY_STEPS == 0:
            self._most_prompt_tokens = min(_UNLIMITED, 2 * self._most_prompt_tokens)
            self.most_sequences = min(_UNLIMITED, self.most_sequences * 8 // 7 + 1)

    def tokens(self, *, beside_streams: bool, prompts: int = 1, least: int = 0) -> int:
        """The prompt tokens of the next step. Only a lack of memory makes them under `least`."""
        slices = 1
        if self._token_s:
            alone_s = BACKLOG_S if prompts >= BACKLOG_PROMPTS else PROMPTS_ALONE_S
            step_s = BESIDE_STREAMS_S if beside_streams else alone_s
            step_s = max(step_s, _QUICKEST_STEPS * self._quickest_s)
            slices = max(1, round(step_s / self._token_s / SLICE_ROWS))
        return min(max(slices * SLICE_ROWS, least), self._most_prompt_tokens)


def resumed_tails(prompts: list[Sequence], block_size: int) -> int:
    """The tokens that resumed streams lack beyond their kept blocks.

    Their clients are waiting already, and the last of them would wait longer for several steps.
    """
    return sum(it.left for it in prompts if it.request.generated and it.left <= 2 * block_size)


def share_out(prompts: list[Sequence], budget: int) -> dict[Sequence, int]:
    """Divides the token budget in order, but lets much shorter prompts pass a long one.

    A long prompt is one that needs more than this step. It gets as many tokens as the short ones
    do, so it is slowed by half at most, and their step is short.
    """
    if not prompts:
        return {}
    first, *later = prompts
    shorter = [each for each in later if 2 * each.left <= first.left]
    if first.left > budget and (passing := _fill_in_order(shorter, budget // 2)):
        share = max(sum(passing.values()), min(SHORTEST_TAIL, budget // 2))
        return {first: _cut(first, share), **passing}
    return _fill_in_order(prompts, budget)


def _fill_in_order(prompts: list[Sequence], budget: int) -> dict[Sequence, int]:
    counts: dict[Sequence, int] = {}
    for sequence in prompts:
        if not budget:
            break
        counts[sequence] = _cut(sequence, budget)
        budget = max(0, budget - sequence.left)
    return counts


def _cut(sequence: Sequence, budget: int) -> int:
    if sequence.left <= budget:
        return sequence.left
    return min(budget, sequence.left - SHORTEST_TAIL) if budget >= 2 * SHORTEST_TAIL else budget
