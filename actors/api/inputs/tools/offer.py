"""The tools of a request, and what its tool_choice demands of the output."""

import re
import reprlib
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from actors.api.inputs.grammar.constraint import Calls, Constraint, Function
from actors.api.inputs.tools.format import ToolFormat
from actors.api.openai.request.body import decode, invalid
from actors.api.openai.request.raw_fields import NULL, convert, read_field
from actors.api.openai.request.unsupported import unsupported

MAX_TOOLS = 256
MAX_TOOLS_BYTES = 4 * 2**20
MAX_NAME_LENGTH = 256
# Under a grammar, so that a model that repeats itself still comes to an end.
MAX_PARALLEL_CALLS = 32

# Wider than OpenAI's rule, since MCP servers use dots and slashes. Templates write a name between
# quotes without escaping it.
_NAME = re.compile(rf'[^"\\\x00-\x1f\x7f]{{1,{MAX_NAME_LENGTH}}}')
_ANY_ARGUMENTS = '{"additionalProperties":true}'

ToolChoice = Literal["none", "auto", "required", "named"]


@dataclass(frozen=True, slots=True)
class Tool:
    function: Function
    strict: bool


@dataclass(frozen=True, slots=True)
class Tools:
    # All of them, as they were sent but for null fields.
    definitions: list[dict[str, Any]]
    choice: ToolChoice
    # Those that `choice` lets the model call, by name.
    allowed: dict[str, Tool]
    parallel: bool

    @property
    def forced(self) -> bool:
        return self.choice in ("required", "named")


# The fields as they are sent.


class _Fields(Struct):
    tools: Raw = NULL
    tool_choice: Raw = NULL
    parallel_tool_calls: bool | None = None

    def read(self, name: str, shape: Any) -> Any:
        return read_field(getattr(self, name), shape, name, MAX_TOOLS_BYTES)


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: Annotated[list[dict[str, Any]], Meta(min_length=1, max_length=MAX_TOOLS)]


_Sent = Annotated[list[dict[str, Any]], Meta(max_length=MAX_TOOLS)]
_DECODER = msgspec.json.Decoder(_Fields, strict=False)


def parse_tools(body: bytes) -> Tools | None:
    """None if the request has no tools. `body` comes from `clean_body`. Pure; raises ApiError."""
    fields = decode(body, _DECODER)
    sent: list[dict[str, Any]] = fields.read("tools", _Sent) or []
    tools: dict[str, Tool] = {}
    for index, each in enumerate(sent):
        tool = _tool(each, f"tools[{index}]")
        if tools.setdefault(name := tool.function.name, tool) is not tool:
            raise invalid(f"tools[{index}].function.name", f"is {name!r}, like an earlier tool's")

    choice, allowed = _choose(fields.read("tool_choice", str | dict[str, Any]), tools)
    parallel = fields.parallel_tool_calls is not False and choice != "named"
    if not tools:
        return None
    return Tools([_definition(each) for each in sent], choice, allowed, parallel)


def tool_constraint(
    tools: Tools | None, format: ToolFormat, answer: Constraint | None = None
) -> Constraint | None:
    """What the output must follow, where `answer` is what the request asks of a reply in words.

    A model that is free to choose stays unconstrained unless something has been promised: a strict
    tool's arguments, or the answer's form. Then the grammar admits either calls or the answer.
    """
    if tools is None or tools.choice == "none":
        return answer
    if not (tools.forced or answer or any(tool.strict for tool in tools.allowed.values())):
        return None
    assert not isinstance(answer, Calls)
    functions = tuple(
        tool.function
        if tools.forced or tool.strict
        else msgspec.structs.replace(tool.function, schema=_ANY_ARGUMENTS)
        for tool in tools.allowed.values()
    )
    return Calls(
        param="tools",
        functions=functions,
        most=MAX_PARALLEL_CALLS if tools.parallel else 1,
        tags=format.tags,
        arguments_key=format.arguments_key,
        separator=format.separator,
        otherwise=None if tools.forced else answer or "prose",
    )


def _function(sent: dict[str, Any], param: str) -> _Function:
    if sent.get("type") not in (None, "function"):
        words = f"is {reprlib.repr(sent['type'])}; only function tools are supported"
        raise unsupported(f"{param}.type", words)
    if sent.get("function") is None:
        raise invalid(f"{param}.function", "is required")
    return convert(sent["function"], _Function, f"{param}.function")


def _tool(sent: dict[str, Any], param: str) -> Tool:
    function = _function(sent, param)
    if not _NAME.fullmatch(function.name):
        words = f"must be 1 to {MAX_NAME_LENGTH} characters, with no quote, backslash or control"
        raise invalid(f"{param}.function.name", words)
    schema = msgspec.json.encode(function.parameters or {}).decode()
    return Tool(
        Function(f"{param}.function.parameters", function.name, schema), bool(function.strict)
    )


def _definition(sent: dict[str, Any]) -> dict[str, Any]:
    function = {key: value for key, value in sent["function"].items() if value is not None}
    return {"type": "function", "function": function}


def _choose(
    sent: str | dict[str, Any] | None, tools: dict[str, Tool]
) -> tuple[ToolChoice, dict[str, Tool]]:
    def pick(reference: dict[str, Any], param: str) -> dict[str, Tool]:
        name = _function(reference, param).name
        if name not in tools:
            words = f"is {reprlib.repr(name)}, which is not among the tools"
            raise invalid(f"{param}.function.name", words)
        return {name: tools[name]}

    match sent:
        case None | "auto":
            return "auto", tools
        case "none":
            return "none", {}
        case "required":
            if not tools:
                raise invalid("tool_choice", "is required, but the request has no tools")
            return "required", tools
        case dict() if sent.get("type") == "allowed_tools":
            param = "tool_choice.allowed_tools"
            subset = convert(sent.get("allowed_tools"), _AllowedTools, param)
            allowed: dict[str, Tool] = {}
            for index, reference in enumerate(subset.tools):
                allowed |= pick(reference, f"{param}.tools[{index}]")
            return subset.mode, allowed
        case dict():
            return "named", pick(sent, "tool_choice")
    words = f"must be none, auto, required or a function, not {reprlib.repr(sent)}"
    raise invalid("tool_choice", words)
