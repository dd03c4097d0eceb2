"""Tokens become text as they arrive, without half a character or the start of a stop string."""

import codecs
from collections.abc import Sequence

from actors.api.inputs.reasoning import CLOSE_TAG, ThinkBlock
from actors.api.inputs.tokenizer.vocabulary import Vocabulary
from actors.api.inputs.tools.format import HERMES_TAGS
from actors.api.outputs.reasoning import ReasoningStream


class TextStream:
    """Turns tokens into text. The pieces, joined, are the text up to the first stop string.

    Bytes that are not UTF-8 become U+FFFD. A think block goes to `reasoning` instead, and the only
    stop string that applies to it is its closing tag.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        stop: Sequence[str] = (),
        *,
        include_stop: bool = False,
        skip_special_tokens: bool = True,
        continues: bool = False,
        think_block: ThinkBlock | None = None,
        has_tools: bool = False,
    ) -> None:
        """If it `continues` a text, its first token keeps the space that begins it.

        If the request `has_tools`, a call's tags are text even where they are special tokens.
        """
        self.stop_string: str | None = None  # Once one is met, nothing more will come out.
        self.reasoning: ReasoningStream | None = None
        if think_block is not None:
            self.reasoning = ReasoningStream(think_block, continues=continues)
        self._vocabulary = vocabulary
        self._stops = tuple(filter(None, stop))
        self._include_stop = include_stop
        self._skip_special_tokens = skip_special_tokens
        self._call_tags = HERMES_TAGS if has_tools else ()
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._first = not continues
        self._between_characters = continues
        self._held = ""  # the beginning of a stop string, perhaps

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    @property
    def mid_character(self) -> bool:
        return bool(self._utf8.getstate()[0])

    def push(self, token: int, *, may_stop: bool = True) -> str:
        """The text that is safe to send now, which may be none.

        Unless it `may_stop`, a stop string that this token completes is ordinary text.
        """
        if self.stopped:
            return ""
        text = self._decode(token)
        if self.reasoning is not None:
            text = self.reasoning.push(token, text)
            if may_stop and self.reasoning.closed and CLOSE_TAG in self._stops:
                self.stop_string = CLOSE_TAG
                return ""
        return self._release(text, may_stop)

    def finish(self, stop_token: int | None = None) -> str:
        """What was held back for tokens that will now never come."""
        text = self.push(stop_token) if stop_token is not None and self._include_stop else ""
        if not self.stopped:
            rest = self._utf8.decode(b"", final=True)
            if self.reasoning is not None:
                rest = self.reasoning.finish(rest)
            text += self._release(rest, may_stop=True)
        held, self._held = self._held, ""
        return text + held

    def _decode(self, token: int) -> str:
        if self._between_characters and (text := self._vocabulary.text_of(token)):
            return text
        is_tag = self.reasoning is not None and self.reasoning.is_tag(token)
        is_tag = is_tag or self._vocabulary.pieces([token])[0] in self._call_tags
        if self._skip_special_tokens and not (is_tag or self._vocabulary.is_text(token)):
            return ""
        text = self._utf8.decode(self._vocabulary.bytes_of(token, first=self._first))
        self._first, self._between_characters = False, not self.mid_character
        return text

    def _release(self, new: str, may_stop: bool) -> str:
        if not self._stops:
            return new
        old, text, self._held = len(self._held), self._held + new, ""
        found = [
            (at, at + len(stop))
            for stop in self._stops
            if may_stop and (at := text.find(stop, max(0, old - len(stop) + 1))) >= 0
        ]
        if found:
            start, end = min(found)
            self.stop_string = text[start:end]
            return text[: end if self._include_stop else start]
        for at in range(len(text)):
            tail = text[at:]
            if any(stop.startswith(tail) for stop in self._stops):
                self._held = tail
                return text[:at]
        return text
