"""The tools of a request, and what its tool_choice demands of the output."""

import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from actors.api.errors import invalid
from actors.api.inputs.grammar.constraint import Calls, Constraint, Function
from actors.api.inputs.tools.format import ToolFormat

MAX_TOOLS = 256
MAX_TOOLS_BYTES = 4 * 2**20
MAX_NAME_LENGTH = 256
# The limit under a grammar, so that a model that repeats itself still comes to an end.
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
    # All the tools as they were sent, without their null fields.
    definitions: list[dict[str, Any]]
    choice: ToolChoice
    # The tools that `choice` lets the model call, by name.
    allowed: dict[str, Tool]
    parallel: bool

    @property
    def forced(self) -> bool:
        return self.choice in ("required", "named")


class ToolOffer:
    """Collects the tools of a request as its dialect reads them. Its methods raise ApiError."""

    def __init__(self) -> None:
        self._tools: dict[str, Tool] = {}
        self._definitions: list[dict[str, Any]] = []

    def add(self, function: dict[str, Any], name_param: str, schema_param: str) -> None:
        """`function` has the fields of OpenAI's, which is the form that chat templates read."""
        name = function["name"]
        if not _NAME.fullmatch(name):
            words = f"1 to {MAX_NAME_LENGTH} characters, with no quote, backslash or control"
            raise invalid(name_param, f"must be {words}")
        if name in self._tools:
            raise invalid(name_param, f"is {name!r}, like an earlier tool's")
        if len(self._tools) == MAX_TOOLS:
            raise invalid(name_param, f"is one tool too many: a request may have {MAX_TOOLS}")
        schema = msgspec.json.encode(function.get("parameters") or {}).decode()
        self._tools[name] = Tool(Function(schema_param, name, schema), bool(function.get("strict")))
        given = {key: value for key, value in function.items() if value is not None}
        self._definitions.append({"type": "function", "function": given})

    def choose(
        self, choice: ToolChoice, among: Mapping[str, str] | None = None, *, parallel: bool
    ) -> Tools | None:
        """None if there are no tools. `among` maps each field that narrows the choice to a name."""
        allowed = {} if choice == "none" else self._tools
        if among is not None:
            for param, name in among.items():
                if name not in self._tools:
                    raise invalid(param, f"is {reprlib.repr(name)}, which is not among the tools")
            allowed = {name: self._tools[name] for name in among.values()}
        if self._tools:
            return Tools(self._definitions, choice, allowed, parallel and choice != "named")
        if choice == "required":
            raise invalid("tool_choice", "is required, but the request has no tools")
        return None


def tool_constraint(
    tools: Tools | None, format: ToolFormat, answer: Constraint | None = None
) -> Constraint | None:
    """What the output must follow, where `answer` is what the request asks of a plain reply.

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
        in_xml=format is ToolFormat.XML,
    )
