"""Fields of OpenAI's and vLLM's APIs that change the answer and that we cannot honour yet.

Ignoring one would give a wrong answer under status 200, so each is refused unless its value is
neutral. Fields that are only hints (user, metadata, reasoning_effort, ...) are not listed.
"""

import msgspec

from actors.api.errors import ApiError

# Each field's neutral values. Null is always neutral.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "top_k": (0, -1),
    "min_p": (0,),
    "logit_bias": ({},),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "logits_processors": ([],),
    "top_logprobs": (0,),
    "prompt_logprobs": (),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "echo": (False,),
    "stop_token_ids": ([],),
    "min_tokens": (0,),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "truncate_prompt_tokens": (),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "web_search_options": (),
    "moderation": (),
    "response_format": ({"type": "text"}, {}),
    "structured_outputs": ({},),
    "structural_tag": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "modalities": (["text"], []),
    "audio": (),
    "documents": ([],),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "add_generation_prompt": (True,),
    "add_special_tokens": (False,),
    "continue_final_message": (False,),
    "mm_processor_kwargs": ({},),
    "cache_salt": (),
}
_LONGEST_NEUTRAL_BYTES = 1024

# Raw, so that a huge value is skipped over and never built.
_Fields = msgspec.defstruct(
    "_Fields", [(name, msgspec.Raw, msgspec.Raw(b"null")) for name in _NEUTRAL]
)
_DECODER = msgspec.json.Decoder(_Fields)


def refuse_unsupported(body: bytes) -> None:
    """Raises ApiError for the first such field of a JSON object that asks for something."""
    fields = _DECODER.decode(body)
    for name, neutral in _NEUTRAL.items():
        if not _is_neutral(getattr(fields, name), neutral):
            instead = f" or set it to {msgspec.json.encode(neutral[0]).decode()}" if neutral else ""
            raise unsupported(name, f"is not supported by this server yet; leave it out{instead}")


def unsupported(param: str, words: str) -> ApiError:
    return ApiError(400, f"{param} {words}", code="unsupported_parameter", param=param)


def _is_neutral(raw: msgspec.Raw, neutral: tuple[object, ...]) -> bool:
    if len(raw) > _LONGEST_NEUTRAL_BYTES:
        return False
    try:
        value = msgspec.json.decode(raw)
    except msgspec.DecodeError:  # a number out of range
        return False
    if isinstance(value, dict):
        value = {key: item for key, item in value.items() if item is not None}
    return value is None or value in neutral
