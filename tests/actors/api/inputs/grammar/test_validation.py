"""A text is accepted if the grammar admits it and the check of the finished answer passes it."""

import datetime
import enum
import json
from pathlib import Path
from typing import Literal

import pydantic
import pytest

from actors.api.errors import ApiError
from actors.api.inputs.grammar.constraint import FinishedAnswer
from actors.api.inputs.grammar.json_schema import may_need_check
from actors.api.inputs.grammar.validation import validate
from actors.api.openai.request.constraint import parse_constraint
from tests.actors.api.inputs.grammar.test_builder import INT, Model, obj

UUID4, UUID1 = "1b9d6bcd-bbfd-4b2d-9b5d-ab8dfbbd4bed", "1b9d6bcd-bbfd-1b2d-9b5d-ab8dfbbd4bed"


class Size(enum.StrEnum):
    """With a description."""

    S = "s"
    L = "l"


@pytest.fixture(scope="module")
def model():
    return Model()


def verdict(model, schema, value):
    text = json.dumps(value)
    if not model.admits(model.grammar(guided_json=schema), text):
        return "masked"
    constraint = parse_constraint(json.dumps({"guided_json": schema}).encode())
    try:
        if may_need_check(constraint.schema):
            validate(FinishedAnswer(constraint.param, constraint.schema, text))
    except ApiError as error:
        assert (error.status, error.code) == (400, "answer_breaks_schema")
        return error.message
    return "accepted"


@pytest.mark.parametrize(
    ("annotation", "good", "bad", "outcome"),
    [
        (set[str], ["a", "b"], ["a", "a"], '"uniqueItems" of guided_json, at $.field'),
        (frozenset[int] | None, [1, 2], [1, 1], "answer breaks"),
        (pydantic.UUID4, UUID4, UUID1, "masked"),
        (pydantic.UUID1, UUID1, UUID4, "masked"),
        (Path, "C:\\a b/c", 3, "masked"),
        (bytes, "any text", 3, "masked"),
        (pydantic.SecretStr, "x", 3, "masked"),
        (pydantic.Base64Bytes, "aGk=", "aGk", "masked"),
        (pydantic.IPvAnyAddress, "::1", "host", "masked"),
        (dict[Literal["a", "b"], int], {"b": 1}, {"c": 1}, "masked"),
        (dict[Literal["a"], int], {"a": 1}, {"a": "1"}, "masked"),
        (dict[Size, set[int]], {"s": [1], "l": []}, {"l": [1, 1]}, "$.field.l"),
        (dict[datetime.date, int], {"2026-03-12": 1}, {"March": 1}, '"propertyNames"'),
    ],
)
def test_pydantics_types_work(model, annotation, good, bad, outcome):
    shape = pydantic.create_model("Shape", field=(annotation, ...))
    shape.model_validate({"field": good})
    assert verdict(model, shape.model_json_schema(), {"field": good}) == "accepted"
    assert outcome in verdict(model, shape.model_json_schema(), {"field": bad})


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"not": INT}, "a", 2.0),
        ({"type": "array", "contains": INT, "maxContains": 1}, ["a", 1], [1, 2]),
        (
            obj(a=INT) | {"if": obj(a={"const": 1}), "then": obj(b=INT)},
            {"a": 1, "b": 2},
            {"a": 1},
        ),
        (
            {
                "$schema": "http://json-schema.org/draft-07/schema#",
                "dependentRequired": {"a": ["b"]},
            },
            {"a": 1, "b": 2},
            {"a": 1},
        ),
        ({"items": {"multipleOf": 0.1}, "uniqueItems": True}, [0.3, 0.7], [0.3, 0.3]),
    ],
)
def test_what_no_grammar_enforces_is_checked(model, schema, good, bad):
    assert verdict(model, schema, good) == "accepted"
    assert verdict(model, schema, bad).startswith("The answer breaks")


def test_a_format_does_not_replace_the_schemas_own_pattern(model):
    schema = {"type": "string", "format": "uuid4", "pattern": "^1b"}
    values = [UUID4, UUID1, "2" + UUID4[1:]]
    assert [verdict(model, schema, each) for each in values] == ["accepted", "masked", "masked"]


def test_a_reference_to_a_file_is_never_followed(tmp_path):
    (file := tmp_path / "schema.json").write_text("false")
    schema = json.dumps({"not": {"$ref": file.as_uri()}})
    with pytest.raises(ApiError, match="cannot be checked: Unresolvable"):
        validate(FinishedAnswer("guided_json", schema, "1"))
