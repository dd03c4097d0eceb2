"""The input items of Responses become a conversation."""

import reprlib
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from actors.api.errors import ApiError, invalid, unsupported
from actors.api.inputs.messages import MAX_MESSAGES, MAX_PARTS_PER_MESSAGE, is_low_detail
from actors.api.inputs.tools.offer import MAX_TOOLS_BYTES
from actors.api.inputs.turns import Part, Turns
from actors.api.parsing.raw_fields import NULL, read_field
from actors.api.responses.tools import (
    CUSTOM_INPUT,
    TOOL_SEARCH,
    ResponseTools,
    SentTools,
    flat_name,
)

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


class _Part(Struct, gc=False):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: str | None = None
    file_id: str | None = None
    file_data: str | None = None
    file_url: str | None = None
    filename: str | None = None


_Content = str | Annotated[list[_Part], Meta(max_length=MAX_PARTS_PER_MESSAGE)] | None


class _Item(Struct, gc=False):
    type: str | None = None
    id: str | None = None
    role: str | None = None
    content: _Content = None
    summary: _Content = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    output: _Content = None
    tools: Raw = NULL


SentInput = str | Annotated[list[_Item], Meta(max_length=MAX_MESSAGES)]


def stateless(param: str, instead: str) -> ApiError:
    return unsupported(param, f"needs stored state, and this server stores nothing; {instead}")


class ItemConversation(Turns):
    """Raises ApiError for the first field that is wrong. Slow on large images."""

    def __init__(
        self, instructions: str, sent: SentInput, tools: ResponseTools, max_images: int | None
    ) -> None:
        """Adds to `tools` those that the history brings."""
        super().__init__(max_images)
        self._tools = tools
        self.say("system", [instructions])
        if isinstance(sent, str):
            self.say("user", [sent])
        else:
            for index, item in enumerate(sent):
                self._item(item, f"input[{index}]")
        self.finish()
        if not self.messages:
            raise invalid("input", "is empty")

    def _item(self, item: _Item, param: str) -> None:
        match item.type or ("item_reference" if item.id and not item.role else "message"):
            case "message":
                self._message(item, param)
            case "reasoning":
                said = item.content or item.summary or ""
                self.think(said if isinstance(said, str) else "\n".join(p.text or "" for p in said))
            case "function_call":
                self._call(item, item.name, item.arguments, param)
            case "custom_tool_call":
                self._call(item, item.name, {CUSTOM_INPUT: item.input or ""}, param)
            case "tool_search_call":
                self._call(item, TOOL_SEARCH, item.arguments, param)
            case "function_call_output" | "custom_tool_call_output":
                self.result(item.call_id or "", self._parts(item.output, f"{param}.output"))
            case "tool_search_output":
                found = self._load_tools(item, param)
                self.result(item.call_id or "", [msgspec.json.encode(found).decode()])
            case "additional_tools":
                self._load_tools(item, param)
            case "item_reference":
                raise stateless(param, "send the item itself")
            case other:
                raise unsupported(f"{param}.type", f"is {reprlib.repr(other)}, which is not read")

    def _message(self, item: _Item, param: str) -> None:
        if item.role is None or item.role not in _ROLES:
            problem = f"must be one of {', '.join(_ROLES)}, not {reprlib.repr(item.role)}"
            raise invalid(f"{param}.role", problem)
        if item.content is None and item.role != "assistant":
            raise invalid(f"{param}.content", "is required")
        self.say(_ROLES[item.role], self._parts(item.content, f"{param}.content"))

    def _call(
        self, item: _Item, name: str | None, arguments: str | dict[str, Any] | None, param: str
    ) -> None:
        if name is None:
            raise invalid(f"{param}.name", "is required")
        name = flat_name(item.namespace, name)
        self.call(self.tool_call(item.call_id, name, arguments, f"{param}.arguments"))

    def _load_tools(self, item: _Item, param: str) -> list[object]:
        """Loads the item's tools, and returns their names."""
        sent = read_field(item.tools, SentTools, f"{param}.tools", MAX_TOOLS_BYTES) or []
        self._tools.load(sent, f"{param}.tools")
        return [tool.get("name") for tool in sent]

    def _parts(self, sent: _Content, param: str) -> list[Part]:
        if not isinstance(sent, list):
            return [sent or ""]
        return [self._part(part, f"{param}[{index}]") for index, part in enumerate(sent)]

    def _part(self, sent: _Part, param: str) -> Part:
        match sent:
            case _Part(type="input_text" | "output_text" | "text", text=str(text)):
                return text
            case _Part(type="refusal", refusal=str(text)):
                return text
            case _Part(type="input_image", image_url=str(url)):
                low = is_low_detail(sent.detail, f"{param}.detail")
                return self.image(url, param, f"{param}.image_url", low_detail=low)
            case _Part(type="input_image" | "input_file", file_id=str()):
                raise stateless(f"{param}.file_id", "send the file itself, or its URL")
            case _Part(type="input_file", file_url=str(url)):
                return self.file(url, f"{param}.file_url")
            case _Part(type="input_file"):
                file = self.file(sent.file_data or "", f"{param}.file_data")
                return (
                    f"{sent.filename}\n{file}" if sent.filename and isinstance(file, str) else file
                )
            case _Part(type="input_text" | "output_text" | "text"):
                raise invalid(f"{param}.text", "is required")
            case _Part(type="input_image"):
                raise invalid(f"{param}.image_url", "is required")
        problem = f"must be input_text, input_image or input_file, not {reprlib.repr(sent.type)}"
        raise invalid(f"{param}.type", problem)
