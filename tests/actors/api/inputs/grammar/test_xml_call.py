"""A forced call in XML: the model may write its own form, and whatever it may write is valid."""

import json
from random import Random

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher

from actors.api.inputs.tools.format import ToolFormat
from actors.api.inputs.tools.offer import MAX_TOOLS
from actors.api.openai.request.tools import parse_tools
from actors.api.outputs.tool_calls import ToolCallStream
from actors.grammar_tokens import LIMITS
from tests.actors.api.inputs.grammar.test_builder import EOS, Model

STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
STRINGS = {"type": "array", "items": STRING}
DEFINITIONS = {
    "Unit": {"type": "string", "enum": ["c", "f"], "title": "Unit"},
    "Tree": {"type": "object", "properties": {"left": {"$ref": "#/$defs/Tree"}}},
}
# A parameter's schema, the texts that it admits with their values, and texts that it refuses.
VALUES = [
    (STRING, {'a "b"\n<c>\n': 'a "b"\n<c>\n', "": "", "12": "12"}, ["a</parameter>"]),
    (STRING | {"minLength": 2, "maxLength": 3}, {"é中": "é中"}, ["a", "abcd"]),
    (STRING | {"pattern": r"^a/\d+$"}, {"a/12": "a/12"}, ["a/", "ba/1", "a/1b"]),
    (STRING | {"pattern": "b"}, {"abc": "abc"}, ["ac"]),
    (STRING | {"format": "date"}, {"2024-02-29": "2024-02-29"}, ["2023-02-29", "2024-04-31"]),
    (STRING | {"format": "date-time"}, {(t := "2027-01-01T06:00:00Z"): t}, ["2027-01-01"]),
    (STRING | {"format": "uri"}, {(u := "https://a.b/c?d=%20#e"): u}, ["a b", "http://a b"]),
    (STRING | {"format": "email"}, {"a.b@c.de": "a.b@c.de"}, ["a@b"]),
    ({"$ref": "#/$defs/Unit"}, {"c": "c"}, ['"c"', "k"]),
    (INTEGER | {"minimum": 5}, {"12": 12}, ["4", "5.5", "five"]),
    ({"type": "boolean"}, {"True": True, "false": False}, ["yes"]),
    ({"anyOf": [STRING, NULL]}, {"None": None, "null": None, "nulls": "nulls"}, []),
    ({"type": ["string", "integer"]}, {"7": 7, "7 up": "7 up"}, ["7.5"]),
    ({"anyOf": [STRING, STRINGS]}, {"a": "a", '["a"]': ["a"]}, ["[1]"]),
    (STRINGS, {'["</parameter>", "b"]': ["</parameter>", "b"]}, ["a", "[1]"]),
    ({"$ref": "#/$defs/Tree"}, {'{"left": {}}': {"left": {}}}, ['{"left": 1}']),
    ({"description": "any"}, {"[1]": [1], "[1": "[1"}, []),
]


@pytest.fixture(scope="module")
def model():
    return Model("<tool_call>", "</tool_call>", "<think>", "</think>")


def tool(properties, name="f", strict=False, **keywords):
    parameters = {"type": "object", "properties": properties, "$defs": DEFINITIONS, **keywords}
    function = {"name": name, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


def call(name="f", **values):
    parameters = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def arguments_of(text, fields):
    stream = ToolCallStream(parse_tools(json.dumps(fields).encode()), ToolFormat.XML)
    deltas = [*stream.push(text), *stream.finish()]
    assert stream.complete, text
    return json.loads("".join(delta.arguments for delta in deltas))


def write_at_random(model, grammar, random):
    """Prefers the tokens that end things, so that it comes to an end."""
    matcher, tokens = LLMatcher(model.tokenizer, grammar, log_level=0, limits=LIMITS), []
    ending = model.text.encode("\n</parameter>", add_special_tokens=False).ids
    closers = [model.text.token_to_id(each) for each in '"]}Z@.:']
    while len(tokens) < 300 and not matcher.is_accepting():
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        assert not matcher.is_error(), matcher.get_error()
        if random.random() < 0.3 and matcher.validate_tokens(ending) == len(ending):
            chosen = ending
        else:
            liked = [each for each in closers if mask[each] and random.random() < 0.2]
            chosen = [int(random.choice(liked or list(np.flatnonzero(mask)[:300])))]
        assert EOS not in chosen and matcher.consume_tokens(chosen)
        tokens += chosen
    return model.text.decode(tokens, skip_special_tokens=False) if matcher.is_accepting() else None


@pytest.mark.parametrize(("schema", "admitted", "refused"), VALUES)
def test_a_value_is_bare_text_or_json_and_is_held_to_its_schema(model, schema, admitted, refused):
    offered = tool({"x": schema}, required=["x"])
    fields = {"tools": [offered], "tool_choice": "required", "parallel_tool_calls": False}
    grammar = model.grammar(ToolFormat.XML, **fields)
    for text, value in admitted.items():
        assert model.admits(grammar, call(x=text)), text
        assert arguments_of(call(x=text), fields) == {"x": value}
    assert not [text for text in refused if model.admits(grammar, call(x=text))]

    written = [write_at_random(model, grammar, Random(seed)) for seed in range(4)]
    assert any(written)
    for text in filter(None, written):
        parameters, formats = offered["function"]["parameters"], jsonschema.FormatChecker()
        jsonschema.validate(arguments_of(text, fields), parameters, format_checker=formats)


def test_a_forced_call_has_its_required_parameters_and_no_others(model):
    tools = [tool({"a": STRING, "b": INTEGER}, required=["b"]), tool({}, "g")]
    good = [call(b=1), call(a="x", b=1), call("g"), call(b=1) + "\n" + call("g")]
    in_json = '<tool_call>\n{"name": "g", "arguments": {}}\n</tool_call>'
    bad = [call(a="x"), call(b=1, c=1), call("h"), "Hello", in_json]
    fields = {"format": ToolFormat.XML, "tools": tools}
    assert model.admitted(good + bad, tool_choice="required", **fields) == good
    named = {"type": "function", "function": {"name": "g"}}
    assert model.admitted(good, tool_choice=named, **fields) == [call("g")]
    thought = model.grammar(think="opened", tool_choice=named, **fields)
    assert model.admits(thought, "Hm.\n</think>\n\n" + call("g"))


def test_beside_a_strict_tool_prose_and_any_call_of_a_lax_one_stay_free(model):
    tools = [tool({"a": INTEGER}, strict=True), tool({"a": INTEGER}, "lax")]
    good = ["Hello", "So.\n\n" + call(a=1), call("lax", a="one", z="[")]
    assert model.admitted([*good, call(a="one")], format=ToolFormat.XML, tools=tools) == good


def test_a_schema_that_bare_text_cannot_follow_keeps_its_guarantee_in_json(model):
    tools = [tool({"a": STRING | {"format": "ipv4"}}), tool({"a": STRING}, "g")]
    in_json = '<tool_call>\n{"name": "f", "arguments": {"a": "%s"}}\n</tool_call>'
    good, bad = [in_json % "1.2.3.4", call("g", a="x")], [in_json % "x", call(a="x")]
    fields = {"format": ToolFormat.XML, "tool_choice": "required"}
    assert model.admitted(good + bad, tools=tools, **fields) == good
    broken = tool({"a": INTEGER | {"minimum": 2, "maximum": 1}}, required=["a"])
    assert "of the tool 'f'" in model.refusal(tools=[broken], **fields).message


def test_the_most_tools_fit_the_grammars_limits(model):
    def properties(n):
        return {"s": STRING, "e": {"enum": [f"e{n}"]}, "i": INTEGER | {"maximum": n}, "l": STRINGS}

    tools = [tool(properties(n), f"f{n}") for n in range(MAX_TOOLS)]
    grammar = model.grammar(ToolFormat.XML, tools=tools, tool_choice="required")
    assert model.admits(grammar, call("f200", s="a", e="e200", i=200, l="[]"))
    assert not model.admits(grammar, call("f200", i=201))
