"""A chat's messages, from the form that clients send to the form that templates read."""

import reprlib
from typing import Annotated, Any

from msgspec import Meta, Struct

from actors.api.errors import invalid, unsupported
from actors.api.inputs.messages import (
    MAX_MESSAGES,
    MAX_PARTS_PER_MESSAGE,
    Conversation,
    ImagePart,
    Message,
    TextPart,
    ToolCall,
    is_low_detail,
)

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}
_PARTS = "text, image_url, video_url and file"
_UNSUPPORTED_PARTS = ("input_audio", "audio_url", "video", "image_embeds")


class _ImageUrl(Struct, gc=False):
    url: str
    detail: str | None = None


class _File(Struct, gc=False):
    file_data: str | None = None
    file_id: str | None = None
    detail: str | None = None


class _Part(Struct, gc=False):
    type: str
    text: str | None = None
    refusal: str | None = None
    thinking: str | None = None
    image_url: _ImageUrl | str | None = None
    video_url: _ImageUrl | str | None = None
    file: _File | None = None


class _Opaque(Struct, gc=False):
    """An object whose presence is all that matters."""


class _Function(Struct, gc=False):
    name: str
    # OpenAI's arguments are a string. Clients written for Ollama send the object.
    arguments: str | dict[str, Any] | None = None


class _ToolCall(Struct, gc=False):
    id: str | None = None
    type: str | None = None
    function: _Function | None = None


class _Message(Struct, gc=False):
    role: str
    content: str | Annotated[list[_Part], Meta(max_length=MAX_PARTS_PER_MESSAGE)] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: _Opaque | None = None
    audio: _Opaque | None = None


SentMessages = Annotated[list[_Message], Meta(min_length=1, max_length=MAX_MESSAGES)]


class ChatConversation(Conversation):
    """Raises ApiError for the first field that is wrong. Slow on large images."""

    def __init__(self, sent: SentMessages, max_images: int | None) -> None:
        super().__init__(max_images)
        self.messages = [self._message(each, f"messages[{i}]") for i, each in enumerate(sent)]

    def _message(self, sent: _Message, param: str) -> Message:
        if sent.role == "function":
            raise unsupported(f"{param}.role", "is function, which the role tool has replaced")
        if sent.role not in _ROLES:
            roles = ", ".join(_ROLES)
            raise invalid(f"{param}.role", f"must be one of {roles}, not {reprlib.repr(sent.role)}")
        for name in ("function_call", "audio"):
            if getattr(sent, name):
                raise unsupported(f"{param}.{name}", "is not supported by this server")
        if sent.content is None and sent.role not in ("assistant", "tool"):
            raise invalid(f"{param}.content", "is required")
        if sent.tool_calls and sent.role != "assistant":
            raise invalid(f"{param}.tool_calls", "belongs only in an assistant's message")

        message = Message(role=_ROLES[sent.role], content=sent.refusal or "")
        reasoning = sent.reasoning or sent.reasoning_content
        if isinstance(sent.content, str):
            message["content"] = sent.content
        elif sent.content:
            parts = dict(enumerate(sent.content))
            if sent.role == "assistant":
                thoughts = [
                    parts.pop(i) for i, p in enumerate(sent.content) if p.type == "thinking"
                ]
                reasoning = reasoning or "\n".join(each.thinking or "" for each in thoughts)
            content = [self._part(part, f"{param}.content[{i}]") for i, part in parts.items()]
            message["content"] = content or ""
        if reasoning and sent.role == "assistant":
            message["reasoning"] = message["reasoning_content"] = reasoning
        if sent.name is not None:
            message["name"] = sent.name
        if sent.tool_calls:
            message["tool_calls"] = [
                self._tool_call(call, f"{param}.tool_calls[{i}]")
                for i, call in enumerate(sent.tool_calls)
            ]
        if sent.role == "tool":
            message["tool_call_id"] = sent.tool_call_id or ""
        return message

    def _part(self, sent: _Part, param: str) -> TextPart | ImagePart:
        match sent:
            case _Part(type="text", text=str(text)) | _Part(type="refusal", refusal=str(text)):
                return TextPart(type="text", text=text)
            case _Part(type="image_url", image_url=_ImageUrl() | str() as image):
                url = _ImageUrl(image) if isinstance(image, str) else image
                low = is_low_detail(url.detail, f"{param}.image_url.detail")
                return self.image(url.url, param, f"{param}.image_url.url", low_detail=low)
            case _Part(type="video_url", video_url=_ImageUrl() | str() as video):
                url = _ImageUrl(video) if isinstance(video, str) else video
                low = is_low_detail(url.detail, f"{param}.video_url.detail")
                field = f"{param}.video_url.url"
                return self.image(url.url, param, field, low_detail=low, kind="video")
            case _Part(type="file", file=_File(file_data=str(data), detail=detail)):
                low = is_low_detail(detail, f"{param}.file.detail")
                file = self.file(data, f"{param}.file.file_data", low_detail=low)
                return TextPart(type="text", text=file) if isinstance(file, str) else file
            case _Part(type="file", file=_File(file_id=str())):
                words = "names a stored file, but this server stores none; send file_data"
                raise unsupported(f"{param}.file.file_id", words)
            case _Part(type="file"):
                raise invalid(f"{param}.file.file_data", "is required")
            case _Part(type="text" | "refusal" | "image_url" | "video_url"):
                raise invalid(f"{param}.{sent.type}", "is required")
        param = f"{param}.type"
        if sent.type in _UNSUPPORTED_PARTS:
            raise unsupported(param, f"is {sent.type}; only {_PARTS} are supported")
        raise invalid(param, f"must be one of {_PARTS}, not {reprlib.repr(sent.type)}")

    def _tool_call(self, sent: _ToolCall, param: str) -> ToolCall:
        if sent.type not in (None, "function"):
            raise unsupported(f"{param}.type", "must be function")
        if sent.function is None:
            raise invalid(f"{param}.function", "is required")
        name, arguments = sent.function.name, sent.function.arguments
        return self.tool_call(sent.id, name, arguments, f"{param}.function.arguments")
