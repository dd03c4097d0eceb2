"""The bodies of POST /v1/messages and POST /v1/messages/count_tokens."""

import reprlib
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from actors.api.anthropic.content import BlockConversation, Content, SentMessages
from actors.api.errors import invalid, unsupported
from actors.api.inputs.grammar.constraint import Constraint
from actors.api.inputs.model_rules import ModelRules
from actors.api.inputs.reasoning import Effort, ReasoningOptions
from actors.api.inputs.request import ChatRequest, TokenizeRequest
from actors.api.inputs.tools.offer import MAX_TOOLS, MAX_TOOLS_BYTES, ToolOffer, Tools
from actors.api.openai.request.chat_options import SentChatOptions
from actors.api.openai.request.constraint import MAX_CONSTRAINT_BYTES, json_constraint
from actors.api.openai.request.options import MAX_OUTPUT_TOKENS, Number, StopStrings
from actors.api.openai.request.unsupported import NOT_IN_MESSAGES
from actors.api.parsing.body import clean_body, decode, whole
from actors.api.parsing.raw_fields import NULL, read_field


class _Tool(Struct):
    name: str | None = None
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Number | None = None
    display: str | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _OutputConfig(Struct):
    effort: Effort | None = None
    format: Raw = NULL


class _Thread(Struct):
    type: str


class _Body(SentChatOptions):
    messages: SentMessages
    system: Content | None = None
    stop_sequences: StopStrings | None = None
    tools: Raw = NULL
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    thread: _Thread | None = None
    output_format: Raw = NULL  # the older place of output_config.format


_Tools = Annotated[list[_Tool], Meta(max_length=MAX_TOOLS)]
_DECODER = msgspec.json.Decoder(_Body, strict=False)


def parse_messages(body: bytes, rules: ModelRules, *, counting: bool = False) -> ChatRequest:
    """Returns the request or raises ApiError, whatever the bytes. Pure; slow on large images."""
    body = clean_body(body)
    sent = decode(body, _DECODER)
    NOT_IN_MESSAGES.refuse(body)
    if sent.thread is not None and sent.thread.type != "create":
        problem = "needs stored state, and this server stores nothing; send the whole history"
        raise unsupported("thread", problem)
    if sent.max_tokens is None and not counting:
        raise invalid("max_tokens", "is required")
    # A limit of 0 only warms the prefix cache.
    options = sent.one_answer(rules, sent.max_tokens, "max_tokens", fewest_tokens=0)
    conversation = BlockConversation(sent.system, sent.messages, rules.max_images)
    config = sent.output_config or _OutputConfig()
    variables = sent.template_variables()
    if sent.thinking is not None and sent.thinking.type != "disabled":
        variables.setdefault("enable_thinking", True)
    # If the last message is the assistant's, the model continues it.
    last = conversation.messages[-1]
    continues = last["role"] == "assistant" and "tool_calls" not in last
    return ChatRequest(
        options=replace(options, stop=(*options.stop, *filter(None, sent.stop_sequences or ()))),
        messages=conversation.messages,
        images=conversation.images,
        resolution=sent.resolution(rules),
        tools=_tools(sent),
        constraint=_constraint(config.format, "output_config.format")
        or _constraint(sent.output_format, "output_format"),
        reasoning=_reasoning(sent.thinking, conversation.effort or config.effort),
        template_variables=variables,
        add_generation_prompt=not continues,
        continue_final_message=continues,
    )


def parse_count_tokens(body: bytes, rules: ModelRules) -> TokenizeRequest:
    return TokenizeRequest.of_chat(parse_messages(body, rules, counting=True))


def _tools(sent: _Body) -> Tools | None:
    offer = ToolOffer()
    for index, tool in enumerate(read_field(sent.tools, _Tools, "tools", MAX_TOOLS_BYTES) or []):
        param = f"tools[{index}]"
        if tool.type not in (None, "custom"):
            problem = "this server has no built-in tools; send tools with an input_schema"
            raise unsupported(f"{param}.type", f"is {reprlib.repr(tool.type)}, but {problem}")
        if tool.name is None:
            raise invalid(f"{param}.name", "is required")
        function = {"name": tool.name, "description": _description(tool)}
        arguments = {"parameters": tool.input_schema, "strict": tool.strict}
        offer.add(function | arguments, f"{param}.name", f"{param}.input_schema")
    choice = sent.tool_choice or _ToolChoice("auto")
    parallel = not choice.disable_parallel_tool_use
    if choice.type == "tool":
        if choice.name is None:
            raise invalid("tool_choice.name", "is required")
        return offer.choose("named", {"tool_choice.name": choice.name}, parallel=False)
    return offer.choose("required" if choice.type == "any" else choice.type, parallel=parallel)


def _description(tool: _Tool) -> str | None:
    """A chat template has no other place for examples."""
    examples = (
        f"Example input: {msgspec.json.encode(each).decode()}" for each in tool.input_examples or ()
    )
    return "\n".join(filter(None, [tool.description, *examples])) or tool.description


def _constraint(sent: Raw, param: str) -> Constraint | None:
    format = read_field(sent, _Format, param, MAX_CONSTRAINT_BYTES)
    return None if format is None else json_constraint(f"{param}.schema", format.schema)


def _reasoning(thinking: _Thinking | None, effort: Effort | None) -> ReasoningOptions:
    if thinking is None:
        return ReasoningOptions(effort)
    if thinking.type == "disabled":
        return ReasoningOptions("none")
    budget = None
    if thinking.budget_tokens is not None:
        budget = whole(thinking.budget_tokens, "thinking.budget_tokens", 0, MAX_OUTPUT_TOKENS)
    return ReasoningOptions(effort, budget, include=thinking.display != "omitted")
