import base64
import functools
import re

import pydantic
import pytest
from openai import omit
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.responses import Response, ResponseStreamEvent

from actors.api.errors import ApiError
from actors.api.openai.dialect import CHAT
from actors.api.responses.dialect import RESPONSES
from tests.actors.api.dialect_harness import (
    PIXEL,
    answer,
    parse_events,
    piece,
    read,
    refusal,
    tool_call,
)

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
FUNCTION = {"type": "function", "name": "f", "parameters": SCHEMA, "strict": False}
PATCH = {"type": "custom", "name": "patch"}
MCP = {"type": "namespace", "name": "mcp__git__", "description": "Git", "tools": [FUNCTION]}
SEARCH = {"type": "tool_search", "execution": "client"}
BODY = {"input": "Hi", "tools": [FUNCTION, PATCH, MCP, SEARCH]}


@functools.cache
def event_type():
    return pydantic.TypeAdapter(ResponseStreamEvent)


def without_ids(items):
    return [{key: item[key] for key in item if key not in ("id", "call_id")} for item in items]


def output(text, end="stop", reasoning=""):
    """The response and its items, once the client has found a stream to say the same."""
    whole, events = answer(RESPONSES, BODY, text, end, reasoning)
    Response.model_validate(whole)
    state = ResponseStreamState(input_tools=omit, text_format=omit)
    for event in events:
        state.handle_event(event_type().validate_python(event))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (events[0]["type"], events[-1]["type"]) == (
        "response.created",
        f"response.{whole['status']}",
    )
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    assert without_ids(done) == without_ids(whole["output"])
    for index, item in enumerate(done):
        deltas = "".join(e.get("delta", "") for e in events if e.get("output_index") == index)
        said = (
            item["content"][0]["text"]
            if "content" in item
            else item.get("input", item.get("arguments"))
        )
        assert deltas == said or item["type"] == "tool_search_call"
    return whole, without_ids(done)


def test_a_history_of_items_is_the_chat_that_says_the_same():
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "Be kind."}]},
        {"role": "user", "content": [{"type": "input_image", "image_url": PIXEL, "detail": "low"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "Ok"}],
        },
        {"type": "function_call", "call_id": "1", "namespace": "n", "name": "f", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "2", "name": "patch", "input": "+a"},
        {"type": "function_call_output", "call_id": "1", "output": "one"},
        {"type": "custom_tool_call_output", "call_id": "2", "output": "two"},
        {"role": "developer", "content": "Hurry."},
    ]
    calls = [
        {"id": "1", "function": {"name": "n__f", "arguments": "{}"}},
        {"id": "2", "function": {"name": "patch", "arguments": '{"input": "+a"}'}},
    ]
    messages = [
        {"role": "system", "content": "Be brief.\nBe kind."},
        {"role": "user", "content": [{"type": "image_url", "image_url": PIXEL}]},
        {"role": "assistant", "reasoning": "Hm", "content": "Ok", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": "one"},
        {"role": "tool", "tool_call_id": "2", "content": "two\nHurry."},
    ]
    chat, _ = read(RESPONSES, {"instructions": "Be brief.", "input": items})
    assert chat.messages == read(CHAT, {"messages": messages})[0].messages
    assert [(i.param, i.low_detail) for i in chat.images] == [
        ("input[1].content[0].image_url", True)
    ]


def with_file(content, header="data:text/plain;base64,"):
    data = header + base64.b64encode(content).decode()
    part = {"type": "input_file", "filename": "a.txt", "file_data": data}
    return {"input": [{"role": "user", "content": [part]}]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_file_is_read_however_it_was_saved(encoding):
    for body in (with_file("Café".encode(encoding)), with_file("Café".encode(encoding), "")):
        assert read(RESPONSES, body)[0].messages[0]["content"] == "a.txt\nCafé"


def test_each_kind_of_tool_gets_its_own_kind_of_call():
    calls = [("f", '{"a": 1}'), ("patch", r'{"input": "+a\n"}'), ("mcp__git__f", "{}")]
    text = "Sure." + "".join(tool_call(*each) for each in [*calls, ("tool_search", '{"q": 1}')])
    whole, (thought, said, *made) = output(text, reasoning="Hm")
    assert (thought["content"][0]["text"], said["content"][0]["text"]) == ("Hm", "Sure.")
    assert {call.pop("status") for call in made} == {whole["status"]} == {"completed"}
    assert made == [
        {"type": "function_call", "name": "f", "arguments": '{"a": 1}'},
        {"type": "custom_tool_call", "name": "patch", "input": "+a\n"},
        {"type": "function_call", "name": "f", "namespace": "mcp__git__", "arguments": "{}"},
        {"type": "tool_search_call", "execution": "client", "arguments": {"q": 1}},
    ]
    assert whole["usage"]["input_tokens_details"]["cached_tokens"] == 4


@pytest.mark.parametrize("text", ["", "Half a", tool_call("f", '{"a": 1}')[:-17]])
def test_what_the_limit_cut_is_incomplete(text):
    whole, items = output(text, "length", reasoning="Hm")
    assert (whole["status"], items[-1]["status"]) == ("incomplete", "incomplete")
    assert whole["incomplete_details"] == {"reason": "max_output_tokens"}


@pytest.mark.parametrize("said", ["", tool_call("f", '{"a": 1}')[:-17]])
def test_a_fault_ends_the_stream_with_a_failed_response_and_completes_no_call(said):
    response = read(RESPONSES, BODY)[1]
    data = response.events([piece(said)], None) if said else b""
    data += response.failure(ApiError(503, "decode-0 died", code="actor_crashed"))
    first, *others, last = parse_events(data)
    assert (first["type"], last["type"]) == ("response.created", "response.failed")
    assert last["response"]["error"]["code"] == "actor_crashed"
    assert not [event for event in others if event["type"].endswith("done")]


def test_settings_reach_the_request():
    format = {"type": "json_schema", "name": "a", "schema": {"type": "integer"}}
    choice = {"type": "allowed_tools", "mode": "required", "tools": [PATCH]}
    fields = {"text": {"format": format}, "reasoning": {"effort": "low"}, "tool_choice": choice}
    chat, _ = read(
        RESPONSES, BODY | fields | {"max_output_tokens": 9, "parallel_tool_calls": False}
    )
    assert (chat.constraint.schema, chat.reasoning.effort) == ('{"type":"integer"}', "low")
    assert (chat.tools.choice, [*chat.tools.allowed], chat.tools.parallel) == (
        "required",
        ["patch"],
        False,
    )
    assert chat.options.length.default_tokens == 9


def test_a_custom_tools_regex_is_enforced_on_its_whole_input():
    format = {"type": "grammar", "syntax": "regex", "definition": "a|b"}
    tools = read(RESPONSES, BODY | {"tools": [PATCH | {"format": format}]})[0].tools
    pattern = tools.definitions[0]["function"]["parameters"]["properties"]["input"]["pattern"]
    assert tools.allowed["patch"].strict
    assert [text for text in ("a", "b", "ab") if re.search(pattern, text)] == ["a", "b"]


def test_tools_that_a_search_found_are_offered_once():
    found = {"type": "tool_search_output", "call_id": "1", "tools": [MCP]}
    chat, _ = read(RESPONSES, {"input": [found, found], "tools": [SEARCH]})
    assert [*chat.tools.allowed] == ["tool_search", "mcp__git__f"]


def test_a_web_search_beside_the_clients_own_tools_is_left_out_and_the_response_shows_that():
    whole, _ = answer(RESPONSES, BODY | {"tools": [{"type": "web_search"}, FUNCTION]}, "")
    assert whole["tools"] == [FUNCTION]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"background": True}, "background", "stores nothing"),
        ({"conversation": {"id": "c"}}, "conversation", "stores nothing"),
        ({"input": [{"id": "msg_1"}]}, "input[0]", "stores nothing"),
        (with_file(b"PK\3\4\0\0"), "input[0].content[0].file_data", "not text"),
        ({"input": []}, "input", "empty"),
        ({"truncation": "auto"}, "truncation", "disabled"),
        ({"n": 2}, "n", "one answer"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "built-in"),
        ({"tools": [FUNCTION, {"type": "file_search"}]}, "tools[1].type", "built-in"),
        ({"tools": [FUNCTION, FUNCTION]}, "tools[1].name", "earlier"),
        ({"tool_choice": {"type": "function", "name": "g"}}, "tool_choice.name", "not among"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "required"),
    ],
)
def test_a_refusal_names_the_field_and_the_reason(fields, param, words):
    error = refusal(RESPONSES, BODY | fields)
    assert error.param == param
    assert words in error.message
