"""Fields of OpenAI's and vLLM's APIs that change the answer and that we cannot honour.

Ignoring one would give a wrong answer under status 200, so each is refused unless its value is
neutral. Pure hints, such as user and prediction, are not listed here; docs/api.md names them.
"""

import msgspec

from actors.api.errors import unsupported
from actors.api.parsing.raw_fields import NULL

_LONGEST_NEUTRAL_BYTES = 1024

# Each field's neutral values. Null is always neutral.
Neutral = dict[str, tuple[object, ...]]


class Unsupported:
    def __init__(self, neutral: Neutral) -> None:
        self._neutral = neutral
        # Raw, so that a huge value is skipped over and never built.
        fields = [(name, msgspec.Raw, NULL) for name in neutral]
        self._decoder = msgspec.json.Decoder(msgspec.defstruct("Fields", fields))

    def refuse(self, body: bytes) -> None:
        """Raises ApiError for the first such field of a JSON object that asks for something."""
        fields = self._decoder.decode(body)
        for name, neutral in self._neutral.items():
            if not _is_neutral(getattr(fields, name), neutral):
                value = msgspec.json.encode(neutral[0]).decode() if neutral else "null"
                raise unsupported(name, f"is not supported here; leave it out or set it to {value}")


_ANYWHERE: Neutral = {
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "repetition_detection": ({},),
    "watermarking": (False,),
    "kv_transfer_params": ({},),
    "ec_transfer_params": ({},),
    "vllm_xargs": ({},),
    "routed_experts_prompt_start": (0,),
    "return_tokens_as_token_ids": (False,),
    "functions": ([],),
    "function_call": ("none", "auto"),
}
NOT_IN_CHAT = Unsupported(
    _ANYWHERE
    | {
        "echo": (False,),
        "web_search_options": (),
        "moderation": (),
        "modalities": (["text"], []),
        "audio": (),
        "documents": ([],),
        "chat_template": (),
        "add_special_tokens": (False,),
        "return_prompt_text": (False,),
    }
)
NOT_IN_COMPLETIONS = Unsupported(
    _ANYWHERE
    | {
        "suffix": ("",),
        "prompt_embeds": (),
        "thinking_token_budget": (-1,),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
    }
)
# vLLM's fields that only chat and completions have a place for.
_CHOICES_ONLY: Neutral = {
    "structured_outputs": ({},),
    "response_format": (),
    "prompt_logprobs": (),
    "return_token_ids": (False,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "reasoning_effort": (),
    "thinking_token_budget": (-1,),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "chat_template": (),
    "media_io_kwargs": ({},),
}
NOT_IN_RESPONSES = Unsupported(
    _ANYWHERE
    | _CHOICES_ONLY
    | {
        "truncation": ("disabled",),
        "context_management": ([],),
        "moderation": (),
    }
)
NOT_IN_MESSAGES = Unsupported(
    _ANYWHERE | _CHOICES_ONLY | {"mcp_servers": ([],), "container": (), "compaction": ()}
)


def _is_neutral(raw: msgspec.Raw, neutral: tuple[object, ...]) -> bool:
    if raw is NULL:
        return True
    if len(raw) > _LONGEST_NEUTRAL_BYTES:
        return False
    try:
        value = msgspec.json.decode(raw)
    except msgspec.DecodeError:  # a number out of range
        return False
    if isinstance(value, dict):
        value = {key: item for key, item in value.items() if item is not None}
    return value is None or value in neutral
