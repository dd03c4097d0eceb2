"""The body of POST /v1/completions."""

import msgspec

from actors.api.errors import invalid
from actors.api.inputs.model_rules import ModelRules, check_tokens
from actors.api.inputs.request import CompletionRequest, prompt_param
from actors.api.openai.request.constraint import parse_constraint
from actors.api.openai.request.options import MAX_TOP_LOGPROBS, Number, SentOptions, read_options
from actors.api.openai.request.unsupported import NOT_IN_COMPLETIONS
from actors.api.parsing.body import clean_body, decode, whole

MAX_CHOICES = 1024
_DEFAULT_TOKENS = 16  # OpenAI's, on this route alone


class _Body(SentOptions):
    prompt: str | list[int | str | list[int]]
    add_special_tokens: bool | None = None
    echo: bool | None = None
    logprobs: bool | Number | None = None


_DECODER = msgspec.json.Decoder(_Body, strict=False)


def parse_completion(body: bytes, rules: ModelRules) -> CompletionRequest:
    """Returns the request or raises ApiError, whatever the bytes. Pure."""
    body = clean_body(body)
    sent = decode(body, _DECODER)
    NOT_IN_COMPLETIONS.refuse(body)
    top_logprobs = None
    if sent.logprobs is not None and sent.logprobs is not False:  # as chat would spell it
        top_logprobs = whole(sent.logprobs, "logprobs", 0, MAX_TOP_LOGPROBS)
    options = read_options(
        sent, rules, top_logprobs=top_logprobs, fewest_tokens=0, default_tokens=_DEFAULT_TOKENS
    )
    prompts = _prompts(sent.prompt)
    if (choices := len(prompts) * options.n) > MAX_CHOICES:
        problem = f"times n makes {choices} choices, and a request may have {MAX_CHOICES}"
        raise invalid("prompt", problem)
    for index, prompt in enumerate(prompts):
        if isinstance(prompt, list):
            check_tokens(prompt, rules, prompt_param(index, len(prompts)))
    return CompletionRequest(
        options=options,
        prompts=prompts,
        add_special_tokens=sent.add_special_tokens is not False,
        echo=bool(sent.echo),
        constraint=parse_constraint(body),
    )


def _prompts(sent: str | list[int | str | list[int]]) -> list[str | list[int]]:
    if isinstance(sent, str):
        return [sent]
    if not sent:
        raise invalid("prompt", "is empty")
    batch: list[str | list[int]] = [each for each in sent if not isinstance(each, int)]
    if not batch:
        return [[each for each in sent if isinstance(each, int)]]
    if len(batch) < len(sent):
        raise invalid("prompt", "mixes token ids with whole prompts")
    return batch
