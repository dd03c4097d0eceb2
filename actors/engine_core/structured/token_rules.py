"""The masks of `allowed_token_ids` and `bad_words`."""

from collections.abc import Callable, Iterable

from llguidance import LLMatcher

from actors.engine_core.structured.matcher import MaskCursor
from actors.messages import TokenRules


class TokenRulesCursor(MaskCursor):
    def __init__(self, rules: TokenRules, output: Iterable[int]) -> None:
        super().__init__(output)
        self.cost_s = 0.0  # it has nothing to build, so it never needs the slow thread
        self._allowed = rules.allowed
        # The banned sequences by their second-to-last token, so that few need checking at each
        # step.
        self._banned: dict[int, list[tuple[int, ...]]] = {}
        for sequence in rules.banned_sequences:
            self._banned.setdefault(sequence[-2], []).append(sequence)

    def catch_up(self, consume: Callable[[LLMatcher, int], object], until: float) -> None:
        length = len(self.output)
        self._latest = (self._mask_for(self.output, length), length)

    def _fork(self, length: int) -> Callable[[int], bytes | None]:
        output = self.output[:length]

        def follow(token: int) -> bytes:
            output.append(token)
            return self._mask_for(output, len(output))

        return follow

    def _mask_for(self, output: list[int], length: int) -> bytes:
        mask = bytearray(self._allowed)
        for *start, last in self._banned.get(output[length - 1], ()) if length else ():
            if output[max(0, length - len(start)) : length] == start:
                mask[last // 8] &= ~(1 << last % 8)
        return bytes(mask)
