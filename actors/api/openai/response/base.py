"""What OpenAI's JSON for chat and for completions have in common, whole or in chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import msgspec

from actors.api.lifecycle.output import OutputDelta
from actors.api.openai.request.options import Options

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks

Json = dict[str, object]


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    # Of the prompt's: those that came from the prefix cache, and those that stand for images.
    cached_tokens: int = 0
    image_tokens: int = 0
    # Of the completion's. None unless the model may reason.
    reasoning_tokens: int | None = None

    def json(self) -> Json:
        details = {"cached_tokens": self.cached_tokens}
        if self.image_tokens:
            details["image_tokens"] = self.image_tokens
        usage: Json = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": details,
        }
        if self.reasoning_tokens is not None:
            usage["completion_tokens_details"] = {"reasoning_tokens": self.reasoning_tokens}
        return usage


class Response(ABC):
    """Takes each choice's pieces in order, from one thread at a time."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, options: Options) -> None:
        self.options = options
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        # All that stands before a chunk's choice.
        self._opening = self._encode(self.chunk_object, choices=[]).removesuffix(b"]}")

    def whole(self, pieces: Sequence[OutputDelta], usage: Usage) -> bytes:
        choices = [frozen(self._whole_choice(piece)) for piece in pieces]
        return self._encode(self.whole_object, choices=choices, usage=usage.json())

    def whole_choices(self, pieces: Sequence[OutputDelta]) -> bytes:
        """Some of the choices of `whole`, for an answer that is too large to build at once."""
        return b",".join(msgspec.json.encode(self._whole_choice(piece)) for piece in pieces)

    def around_choices(self, usage: Usage) -> tuple[bytes, bytes]:
        """What `whole` has before its choices, and after them."""
        opening = self._encode(self.whole_object, choices=[]).removesuffix(b"]}")
        return opening, b'],"usage":%b}' % msgspec.json.encode(usage.json())

    def chunks(self, pieces: Sequence[OutputDelta], usage: Usage | None) -> list[bytes]:
        """Without SSE framing. Each has one choice, since many clients read only the first.

        `usage` is needed only with `continuous_usage`.
        """
        closing = b"]}"
        if self.options.include_usage:  # null until the last chunk, unless it is asked for in all
            so_far = usage.json() if usage and self.options.continuous_usage else None
            closing = b'],"usage":%b}' % msgspec.json.encode(so_far)
        chunks = []
        for piece in pieces:
            if (choice := self._chunk_choice(piece)) is not None:
                chunks.append(self._opening + msgspec.json.encode(choice) + closing)
        return chunks

    def usage_chunk(self, usage: Usage) -> bytes:
        return self._encode(self.chunk_object, choices=[], usage=usage.json())

    def cost(self, piece: OutputDelta) -> int:
        """About how many JSON objects it takes to write."""
        return len(piece.draws) * (1 + self.options.sampling.top_logprobs)

    @abstractmethod
    def _whole_choice(self, piece: OutputDelta) -> Json: ...

    @abstractmethod
    def _chunk_choice(self, piece: OutputDelta) -> Json | None:
        """None if there is nothing to say yet."""

    def _encode(self, kind: str, **fields: object) -> bytes:
        return msgspec.json.encode({**self._head, "object": kind, **fields})


def frozen(value: object) -> msgspec.Raw:
    """Encoding holds the GIL, so a large answer is encoded a little at a time."""
    return msgspec.Raw(msgspec.json.encode(value))
