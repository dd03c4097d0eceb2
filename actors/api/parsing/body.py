"""A request's bytes become checked JSON, or an error that names the place."""

import codecs
import json
import re
from itertools import accumulate
from typing import TypeVar

import msgspec

from actors.api.errors import ApiError, invalid

MAX_BODY_BYTES = 64 * 2**20
MAX_JSON_VALUES = 1_000_000
MAX_JSON_DEPTH = 256

# Each call below holds the GIL for as long as it runs, so a large body goes in slices.
_SLICE_BYTES = 2**18
_NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in b"[]{}")
_HIGH, _LOW = rb"[89abAB][0-9a-fA-F]{2}", rb"[c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(
    rb"\\u[dD](?:%b(?!\\u[dD]%b)|(?<!\\u[dD]%b\\u[dD])%b)" % (_HIGH, _LOW, _HIGH, _LOW)
)
_PAIR_BYTES = len(rb"\ud83d\ude00")
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")

T = TypeVar("T")


def clean_body(body: bytes) -> bytes:
    """The body as UTF-8 that is safe to decode, as often as need be. Raises ApiError."""
    encoding = json.detect_encoding(body)
    if encoding != "utf-8" or not body.isascii():
        body = _as_utf8(body, encoding)
    if (excess := json_excess(body)) is not None:
        raise ApiError(400, f"The body {excess}")
    return _without_lone_surrogates(body)


def json_excess(text: bytes) -> str | None:
    """Describes the limit that `text` breaks, if any, without building a value.

    Decoding ten million values would take gigabytes, and hold the GIL for seconds.
    """
    if len(text) < MAX_JSON_VALUES and text.count(b"[") + text.count(b"{") <= MAX_JSON_DEPTH:
        return None
    values = depth = quotes = start = 0
    while start < len(text):
        piece = text[start : start + _SLICE_BYTES]
        start += len(piece)
        piece = piece.replace(b"\\\\", b"")
        start += piece.endswith(b"\\")  # what it escapes lies in the next slice
        runs = piece.replace(b'\\"', b"").split(b'"')
        outside_strings = b"".join(runs[quotes % 2 :: 2])
        quotes += len(runs) - 1
        steps = outside_strings.translate(_DEPTH_STEPS, delete=_NOT_BRACKETS)
        depths = list(accumulate(memoryview(steps).cast("b"), initial=depth))
        if max(depths) > MAX_JSON_DEPTH:
            return f"is nested too deeply: the limit is {MAX_JSON_DEPTH} levels"
        depth = depths[-1]
        values += outside_strings.count(b",") + len(steps) // 2
        if values > MAX_JSON_VALUES:
            return f"has more than {MAX_JSON_VALUES:,} JSON values"
    return None


def decode(body: bytes, decoder: msgspec.json.Decoder[T]) -> T:
    """`body` comes from `clean_body`. Raises ApiError."""
    try:
        return decoder.decode(body)
    except msgspec.ValidationError as error:
        raise misfit(error) from None
    except msgspec.DecodeError as error:
        cause = str(error) if body.strip() else "it is empty"
        if place := re.search(r"\(byte (\d+)\)", cause):
            at = int(place[1])
            cause += f", near {body[max(0, at - 20) : at + 20].decode(errors='ignore')!r}"
        raise ApiError(400, f"The body is not valid JSON: {cause}") from None


def whole(value: float, param: str, low: int, high: int) -> int:
    """JSON has one kind of number, and some clients write 64 as 64.0."""
    if not low <= value <= high or value != int(value):
        raise invalid(param, f"must be a whole number from {low} to {high}")
    return int(value)


def misfit(error: msgspec.ValidationError, within: str = "") -> ApiError:
    """The error for a value in the field `within`, or else in the body.

    msgspec names the place only in its message: "Expected `str` - at `$.messages[0].role`".
    """
    problem, _, place = re.sub(r" - at (`key` in )?`\$", "\0", str(error)).partition("\0")
    param = (within + place).strip(".`").partition("[...]")[0]
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", problem):
        return invalid(f"{param}.{missing[1]}".lstrip("."), "is required")
    if not param or param.startswith("["):
        return ApiError(400, f"The body must be a JSON object. {problem}")
    return invalid(param, f"is invalid. {problem[:200]}")


def _without_lone_surrogates(body: bytes) -> bytes:
    """Replaces half an emoji with U+FFFD. JavaScript, Java and C# cut text between the halves."""
    if rb"\ud" not in body and rb"\uD" not in body:
        return body
    escapes = body.replace(b"\\\\", b"__")  # an escaped backslash begins no escape
    mended = None
    for start in range(0, len(body), _SLICE_BYTES):
        end = start + _SLICE_BYTES
        for match in _LONE_SURROGATE.finditer(escapes, start, end + _PAIR_BYTES):
            if match.start() < end:
                mended = mended or bytearray(body)
                mended[match.start() : match.end()] = rb"\ufffd"
    return body if mended is None else bytes(mended)


def _as_utf8(body: bytes, encoding: str) -> bytes:
    """Converts to UTF-8. It accepts a BOM, and the UTF-16 of a file saved on Windows."""
    decoder = codecs.getincrementaldecoder(encoding)()
    pieces = []
    for start in range(0, len(body), _SLICE_BYTES):
        end = start + _SLICE_BYTES
        try:
            text = decoder.decode(body[start:end], final=end >= len(body))
        except UnicodeDecodeError as error:
            name = encoding.removesuffix("-sig").upper()
            place = f"{error.reason} near byte {start + error.start}"
            raise ApiError(400, f"The body is not valid {name}: {place}; send UTF-8") from None
        if encoding != "utf-8":
            pieces.append(text.encode())
    return b"".join(pieces) if encoding != "utf-8" else body
