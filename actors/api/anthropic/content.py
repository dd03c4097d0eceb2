"""The system prompt and the content blocks of Messages become a conversation."""

import reprlib
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from actors.api.anthropic.signature import reasoning_in
from actors.api.errors import ApiError, invalid, unsupported
from actors.api.inputs.messages import MAX_MESSAGES, MAX_PARTS_PER_MESSAGE
from actors.api.inputs.reasoning import Effort
from actors.api.inputs.turns import Part, Turns

# Claude Code opens its system prompt with this line, and changes it with each request. Left in, it
# would make every prompt miss the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header"
_ROLE_OF_BLOCK = {"thinking": "assistant", "tool_use": "assistant", "tool_result": "user"}


class _Source(Struct, gc=False):
    type: str
    data: str | None = None
    url: str | None = None
    content: "Content | None" = None


class _Block(Struct, gc=False):
    type: str
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    source: _Source | str | None = None
    title: str | None = None
    context: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    tool_name: str | None = None
    content: "Content | None" = None
    is_error: bool | None = None
    status: str | None = None


Content = str | Annotated[list[_Block], Meta(max_length=MAX_PARTS_PER_MESSAGE)]


class _TurnConfig(Struct, gc=False):
    effort: Effort | None = None


class _Message(Struct, gc=False):
    role: Literal["user", "assistant", "system"]
    content: Content | None = None
    # Only a system message has these.
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: _TurnConfig | None = None


SentMessages = Annotated[list[_Message], Meta(min_length=1, max_length=MAX_MESSAGES)]


class BlockConversation(Turns):
    """Raises ApiError for the first field that is wrong. Slow on large images."""

    def __init__(self, system: Content | None, sent: SentMessages, max_images: int | None) -> None:
        super().__init__(max_images)
        # The latest that a system message has asked for.
        self.effort: Effort | None = None
        self._system(system, "system")
        last_user = max((i for i, each in enumerate(sent) if each.role == "user"), default=0)
        for index, message in enumerate(sent):
            param = f"messages[{index}].content"
            if message.role == "system":
                if message.output_config is not None:
                    self.effort = message.output_config.effort or self.effort
                if message.clear_at != "next_user_message" or index >= last_user:
                    self._system(message.content, param)
            elif message.content is None:
                raise invalid(param, "is required")
            elif isinstance(message.content, str) or not message.content:
                self.say(message.role, self._parts(message.content, param))
            else:
                for at, block in enumerate(message.content):
                    self._block(message.role, block, f"{param}[{at}]")
        self.finish()
        if not self.messages:
            raise invalid("messages", "are empty")

    def _system(self, sent: Content | None, param: str) -> None:
        self.say("system", map(_without_billing_header, self._parts(sent, param)))

    def _block(self, role: str, block: _Block, param: str) -> None:
        if (owner := _ROLE_OF_BLOCK.get(block.type, role)) != role:
            raise invalid(f"{param}.type", f"is {block.type}, which needs the role {owner}")
        match block.type:
            case "thinking":
                self.think(block.thinking or reasoning_in(block.signature or ""))
            case "redacted_thinking":
                pass  # only the model that wrote it can read it
            case "tool_use":
                if block.name is None:
                    raise invalid(f"{param}.name", "is required")
                self.call(self.tool_call(block.id, block.name, block.input, f"{param}.input"))
            case "tool_result":
                parts = self._parts(block.content, f"{param}.content")
                failed = block.is_error or block.status == "failed"
                self.result(block.tool_use_id or "", ["Error:", *parts] if failed else parts)
            case _:
                self.say(role, self._read(block, param))

    def _parts(self, sent: Content | None, param: str) -> list[Part]:
        if not isinstance(sent, list):
            return [sent or ""]
        return [
            part for at, block in enumerate(sent) for part in self._read(block, f"{param}[{at}]")
        ]

    def _read(self, block: _Block, param: str) -> list[Part]:
        match block:
            case _Block(type="text", text=str(text)):
                return [text]
            case _Block(type="tool_reference", tool_name=str(name)):
                return [name]  # deferred tools are offered from the start
            case _Block(type="image", source=_Source() as source):
                return [self._image(source, param)]
            case _Block(type="document", source=_Source() as source):
                return [block.title or "", block.context or "", *self._document(source, param)]
            case _Block(type="search_result", source=str(origin)):
                return [block.title or "", origin, *self._parts(block.content, f"{param}.content")]
            case _Block(type="text"):
                raise invalid(f"{param}.text", "is required")
            case _Block(type="image" | "document" | "search_result"):
                raise invalid(f"{param}.source", "is required")
        raise unsupported(f"{param}.type", f"is {reprlib.repr(block.type)}, which is not read here")

    def _document(self, source: _Source, param: str) -> list[Part]:
        match source:
            case _Source(type="text", data=str(text)):
                return [text]
            case _Source(type="content"):
                return self._parts(source.content, f"{param}.source.content")
            case _Source(type="base64", data=str(data)):
                return [self.file(data, f"{param}.source.data")]
            case _Source(type="url", url=str(url)):
                return [self.file(url, f"{param}.source.url")]
        raise _unreadable(source, f"{param}.source")

    def _image(self, source: _Source, param: str) -> Part:
        match source:
            case _Source(type="base64", data=str(data)):
                return self.base64_image(data, param, f"{param}.source.data")
            case _Source(type="url", url=str(url)):
                return self.image(url, param, f"{param}.source.url")
        raise _unreadable(source, f"{param}.source")


def _unreadable(source: _Source, param: str) -> ApiError:
    if source.type == "file":
        problem = "is file, but this server stores no files; send base64 or a URL"
        return unsupported(f"{param}.type", problem)
    return invalid(param, "must have the type base64 with data, or the type url with url")


def _without_billing_header(part: Part) -> Part:
    if isinstance(part, str) and part.startswith(_BILLING_HEADER):
        return part.partition("\n")[2]
    return part
