"""What an engine hands to a model step, and what comes back. Free of torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import msgspec

# An image in a sequence: the index of its first embedding row, and its layout's rows and columns.
Grid = tuple[int, int, int]


@dataclass(frozen=True)
class Steps:
    """The largest steps that the engine will ask for, and whether a card captures decode graphs."""

    max_tokens: int = 512
    max_sequences: int = 256
    graphs: bool = False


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
    # How many of the likeliest tokens each SampledToken lists.
    top_logprobs: int = 0

    @property
    def adjusts_logits(self) -> bool:
        penalties = (self.presence_penalty, self.frequency_penalty, self.repetition_penalty)
        return penalties != (0, 0, 1) or bool(self.logit_bias)


@dataclass(slots=True)
class LogitsConstraints:
    """What one draw must heed. Without them, a Sampling's bias and penalties are not applied."""

    # The whole sequence, whose last `generated` tokens are output.
    tokens: Sequence[int]
    generated: int = 0
    # Not drawn, unless nothing else can be.
    banned: Sequence[int] = ()
    # Asked after the forward pass, so that it can be worked out meanwhile. Gives a bit for each
    # token that may be drawn, lowest first and not all zero, or None if it is not ready.
    mask: Callable[[], bytes | None] | None = None


@dataclass(slots=True)
class Scoring:
    """Asks a step how likely a prompt's tokens were. The step fills in `scores`."""

    # The token that follows each of the chunk's, as far as the prompt goes.
    targets: Sequence[int]
    top_logprobs: int = 0
    scores: list["SampledToken"] = field(default_factory=list)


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
    rules: LogitsConstraints | None = None
    scoring: Scoring | None = None
    # All of the sequence's images, in order, wherever the chunk lies. Only M-RoPE heeds them.
    grids: Sequence[Grid] = ()

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(slots=True)
class SampledToken:
    token: int
    # Of the model's own distribution, before all that Sampling does. NaN if the logits were.
    logprob: float
    # (token, log-probability), the likeliest first
    top: tuple[tuple[int, float], ...] = ()
