"""The bodies of POST /tokenize and POST /detokenize, as vLLM takes them."""

import msgspec

from actors.api.errors import invalid
from actors.api.inputs.model_rules import ModelRules, check_tokens
from actors.api.inputs.request import DetokenizeRequest, TokenizeRequest
from actors.api.openai.request.chat import parse_chat
from actors.api.openai.request.options import ModelName
from actors.api.parsing.body import clean_body, decode


class _Body(msgspec.Struct):
    model: ModelName | None = None
    prompt: str | None = None
    messages: list[msgspec.Raw] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class _Tokens(msgspec.Struct):
    tokens: list[int]
    model: ModelName | None = None


_TOKENIZE = msgspec.json.Decoder(_Body, strict=False)
_DETOKENIZE = msgspec.json.Decoder(_Tokens)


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
    sent = decode(clean_body(body), _DETOKENIZE)
    check_tokens(sent.tokens, rules, "tokens")
    return DetokenizeRequest(sent.model, sent.tokens)
