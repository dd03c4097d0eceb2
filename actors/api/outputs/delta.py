"""What generation hands to a dialect: the parts of each choice, and the count of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from actors.api.inputs.query import Prompt
from actors.messages import FinishReason, Token


class OutputDelta(msgspec.Struct, frozen=True):
    """The next part of one choice."""

    index: int
    prompt: Prompt
    text: str
    draws: list[Token]
    finish_reason: FinishReason | None = None
    reasoning: str = ""
    # What it holds of the memory budget until it is sent.
    size: int = 0
    # The stop string that ended the choice, if one did.
    stop_string: str | None = None
    # The ids of the tokens that it covers.
    tokens: Sequence[int] = ()


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    # Of the prompt's: those that came from the prefix cache, and those that stand for images.
    cached_tokens: int = 0
    image_tokens: int = 0
    # Of the completion's. None unless the model may reason.
    reasoning_tokens: int | None = None
