import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from actors.api.inputs.tools.format import ToolFormat
from actors.api.openai.request.tools import parse_tools
from actors.api.outputs.tool_calls import ToolCallStream

HERMES, LLAMA3, XML = ToolFormat.HERMES, ToolFormat.LLAMA3, ToolFormat.XML
F = '{"name": "f", "arguments": {"x": 1}}'
G = '{"name": "g", "parameters": {}}'
F_CALL, G_CALL = ("f", '{"x": 1}'), ("g", "{}")
AWKWARD = json.dumps({"s": '}</tool_call>"\\', "t": [{"u": "<tool_call>{"}]})


def tagged(text):
    return f"<tool_call>\n{text}\n</tool_call>"


def stream_of(format=HERMES, **fields):
    tools = [{"type": "function", "function": {"name": name}} for name in "fg"]
    return ToolCallStream(parse_tools(json.dumps({"tools": tools, **fields}).encode()), format)


def read(pieces, format=HERMES, **fields):
    """The content and the calls, put together as a client does."""
    stream = stream_of(format, **fields)
    content, calls, ids = "", [], set()
    for out in [*(out for piece in pieces for out in stream.push(piece)), *stream.finish()]:
        if isinstance(out, str):
            assert out
            content += out
        elif out.id is not None:
            assert out.index == len(calls)
            assert out.id not in ids
            ids.add(out.id)
            calls.append((out.name, out.arguments))
        else:
            assert (out.index, out.name) == (len(calls) - 1, None)
            calls[-1] = (calls[-1][0], calls[-1][1] + out.arguments)
    assert stream.called == bool(calls)
    return content, calls


@pytest.mark.parametrize(
    ("format", "text", "content", "calls"),
    [
        (HERMES, tagged(F), "", [F_CALL]),
        (HERMES, f"\n{tagged(F)}\n{tagged(G)}\n", "", [F_CALL, G_CALL]),
        (HERMES, f"Let me see.\n\n{tagged(F)}\nDone.", "Let me see.\nDone.", [F_CALL]),
        (HERMES, f"a <{tagged(F)}", "a <", [F_CALL]),
        (HERMES, f"<tool_call>{F}<tool_call>{G}", "", [F_CALL, G_CALL]),
        (HERMES, tagged(F + "}"), "", [F_CALL]),
        (HERMES, tagged(F[:-1]), "", [F_CALL]),
        (HERMES, tagged(F)[:-4], "", [F_CALL]),
        (HERMES, tagged('{"arguments": {"x": 1}, "name": "f"}'), "", [F_CALL]),
        (HERMES, tagged('{ "name" : "\\u0067" }'), "", [G_CALL]),
        (HERMES, tagged(f'{{"name": "f", "arguments": {AWKWARD}}}'), "", [("f", AWKWARD)]),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"x', "", [("f", '{"x')]),
        (HERMES, f"\n{F}\n\n\n{G}\n", "", [F_CALL, G_CALL]),  # the tags were special tokens
        (LLAMA3, G, "", [G_CALL]),
        (LLAMA3, f"{G}; {F}", "", [G_CALL, F_CALL]),
        (LLAMA3, '{"type": "function", "name": "g", "parameters": {}, "id": [1]}', "", [G_CALL]),
    ],
)
def test_calls_are_found_whole_or_a_character_at_a_time(format, text, content, calls):
    assert read([text], format) == read(text, format) == (content, calls)


@pytest.mark.parametrize("format", ToolFormat)
@pytest.mark.parametrize(
    "text",
    [
        "",
        " \n",
        "1 < 2, and <tool_ca",
        "Write <tool_call> and then </tool_call>. ",
        tagged('{"name": "unknown", "arguments": {}}'),
        tagged('{"name": "f", "arguments": 3}'),
        '<tool_call>\n{"name": "f',
        f"You could send {F}",
        f"```json\n{G}\n```",
        '{"name": "f"}',
        '{"name": "f", "age": 3}',
        '{"parameters": {"x": 1}}',
        '{"name": "' + "f" * 5000,
    ],
)
def test_text_that_only_looks_like_a_call_stays_content(format, text):
    assert read([text], format) == read(text, format) == (text, [])


def test_arguments_are_passed_on_before_the_call_is_complete():
    stream = stream_of()
    assert stream.push('Sure. <tool_call>{"name": "f", ') == ["Sure."]
    [first] = stream.push('"arguments": {"x": "lo')
    [second] = stream.push("ng")
    assert (first.name, first.arguments, second.arguments) == ("f", '{"x": "lo', "ng")


def test_content_is_held_back_only_while_a_call_may_follow():
    stream = stream_of()
    assert [stream.push(text) for text in ("Hi", " <t", "able>")] == [["Hi"], [], [" <table>"]]


def test_without_parallel_calls_only_the_first_is_kept():
    assert read([tagged(F) + tagged(G)], parallel_tool_calls=False) == ("", [F_CALL])


def test_under_tool_choice_none_all_is_content():
    assert read(tagged(F), tool_choice="none") == (tagged(F), [])


def test_a_forced_call_that_is_cut_off_before_its_arguments_leaves_no_content():
    assert read(['<tool_call>\n{"name": "f", "arg'], tool_choice="required") == ("", [])


def xml(name, **values):
    parameters = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    return tagged(f"<function={name}>\n{parameters}</function>")


def with_parameter(schema):
    parameters = {"properties": {"x": schema}, "$defs": {"Code": {"enum": ["1", "2"]}}}
    return {"tools": [{"function": {"name": "f", "parameters": parameters}}]}


STRING = {"type": "string"}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING, "007", "007"),
        (STRING, '\n "a\\" <b></para é\n', '\n "a\\" <b></para é\n'),
        (STRING, "</function></tool_call><think>", "</function></tool_call><think>"),
        (STRING, "", ""),
        ({"type": "integer"}, "7", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '[1, {"a": null}]', [1, {"a": None}]),
        ({"type": "array"}, "[" * 9999, "[" * 9999),
        ({"anyOf": [STRING, {"type": "null"}]}, "None", None),
        ({"anyOf": [STRING, {"type": "null"}]}, "7", "7"),
        ({"type": ["string", "integer"]}, "7", 7),
        ({"$ref": "#/$defs/Code"}, "1", "1"),
        ({"$ref": "#/properties/x"}, "1.5", 1.5),
        (True, "Paris", "Paris"),
    ],
    ids=range(15),
)
def test_a_value_in_xml_gets_its_type_from_the_schema(schema, text, value):
    said, fields = xml("f", x=text), with_parameter(schema)
    content, [(name, arguments)] = read(said, XML, **fields)
    assert (content, name, repr(json.loads(arguments))) == ("", "f", repr({"x": value}))
    assert read([said], XML, **fields) == (content, [(name, arguments)])


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"So.\n\n{xml('f', x=1, y=2)}\n{xml('g')}", "So.", [("f", '{"x": 1, "y": 2}'), G_CALL]),
        (xml("f", x=1).replace("</function>", ""), "", [F_CALL]),
        (xml("unknown", x=1), xml("unknown", x=1), []),
        (tagged(F), "", [F_CALL]),  # as under a grammar
    ],
)
def test_calls_in_xml_are_found(text, content, calls):
    assert read(text, XML) == (content, calls)


def test_a_call_in_xml_is_neither_complete_nor_valid_json_until_its_function_ends():
    said, fields = xml("f", x="a b", y=12), with_parameter(STRING)
    for end in range(said.index(">\n<parameter") + 1, len(said)):
        stream = stream_of(XML, **fields)
        arguments = "".join(each.arguments for each in [*stream.push(said[:end]), *stream.finish()])
        assert '{"x": "a b", "y": 12}'.startswith(arguments)
        assert stream.complete == arguments.endswith("}") == ("</function>" in said[:end])
        assert ('"a b' in arguments) == ("a b" in said[:end])


FRAGMENTS = [
    F,
    G,
    "<function=f>",
    "<parameter=x>",
    "</parameter>",
    "</function>",
    "<tool_call>",
    "</tool_call>",
    '{"name": "f", ',
    '"arguments": ',
    *'{}<"\\; \na',
]


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(FRAGMENTS)).map("".join), st.sampled_from(ToolFormat), st.data())
def test_the_result_does_not_depend_on_how_the_text_is_cut(text, format, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    content, calls = read(pieces, format)
    assert (content, calls) == read([text], format)
    assert calls or content == text
