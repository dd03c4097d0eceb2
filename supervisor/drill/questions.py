"""Questions whose answers were recorded on an idle server, and the check of a later answer."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, Literal

from supervisor.drill.client import Outcome, Rival
from supervisor.drill.prompts import Chat, with_image

# `tied` means that the answer diverged from the known one at a token that rounding decides.
# `reported` means that it was wrong, and that a `corrupt` verdict has listed it.
Grade = Literal["right", "tied", "reported", "wrong"]

# The largest lead, in nats, that a different order of additions can reverse. In bfloat16 a logit of
# 16 to 32 moves in steps of 0.125.
TIE_16_BIT, TIE_FLOAT32 = 0.25, 0.001


@dataclass(eq=False)
class Question:
    chat: Chat
    tokens: int
    photo: bytes | None = None
    # Further fields of the request. Unless they say otherwise it is greedy, and runs to `tokens`.
    options: Mapping[str, Any] = field(default_factory=dict)
    known: Outcome | None = None
    detail: Literal["low", "high"] = "low"  # of the photo

    def body(self, tokens: int) -> dict[str, Any]:
        chat = with_image(self.chat, self.photo, detail=self.detail) if self.photo else self.chat
        return {
            "messages": chat,
            "max_tokens": tokens,
            "ignore_eos": True,
            "skip_special_tokens": False,
            "temperature": 0,
            # The seed changes no answer. It keeps the quarantine from seeing a client's retry.
            "seed": random.getrandbits(62),
            **self.options,
        }

    def grade(self, outcome: Outcome, tokens: int, tie: float) -> Grade:
        """Grades the text so far, which is all or part of an answer to `body(tokens)`."""
        if (known := self.known) is None:
            return "right"
        text = outcome.text.rstrip("\ufffd")  # it may end inside a character
        if not known.text.startswith(text):
            at = next(at for at, (a, b) in enumerate(zip_longest(known.text, text)) if a != b)
            close = any(each.behind < tie and _took(each, text, at) for each in known.rivals)
            return "tied" if close else "wrong"
        if outcome.error is None and outcome.output_tokens is not None:
            due = min(tokens, known.output_tokens or 0)
            if (outcome.prompt_tokens, outcome.output_tokens) != (known.prompt_tokens, due):
                return "wrong"
            if due == known.output_tokens and outcome.text != known.text:
                return "wrong"
        return "right"


def _took(rival: Rival, text: str, at: int) -> bool:
    """Whether `text` diverged from the known answer at `at` by taking the runner-up's token."""
    if not rival.start <= at < rival.start + max(len(rival.chosen), len(rival.token), 1):
        return False
    # Part of a character has no spelling to compare.
    unspelled = "\ufffd" in rival.token or rival.token.startswith("bytes:")
    return unspelled or text.startswith(rival.token, rival.start)
