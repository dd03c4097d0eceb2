"""What OpenAI's JSON for chat and for completions have in common, whole or in chunks."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import msgspec

from actors.api.dialect import Json, Response
from actors.api.errors import ApiError
from actors.api.inputs.request import Options
from actors.api.openai.errors import error_body
from actors.api.outputs.delta import OutputDelta, Usage

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks

_DONE = b"[DONE]"


class ChoicesResponse(Response):
    """An answer with a list of choices. It takes each choice's pieces in order."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, options: Options) -> None:
        super().__init__(f"{self.id_prefix}-{uuid.uuid4().hex}", options)
        self._head = {"id": self.id, "created": int(time.time()), "model": model}
        # All that stands before a chunk's choice.
        self._opening = self._encode(self.chunk_object, choices=[]).removesuffix(b"]}")

    @property
    def needs_usage(self) -> bool:
        return self.options.continuous_usage

    def whole(
        self, pieces: Sequence[OutputDelta], usage: Usage, *, first: bool = True, last: bool = True
    ) -> bytes:
        parts = [msgspec.json.encode(self._whole_choice(piece)) for piece in pieces]
        opening = self._encode(self.whole_object, choices=[]).removesuffix(b"]}") if first else b","
        closing = b'],"usage":%b}' % msgspec.json.encode(_usage(usage)) if last else b""
        return b"".join([opening, b",".join(parts), closing])

    def events(self, pieces: Sequence[OutputDelta], usage: Usage | None) -> bytes:
        return _events(self.chunks(pieces, usage))

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def closing(self, usage: Usage) -> bytes:
        return _events([self.usage_chunk(usage), _DONE] if self.options.include_usage else [_DONE])

    def failure(self, error: ApiError) -> bytes:
        return _events([msgspec.json.encode(error_body(error)), _DONE])

    def chunks(self, pieces: Sequence[OutputDelta], usage: Usage | None) -> list[bytes]:
        """Without SSE framing. Each has one choice, since many clients read only the first.

        `usage` is needed only with `continuous_usage`.
        """
        closing = b"]}"
        if self.options.include_usage:  # null until the last chunk, unless it is asked for in all
            so_far = _usage(usage) if usage and self.options.continuous_usage else None
            closing = b'],"usage":%b}' % msgspec.json.encode(so_far)
        chunks = []
        for piece in pieces:
            if (choice := self._chunk_choice(piece)) is not None:
                chunks.append(self._opening + msgspec.json.encode(choice) + closing)
        return chunks

    def usage_chunk(self, usage: Usage) -> bytes:
        return self._encode(self.chunk_object, choices=[], usage=_usage(usage))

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


def _usage(usage: Usage) -> Json:
    details = {"cached_tokens": usage.cached_tokens}
    if usage.image_tokens:
        details["image_tokens"] = usage.image_tokens
    counts: Json = {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": details,
    }
    if usage.reasoning_tokens is not None:
        counts["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning_tokens}
    return counts


def _events(chunks: list[bytes]) -> bytes:
    return b"data: %b\n\n" % b"\n\ndata: ".join(chunks) if chunks else b""
