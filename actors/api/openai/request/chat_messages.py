"""A chat's messages, from the form that clients send to the form that templates read."""

import re
import reprlib
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import msgspec
from msgspec import Meta, Struct

from actors.api.errors import ApiError
from actors.api.openai.request.body import invalid, json_excess
from actors.api.openai.request.data_url import decode_data_url
from actors.api.openai.request.unsupported import unsupported

MAX_MESSAGES = 16_384
MAX_PARTS_PER_MESSAGE = 16_384
MAX_IMAGES = 256  # unless api.max_images is set
# Of all tool calls in the history. Each is JSON in a string, which the body's limits do not see.
MAX_ARGUMENT_BYTES = 8 * 2**20

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}
_UNSUPPORTED_PARTS = ("input_audio", "audio_url", "video_url", "video", "file", "image_embeds")
_DETAILS = ("auto", "low", "high", "original")
_HTTP = re.compile(r"\s*https?://", re.IGNORECASE)


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


class ImagePart(TypedDict):
    type: Literal["image"]


class FunctionCall(TypedDict):
    name: str
    arguments: dict[str, Any]


class ToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: FunctionCall


class Message(TypedDict):
    role: str
    content: str | list[TextPart | ImagePart]
    name: NotRequired[str]
    # The same text under both names, since templates differ in which they read.
    reasoning: NotRequired[str]
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]
    tool_call_id: NotRequired[str]


@dataclass(frozen=True, slots=True)
class RequestImage:
    data: bytes = field(repr=False)  # still compressed, and not yet known to be an image
    param: str  # the field to name in an error about it
    low_detail: bool = False


@dataclass(frozen=True, slots=True)
class RemoteImage:
    url: str
    param: str
    low_detail: bool = False


# As they are sent.


class _ImageUrl(Struct, gc=False):
    url: str
    detail: str | None = None


class _Part(Struct, gc=False):
    type: str
    text: str | None = None
    refusal: str | None = None
    thinking: str | None = None
    image_url: _ImageUrl | str | None = None


class _Opaque(Struct, gc=False):
    """An object whose presence is all that matters."""


class _Function(Struct, gc=False):
    name: str
    # OpenAI's is a string. Clients that grew up with Ollama send the object.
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


class Conversation:
    """Raises ApiError for the first field that is wrong. Slow on large images."""

    def __init__(self, sent: SentMessages, max_images: int | None) -> None:
        self._max_images = MAX_IMAGES if max_images is None else max_images
        # One for each image part, in order.
        self.images: list[RequestImage | RemoteImage] = []
        self._argument_bytes = 0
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
                if len(self.images) == self._max_images:
                    most = f"a request may have {self._max_images} (api.max_images)"
                    raise invalid(param, f"is one image too many: {most}")
                self.images.append(_image(image, f"{param}.image_url"))
                return ImagePart(type="image")
            case _Part(type="text" | "refusal" | "image_url"):
                raise invalid(f"{param}.{sent.type}", "is required")
        param = f"{param}.type"
        if sent.type in _UNSUPPORTED_PARTS:
            raise unsupported(param, f"is {sent.type}; only text and image_url are supported")
        raise invalid(param, f"must be text or image_url, not {reprlib.repr(sent.type)}")

    def _tool_call(self, sent: _ToolCall, param: str) -> ToolCall:
        if sent.type not in (None, "function"):
            raise unsupported(f"{param}.type", "must be function")
        if sent.function is None:
            raise invalid(f"{param}.function", "is required")
        arguments = sent.function.arguments
        if isinstance(arguments, str):
            arguments = self._parse(arguments, f"{param}.function.arguments")
        function = FunctionCall(name=sent.function.name, arguments=arguments or {})
        return ToolCall(id=sent.id or "", type="function", function=function)

    def _parse(self, text: str, param: str) -> dict[str, Any] | None:
        """Templates need an object, but a model may write anything and a limit may cut it short.

        Such text is shown whole. Repairing it would show the model a call that it never made.
        """
        arguments = text.encode()
        self._argument_bytes += len(arguments)
        if self._argument_bytes > MAX_ARGUMENT_BYTES:
            raise invalid(param, f"takes all arguments past {MAX_ARGUMENT_BYTES:,} bytes")
        if json_excess(arguments) is None:
            with suppress(msgspec.DecodeError):
                return _ARGUMENTS.decode(arguments.strip() or b"null")
        return {"invalid_json": text}


_ARGUMENTS: msgspec.json.Decoder[dict[str, Any] | None] = msgspec.json.Decoder(
    dict[str, Any] | None
)


def _image(sent: _ImageUrl | str, param: str) -> RequestImage | RemoteImage:
    url, detail = (sent, None) if isinstance(sent, str) else (sent.url, sent.detail)
    detail = (detail or "auto").lower()
    if detail not in _DETAILS:
        raise invalid(f"{param}.detail", f"must be auto, low or high, not {reprlib.repr(detail)}")
    param = f"{param}.url"
    if _HTTP.match(url):
        return RemoteImage(url, param, detail == "low")
    try:
        return RequestImage(decode_data_url(url), param, detail == "low")
    except ValueError as error:
        raise ApiError(400, f"{param} {error}", code="invalid_image_url", param=param) from None
