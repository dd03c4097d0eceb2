"""How many prompt tokens a step takes, going by what the last ones cost. Pure."""

import math

from npu.runner.progress import SLICE_ROWS

# A step is the gap in every stream that shares it, and the wait of a prompt that comes during it.
BESIDE_STREAMS_S = 0.15
PROMPTS_ALONE_S = 0.5
# Where even the smallest step is slow, shorter chunks would only pay that price more often.
_QUICKEST_STEPS = 4


class StepSize:
    def __init__(self) -> None:
        self._token_s: float | None = None
        self._quickest_s = math.inf

    def observe(self, tokens: int, prompt_tokens: int, seconds: float) -> None:
        """A step of so many tokens, of which so many were of prompts."""
        self._quickest_s = min(self._quickest_s, seconds)
        if prompt_tokens >= SLICE_ROWS:
            token_s = seconds / tokens
            self._token_s = (token_s + (self._token_s or token_s)) / 2

    def tokens(self, *, beside_streams: bool) -> int:
        if not self._token_s:
            return SLICE_ROWS
        step_s = BESIDE_STREAMS_S if beside_streams else PROMPTS_ALONE_S
        step_s = max(step_s, _QUICKEST_STEPS * self._quickest_s)
        return max(1, round(step_s / self._token_s / SLICE_ROWS)) * SLICE_ROWS
