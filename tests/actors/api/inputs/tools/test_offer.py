import copy
import json

import pytest

from actors.api.errors import ApiError
from actors.api.inputs.grammar.constraint import Regex
from actors.api.inputs.tools.format import ToolFormat
from actors.api.inputs.tools.offer import MAX_TOOLS, tool_constraint
from actors.api.inputs.tools.prompt import adapt_messages
from actors.api.openai.request.tools import parse_tools


def function(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


def parse(**fields):
    return parse_tools(json.dumps({"tools": [function("a"), function("b")]} | fields).encode())


def subset(mode, *names):
    tools = [function(name) for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


@pytest.mark.parametrize(
    ("fields", "choice", "allowed", "parallel"),
    [
        ({"tool_choice": None, "parallel_tool_calls": None}, "auto", ["a", "b"], True),
        ({"tool_choice": "none"}, "none", [], True),
        ({"tool_choice": "required", "parallel_tool_calls": False}, "required", ["a", "b"], False),
        ({"tool_choice": function("b")}, "named", ["b"], False),
        ({"tool_choice": subset("required", "b")}, "required", ["b"], True),
        ({"tool_choice": subset("auto", "a")}, "auto", ["a"], True),
    ],
)
def test_tool_choice_decides_which_tools_may_be_called(fields, choice, allowed, parallel):
    tools = parse(**fields)
    assert (tools.choice, list(tools.allowed), tools.parallel) == (choice, allowed, parallel)
    assert tools.definitions == [function("a"), function("b")]


@pytest.mark.parametrize("tools", [None, []])
@pytest.mark.parametrize("choice", [None, "none", "auto"])
def test_a_request_without_tools_has_none(tools, choice):
    assert parse(tools=tools, tool_choice=choice) is None


def test_null_fields_of_a_tool_do_not_reach_the_template():
    tools = parse(tools=[function("fs.read", description=None, parameters=None, strict=None)])
    assert tools.definitions == [function("fs.read")]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": {}}, "tools"),
        ({"tools": [function(f"f{i}") for i in range(MAX_TOOLS + 1)]}, "tools"),
        ({"tools": [function("a", description="x" * 2**22)]}, "tools"),
        ({"tools": ["a"]}, "tools[0]"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools[0].type"),
        ({"tools": [{"type": "function", "name": "a"}]}, "tools[0].function"),
        ({"tools": [{"function": {}}]}, "tools[0].function.name"),
        ({"tools": [function("")]}, "tools[0].function.name"),
        ({"tools": [function('a"')]}, "tools[0].function.name"),
        ({"tools": [function("a"), function("a")]}, "tools[1].function.name"),
        ({"tools": [function("a", parameters=[])]}, "tools[0].function.parameters"),
        ({"tool_choice": "any"}, "tool_choice"),
        ({"tool_choice": "required", "tools": None}, "tool_choice"),
        ({"tool_choice": function("c")}, "tool_choice.function.name"),
        ({"tool_choice": {"type": "allowed_tools"}}, "tool_choice.allowed_tools"),
        ({"tool_choice": subset("auto", "c")}, "tool_choice.allowed_tools.tools[0].function.name"),
        ({"parallel_tool_calls": "never"}, "parallel_tool_calls"),
    ],
)
def test_a_bad_field_is_refused_by_name(fields, param):
    with pytest.raises(ApiError) as refusal:
        parse(**fields)
    assert (refusal.value.status, refusal.value.param) == (400, param)


def test_a_model_that_is_free_to_choose_gets_no_grammar():
    assert tool_constraint(parse(), ToolFormat.HERMES) is None


def test_with_no_tool_to_call_the_answers_constraint_stands():
    answer = Regex("guided_regex", "a")
    assert tool_constraint(parse(tool_choice="none"), ToolFormat.HERMES, answer) is answer
    assert tool_constraint(None, ToolFormat.HERMES, answer) is answer


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{%- if tools %}{{ '<tool_call>' }}{% endif %}", ToolFormat.HERMES),
        (
            """{% if tools %}<|start_header_id|>{{ '"parameters": ' }}{% endif %}""",
            ToolFormat.LLAMA3,
        ),
        ("<|start_header_id|>{{ message.content }}", ToolFormat.PLAIN),
        ("You have no tools, so write no <tool_call>. {{ messages }}", ToolFormat.PLAIN),
        ("{% if tools %}[AVAILABLE_TOOLS]{% endif %}", ToolFormat.PLAIN),
        ("{% if tools %}<tool_call>f<arg_key>{% endif %}", ToolFormat.PLAIN),
        ("{% if tools %}<tool_call><function=f><parameter=a>{% endif %}", ToolFormat.XML),
    ],
)
def test_the_format_is_read_from_the_chat_template(source, expected):
    assert ToolFormat.of(source) is expected


def call(id, name, **arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


HISTORY = [
    {"role": "user", "content": "Go"},
    {
        "role": "assistant",
        "content": "On it",
        "tool_calls": [call("1", "a", x="é"), call("2", "b")],
    },
    {"role": "tool", "tool_call_id": "2", "content": "two"},
    {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "one"}]},
    {"role": "user", "content": "And?"},
]


def test_a_template_that_knows_no_tools_gets_the_history_as_text():
    assert adapt_messages(HISTORY, None, ToolFormat.PLAIN) == [
        {"role": "user", "content": "Go"},
        {
            "role": "assistant",
            "content": 'On it\n<tool_call>\n{"name": "a", "arguments": {"x": "é"}}\n</tool_call>'
            '\n<tool_call>\n{"name": "b", "arguments": {}}\n</tool_call>',
        },
        {
            "role": "user",
            "content": "<tool_response>\none\n</tool_response>\n"
            "<tool_response>\ntwo\n</tool_response>\nAnd?",
        },
    ]


def test_an_image_in_a_result_keeps_its_place():
    image = {"type": "image"}
    result = {"role": "tool", "tool_call_id": "1", "content": [image, image]}
    [message] = adapt_messages([result], None, ToolFormat.PLAIN)
    before, *images, after = message["content"]
    assert (before["text"], after["text"]) == ("<tool_response>\n", "\n</tool_response>")
    assert images == [image, image]


def test_results_with_images_are_never_reordered():
    messages = copy.deepcopy(HISTORY[:4])
    messages[2]["content"] = [{"type": "text", "text": "two"}, {"type": "image"}]
    parts = adapt_messages(messages, None, ToolFormat.PLAIN)[-1]["content"]
    assert parts[0]["text"] == "<tool_response>\ntwo"


def test_only_the_tools_that_may_be_called_are_described_after_the_system_message():
    messages = [{"role": "system", "content": "Be brief."}, HISTORY[0]]
    system, user = adapt_messages(messages, parse(tool_choice=function("b")), ToolFormat.PLAIN)
    assert system["content"].startswith("Be brief.\n\n")
    assert '{"name": "b"}' in system["content"]
    assert '{"name": "a"}' not in system["content"]
    assert user == HISTORY[0]
    assert adapt_messages(messages, parse(tool_choice="none"), ToolFormat.PLAIN) == messages


def test_llama_gets_each_call_in_a_turn_of_its_own_with_its_result():
    adapted = adapt_messages(HISTORY, parse(), ToolFormat.LLAMA3)
    ids = [m.get("tool_call_id") or [c["id"] for c in m.get("tool_calls", [])] for m in adapted]
    assert ids == [[], ["2"], "2", ["1"], "1", []]


def test_a_call_without_a_result_stays_in_llamas_history():
    adapted = adapt_messages(HISTORY[:2], None, ToolFormat.LLAMA3)
    assert [m["tool_calls"] for m in adapted[1:]] == [[each] for each in HISTORY[1]["tool_calls"]]


@pytest.mark.parametrize("format", ToolFormat)
def test_the_requests_own_messages_are_left_unchanged(format):
    messages = copy.deepcopy(HISTORY)
    adapt_messages(messages, parse(), format)
    assert messages == HISTORY
