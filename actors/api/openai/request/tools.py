"""A chat's tools, tool_choice and parallel_tool_calls."""

import reprlib
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from actors.api.errors import invalid, unsupported
from actors.api.inputs.tools.offer import MAX_TOOLS, MAX_TOOLS_BYTES, ToolChoice, ToolOffer, Tools
from actors.api.parsing.body import decode
from actors.api.parsing.raw_fields import NULL, convert, read_field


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
    fields, offer = decode(body, _DECODER), ToolOffer()
    for index, each in enumerate(fields.read("tools", _Sent) or []):
        _function(each, param := f"tools[{index}]")
        offer.add(each["function"], f"{param}.function.name", f"{param}.function.parameters")
    choice, among = _choice(fields.read("tool_choice", str | dict[str, Any]))
    return offer.choose(choice, among, parallel=fields.parallel_tool_calls is not False)


def _function(sent: dict[str, Any], param: str) -> _Function:
    if sent.get("type") not in (None, "function"):
        problem = f"is {reprlib.repr(sent['type'])}; only function tools are supported"
        raise unsupported(f"{param}.type", problem)
    if sent.get("function") is None:
        raise invalid(f"{param}.function", "is required")
    return convert(sent["function"], _Function, f"{param}.function")


def _choice(sent: str | dict[str, Any] | None) -> tuple[ToolChoice, dict[str, str] | None]:
    def pick(reference: dict[str, Any], param: str) -> dict[str, str]:
        return {f"{param}.function.name": _function(reference, param).name}

    match sent:
        case None | "auto":
            return "auto", None
        case "none":
            return "none", None
        case "required":
            return "required", None
        case dict() if sent.get("type") == "allowed_tools":
            param = "tool_choice.allowed_tools"
            subset = convert(sent.get("allowed_tools"), _AllowedTools, param)
            among: dict[str, str] = {}
            for index, reference in enumerate(subset.tools):
                among |= pick(reference, f"{param}.tools[{index}]")
            return subset.mode, among
        case dict():
            return "named", pick(sent, "tool_choice")
    problem = f"must be none, auto, required or a function, not {reprlib.repr(sent)}"
    raise invalid("tool_choice", problem)
