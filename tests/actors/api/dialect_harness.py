"""Feeds a dialect a body and a model's output, with no server."""

import json
from types import SimpleNamespace

import pytest

from actors.api.errors import ApiError
from actors.api.inputs.model_rules import ModelRules
from actors.api.inputs.query import Prompt
from actors.api.inputs.served_model import ServedModel
from actors.api.inputs.tools.format import ToolFormat
from actors.api.outputs.delta import OutputDelta, Usage

MODEL = ServedModel(
    ["m"], ModelRules(1000), SimpleNamespace(tool_format=ToolFormat.PLAIN, vocabulary=None)
)
USAGE = Usage(prompt_tokens=7, completion_tokens=3, cached_tokens=4, reasoning_tokens=1)
PIXEL = "data:image/png;base64,AAAA"


def read(dialect, body):
    return dialect.read(json.dumps(body).encode(), MODEL)


def refusal(dialect, body):
    with pytest.raises(ApiError) as caught:
        read(dialect, body)
    assert caught.value.status == 400
    return caught.value


def tool_call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def piece(text="", end=None, **fields):
    return OutputDelta(0, Prompt([[1]], "messages"), text, [], end, **fields)


def parse_events(data):
    events = []
    for name, line in (event.split(b"\n") for event in data.split(b"\n\n")[:-1]):
        events.append(json.loads(line.removeprefix(b"data: ")))
        assert name.decode() == f"event: {events[-1]['type']}"
    return events


def answer(dialect, body, text, end="stop", reasoning=""):
    """The whole answer, and the events of a stream that has a keep-alive after each character."""
    whole = read(dialect, body)[1].whole([piece(text, end, reasoning=reasoning)], USAGE)
    response = read(dialect, body)[1]
    data = response.keep_alive()
    for each in [*(piece(reasoning=char) for char in reasoning), *map(piece, text)]:
        data += response.events([each], USAGE) + response.keep_alive()
    data += response.events([piece(end=end)], USAGE) + response.closing(USAGE)
    return json.loads(whole), parse_events(data)
