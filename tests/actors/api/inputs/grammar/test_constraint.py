import json

import pytest

from actors.api.errors import ApiError
from actors.api.inputs.grammar.constraint import Choice, Grammar, Json, Regex, Whitespace
from actors.api.openai.request.constraint import (
    MAX_CHOICE_OPTIONS,
    MAX_CONSTRAINT_BYTES,
    parse_constraint,
)
from actors.api.parsing.raw_fields import MAX_FIELD_DEPTH

SCHEMA = {"type": "integer"}
TEXT = '{"type":"integer"}'
OBJECT = '{"type":"object"}'


def parse(**fields):
    return parse_constraint(json.dumps(fields).encode())


def nested(depth):
    return json.loads('{"items":' * (depth - 1) + "{}" + "}" * (depth - 1))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"response_format": {"type": "json_object"}}, Json("response_format", OBJECT)),
        (
            {"response_format": {"type": "json_object", "schema": {"type": "object"}}},
            Json("response_format.schema", OBJECT),
        ),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
            Json("response_format.json_schema.schema", TEXT),
        ),
        ({"structured_outputs": {"json": SCHEMA}}, Json("structured_outputs.json", TEXT)),
        ({"structured_outputs": {"json": TEXT}}, Json("structured_outputs.json", TEXT)),
        (
            {"structured_outputs": {"json_object": True, "regex": None}},
            Json("structured_outputs.json_object", OBJECT),
        ),
        ({"structured_outputs": {"regex": "a+"}}, Regex("structured_outputs.regex", "a+")),
        ({"structured_outputs": {"choice": ["a"]}}, Choice("structured_outputs.choice", ("a",))),
        ({"structured_outputs": {"grammar": "g"}}, Grammar("structured_outputs.grammar", "g")),
        ({"guided_json": {}}, Json("guided_json", "{}")),
        ({"guided_json": True}, Json("guided_json", "{}")),
        ({"guided_regex": "", "response_format": {"type": "text"}}, Regex("guided_regex", "")),
        ({"guided_choice": ["a", "b"]}, Choice("guided_choice", ("a", "b"))),
        ({"guided_grammar": "g"}, Grammar("guided_grammar", "g")),
        (
            {"guided_json": SCHEMA, "guided_whitespace_pattern": " ?"},
            Json("guided_json", TEXT, Whitespace("guided_whitespace_pattern", " ?")),
        ),
        (
            {"guided_json": SCHEMA, "structured_outputs": {"disable_any_whitespace": True}},
            Json("guided_json", TEXT, Whitespace("structured_outputs.disable_any_whitespace", "")),
        ),
    ],
)
def test_each_spelling_of_a_constraint_is_understood(fields, expected):
    assert parse(**fields) == expected


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"response_format": {}},
        {"response_format": {"type": "text"}},
        {"structured_outputs": {"json": None, "json_object": False, "whitespace_pattern": " "}},
        dict.fromkeys(["response_format", "structured_outputs", "guided_json", "structural_tag"]),
        {"guided_decoding_backend": "xgrammar"},
    ],
)
def test_null_and_neutral_values_leave_the_output_free(fields):
    assert parse(**fields) is None


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"response_format": "json"}, "response_format", "Expected `object`"),
        ({"response_format": {"type": "yaml"}}, "response_format.type", "yaml"),
        ({"response_format": {"json_schema": {}}}, "response_format.type", "required"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema", "required"),
        (
            {"response_format": {"type": "json_schema", "json_schema": SCHEMA}},
            "response_format.json_schema.schema",
            "required",
        ),
        ({"response_format": {"type": "structural_tag"}}, "response_format.type", "structural"),
        ({"structural_tag": "{}"}, "structural_tag", "structural"),
        ({"guided_json": "{"}, "guided_json", "not valid JSON"),
        ({"guided_json": "[1]"}, "guided_json", "got `array`"),
        ({"guided_json": False}, "guided_json", "no value"),
        ({"guided_json": "[" * 100_000}, "guided_json", f"{MAX_FIELD_DEPTH} levels"),
        ({"guided_json": nested(MAX_FIELD_DEPTH + 1)}, "guided_json", f"{MAX_FIELD_DEPTH} levels"),
        ({"guided_regex": "a" * MAX_CONSTRAINT_BYTES}, "guided_regex", "1,048,576"),
        ({"guided_choice": []}, "guided_choice", ">= 1"),
        (
            {"guided_choice": ["a"] * (MAX_CHOICE_OPTIONS + 1)},
            "guided_choice",
            str(MAX_CHOICE_OPTIONS),
        ),
        ({"structured_outputs": {"choice": ["a", 1]}}, "structured_outputs.choice[1]", "`str`"),
        (
            {"response_format": {"type": "json_object"}, "guided_regex": "a"},
            "guided_regex",
            "together with response_format",
        ),
        (
            {"structured_outputs": {"regex": "a", "choice": ["a"]}},
            "structured_outputs.choice",
            "together with structured_outputs.regex",
        ),
    ],
)
def test_a_bad_field_is_refused_by_name(fields, param, words):
    with pytest.raises(ApiError) as refusal:
        parse(**fields)
    assert (refusal.value.status, refusal.value.param) == (400, param)
    assert words in refusal.value.message


def test_a_schema_at_the_depth_limit_is_taken():
    assert json.loads(parse(guided_json=nested(MAX_FIELD_DEPTH)).schema) == nested(MAX_FIELD_DEPTH)


def test_a_number_that_no_double_holds_is_refused():
    with pytest.raises(ApiError) as refusal:
        parse_constraint(b'{"guided_json": {"maximum": 1e999}}')
    assert refusal.value.param == "guided_json"
