"""Whether a model reasons in a think block, and how a request controls that through its prompt."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

OPEN_TAG, CLOSE_TAG = "<think>", "</think>"

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)

# Whether a grammar's output begins inside a think block, or may begin with one.
ThinkStart = Literal["opened", "optional"]


@dataclass(frozen=True, slots=True)
class ReasoningOptions:
    effort: Effort | None = None
    # The most tokens that may stand between the tags.
    budget: int | None = None
    # Whether the client wants to read the reasoning.
    include: bool = True


@dataclass(frozen=True, slots=True)
class ThinkBlock:
    """The think block with which the answers to one prompt may begin."""

    # The ids of the two tags. None if the model spells them with several tokens.
    tag_tokens: tuple[int, int] | None
    # The tokens that end the block once its budget is spent.
    closing_tokens: tuple[int, ...]
    # The prompt ends inside the block, so the output has only the closing tag.
    opened: bool = False
    # The prompt allows reasoning, so a grammar has to allow it too.
    expected: bool = True
    budget: int | None = None

    @property
    def start(self) -> ThinkStart | None:
        return "opened" if self.opened else "optional" if self.expected else None


class ReasoningFormat:
    """What a chat template and its tokenizer reveal about the model's reasoning."""

    def __init__(
        self,
        template_source: str,
        renders_with: Callable[[Mapping[str, object]], bool],
        encode: Callable[[str], Sequence[int]],
    ) -> None:
        """`renders_with` says whether the template accepts some variables."""
        opening, closing = encode(OPEN_TAG), encode(CLOSE_TAG)
        self._tag_tokens = (opening[0], closing[0]) if len(opening) == len(closing) == 1 else None
        self._closing_tokens = tuple(closing)
        self._in_template = OPEN_TAG in template_source or CLOSE_TAG in template_source
        # A fine-tune may still reason although its template was replaced by a plain one.
        self._reasons = self._in_template or self._tag_tokens is not None
        self._efforts = [each for each in EFFORTS if renders_with({"reasoning_effort": each})]

    def variables(self, options: ReasoningOptions) -> dict[str, object]:
        """The template variables that ask for `options`."""
        if options.effort == "none" or options.budget == 0:
            return {"enable_thinking": False} | (
                {"reasoning_effort": "none"} if "none" in self._efforts else {}
            )
        if options.effort is None:
            return {}
        # A template raises on a level that it does not know, so it gets the nearest that it does.
        wanted = EFFORTS.index(options.effort)
        known = [each for each in reversed(self._efforts) if each != "none"]
        nearest = min(known, key=lambda each: abs(EFFORTS.index(each) - wanted), default=None)
        return {"enable_thinking": True} | ({"reasoning_effort": nearest} if nearest else {})

    def think_block(
        self, prompt_end: str, continued: str | None, budget: int | None
    ) -> ThinkBlock | None:
        """None if all of the output is the answer.

        `continued` is the text of the final message, if the model is to go on with it.
        """
        if not self._reasons:
            return None
        if continued:
            opened = continued.rfind(OPEN_TAG) > continued.rfind(CLOSE_TAG)
            if not opened:
                return None
        else:
            opened = prompt_end.rstrip().endswith(OPEN_TAG)
        closed = prompt_end.rstrip().endswith(CLOSE_TAG)
        expected = self._in_template and not closed and budget != 0
        return ThinkBlock(self._tag_tokens, self._closing_tokens, opened, expected, budget)
