"""Tokens become text as they arrive, without half a character or the start of a stop string."""

import codecs
from collections.abc import Sequence

from actors.api.prompt import ChatTokenizer


class TextStream:
    """The pieces, joined, are the decoded tokens up to the first stop string.

    Special tokens are skipped, and bytes that are not UTF-8 become U+FFFD.
    """

    def __init__(self, tokenizer: ChatTokenizer, stop: Sequence[str]) -> None:
        self.stopped = False  # A stop string was met, and nothing more will come out.
        self._vocabulary = tokenizer.vocabulary
        self._stops = tuple(filter(None, stop))
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._first = True
        self._held = ""  # the beginning of a stop string, perhaps

    def push(self, token: int) -> str:
        """The text that is safe to send now, which may be none."""
        if self.stopped or not self._vocabulary.is_text(token):
            return ""
        data = self._vocabulary.bytes_of(token, first=self._first)
        self._first = False
        return self._release(self._utf8.decode(data))

    def finish(self) -> str:
        """What was held back for tokens that will now never come."""
        if self.stopped:
            return ""
        text = self._release(self._utf8.decode(b"", final=True))
        held, self._held = self._held, ""
        return text + held

    def _release(self, new: str) -> str:
        if not self._stops:
            return new
        text, self._held = self._held + new, ""
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        for at in range(len(text)):
            tail = text[at:]
            if any(stop.startswith(tail) for stop in self._stops):
                self._held = tail
                return text[:at]
        return text
