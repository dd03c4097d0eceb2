"""Follows an output through its grammar, and says which tokens may come next. No I/O, no torch.

What is marked as blocking runs on a grammar thread, inside llguidance, without the GIL.
"""

import time
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence

from llguidance import LLExecutor, LLMatcher, LLTokenizer

from actors.grammar_tokens import LIMITS

# llguidance's limits count parser items, and an ambiguous grammar can make each of them slow.
MAX_MASK_CPU_S = 2.0

# Only a grammar whose latest mask took less than this gets drafts, each token of which needs one.
_LOOK_AHEAD_CPU_S = 0.002
_CACHED_GRAMMARS = 64
# A matcher's memory goes with the length of its grammar.
_CACHED_CHARACTERS = 4 * 2**20


class GrammarError(Exception):
    """Ends one request. The message is for its client."""


class Matchers:
    """Builds matchers, and keeps the latest to copy. Blocks; for one thread at a time."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self.eos_tokens = tokenizer.eos_tokens
        self._tokenizer = tokenizer
        self._cache: OrderedDict[str, LLMatcher] = OrderedDict()
        self._executor = LLExecutor(1)
        # A matcher that was stopped by a forbidden token, so that it ignores all further tokens.
        self._spent = LLMatcher(tokenizer, 'start: "a"', log_level=0)
        self._spent.consume_token(tokenizer.eos_token)

    def new(self, grammar: str) -> LLMatcher:
        cache = self._cache
        if grammar not in cache:
            matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LIMITS)
            _check(matcher)
            cache[grammar] = matcher
        cache.move_to_end(grammar)
        while len(cache) > _CACHED_GRAMMARS or (
            len(cache) > 1 and sum(map(len, cache)) > _CACHED_CHARACTERS
        ):
            cache.popitem(last=False)
        return cache[grammar].deep_copy()

    def consume(self, matcher: LLMatcher, token: int) -> None:
        """Consumes a token that may be slow. llguidance holds the GIL unless given several."""
        self._executor.consume_token_par([(matcher, token), (self._spent, token)])


class LookAhead:
    """The masks after each token of a draft, which follows `start` tokens of output."""

    def __init__(self, start: int, tokens: Sequence[int]) -> None:
        self.start, self.tokens = start, tokens
        self.masks: list[bytes] = []
        self.is_done = False


class MaskCursor(ABC):
    """Says which tokens may follow a request's output so far.

    The event loop appends, one grammar thread at a time works, and the model's thread reads the
    mask. Each field has one writer, so none of them takes a lock.
    """

    def __init__(self, output: Iterable[int]) -> None:
        self.output = list(output)
        # The CPU time of its latest mask. None until it has had one.
        self.cost_s: float | None = None
        # A mask, and the length of the output that it follows.
        self._latest = (b"", -1)
        self.ahead: LookAhead | None = None

    @property
    def can_look_ahead(self) -> bool:
        return self.cost_s is not None and self.cost_s <= _LOOK_AHEAD_CPU_S

    @property
    def is_behind(self) -> bool:
        """Whether a mask is wanted that has not been computed."""
        ahead = self.ahead
        is_wanted = ahead is not None and ahead.start == len(self.output) and not ahead.is_done
        return self.mask() is None or (is_wanted and self.can_look_ahead)

    def look_ahead(self) -> None:
        """Blocks. Computes the draft's masks, as far as its tokens are allowed and cheap."""
        ahead = self.ahead
        if ahead is None or ahead.is_done or (mask := self.mask_after(ahead.start)) is None:
            return
        ahead.is_done, follow = True, self._fork(ahead.start)
        until = time.thread_time() + _LOOK_AHEAD_CPU_S * len(ahead.tokens)
        for token in ahead.tokens:
            is_allowed = int.from_bytes(mask[token // 8 : token // 8 + 1]) >> token % 8 & 1
            if not is_allowed or time.thread_time() > until or not (mask := follow(token)):
                break
            ahead.masks.append(mask)

    def mask(self) -> bytes | None:
        """A bit for each token that may follow, with at least one set. None if not yet known."""
        return self.mask_after(len(self.output))

    def mask_after(self, tokens: int) -> bytes | None:
        """The mask after `tokens` output tokens, the last of which may not have come yet."""
        mask, length = self._latest
        return mask if length == tokens else None

    @abstractmethod
    def catch_up(self, consume: Callable[[LLMatcher, int], object], until: float) -> None: ...

    @abstractmethod
    def _fork(self, length: int) -> Callable[[int], bytes | None]:
        """Goes on from the latest mask, which follows `length` tokens, without changing the cursor.

        The result takes one further token at a time, and gives the mask after it, if there is one.
        """


class GrammarCursor(MaskCursor):
    """One request's place in its grammar. An EOS token is allowed only where it may end."""

    def __init__(self, grammar: str, output: Iterable[int]) -> None:
        super().__init__(output)
        self._grammar = grammar
        self._matcher: LLMatcher | None = None
        self._consumed = 0

    @property
    def is_built(self) -> bool:
        return self._matcher is not None

    def build(self, matchers: Matchers) -> None:
        """Blocks. Raises GrammarError."""
        self._matcher = matchers.new(self._grammar)
        self._eos_tokens = matchers.eos_tokens

    def catch_up(self, consume: Callable[[LLMatcher, int], object], until: float) -> None:
        """Blocks. Raises GrammarError. Past `until`, leaves the rest of a long output for later."""
        matcher, length = self._matcher, len(self.output)
        assert matcher is not None
        if self.mask_after(length) is not None:
            return
        while self._consumed < length:
            consume(matcher, self.output[self._consumed])
            _check(matcher)
            self._consumed += 1
            if self._consumed < length and time.monotonic() > until:
                return
        began = time.thread_time()
        mask = self._compute_mask(matcher)
        self.cost_s = time.thread_time() - began
        if self.cost_s > MAX_MASK_CPU_S:
            raise GrammarError(f"one token took more than {MAX_MASK_CPU_S:g} s of CPU time")
        self._latest = (mask, length)

    def _fork(self, length: int) -> Callable[[int], bytes | None]:
        assert self._matcher is not None
        matcher = self._matcher.deep_copy()

        def follow(token: int) -> bytes | None:
            try:
                return self._compute_mask(matcher) if matcher.consume_token(token) else None
            except GrammarError:
                return None  # if the token is accepted, `catch_up` meets the same error

        return follow if self._consumed == length else lambda token: None

    def _compute_mask(self, matcher: LLMatcher) -> bytes:
        mask = bytearray(matcher.compute_bitmask())
        _check(matcher)
        for token in self._eos_tokens:
            byte, bit = token // 8, 1 << token % 8
            if mask[byte] & bit and not _may_end_with(matcher, token):
                mask[byte] ^= bit
        if mask == bytes(len(mask)):
            raise GrammarError("no token can continue the output")
        return bytes(mask)


def _may_end_with(matcher: LLMatcher, eos: int) -> bool:
    """A Lark grammar can spell out an EOS token, as its last one or before that."""
    if matcher.is_accepting():
        return True
    after = matcher.deep_copy()
    return after.consume_token(eos) and after.is_accepting()


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise GrammarError(matcher.get_error().partition("\n")[0][:500])
