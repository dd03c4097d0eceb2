"""The body of POST /v1/chat/completions, checked so that no value can harm an engine."""

import json
import re
import reprlib
from dataclasses import dataclass, field
from typing import Annotated, Literal, NotRequired, TypedDict

import msgspec
from msgspec import Meta, Struct

from actors.api.data_url import decode_data_url
from actors.api.errors import ApiError
from actors.api.unsupported import refuse_unsupported, unsupported

MAX_BODY_BYTES = 64 * 2**20
MAX_JSON_VALUES = 1_000_000
MAX_MESSAGES = 16_384
MAX_PARTS_PER_MESSAGE = 16_384
MAX_IMAGES = 256
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_MODEL_NAME_LENGTH = 4096
MAX_OUTPUT_TOKENS = 2**31 - 1

# Dividing logits by less than this could overflow, and the draw is greedy in all but name.
_COLDEST_TEMPERATURE = 1e-5
_SLICE_BYTES = 2**18

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_UNSUPPORTED_ROLES = ("tool", "function")
_UNSUPPORTED_PARTS = ("input_audio", "audio_url", "video_url", "video", "file", "image_embeds")


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


class ImagePart(TypedDict):
    type: Literal["image"]


class Message(TypedDict):
    """A message in the form that chat templates read."""

    role: str
    content: str | list[TextPart | ImagePart]
    name: NotRequired[str]


@dataclass(frozen=True, slots=True)
class RequestImage:
    data: bytes = field(repr=False)  # still compressed, and not yet known to be an image
    param: str  # the field to name in an error about it


@dataclass(frozen=True, slots=True)
class ChatRequest:
    model: str | None
    messages: list[Message]
    images: list[RequestImage]  # one for each image part, in order
    temperature: float
    top_p: float  # above 0
    seed: int | None
    stop: tuple[str, ...]
    max_tokens: int | None
    ignore_eos: bool
    logprobs: bool
    stream: bool
    include_usage: bool


# The body as it is sent. msgspec skips unknown fields without building them.


class _ImageUrl(Struct, gc=False):
    url: str


class _Part(Struct, gc=False):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: _ImageUrl | str | None = None


class _Opaque(Struct, gc=False):
    """An object whose presence is all that matters."""


class _Message(Struct, gc=False):
    role: str
    content: str | Annotated[list[_Part], Meta(max_length=MAX_PARTS_PER_MESSAGE)] | None = None
    name: str | None = None
    tool_calls: list[_Opaque] | None = None
    function_call: _Opaque | None = None
    audio: _Opaque | None = None


class _StreamOptions(Struct):
    include_usage: bool | None = None


_Stop = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]


class _Body(Struct):
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    model: Annotated[str, Meta(max_length=MAX_MODEL_NAME_LENGTH)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    seed: int | float | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=MAX_STOP_STRINGS)] | None = None
    max_tokens: int | float | None = None
    max_completion_tokens: int | float | None = None
    ignore_eos: bool | None = None
    logprobs: bool | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


_DECODER = msgspec.json.Decoder(_Body)


def parse_chat(body: bytes) -> ChatRequest:
    """Returns the request or raises ApiError, whatever the bytes. Pure; slow on large images."""
    sent = _decode(body)
    images: list[RequestImage] = []
    messages = [_message(m, f"messages[{i}]", images) for i, m in enumerate(sent.messages)]

    temperature = 1.0 if sent.temperature is None else sent.temperature
    if temperature < _COLDEST_TEMPERATURE or sent.top_p == 0:
        temperature = 0.0
    max_tokens = _token_limit(sent.max_tokens, "max_tokens")
    stop = [sent.stop] if isinstance(sent.stop, str) else sent.stop or []
    return ChatRequest(
        model=sent.model,
        messages=messages,
        images=images,
        temperature=temperature,
        top_p=sent.top_p or 1.0,
        seed=None if sent.seed is None else _whole(sent.seed, "seed") % 2**64,
        stop=tuple(filter(None, stop)),
        max_tokens=_token_limit(sent.max_completion_tokens, "max_completion_tokens") or max_tokens,
        ignore_eos=bool(sent.ignore_eos),
        logprobs=bool(sent.logprobs),
        stream=bool(sent.stream),
        include_usage=bool(sent.stream_options and sent.stream_options.include_usage),
    )


def _decode(body: bytes) -> _Body:
    encoding = json.detect_encoding(body)
    try:
        if encoding != "utf-8":  # a BOM, or the UTF-16 of a file saved on Windows
            body = body.decode(encoding).encode()
        if _has_too_many_values(body):
            raise ApiError(400, f"The body has more than {MAX_JSON_VALUES:,} JSON values")
        sent = _DECODER.decode(body)
        refuse_unsupported(body)
    except msgspec.ValidationError as error:
        raise _from_validation(str(error)) from None
    except msgspec.DecodeError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from None
    except UnicodeError as error:
        raise ApiError(400, f"The body is not valid UTF-8: {error}") from None
    except RecursionError:
        raise ApiError(400, "The body's JSON is nested too deeply") from None
    return sent


def _has_too_many_values(body: bytes) -> bool:
    """Counts the commas outside strings, a slice at a time.

    The decoder holds the GIL, and ten million values would stop the heartbeats for seconds.
    """
    if body.count(b",") < MAX_JSON_VALUES:
        return False
    body = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    commas = quotes = 0
    for start in range(0, len(body), _SLICE_BYTES):
        pieces = body[start : start + _SLICE_BYTES].split(b'"')
        commas += b"".join(pieces[quotes % 2 :: 2]).count(b",")
        quotes += len(pieces) - 1
        if commas >= MAX_JSON_VALUES:
            return True
    return False


def _from_validation(report: str) -> ApiError:
    """msgspec names the place only in its message: "Expected `str` - at `$.messages[0].role`"."""
    problem, _, place = report.partition(" - at `$")
    param = place.strip(".`")
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", problem):
        return _invalid(f"{param}.{missing[1]}".lstrip("."), "is required")
    if not param:
        return ApiError(400, f"The body must be a JSON object. {problem}")
    return _invalid(param, f"is invalid. {problem}")


def _message(sent: _Message, param: str, images: list[RequestImage]) -> Message:
    """Converts one message, and appends its images to `images`."""
    if sent.role in _UNSUPPORTED_ROLES:
        raise unsupported(f"{param}.role", f"is {sent.role}, and tools are not supported yet")
    if sent.role not in _ROLES:
        roles = ", ".join(_ROLES)
        raise _invalid(f"{param}.role", f"must be one of {roles}, not {reprlib.repr(sent.role)}")
    for name in ("tool_calls", "function_call", "audio"):
        if getattr(sent, name):
            raise unsupported(f"{param}.{name}", "is not supported by this server yet")
    if sent.content is None and sent.role != "assistant":
        raise _invalid(f"{param}.content", "is required")

    message = Message(role=_ROLES[sent.role], content="")
    if isinstance(sent.content, str):
        message["content"] = sent.content
    elif sent.content:
        message["content"] = [
            _part(part, f"{param}.content[{i}]", images) for i, part in enumerate(sent.content)
        ]
    if sent.name is not None:
        message["name"] = sent.name
    return message


def _part(sent: _Part, param: str, images: list[RequestImage]) -> TextPart | ImagePart:
    match sent:
        case _Part(type="text", text=str(text)) | _Part(type="refusal", refusal=str(text)):
            return TextPart(type="text", text=text)
        case _Part(type="image_url", image_url=_ImageUrl(url=url) | str(url)):
            if len(images) == MAX_IMAGES:
                raise _invalid(param, f"is one image too many: a request may have {MAX_IMAGES}")
            images.append(_image(url, f"{param}.image_url.url"))
            return ImagePart(type="image")
        case _Part(type="text" | "refusal" | "image_url"):
            raise _invalid(f"{param}.{sent.type}", "is required")
    if sent.type in _UNSUPPORTED_PARTS:
        raise unsupported(f"{param}.type", f"is {sent.type}; only text and image_url are supported")
    raise _invalid(f"{param}.type", f"must be text or image_url, not {reprlib.repr(sent.type)}")


def _image(url: str, param: str) -> RequestImage:
    try:
        return RequestImage(decode_data_url(url), param)
    except ValueError as error:
        raise ApiError(400, f"{param} {error}", code="invalid_image_url", param=param) from None


def _whole(value: float, param: str) -> int:
    """JSON has one kind of number, and some clients write 64 as 64.0."""
    if value != int(value):
        raise _invalid(param, f"must be a whole number, not {value}")
    return int(value)


def _token_limit(value: float | None, param: str) -> int | None:
    if value is None:
        return None
    if not 1 <= value <= MAX_OUTPUT_TOKENS:
        raise _invalid(param, f"must be from 1 to {MAX_OUTPUT_TOKENS}")
    return _whole(value, param)


def _invalid(param: str, words: str) -> ApiError:
    return ApiError(400, f"{param} {words}", param=param)
