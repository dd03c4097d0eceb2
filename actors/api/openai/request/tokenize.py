"""The bodies of POST /tokenize and POST /detokenize, as vLLM takes them."""

from dataclasses import dataclass

import msgspec

from actors.api.inputs.model_rules import ModelRules
from actors.api.openai.request.body import clean_body, decode, invalid
from actors.api.openai.request.chat import ChatRequest, parse_chat
from actors.api.openai.request.options import ModelName, check_tokens


@dataclass(frozen=True, slots=True)
class TokenizeRequest:
    model: str | None
    content: str | ChatRequest
    add_special_tokens: bool
    return_token_strs: bool


class DetokenizeRequest(msgspec.Struct, frozen=True):
    tokens: list[int]
    model: ModelName | None = None


class _Body(msgspec.Struct):
    model: ModelName | None = None
    prompt: str | None = None
    messages: list[msgspec.Raw] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


_TOKENIZE = msgspec.json.Decoder(_Body, strict=False)
_DETOKENIZE = msgspec.json.Decoder(DetokenizeRequest)


def parse_tokenize(body: bytes, rules: ModelRules) -> TokenizeRequest:
    """Returns the request or raises ApiError, whatever the bytes."""
    sent = decode(clean_body(body), _TOKENIZE)
    if (sent.prompt is None) == (sent.messages is None):
        raise invalid("prompt", "or messages is required, and only one of them")
    return TokenizeRequest(
        model=sent.model,
        content=parse_chat(body, rules) if sent.prompt is None else sent.prompt,
        add_special_tokens=sent.add_special_tokens is not False,
        return_token_strs=bool(sent.return_token_strs),
    )


def parse_detokenize(body: bytes, rules: ModelRules) -> DetokenizeRequest:
    """Returns the request or raises ApiError, whatever the bytes."""
    request = decode(clean_body(body), _DETOKENIZE)
    check_tokens(request.tokens, rules, "tokens")
    return request
