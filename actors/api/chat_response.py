"""OpenAI's JSON for one chat completion, whole or in chunks."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from actors.api.chat_request import ChatRequest
from actors.api.prompt import ChatTokenizer

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks

_Json = dict[str, object]


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0  # those of the prompt that came from the prefix cache


class ChatResponse:
    """`draws` are the (token, log-probability) pairs generated since the last chunk."""

    def __init__(self, model: str, request: ChatRequest, tokenizer: ChatTokenizer) -> None:
        self._head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._vocabulary = tokenizer.vocabulary
        self._wants_logprobs = request.logprobs
        # A stream that ends with a usage chunk has a null usage in all the others.
        self._no_usage_yet: _Json = {"usage": None} if request.include_usage else {}
        self._role_sent = False

    def chunk(
        self, text: str, draws: Sequence[tuple[int, float]], finish_reason: str | None = None
    ) -> bytes:
        """One chunk, without SSE framing.

        The role comes with the first text, since benchmarks time the first chunk as a token.
        """
        delta = {"content": text} if self._role_sent else {"role": "assistant", "content": text}
        self._role_sent = True
        choice = self._choice({"delta": delta}, draws, finish_reason)
        return self._encode("chat.completion.chunk", {"choices": [choice], **self._no_usage_yet})

    def usage_chunk(self, usage: Usage) -> bytes:
        return self._encode("chat.completion.chunk", {"choices": [], "usage": _usage(usage)})

    def whole(
        self, text: str, draws: Sequence[tuple[int, float]], finish_reason: str, usage: Usage
    ) -> bytes:
        message = {"role": "assistant", "content": text, "refusal": None}
        choice = self._choice({"message": message}, draws, finish_reason)
        return self._encode("chat.completion", {"choices": [choice], "usage": _usage(usage)})

    def _encode(self, kind: str, fields: _Json) -> bytes:
        return msgspec.json.encode({**self._head, "object": kind, **fields})

    def _choice(
        self, said: _Json, draws: Sequence[tuple[int, float]], finish_reason: str | None
    ) -> _Json:
        logprobs = None
        if self._wants_logprobs:
            logprobs = {"content": [self._logprob(*draw) for draw in draws], "refusal": None}
        return {"index": 0, **said, "logprobs": logprobs, "finish_reason": finish_reason}

    def _logprob(self, token: int, logprob: float) -> _Json:
        data = self._vocabulary.bytes_of(token)
        return {
            "token": data.decode(errors="replace"),
            "logprob": max(_LOWEST_LOGPROB, logprob),
            "bytes": list(data),
            "top_logprobs": [],
        }


def _usage(usage: Usage) -> _Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
