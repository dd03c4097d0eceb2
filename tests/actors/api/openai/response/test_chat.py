import json
import math
from functools import partial

import pytest

from actors.api.inputs.query import Prompt
from actors.api.inputs.tools.format import ToolFormat
from actors.api.openai.response.chat import ChatResponse
from actors.api.outputs.delta import OutputDelta, Usage
from actors.api.outputs.tool_calls import ToolCallStream
from actors.messages import Token
from tests.openai_schemas import validator

USAGE = Usage(prompt_tokens=7, completion_tokens=3, cached_tokens=4)
TOOLS = [{"type": "function", "function": {"name": "f"}}]
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'


def piece(text, draws=(), finish_reason=None):
    tokens = [Token("", token, logprob, None, ((token, logprob),)) for token, logprob in draws]
    return OutputDelta(0, Prompt([[1]], "messages"), text, tokens, finish_reason)


@pytest.fixture
def respond(smollm, chat_request):
    def respond(**fields):
        request = chat_request("Hi", **fields)
        calls = request.tools and partial(ToolCallStream, request.tools, ToolFormat.PLAIN)
        return ChatResponse("m", request.options, smollm.ours.vocabulary, calls)

    return respond


@pytest.mark.parametrize("fields", [{}, {"logprobs": True}, {"tools": TOOLS}])
def test_every_answer_fits_openais_schema(respond, shared_data, fields):
    draws = [(2, -0.5), (200, -math.inf), (10**6, -1.0)]
    whole = respond(**fields).whole([piece(CALL, draws, "stop")], USAGE)
    validator(shared_data, "CreateChatCompletionResponse").validate(json.loads(whole))
    response = respond(**fields, stream_options={"include_usage": True})
    chunks = response.chunks([*map(piece, CALL), piece("", draws, "length")], USAGE)
    for chunk in (*chunks, response.usage_chunk(USAGE)):
        validator(shared_data, "CreateChatCompletionStreamResponse").validate(json.loads(chunk))


def test_a_stream_has_one_id_the_role_first_and_the_usage_last(respond):
    response = respond(stream_options={"include_usage": True})
    sent = response.chunks([piece("a", [(1, 0.0)]), piece("b", [], "stop")], USAGE)
    first, second, last = map(json.loads, (*sent, response.usage_chunk(USAGE)))
    assert first["id"] == second["id"] == last["id"]
    assert first["id"] != json.loads(respond().usage_chunk(USAGE))["id"]
    assert first["choices"] == [
        {
            "index": 0,
            "delta": {"role": "assistant", "content": "a"},
            "logprobs": None,
            "finish_reason": None,
        }
    ]
    assert second["choices"][0]["delta"] == {"content": "b"}
    assert second["choices"][0]["finish_reason"] == "stop"
    assert (first["usage"], last["choices"]) == (None, [])
    assert last["usage"] == {
        "prompt_tokens": 7,
        "completion_tokens": 3,
        "total_tokens": 10,
        "prompt_tokens_details": {"cached_tokens": 4},
    }


def test_the_bytes_of_the_logprobs_join_into_the_text(respond, smollm):
    draws = [(token, -0.25) for token in smollm.oracle.encode("Hello 🦩")]
    whole = json.loads(respond(logprobs=True).whole([piece("Hello 🦩", draws, "stop")], USAGE))
    entries = whole["choices"][0]["logprobs"]["content"]
    assert (entries[0]["token"], entries[0]["logprob"]) == ("Hello", -0.25)
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == "Hello 🦩"
    assert whole["choices"][0]["message"]["content"] == "Hello 🦩"


@pytest.mark.parametrize(("ended", "reported"), [("stop", "tool_calls"), ("length", "length")])
def test_a_call_is_reported_as_complete_only_if_the_model_ended_it(respond, ended, reported):
    [choice] = json.loads(respond(tools=TOOLS).whole([piece(CALL, [], ended)], USAGE))["choices"]
    [call] = choice["message"]["tool_calls"]
    assert call["function"] == {"name": "f", "arguments": '{"a": 1}'}
    assert (choice["message"]["content"], choice["finish_reason"]) == (None, reported)


@pytest.mark.parametrize(
    ("text", "fields", "reported"),
    [
        (CALL[: CALL.index("1")], {}, "stop"),
        (CALL + CALL[: CALL.index("1")], {}, "stop"),
        (CALL + CALL[: CALL.index("1")], {"parallel_tool_calls": False}, "tool_calls"),
        (CALL[: CALL.index("}") + 1], {}, "tool_calls"),
    ],
)
def test_a_call_whose_arguments_a_stop_string_cut_is_not_reported_as_complete(
    respond, text, fields, reported
):
    whole = respond(tools=TOOLS, **fields).whole([piece(text, [], "stop")], USAGE)
    assert json.loads(whole)["choices"][0]["finish_reason"] == reported


def test_no_logprob_is_lost_while_text_is_held_back_as_a_possible_call(respond):
    pieces = [*(piece(char, [(5, -1.0)]) for char in CALL), piece("", [], "stop")]
    chunks = map(json.loads, respond(tools=TOOLS, logprobs=True).chunks(pieces, USAGE))
    assert sum(len(chunk["choices"][0]["logprobs"]["content"]) for chunk in chunks) == len(CALL)
