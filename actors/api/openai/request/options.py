"""The fields that every dialect shares, checked so that no value can harm an engine."""

import re
import reprlib
from typing import Annotated, Literal, TypeVar

from msgspec import Meta, Struct

from actors.api.errors import invalid, unsupported
from actors.api.inputs.model_rules import (
    ModelRules,
    Probability,
    RepetitionPenalty,
    Temperature,
    check_tokens,
    no_such_token,
)
from actors.api.inputs.request import Length, Options, Truncation
from actors.api.parsing.body import whole
from npu.batch import Sampling

MAX_N = 128
MAX_TOP_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 1024
MAX_LOGIT_BIASES = 4096
MAX_MODEL_NAME_LENGTH = 4096
MAX_OUTPUT_TOKENS = 2**31 - 1
MAX_CACHE_SALT_LENGTH = 4096
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_LENGTH = 128

# Dividing logits by less than this could overflow, and sampling is effectively greedy.
_COLDEST_TEMPERATURE = 1e-5

T = TypeVar("T")
Number = int | float
ModelName = Annotated[str, Meta(max_length=MAX_MODEL_NAME_LENGTH)]
_Stop = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]
StopStrings = Annotated[list[_Stop], Meta(max_length=MAX_STOP_STRINGS)]
_BadWord = Annotated[str, Meta(max_length=MAX_BAD_WORD_LENGTH, pattern=r"\S")]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Biases = Annotated[
    dict[str, Annotated[float, Meta(ge=-100, le=100)] | None], Meta(max_length=MAX_LOGIT_BIASES)
]


class _StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class SentOptions(Struct, kw_only=True):
    """The options as they are sent. msgspec skips unknown fields without building them.

    Decoding is not strict: as in vLLM, a number or a boolean may come as a string.
    """

    model: ModelName | None = None
    n: Number | None = None
    best_of: Number | None = None
    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: Number | None = None
    min_p: Probability | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: RepetitionPenalty | None = None
    logit_bias: _Biases | None = None
    seed: Number | None = None
    min_tokens: Number | None = None
    max_tokens: Number | None = None
    max_completion_tokens: Number | None = None
    stop: _Stop | StopStrings | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=MAX_STOP_TOKENS)] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    priority: Number | None = None
    prompt_logprobs: Number | None = None
    return_token_ids: bool | None = None
    truncate_prompt_tokens: Number | None = None
    truncation_side: Literal["left", "right"] | None = None
    allowed_token_ids: Annotated[list[int], Meta(min_length=1)] | None = None
    bad_words: Annotated[list[_BadWord], Meta(max_length=MAX_BAD_WORDS)] | None = None
    cache_salt: Annotated[str, Meta(min_length=1, max_length=MAX_CACHE_SALT_LENGTH)] | None = None


def read_options(
    sent: SentOptions,
    rules: ModelRules,
    *,
    top_logprobs: int | None,
    fewest_tokens: int = 1,
    default_tokens: int | None = None,
) -> Options:
    """The keywords are where the routes differ. `top_logprobs` is None for no logprobs."""
    n = whole(_given(sent.n, 1), "n", 1, MAX_N)
    if sent.best_of not in (None, 1, n):
        raise unsupported("best_of", "is not supported by this server; leave it out, and use n")
    if isinstance(sent.seed, float) and not sent.seed.is_integer():
        raise invalid("seed", "must be a whole number")
    stop = [sent.stop] if isinstance(sent.stop, str) else sent.stop or []
    check_tokens(sent.stop_token_ids or (), rules, "stop_token_ids")
    check_tokens(sent.allowed_token_ids or (), rules, "allowed_token_ids")
    prompt_logprobs = _prompt_logprobs(sent)
    streaming = sent.stream_options or _StreamOptions()
    return Options(
        model=sent.model,
        n=n,
        sampling=_sampling(sent, rules, max(top_logprobs or 0, prompt_logprobs or 0)),
        seed=None if sent.seed is None else int(sent.seed) % 2**64,
        length=_length(sent, fewest_tokens, rules.defaults.max_new_tokens or default_tokens),
        stop=tuple(filter(None, stop)),
        stop_tokens=tuple(sent.stop_token_ids or ()),
        ignore_eos=bool(sent.ignore_eos),
        include_stop=bool(sent.include_stop_str_in_output),
        skip_special_tokens=_given(sent.skip_special_tokens, True),
        logprobs=top_logprobs is not None,
        stream=bool(sent.stream),
        include_usage=bool(streaming.include_usage),
        continuous_usage=bool(streaming.include_usage and streaming.continuous_usage_stats),
        priority=whole(sent.priority or 0, "priority", -(2**63), 2**63 - 1),
        cache_salt=sent.cache_salt,
        top_logprobs=top_logprobs or 0,
        prompt_logprobs=prompt_logprobs,
        return_token_ids=bool(sent.return_token_ids),
        truncation=_truncation(sent),
        allowed_tokens=tuple(set(sent.allowed_token_ids or ())) or None,
        bad_words=tuple(sent.bad_words or ()),
    )


def _prompt_logprobs(sent: SentOptions) -> int | None:
    if sent.prompt_logprobs is None:
        return None
    if sent.stream:
        raise invalid("prompt_logprobs", "cannot be streamed; set stream to false")
    return whole(sent.prompt_logprobs, "prompt_logprobs", 0, MAX_TOP_LOGPROBS)


def _truncation(sent: SentOptions) -> Truncation | None:
    if (asked := sent.truncate_prompt_tokens) is None:
        return None
    tokens = None if asked == -1 else whole(asked, "truncate_prompt_tokens", 1, MAX_OUTPUT_TOKENS)
    return Truncation(tokens, keeps_start=sent.truncation_side == "right")


def _sampling(sent: SentOptions, rules: ModelRules, top_logprobs: int) -> Sampling:
    defaults = rules.defaults
    temperature = _given(sent.temperature, defaults.temperature if defaults.do_sample else 0.0)
    top_p = _given(sent.top_p, defaults.top_p)
    top_k = whole(_given(sent.top_k, defaults.top_k), "top_k", -1, 2**63 - 1)
    return Sampling(
        temperature=0.0 if temperature < _COLDEST_TEMPERATURE or top_p == 0 else temperature,
        top_p=top_p or 1.0,
        top_k=top_k if 0 < top_k < rules.vocab else 0,
        min_p=_given(sent.min_p, defaults.min_p),
        presence_penalty=sent.presence_penalty or 0.0,
        frequency_penalty=sent.frequency_penalty or 0.0,
        repetition_penalty=_given(sent.repetition_penalty, defaults.repetition_penalty),
        logit_bias=_logit_bias(sent.logit_bias or {}, rules),
        top_logprobs=min(top_logprobs, rules.vocab),
    )


def _logit_bias(sent: dict[str, float | None], rules: ModelRules) -> dict[int, float]:
    for key in sent:
        if not re.fullmatch(r"[0-9]{1,10}", key) or int(key) >= rules.vocab:
            raise no_such_token("logit_bias", f"the key {reprlib.repr(key)}", rules)
    return {int(key): bias for key, bias in sent.items() if bias}


def _length(sent: SentOptions, fewest_tokens: int, default_tokens: int | None) -> Length:
    max_tokens, param = None, "max_tokens"
    for name in ("max_tokens", "max_completion_tokens"):  # the newer name wins
        if (value := getattr(sent, name)) is not None:
            max_tokens, param = whole(value, name, fewest_tokens, MAX_OUTPUT_TOKENS), name
    min_tokens = whole(sent.min_tokens or 0, "min_tokens", 0, MAX_OUTPUT_TOKENS)
    if max_tokens is not None and min_tokens > max_tokens:
        raise invalid("min_tokens", f"is {min_tokens}, which is more than {param}, {max_tokens}")
    return Length(min_tokens, max_tokens, default_tokens and max(default_tokens, min_tokens), param)


def _given(value: T | None, default: T) -> T:
    return default if value is None else value
