"""Separates the think block at the start of an output from the answer that follows it."""

from enum import Enum, auto

from actors.api.inputs.reasoning import CLOSE_TAG, OPEN_TAG, ThinkBlock

# Templates put a blank line between the block and the answer. More belongs to the answer.
_GAP_NEWLINES = 2


class _Phase(Enum):
    START = auto()  # only blanks have come, so the opening tag may still follow
    REASONING = auto()
    GAP = auto()
    ANSWER = auto()


class ReasoningStream:
    """Takes each token with its text. The tags and the newlines beside them go to neither side.

    Where the model has a token for each tag, only that token counts as the tag, as in a grammar.
    """

    def __init__(self, block: ThinkBlock, *, continues: bool) -> None:
        """If the output `continues` a message, a newline at its start is part of the text."""
        self.block = block
        self.tokens = 0  # between the tags
        self.closed = False
        self._phase = _Phase.START
        self._inside = block.opened
        self._after_opening_tag = not continues
        self._gap_left = _GAP_NEWLINES
        self._held = ""  # the beginning of a tag, perhaps, or the newlines before one
        self._unread: list[str] = []

    @property
    def over_budget(self) -> bool:
        budget = self.block.budget
        return self._inside and budget is not None and self.tokens >= budget

    @property
    def has_unread(self) -> bool:
        return bool(self._unread)

    def is_tag(self, token: int) -> bool:
        return token in (self.block.tag_tokens or ())

    def push(self, token: int, text: str) -> str:
        """Returns the part of the text that belongs to the answer. `take` gives the reasoning."""
        if self._phase is _Phase.ANSWER:
            return text
        tags = self.block.tag_tokens
        was_inside = self._inside
        if self._phase is _Phase.START:
            text = self._start(text, may_open=tags is None or token == tags[0])
        if self._phase is _Phase.REASONING:
            text = self._reason(text, may_close=tags is None or token == tags[1])
        # past the budget, the closing tag is forced
        if was_inside and self._inside and not self.over_budget:
            self.tokens += 1
        return self._skip_gap(text) if self._phase is _Phase.GAP else text

    def finish(self, rest: str) -> str:
        """Releases what was held back, and `rest`. Returns them if they belong to the answer."""
        held, self._held = self._held + rest, ""
        if not self._inside:
            return held
        self._write(held)
        return ""

    def take(self) -> str:
        """The reasoning that has come since the last call."""
        unread, self._unread = self._unread, []
        return "".join(unread)

    def _start(self, text: str, *, may_open: bool) -> str:
        """Some models write the opening tag even when the prompt already has it."""
        text, self._held = self._held + text, ""
        said = text.lstrip()
        if may_open and said.startswith(OPEN_TAG):
            self._phase, self._inside, self._after_opening_tag = _Phase.REASONING, True, True
            return said.removeprefix(OPEN_TAG)
        if not said or (may_open and OPEN_TAG.startswith(said)):
            self._held = text
            return ""
        self._phase = _Phase.REASONING if self._inside else _Phase.ANSWER
        return text

    def _reason(self, text: str, *, may_close: bool) -> str:
        text, self._held = self._held + text, ""
        if may_close and CLOSE_TAG in text:
            reasoning, _, answer = text.partition(CLOSE_TAG)
            self._write(reasoning.rstrip("\n"))
            self._phase, self._inside, self.closed = _Phase.GAP, False, True
            return answer
        end = text.rfind("<")
        if end < 0 or not (may_close and CLOSE_TAG.startswith(text[end:])):
            end = len(text)
        safe = text[:end].rstrip("\n")
        self._held = text[len(safe) :]
        self._write(safe)
        return ""

    def _skip_gap(self, text: str) -> str:
        while self._gap_left and text.startswith("\n"):
            self._gap_left, text = self._gap_left - 1, text[1:]
        if text:
            self._phase = _Phase.ANSWER
        return text

    def _write(self, reasoning: str) -> None:
        if self._after_opening_tag:
            reasoning = reasoning.lstrip("\n")
        if reasoning:
            self._after_opening_tag = False
            self._unread.append(reasoning)
