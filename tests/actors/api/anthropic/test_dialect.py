import json

import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from actors.api.anthropic.dialect import MESSAGES
from actors.api.errors import ApiError
from actors.api.inputs.reasoning import ReasoningOptions
from actors.api.openai.dialect import CHAT
from tests.actors.api.dialect_harness import (
    PIXEL,
    USAGE,
    answer,
    parse_events,
    piece,
    read,
    refusal,
    tool_call,
)

EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
HI = {"role": "user", "content": "Hi"}
BODY = {"messages": [HI], "max_tokens": 9, "tools": [{"name": "f", "input_schema": {}}]}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def text(words):
    return {"type": "text", "text": words}


def request(**fields):
    return read(MESSAGES, BODY | fields)[0]


def message(said, end="stop", reasoning="", **fields):
    """The whole message, once a stream has been found to say the same."""
    whole, events = answer(MESSAGES, BODY | fields, said, end, reasoning)
    Message.model_validate(whole)
    first, *middle, ending, last = events = [each for each in events if each["type"] != "ping"]
    for event in events:
        EVENT.validate_python(event)
    assert (first["message"]["content"], last["type"]) == ([], "message_stop")
    assert (ending["delta"]["stop_reason"], ending["usage"]) == (
        whole["stop_reason"],
        whole["usage"],
    )
    assert [event["index"] for event in middle] == sorted(event["index"] for event in middle)
    for index, block in enumerate(whole["content"]):
        start, *deltas, stop = [event for event in middle if event["index"] == index]
        assert stop["type"] == "content_block_stop"
        built = start["content_block"] | {"partial_json": ""}
        for delta in (event["delta"] for event in deltas):
            [field] = delta.keys() - {"type"}
            built[field] += delta[field]
        if arguments := built.pop("partial_json"):
            built |= {"id": block["id"], "input": json.loads(arguments)}
        assert built == block
    return whole


def test_a_history_of_blocks_is_the_chat_that_says_the_same():
    document = {"type": "document", "title": "Memo", "source": {"type": "text", "data": "Go."}}
    use = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}
    result = {"type": "tool_result", "tool_use_id": "1", "is_error": True, "content": [IMAGE]}
    history = [
        {"role": "user", "content": [document, text("Read it.")]},
        {"role": "system", "content": "It is Monday."},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, text("Ok"), use]},
        {"role": "user", "content": [result, text("And?")]},
        {"role": "assistant", "content": "Well"},
        {"role": "system", "content": [text("Hurry.")]},
    ]
    calls = [{"id": "1", "function": {"name": "f", "arguments": '{"a": 1}'}}]
    seen = [text("Error:"), {"type": "image_url", "image_url": PIXEL}]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Memo\nGo.\nRead it.\nIt is Monday."},
        {"role": "assistant", "reasoning": "Hm", "content": "Ok", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": seen},
        {"role": "user", "content": "And?"},
        {"role": "assistant", "content": "Well"},
        {"role": "user", "content": "Hurry."},
    ]
    system = [text("x-anthropic-billing-header: cch=1;"), text("Be brief.")]
    ours, chat = request(system=system, messages=history), read(CHAT, {"messages": messages})[0]
    assert (ours.messages, ours.images[0].data) == (chat.messages, chat.images[0].data)
    assert not ours.continue_final_message


def test_the_model_goes_on_with_a_last_message_of_its_own():
    chat = request(messages=[HI, {"role": "assistant", "content": "{"}])
    assert (chat.continue_final_message, chat.add_generation_prompt) == (True, False)


@pytest.mark.parametrize(
    ("fields", "reasoning", "switch"),
    [
        ({}, ReasoningOptions(), None),
        ({"thinking": {"type": "enabled", "budget_tokens": 5}}, ReasoningOptions(budget=5), True),
        (
            {"thinking": {"type": "adaptive", "display": "omitted"}},
            ReasoningOptions(include=False),
            True,
        ),
        ({"thinking": {"type": "between_tools"}}, ReasoningOptions(), True),
        ({"output_config": {"effort": "max"}}, ReasoningOptions("max"), None),
        (
            {"thinking": {"type": "disabled"}, "output_config": {"effort": "max"}},
            ReasoningOptions("none"),
            None,
        ),
    ],
)
def test_thinking_and_effort(fields, reasoning, switch):
    chat = request(**fields)
    assert (chat.reasoning, chat.template_variables.get("enable_thinking")) == (reasoning, switch)


def test_settings_reach_the_request():
    format = {"type": "json_schema", "schema": {"type": "integer"}}
    choice = {"type": "any", "disable_parallel_tool_use": True}
    chat = request(
        output_config={"format": format}, tool_choice=choice, stop_sequences=["a"], top_k=3
    )
    assert (chat.tools.choice, chat.tools.parallel) == ("required", False)
    assert (chat.constraint.schema, chat.options.stop) == ('{"type":"integer"}', ("a",))
    assert (chat.options.sampling.top_k, chat.options.length.default_tokens) == (3, 9)


def test_thinking_text_and_calls_come_as_blocks():
    whole = message("Sure." + tool_call("f", '{"a": 1}') + tool_call("f", "{}"), reasoning="Hm")
    thought, said, first, second = whole["content"]
    assert (thought["thinking"], said["text"]) == ("Hm", "Sure.")
    assert (first["input"], second["input"], whole["stop_reason"]) == ({"a": 1}, {}, "tool_use")
    assert (whole["usage"]["input_tokens"], whole["usage"]["cache_read_input_tokens"]) == (3, 4)


def test_an_empty_answer_still_has_a_block():
    assert message("")["content"] == [text("")]


def test_a_call_that_was_cut_is_an_object_that_no_tool_would_accept():
    whole = message(tool_call("f", '{"a": 123}')[:-16], "length")
    assert whole["content"][0]["input"] == {"invalid_json": '{"a": 12'}
    assert whole["stop_reason"] == "max_tokens"


def test_a_fault_ends_the_stream_with_an_error_and_no_stop_reason():
    response = read(MESSAGES, BODY)[1]
    data = response.events([piece("Half")], USAGE)
    *others, last = parse_events(
        data + response.failure(ApiError(503, "died", code="actor_crashed"))
    )
    assert (last["type"], last["error"]["type"], last["error"]["message"]) == (
        "error",
        "api_error",
        "died",
    )
    assert others[-1]["type"] == "content_block_delta"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ({"tool_choice": {"type": "tool", "name": "g"}}, "tool_choice.name"),
        ({"thread": {"type": "continue", "previous_message_id": "msg_1"}}, "thread"),
        ({"compaction": {"type": "summarize"}}, "compaction"),
        ({"guided_choice": ["a"]}, "guided_choice"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        ({"messages": [HI | {"content": [{"type": "tool_use"}]}]}, "messages[0].content[0].type"),
        (
            {"messages": [HI | {"content": [IMAGE | {"source": {"type": "file"}}]}]},
            "messages[0].content[0].source.type",
        ),
    ],
)
def test_a_refusal_names_the_field(fields, param):
    assert refusal(MESSAGES, BODY | fields).param == param


def test_a_thread_that_only_begins_is_an_ordinary_request():
    assert request(thread={"type": "create"}).messages == [HI]


def test_a_limit_of_no_tokens_warms_the_cache():
    assert request(max_tokens=0).options.length.max_tokens == 0


def test_a_tools_examples_reach_the_model():
    tool = {"name": "f", "description": "Adds.", "input_schema": {}, "input_examples": [{"a": 1}]}
    [definition] = request(tools=[tool]).tools.definitions
    assert definition["function"]["description"] == 'Adds.\nExample input: {"a":1}'


def test_a_system_message_may_be_for_one_turn_or_only_set_the_effort():
    once = {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}
    said = {"role": "assistant", "content": "Ok"}
    effort = {"role": "system", "output_config": {"effort": "low"}}
    chat = request(messages=[HI, once, said, HI, once, effort], output_config={"effort": "max"})
    assert [each["content"] for each in chat.messages] == ["Hi", "Ok", "Hi\nHurry."]
    assert chat.reasoning.effort == "low"


def test_results_and_their_images_follow_the_order_of_the_calls():
    other = IMAGE | {"source": IMAGE["source"] | {"data": "AQEB"}}
    uses = [{"type": "tool_use", "id": id, "name": "f", "input": {}} for id in "abc"]
    results = [
        {"type": "tool_result", "tool_use_id": "c", "content": [other]},
        {"type": "tool_result", "tool_use_id": "b", "content": "No file", "status": "failed"},
        {"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]},
    ]
    chat = request(messages=[HI, {"role": "assistant", "content": uses}, HI | {"content": results}])
    assert [each["tool_call_id"] for each in chat.messages[2:]] == ["a", "b", "c"]
    assert chat.messages[3]["content"] == "Error:\nNo file"
    assert [image.data for image in chat.images] == [b"\0\0\0", b"\1\1\1"]


def test_thinking_that_is_omitted_is_not_shown_but_returns_to_the_model():
    omitted = {"type": "adaptive", "display": "omitted"}
    content = message(tool_call("f", "{}"), reasoning="Hm, 好", thinking=omitted)["content"]
    assert content[0]["thinking"] == ""
    foreign = [
        content[0] | {"signature": each} for each in ("EqQB", "reasoning:/w==", "reasoning:é")
    ]
    history = [HI, {"role": "assistant", "content": foreign + content}]
    assert request(messages=history).messages[1]["reasoning"] == "Hm, 好"
