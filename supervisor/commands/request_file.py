"""Reads a file of API requests, as people and tools write them."""

import json
import re
from pathlib import Path
from typing import Any

Body = dict[str, Any]

_SPACE = re.compile(r"\s*")


class BadFile(Exception):
    pass


def read_requests(file: Path) -> list[tuple[str, Body]]:
    """Each request, with a description of its place in the file.

    The file is one JSON value after another. Each is a body, an OpenAI batch entry, or a list.
    """
    try:
        data = file.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise BadFile(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadFile(f"{file} is not valid UTF-8 or UTF-16") from None
    entries: list[tuple[str, object]] = []
    end, line, counted = 0, 1, 0
    while (space := _SPACE.match(text, end)) and (start := space.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise BadFile(f"{file} is not valid JSON: {error}") from None
        if isinstance(value, list):
            entries += [(f"item {number}", each) for number, each in enumerate(value, start=1)]
        else:
            entries.append((f"line {line}", value))
    if not entries:
        raise BadFile(f"{file} holds no request")
    return [(place, _body(entry, f"{file}, {place}")) for place, entry in entries]


def _body(entry: object, place: str) -> Body:
    body = entry.get("body", entry) if isinstance(entry, dict) else None
    if not isinstance(body, dict) or not body.keys() & {"messages", "prompt"}:
        raise BadFile(f'{place}: a request is an object with "messages" or "prompt"')
    return body
