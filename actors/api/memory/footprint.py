"""Estimates of the bytes that a request's Python objects take. Tests compare them with the heap."""

import asyncio
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from actors.api.inputs.query import Query
from actors.api.parsing.body import MAX_JSON_VALUES

# A data URL exists as a string, as the slice after its header, and as the bytes that it encodes.
DECODING_COPIES = 3
# One character beyond the Basic Multilingual Plane makes Python store a string at 4 bytes each.
_WIDE_TEXT_COPIES = 10
_JSON_VALUE_BYTES = 128
_TOKENIZER_BYTES_PER_BYTE = 128
# Text is not tokenized beyond twice the limit, and a token has about four bytes.
_MOST_TEXT_BYTES_PER_TOKEN = 8
_MOST_DATA_URLS = 4096
_SLICE_BYTES = 2**20
# The start of a data URL, or of Anthropic's base64 for a JPEG, PNG, GIF or WebP. A file's base64
# counts as text, which it may hold.
_IMAGE_DATA = re.compile(rb'"data(?::|": ?"(?:/9j/|iVBOR|R0lGO|UklGR))')
_FILE_DATA = re.compile(rb'"file_data"\s*:\s*$')

# A choice's state, task and text stream.
_CHOICE_BYTES = 8 * 2**10
_POINTER_BYTES = 8
_TOKEN_TEXT_BYTES = 16
# A token with its log-probability, and each of its alternatives, as an object or as JSON.
_DRAW_BYTES, _ALTERNATIVE_BYTES = 256, 120


@dataclass(frozen=True, slots=True)
class BodyFootprint:
    # The copies of its strings, which decoding cannot do without.
    copies: int
    # An upper estimate of the peak of decoding and tokenizing, beside the body itself.
    working: int
    # What is left after that.
    decoded: int


async def measure_body(body: bytes, max_tokens: int) -> BodyFootprint:
    """Decodes nothing, and lets the event loop run after each megabyte."""
    text = values = unbroken = 0
    wide = False
    for piece, in_data_url in _slices(body):
        piece_is_wide = not piece.isascii() or b"\\u" in piece
        if piece_is_wide and in_data_url:
            text = len(body)  # it is no base64
        elif not in_data_url:
            text = min(text + len(piece), len(body))
        values += piece.count(b",") + piece.count(b"[") + 2 * piece.count(b"{")
        wide |= piece_is_wide
        if (unbroken := unbroken + len(piece)) >= _SLICE_BYTES:
            unbroken = 0
            await asyncio.sleep(0)
    objects = min(values, MAX_JSON_VALUES) * _JSON_VALUE_BYTES
    wide_text = text if wide else 0
    copies = (len(body) - wide_text) * DECODING_COPIES + wide_text * _WIDE_TEXT_COPIES
    tokenizer = min(text, max_tokens * _MOST_TEXT_BYTES_PER_TOKEN) * _TOKENIZER_BYTES_PER_BYTE
    return BodyFootprint(copies, max(copies, tokenizer) + objects, len(body) + objects)


def _slices(body: bytes) -> Iterator[tuple[bytes, bool]]:
    """Each with whether it is part of an image's base64."""

    def cut(start: int, end: int, in_data_url: bool) -> Iterator[tuple[bytes, bool]]:
        for at in range(start, end, _SLICE_BYTES):
            yield body[at : min(at + _SLICE_BYTES, end)], in_data_url

    done = searched = 0
    for _ in range(_MOST_DATA_URLS):
        if (start := body.find(b'"data', searched)) < 0:
            break
        searched, opening = start + 1, _IMAGE_DATA.match(body, start)
        if opening is None or _FILE_DATA.search(body, max(0, start - 32), start):
            continue
        if (end := body.find(b'"', opening.end())) < 0:
            break
        searched = end + 1
        yield from cut(done, start, False)
        yield from cut(start, done := end + 1, True)
    yield from cut(done, len(body), False)


def request_bytes(queries: Sequence[Query], body_size: int, decoded: int) -> int:
    """What a request holds until it ends, apart from its unsent answer.

    `decoded` is what its body was decoded to, of which only tools' schemas are kept.
    """
    prompts = {query.prompt for query in queries}
    files = sum(len(image.data) for prompt in prompts for image in prompt.images)
    size = max(body_size, files) + len(queries[0].prompt.grammar or "")
    if queries[0].prompt.has_tools:
        size += decoded
    if (rules := queries[0].prompt.token_rules) is not None:
        size += len(rules.allowed) + sum(map(len, rules.banned_sequences)) * _JSON_VALUE_BYTES
    lengths = [prompt.length for prompt in prompts]
    size += sum(lengths) * _POINTER_BYTES
    if queries[0].prompt.wants_scores:
        # Every prompt's scores as objects, and as JSON those of the one that is being written.
        size += (sum(lengths) + max(lengths)) * token_bytes(queries[0].sampling.top_logprobs)
    return size + sum(_CHOICE_BYTES + each.prompt.length * _POINTER_BYTES for each in queries)


def token_bytes(top_logprobs: int | None) -> int:
    """What one token of an answer holds until it is sent. None stands for no log-probabilities."""
    if top_logprobs is None:
        return _TOKEN_TEXT_BYTES
    return _DRAW_BYTES + top_logprobs * _ALTERNATIVE_BYTES
