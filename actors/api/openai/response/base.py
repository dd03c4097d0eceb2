"""What OpenAI's JSON for chat and for completions have in common, whole or in chunks."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import msgspec

from actors.api.dialect import Json, Response
from actors.api.errors import ApiError
from actors.api.inputs.query import Prompt
from actors.api.inputs.request import Options
from actors.api.inputs.tokenizer.vocabulary import Vocabulary
from actors.api.openai.errors import error_body
from actors.api.outputs.delta import OutputDelta, Usage
from npu.batch import SampledToken

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks

_DONE = b"[DONE]"


class ChoicesResponse(Response):
    """An answer with a list of choices. It takes each choice's pieces in order."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, options: Options, vocabulary: Vocabulary) -> None:
        super().__init__(f"{self.id_prefix}-{uuid.uuid4().hex}", options)
        self._vocabulary = vocabulary
        self._head = {"id": self.id, "created": int(time.time()), "model": model}
        # The bytes that precede a chunk's choice, cached once the first chunk is written.
        self._opening: bytes | None = None

    @property
    def needs_usage(self) -> bool:
        return self.options.continuous_usage

    def cost(self, piece: OutputDelta) -> int:
        options = self.options
        if options.prompt_logprobs is not None:
            return super().cost(piece) + piece.prompt.length * (1 + options.prompt_logprobs)
        return super().cost(piece)

    def whole(
        self, pieces: Sequence[OutputDelta], usage: Usage, *, first: bool = True, last: bool = True
    ) -> bytes:
        parts = [msgspec.json.encode(self._whole_choice(piece)) for piece in pieces]
        opening = self._before_choices(self.whole_object, pieces[0]) if first else b","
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
        """The chunks, without SSE framing. Each has one choice: many clients read only the first.

        `usage` is needed only with `continuous_usage`.
        """
        closing = b"]}"
        if self.options.include_usage:  # null until the last chunk, unless it is asked for in all
            so_far = _usage(usage) if usage and self.options.continuous_usage else None
            closing = b'],"usage":%b}' % msgspec.json.encode(so_far)
        chunks = []
        for piece in pieces:
            if (choice := self._chunk_choice(piece)) is not None:
                opening = self._opening or self._before_choices(self.chunk_object, piece)
                self._opening = self._opening or self._before_choices(self.chunk_object, None)
                chunks.append(opening + msgspec.json.encode(choice) + closing)
        return chunks

    def usage_chunk(self, usage: Usage) -> bytes:
        return self._encode(self.chunk_object, choices=[], usage=_usage(usage))

    @abstractmethod
    def _whole_choice(self, piece: OutputDelta) -> Json: ...

    @abstractmethod
    def _chunk_choice(self, piece: OutputDelta) -> Json | None:
        """The choice for a chunk. None if there is nothing to send yet."""

    def _beside_choices(self, prompt: Prompt) -> Json:
        """Further fields of the whole answer, or of its first chunk."""
        return {}

    def _about_prompt(self, prompt: Prompt) -> Json:
        """What vLLM's return_token_ids and prompt_logprobs ask for."""
        about: Json = {}
        if self.options.return_token_ids:
            about["prompt_token_ids"] = prompt.tokens
        if (alternatives := self.options.prompt_logprobs) is not None:
            # Nothing comes before the first token, so it has no probability.
            scores = (frozen(self._ranked(score, alternatives)) for score in prompt.scores)
            about["prompt_logprobs"] = [None, *scores]
        return about

    def _token_ids(self, tokens: Sequence[int]) -> Json:
        return {"token_ids": list(tokens)} if self.options.return_token_ids else {}

    def _ranked(self, score: SampledToken, alternatives: int) -> dict[int, Json]:
        """Ranks a prompt token, listed first.

        Its rank is known only if it is among the top ones.
        """
        ranks = {token: rank for rank, (token, _) in enumerate(score.top, 1)}
        return {
            token: {
                "logprob": max(LOWEST_LOGPROB, logprob),
                "rank": ranks.get(token),
                "decoded_token": self._vocabulary.bytes_of(token).decode(errors="replace"),
            }
            for token, logprob in ((score.token, score.logprob), *score.top[:alternatives])
        }

    def _before_choices(self, kind: str, first: OutputDelta | None) -> bytes:
        fields = {} if first is None else self._beside_choices(first.prompt)
        return self._encode(kind, **fields, choices=[]).removesuffix(b"]}")

    def _encode(self, kind: str, **fields: object) -> bytes:
        return msgspec.json.encode({**self._head, "object": kind, **fields})


def frozen(value: object) -> msgspec.Raw:
    """Encodes part of an answer now. Encoding holds the GIL, so it is done a little at a time."""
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
