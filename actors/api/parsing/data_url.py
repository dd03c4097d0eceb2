"""The bytes of a base64 data URL, in the spellings that tools really write."""

import binascii
import re
from contextlib import suppress

import msgspec

MAX_LISTED_FRAMES = 4096

# The media type is often wrong or missing, so it is not read: the bytes say what they are.
_HEADER = re.compile(r"\s*data:[^,]{0,256}?;\s*base64\s*,", re.IGNORECASE)
_FRAME_LIST = re.compile(r"\s*data:video/jpeg\s*;", re.IGNORECASE)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_FILLER = b" \t\r\n"
_PERCENT_ESCAPES = {
    spelling % byte: bytes([byte])
    for byte in b"+/=" + _FILLER
    for spelling in (b"%%%02X", b"%%%02x")
}
_FORM = "data:image/jpeg;base64,..."


def decode_data_url(url: str) -> bytes:
    """Raises ValueError with words that follow the name of the field."""
    header = _HEADER.match(url)
    if header is None:
        raise ValueError(f"must be an http(s) URL or a base64 data URL, as in {_FORM}")
    return _decode(url[header.end() :])


def decode_base64(text: str) -> bytes:
    """For a field in which the header of a data URL is optional. Raises ValueError likewise."""
    return decode_data_url(text) if _HEADER.match(text) else _decode(text)


def is_frame_list(url: str) -> bool:
    """Whether it is vLLM's form of a video: images in base64, joined by commas."""
    return _FRAME_LIST.match(url) is not None and _HEADER.match(url) is not None


def decode_frame_list(url: str) -> bytes:
    """The images as a MessagePack list. Raises ValueError likewise."""
    if url.count(",") > MAX_LISTED_FRAMES:
        raise ValueError(f"lists more than {MAX_LISTED_FRAMES:,} frames")
    return msgspec.msgpack.encode([_decode(frame) for frame in url.split(",")[1:]])


def _decode(text: str) -> bytes:
    """Takes wrapped lines, either alphabet, percent escapes and missing padding."""
    with suppress(ValueError):  # the usual spelling, which needs no more passes
        if data := binascii.a2b_base64(text, strict_mode=True):
            return data
    payload = text.encode()
    if b"%" in payload:
        for escape, byte in _PERCENT_ESCAPES.items():
            payload = payload.replace(escape, byte)
    payload = payload.translate(_URL_SAFE, delete=_FILLER).rstrip(b"=")
    if not payload:
        raise ValueError("holds no data")
    if payload.startswith(b"b'"):
        raise ValueError("holds the repr of Python bytes, b'...'; call .decode() on the base64")
    try:
        return binascii.a2b_base64(payload + b"=" * (-len(payload) % 4), strict_mode=True)
    except binascii.Error as error:
        raise ValueError(f"is not valid base64: {error}") from None
