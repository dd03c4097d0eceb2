"""What has been generated for a request, between its pipeline and its client.

The pipeline never waits for the client. What a slow one has not read stays here, and is bounded by
the request's `max_tokens`.
"""

import asyncio

from actors.api.text_stream import TextStream
from actors.messages import FinishReason, Token


class Answer:
    def __init__(self, text: TextStream) -> None:
        self.prompt_tokens = 0
        self.tokens: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.changed = asyncio.Event()
        self._text = text
        self._unsent_text: list[str] = []
        self._unsent_draws: list[tuple[int, float]] = []

    @property
    def has_text_to_send(self) -> bool:
        return bool(self._unsent_text)

    def append(self, token: Token) -> None:
        self.tokens.append(token.token)
        self._unsent_draws.append((token.token, token.logprob))
        # A stop token is counted, but it is no part of the text.
        text = "" if token.finish == "stop" else self._text.push(token.token)
        if token.finish is not None:
            text += self._text.finish()
        if text:
            self._unsent_text.append(text)
        self.finish_reason = "stop" if self._text.stopped else token.finish
        self.changed.set()

    def take(self) -> tuple[str, list[tuple[int, float]]]:
        """The text and the (token, log-probability) pairs that came since the last call."""
        taken = "".join(self._unsent_text), self._unsent_draws
        self._unsent_text, self._unsent_draws = [], []
        return taken
