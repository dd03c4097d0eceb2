"""What an engine hands to a model step, and what comes back. Free of torch."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec


class Sampling(msgspec.Struct, frozen=True):
    """A draw depends on the logits, the seed and the position alone, so any replica repeats it."""

    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0  # 0 <= seed < 2**64
    top_k: int = 0  # 0 keeps all
    min_p: float = 0.0
    # The first two count the output alone, and the third the prompt as well.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    # How many of the likeliest tokens each Draw lists.
    top_logprobs: int = 0


@dataclass(slots=True)
class Chunk:
    """The next tokens of one sequence. The KV of all tokens before `start` is in `blocks`."""

    tokens: Sequence[int]
    start: int
    blocks: Sequence[int]
    # Set if a token is to be drawn after the chunk's last one.
    sampling: Sampling | None = None
    # (offset in `tokens`, whole rows of image embeddings that take those tokens' place)
    embeddings: Sequence[tuple[int, memoryview]] = ()


@dataclass(slots=True)
class Draw:
    token: int
    # Of the model's own distribution, before temperature and top_p. NaN if the logits were.
    logprob: float
    # (token, log-probability), the likeliest first
    top: tuple[tuple[int, float], ...] = ()
