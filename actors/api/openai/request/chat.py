"""The body of POST /v1/chat/completions."""

import msgspec

from actors.api.errors import invalid
from actors.api.inputs.model_rules import ModelRules
from actors.api.inputs.reasoning import Effort, ReasoningOptions
from actors.api.inputs.request import ChatRequest
from actors.api.openai.request.chat_messages import ChatConversation, SentMessages
from actors.api.openai.request.chat_options import SentChatOptions
from actors.api.openai.request.constraint import parse_constraint
from actors.api.openai.request.options import (
    MAX_OUTPUT_TOKENS,
    MAX_TOP_LOGPROBS,
    Number,
    read_options,
)
from actors.api.openai.request.tools import parse_tools
from actors.api.openai.request.unsupported import NOT_IN_CHAT
from actors.api.parsing.body import clean_body, decode, whole


class _Body(SentChatOptions):
    messages: SentMessages
    logprobs: bool | None = None
    top_logprobs: Number | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: Effort | None = None
    thinking_token_budget: Number | None = None
    include_reasoning: bool | None = None


_DECODER = msgspec.json.Decoder(_Body, strict=False)


def parse_chat(body: bytes, rules: ModelRules) -> ChatRequest:
    """Returns the request or raises ApiError, whatever the bytes. Pure; slow on large images."""
    body = clean_body(body)
    sent = decode(body, _DECODER)
    NOT_IN_CHAT.refuse(body)
    top_logprobs = whole(sent.top_logprobs or 0, "top_logprobs", 0, MAX_TOP_LOGPROBS)
    if top_logprobs and not sent.logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    options = read_options(sent, rules, top_logprobs=top_logprobs if sent.logprobs else None)
    if sent.continue_final_message and sent.add_generation_prompt:
        raise invalid("continue_final_message", "and add_generation_prompt cannot both be true")
    conversation = ChatConversation(sent.messages, rules.max_images)
    return ChatRequest(
        options=options,
        messages=conversation.messages,
        images=conversation.images,
        resolution=sent.resolution(rules),
        video=sent.video(rules.video_defaults),
        tools=parse_tools(body),
        constraint=parse_constraint(body),
        reasoning=_reasoning(sent),
        template_variables=sent.template_variables(),
        add_generation_prompt=sent.add_generation_prompt in (None, True)
        and not sent.continue_final_message,
        continue_final_message=bool(sent.continue_final_message),
    )


def _reasoning(sent: _Body) -> ReasoningOptions:
    budget = None
    if sent.thinking_token_budget not in (None, -1):  # -1 is vLLM's "no limit"
        budget = whole(
            sent.thinking_token_budget or 0, "thinking_token_budget", 0, MAX_OUTPUT_TOKENS
        )
    return ReasoningOptions(sent.reasoning_effort, budget, sent.include_reasoning is not False)
