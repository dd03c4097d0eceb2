"""The body of POST /v1/responses."""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from actors.api.dialect import Json
from actors.api.errors import invalid, unsupported
from actors.api.inputs.grammar.constraint import Constraint
from actors.api.inputs.model_rules import ModelRules
from actors.api.inputs.reasoning import Effort, ReasoningOptions
from actors.api.inputs.request import ChatRequest, TokenizeRequest
from actors.api.inputs.tools.offer import MAX_TOOLS_BYTES
from actors.api.openai.request.chat_options import MAX_KWARGS_BYTES, SentChatOptions
from actors.api.openai.request.constraint import MAX_CONSTRAINT_BYTES, json_constraint
from actors.api.openai.request.options import Number
from actors.api.openai.request.unsupported import NOT_IN_RESPONSES
from actors.api.parsing.body import clean_body, decode
from actors.api.parsing.raw_fields import NULL, convert, read_field
from actors.api.responses.items import ItemConversation, SentInput, stateless
from actors.api.responses.tools import ResponseTools, SentTools, ToolOrigin


@dataclass(frozen=True, slots=True)
class ResponsesRequest:
    chat: ChatRequest
    tool_origins: dict[str, ToolOrigin]
    # The settings that a response repeats.
    echo: Json


class _Reasoning(Struct):
    effort: Effort | None = None


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: dict[str, Any] | bool | None = None


class _Text(Struct):
    format: _Format | None = None


class _Stored(Struct):
    """A reference to something stored, whose presence is all that matters."""


class _Body(SentChatOptions):
    input: SentInput | None = None
    instructions: str | None = None
    max_output_tokens: Number | None = None
    reasoning: _Reasoning | None = None
    include: list[str] | None = None
    parallel_tool_calls: bool | None = None
    tools: Raw = NULL
    tool_choice: Raw = NULL
    text: Raw = NULL
    metadata: Raw = NULL
    background: bool | None = None
    previous_response_id: str | None = None
    conversation: str | _Stored | None = None
    prompt: str | _Stored | None = None


_DECODER = msgspec.json.Decoder(_Body, strict=False)


def parse_responses(body: bytes, rules: ModelRules) -> ResponsesRequest:
    """Returns the request or raises ApiError, whatever the bytes. Pure; slow on large images."""
    body = clean_body(body)
    sent = decode(body, _DECODER)
    _refuse_unsupported(sent)
    NOT_IN_RESPONSES.refuse(body)
    if sent.input is None:
        raise invalid("input", "is required")
    options = sent.one_answer(rules, sent.max_output_tokens, "max_output_tokens")
    tools = ResponseTools()
    tools.offer(read_field(sent.tools, SentTools, "tools", MAX_TOOLS_BYTES) or [])
    conversation = ItemConversation(sent.instructions or "", sent.input, tools, rules.max_images)
    choice = read_field(sent.tool_choice, str | dict[str, Any], "tool_choice", MAX_TOOLS_BYTES)
    text = read_field(sent.text, dict[str, Any], "text", MAX_CONSTRAINT_BYTES) or {}
    effort, parallel = (
        sent.reasoning and sent.reasoning.effort,
        sent.parallel_tool_calls is not False,
    )
    chat = ChatRequest(
        options=options,
        messages=conversation.messages,
        images=conversation.images,
        resolution=sent.resolution(rules),
        tools=tools.choose(choice, parallel=parallel),
        constraint=_constraint(convert(text, _Text, "text").format),
        reasoning=ReasoningOptions(effort or None),
        template_variables=sent.template_variables(),
        add_generation_prompt=True,
        continue_final_message=False,
        param="input",
    )
    echo: Json = {
        "instructions": sent.instructions,
        "max_output_tokens": sent.max_output_tokens and options.length.default_tokens,
        "metadata": read_field(sent.metadata, dict[str, Any], "metadata", MAX_KWARGS_BYTES) or {},
        "parallel_tool_calls": parallel,
        "reasoning": {"effort": effort, "summary": None},
        "temperature": options.sampling.temperature,
        "top_p": options.sampling.top_p,
        "text": text | {"format": text.get("format") or {"type": "text"}},
        "tool_choice": choice or "auto",
        "tools": tools.offered,
    }
    return ResponsesRequest(chat, tools.origins, echo)


def _refuse_unsupported(sent: _Body) -> None:
    for name in ("previous_response_id", "conversation"):
        if getattr(sent, name):
            raise stateless(name, "send the whole history in input")
    if sent.background:
        raise stateless("background", "wait for the response, or stream it")
    if sent.prompt:
        raise stateless("prompt", "send its text in instructions")
    if "message.output_text.logprobs" in (sent.include or ()):
        raise unsupported("include", "asks for logprobs, which /v1/chat/completions gives")


def _constraint(format: _Format | None) -> Constraint | None:
    match format:
        case _Format(type="json_object"):
            return json_constraint("text.format", {"type": "object"})
        case _Format(type="json_schema", schema=schema):
            if schema is None:
                raise invalid("text.format.schema", "is required")
            return json_constraint("text.format.schema", schema)
    return None


def parse_input_tokens(body: bytes, rules: ModelRules) -> TokenizeRequest:
    """The body of POST /v1/responses/input_tokens."""
    return TokenizeRequest.of_chat(parse_responses(body, rules).chat)
