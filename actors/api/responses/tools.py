"""The tools of Responses become plain functions, which is all that a chat template knows."""

import reprlib
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from actors.api.errors import invalid, unsupported
from actors.api.inputs.tools.offer import MAX_TOOLS, ToolChoice, ToolOffer, Tools
from actors.api.parsing.raw_fields import convert

SentTools = Annotated[list[dict[str, Any]], Meta(max_length=MAX_TOOLS)]
TOOL_SEARCH = "tool_search"
# The one parameter of the function that stands for a custom tool.
CUSTOM_INPUT = "input"


@dataclass(frozen=True, slots=True)
class ToolOrigin:
    """What the client calls a function that the model is offered."""

    type: str
    name: str
    namespace: str | None = None


class _Format(Struct):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class _Tool(Struct):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: _Format | None = None
    tools: SentTools | None = None
    namespace: str | None = None
    execution: str | None = None
    mode: Literal["auto", "required"] | None = None


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class ResponseTools:
    """Its methods raise ApiError."""

    def __init__(self) -> None:
        # By the name that the model sees.
        self.origins: dict[str, ToolOrigin] = {}
        # The request's tools that the model gets, as they were sent.
        self.offered: list[dict[str, Any]] = []
        self._offer = ToolOffer()

    def offer(self, sent: SentTools) -> None:
        """Offers the request's tools, without the web search that coding agents add unasked."""
        for index, each in enumerate(sent):
            tool = convert(each, _Tool, param := f"tools[{index}]")
            if not (tool.type.startswith("web_search") and len(sent) > 1):
                self._add(tool, param, None, again=False)
                self.offered.append(each)
        if sent and not self.offered:
            raise _hosted("tools[0].type", sent[0]["type"])

    def load(self, sent: SentTools, param: str) -> None:
        """Adds tools that an item of the history brings. A tool may be loaded more than once."""
        for index, each in enumerate(sent):
            place = f"{param}[{index}]"
            self._add(convert(each, _Tool, place), place, None, again=True)

    def choose(self, sent: str | dict[str, Any] | None, *, parallel: bool) -> Tools | None:
        choice, among = _choice(sent)
        return self._offer.choose(choice, among, parallel=parallel)

    def _add(self, tool: _Tool, param: str, namespace: _Tool | None, *, again: bool) -> None:
        if tool.type == TOOL_SEARCH:
            if tool.execution != "client":
                return  # nothing is left to find, since deferred tools are offered at once
            tool.name = TOOL_SEARCH
        elif tool.type not in ("function", "custom", "namespace"):
            raise _hosted(f"{param}.type", tool.type)
        if tool.name is None:
            raise invalid(f"{param}.name", "is required")
        if tool.type == "namespace":
            if namespace is not None:
                raise invalid(f"{param}.type", "is namespace, but namespaces do not nest")
            for index, each in enumerate(tool.tools or []):
                place = f"{param}.tools[{index}]"
                self._add(convert(each, _Tool, place), place, tool, again=again)
                tool.description = None  # the model reads it once, with the first tool
            return
        origin = ToolOrigin(tool.type, tool.name, namespace.name if namespace else None)
        name = flat_name(origin.namespace, origin.name)
        if again and self.origins.get(name) == origin:
            return
        function = _function(name, tool, namespace.description if namespace else None)
        schema_field = "format" if tool.type == "custom" else "parameters"
        self._offer.add(function, f"{param}.name", f"{param}.{schema_field}")
        self.origins[name] = origin


def _function(name: str, tool: _Tool, preamble: str | None) -> dict[str, Any]:
    words, parameters, strict = [preamble, tool.description], tool.parameters, tool.strict
    if tool.type == "custom":
        text: dict[str, str] = {"type": "string"}
        match tool.format:
            case _Format(type="grammar", syntax="regex", definition=pattern):
                text["pattern"], strict = f"^(?:{pattern})$", True
            case _Format(type="grammar", definition=grammar):
                words.append(f"The {CUSTOM_INPUT} must follow this Lark grammar:\n{grammar}")
        properties = {CUSTOM_INPUT: text}
        parameters = {"type": "object", "properties": properties, "required": [CUSTOM_INPUT]}
    description = "\n\n".join(filter(None, words)) or None
    return {"name": name, "description": description, "parameters": parameters, "strict": strict}


def _choice(sent: str | dict[str, Any] | None) -> tuple[ToolChoice, dict[str, str] | None]:
    if sent is None or sent == "auto":
        return "auto", None
    if sent == "none" or sent == "required":
        return "none" if sent == "none" else "required", None
    if isinstance(sent, str):
        words = f"must be none, auto, required or a tool, not {reprlib.repr(sent)}"
        raise invalid("tool_choice", words)
    choice = convert(sent, _Tool, "tool_choice")
    if choice.type != "allowed_tools":
        return "named", _reference(choice, "tool_choice")
    if not choice.tools:
        raise invalid("tool_choice.tools", "must name at least one tool")
    among: dict[str, str] = {}
    for index, each in enumerate(choice.tools):
        param = f"tool_choice.tools[{index}]"
        among |= _reference(convert(each, _Tool, param), param)
    return choice.mode or "auto", among


def _reference(tool: _Tool, param: str) -> dict[str, str]:
    if tool.type not in ("function", "custom"):
        raise _hosted(f"{param}.type", tool.type)
    if tool.name is None:
        raise invalid(f"{param}.name", "is required")
    return {f"{param}.name": flat_name(tool.namespace, tool.name)}


def _hosted(param: str, type: str) -> Exception:
    words = "this server has no built-in tools; send function, custom or namespace tools"
    return unsupported(param, f"is {reprlib.repr(type)}, but {words}")
