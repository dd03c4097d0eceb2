"""What has been generated for one choice, between its pipeline and its client.

The pipeline never waits for the client. What a slow client has not read stays here, and counts
against the memory budget.
"""

import asyncio
from array import array
from collections.abc import Callable

from actors.api.inputs.query import Query
from actors.api.memory.budget import MemoryAccount
from actors.api.memory.footprint import token_bytes
from actors.api.outputs.delta import OutputDelta
from actors.api.outputs.text_stream import TextStream
from actors.messages import FinishReason, Token


class ChoiceOutput:
    def __init__(
        self,
        index: int,
        query: Query,
        text: TextStream,
        changed: asyncio.Event,
        on_token: "Callable[[ChoiceOutput], None]",
        memory: MemoryAccount,
        *,
        leads: bool,
        logprobs: bool,
    ) -> None:
        """A request's answers share `changed`. The first choice of each prompt `leads`."""
        self.index = index
        self.leads = leads
        self.query = query
        self.tokens = array("i")
        self.finish_reason: FinishReason | None = None
        # Set once the choice's prompt has been through the model.
        self.begun = asyncio.Event()
        self._changed = changed
        self._on_token = on_token
        self._text = text
        self._text_to_check: list[str] = []
        self._memory = memory
        self._logprobs = logprobs
        self._token_bytes = token_bytes(query.sampling.top_logprobs if logprobs else None)
        self._taken = 0  # tokens
        self._unsent_text = bytearray()
        self._unsent_draws: list[Token] = []

    @property
    def has_text_to_send(self) -> bool:
        reasoning = self._text.reasoning
        return bool(self._unsent_text) or (reasoning is not None and reasoning.has_unread)

    @property
    def reasoning_tokens(self) -> int | None:
        """The number of reasoning tokens. None unless the model may reason."""
        return None if self._text.reasoning is None else self._text.reasoning.tokens

    def append(self, token: Token) -> None:
        """Raises ApiError if the memory budget cannot hold more of the answer."""
        if not self.tokens:
            self.begun.set()
        self._changed.set()
        length = self.query.length
        if length.max_tokens == 0:  # an engine samples a token even if only the prompt is wanted
            self.finish_reason = "length"
            self._on_token(self)
            return
        self.tokens.append(token.token)
        self._on_token(self)
        self._memory.generated(self._token_bytes)
        if self._logprobs:
            self._unsent_draws.append(token)
        if token.finish == "stop":
            text = self._text.finish(stop_token=token.token)
        else:
            text = self._text.push(token.token, may_stop=len(self.tokens) > length.min_tokens)
            text += self._text.finish() if token.finish else ""
        if self.query.prompt.check_answer is not None:
            self._text_to_check.append(text)
        self._unsent_text += text.encode()
        self.finish_reason = "stop" if self._text.stopped else token.finish

    async def check(self) -> None:
        """Raises ApiError if the answer breaks its schema. A truncated answer is not checked."""
        check_answer = self.query.prompt.check_answer
        if check_answer is not None and self.finish_reason == "stop" and not self._text.stopped:
            await check_answer("".join(self._text_to_check))

    def enforce_thinking_budget(self, max_tokens: int) -> bool:
        """Appends the closing tag once the budget is spent. If so, the engine must start over."""
        reasoning = self._text.reasoning
        if reasoning is None or not reasoning.over_budget:
            return False
        block = reasoning.block
        if self.query.prompt.grammar and block.tag_tokens is None and self._text.mid_character:
            return False  # a grammar that matches the block as text needs whole characters
        for token in block.closing_tokens:
            if self.finish_reason is None:
                is_last = len(self.tokens) + 1 >= max_tokens
                self.append(Token("", token, 0.0, "length" if is_last else None))
        return True

    def take(self, *, last: bool = False) -> OutputDelta:
        """What came since the last call. Only the `last` piece says how the choice ended."""
        text, draws = self._unsent_text.decode(), self._unsent_draws
        self._unsent_text, self._unsent_draws = bytearray(), []
        tokens, self._taken = self.tokens[self._taken :], len(self.tokens)
        return OutputDelta(
            self.index,
            self.query.prompt,
            text,
            draws,
            finish_reason=self.finish_reason if last else None,
            reasoning="" if self._text.reasoning is None else self._text.reasoning.take(),
            size=len(tokens) * self._token_bytes,
            stop_string=self._text.stop_string,
            tokens=tokens,
        )
