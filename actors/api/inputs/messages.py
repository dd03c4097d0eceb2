"""A conversation in the form that chat templates read, and the limits that all dialects share."""

import json
import re
import reprlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired, TypedDict

import msgspec

from actors.api.errors import ApiError, invalid, unsupported
from actors.api.parsing.body import json_excess
from actors.api.parsing.data_url import (
    decode_base64,
    decode_data_url,
    decode_frame_list,
    is_frame_list,
)
from npu.models.qwen2_5_vl.video import FramePair
from npu.models.resolution import Framing

MAX_MESSAGES = 16_384
MAX_PARTS_PER_MESSAGE = 16_384
MAX_IMAGES = 256  # unless api.max_images is set
# The limit for all tool calls in the history. Each is JSON in a string, which body limits miss.
MAX_ARGUMENT_BYTES = 8 * 2**20

_DETAILS = ("auto", "low", "high", "original")
_HTTP = re.compile(r"\s*https?://", re.IGNORECASE)
_ARGUMENTS: msgspec.json.Decoder[dict[str, Any] | None] = msgspec.json.Decoder(
    dict[str, Any] | None
)


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


class ImagePart(TypedDict):
    type: Literal["image"]


Part = TextPart | ImagePart
# What an image part holds. Once a PDF or a video has been decoded, images take its place.
MediaKind = Literal["image", "pdf", "video"]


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
    kind: MediaKind = "image"
    # Set for a picture from a video, which the request's resolution does not apply to.
    framing: Framing | None = None
    # Whether a video's `data` is a list of images.
    is_frame_list: bool = False

    @property
    def continues_video(self) -> bool:
        """Whether its tokens directly follow the last picture's, with no part of its own."""
        return isinstance(self.framing, FramePair) and not self.framing.is_first


@dataclass(frozen=True, slots=True)
class RemoteImage:
    url: str
    param: str
    low_detail: bool = False
    kind: MediaKind = "image"


class Conversation:
    """A dialect's subclass fills this in. Its methods raise ApiError. Slow on large images."""

    def __init__(self, max_images: int | None) -> None:
        self.messages: list[Message] = []
        # One for each image part, in order.
        self.images: list[RequestImage | RemoteImage] = []
        self._max_images = MAX_IMAGES if max_images is None else max_images
        self._image_count = self._argument_bytes = 0

    def image(
        self,
        url: str,
        part: str,
        param: str,
        *,
        low_detail: bool = False,
        kind: MediaKind = "image",
    ) -> ImagePart:
        """`part` names the content part in an error, and `param` the field that holds the URL."""
        if _HTTP.match(url):
            return self._add_image(RemoteImage(url, param, low_detail, kind), part)
        if kind == "video" and is_frame_list(url):
            data = _image_bytes(decode_frame_list, url, param)
            frames = RequestImage(data, param, low_detail, kind, is_frame_list=True)
            return self._add_image(frames, part)
        data = _image_bytes(decode_data_url, url, param)
        return self._add_image(RequestImage(data, param, low_detail, kind), part)

    def base64_image(self, text: str, part: str, param: str) -> ImagePart:
        return self._add_image(RequestImage(_image_bytes(decode_base64, text, param), param), part)

    def file(self, data: str, param: str, *, low_detail: bool = False) -> str | ImagePart:
        """A file's text, or the part for a PDF. `data` is base64, a data URL or a PDF's URL."""
        if _HTTP.match(data):
            return self._add_image(RemoteImage(data, param, low_detail, "pdf"), param)
        try:
            content = decode_base64(data)
        except ValueError as error:
            raise invalid(param, str(error)) from None
        if is_pdf(content):
            return self._add_image(RequestImage(content, param, low_detail, "pdf"), param)
        with suppress(UnicodeError):
            if "\0" not in (text := content.decode(json.detect_encoding(content))):
                return text
        raise unsupported(param, "is not a PDF, and not text in UTF-8 or UTF-16")

    def tool_call(
        self, id: str | None, name: str, arguments: str | dict[str, Any] | None, param: str
    ) -> ToolCall:
        """`param` names the arguments, which may be an object or its JSON."""
        if isinstance(arguments, str):
            arguments = self._parse(arguments, param)
        function = FunctionCall(name=name, arguments=arguments or {})
        return ToolCall(id=id or "", type="function", function=function)

    def _add_image(self, image: RequestImage | RemoteImage, part: str) -> ImagePart:
        self._image_count += image.kind != "video"
        if self._image_count > self._max_images:
            most = f"a request may have {self._max_images} (api.max_images)"
            raise invalid(part, f"is one image too many: {most}")
        self.images.append(image)
        return ImagePart(type="image")

    def _parse(self, text: str, param: str) -> dict[str, Any]:
        self._argument_bytes += len(text.encode())
        if self._argument_bytes > MAX_ARGUMENT_BYTES:
            raise invalid(param, f"takes all arguments past {MAX_ARGUMENT_BYTES:,} bytes")
        return parse_arguments(text)


def parse_arguments(text: str) -> dict[str, Any]:
    """A call's arguments must be an object, but a model may write anything, or be cut short.

    Such text is kept whole. Repairing it would give a call that the model never made.
    """
    if json_excess(arguments := text.encode()) is None:
        with suppress(msgspec.DecodeError):
            return _ARGUMENTS.decode(arguments.strip() or b"null") or {}
    return {"invalid_json": text}


def count_images(files: Iterable[RequestImage]) -> int:
    """How many count against api.max_images. Videos have a limit of their own."""
    return sum(each.kind != "video" for each in files)


def is_pdf(data: bytes) -> bool:
    """Viewers allow some bytes before the header, but a text may also mention it."""
    return data.startswith(b"%PDF-") or (b"%PDF-" in data[:1024] and b"%%EOF" in data[-1024:])


def is_low_detail(detail: str | None, param: str) -> bool:
    detail = (detail or "auto").lower()
    if detail not in _DETAILS:
        raise invalid(param, f"must be auto, low or high, not {reprlib.repr(detail)}")
    return detail == "low"


def _image_bytes(decode: Callable[[str], bytes], text: str, param: str) -> bytes:
    try:
        return decode(text)
    except ValueError as error:
        raise ApiError(400, f"{param} {error}", code="invalid_image_url", param=param) from None
