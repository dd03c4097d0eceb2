"""What a request says its output must look like, in OpenAI's fields or in vLLM's.

Only the shape of the fields is checked here. Whether a schema, regex or grammar can be enforced is
found out by compiling it.
"""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from actors.api.errors import ApiError, invalid, unsupported
from actors.api.inputs.grammar.constraint import (
    Choice,
    Constraint,
    Grammar,
    Json,
    Regex,
    Whitespace,
)
from actors.api.parsing.body import decode
from actors.api.parsing.raw_fields import NULL, read_field

MAX_CONSTRAINT_BYTES = 2**20
MAX_CHOICE_OPTIONS = 10_000
MAX_WHITESPACE_PATTERN_LENGTH = 256

_Schema = dict[str, Any] | bool
_Options = Annotated[tuple[str, ...], Meta(min_length=1, max_length=MAX_CHOICE_OPTIONS)]
_Pattern = Annotated[str, Meta(max_length=MAX_WHITESPACE_PATTERN_LENGTH)]


class _Fields(Struct):
    response_format: Raw = NULL
    structured_outputs: Raw = NULL
    guided_json: Raw = NULL
    guided_regex: Raw = NULL
    guided_choice: Raw = NULL
    guided_grammar: Raw = NULL
    guided_whitespace_pattern: Raw = NULL
    structural_tag: Raw = NULL

    def read(self, name: str, shape: Any) -> Any:
        return read_field(getattr(self, name), shape, name, MAX_CONSTRAINT_BYTES)


class _NamedSchema(Struct):
    schema: _Schema | str | None = None


class _ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"] | None = None
    json_schema: _NamedSchema | None = None
    schema: _Schema | str | None = None  # llama.cpp's place for it, beside json_object


class _StructuredOutputs(Struct):
    json: _Schema | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: _Options | None = None
    grammar: str | None = None
    structural_tag: Any = None
    whitespace_pattern: _Pattern | None = None
    disable_any_whitespace: bool | None = None


_DECODER = msgspec.json.Decoder(_Fields)


def parse_constraint(body: bytes) -> Constraint | None:
    """None if the output is free. `body` comes from `clean_body`. Pure; raises ApiError."""
    fields = decode(body, _DECODER)
    outputs = fields.read("structured_outputs", _StructuredOutputs) or _StructuredOutputs()
    asked = [*_of_openai(fields), *_of_vllm(outputs), *_of_older_vllm(fields)]
    whitespace = _whitespace(fields, outputs)
    match asked:
        case []:
            return None
        case [Json() as schema]:
            return msgspec.structs.replace(schema, whitespace=whitespace)
        case [other]:
            return other
    raise invalid(asked[1].param, f"cannot be used together with {asked[0].param}")


def _of_openai(fields: _Fields) -> Iterator[Constraint]:
    match fields.read("response_format", _ResponseFormat):
        case _ResponseFormat(type="json_object", schema=schema) if schema is not None:
            yield json_constraint("response_format.schema", schema)
        case _ResponseFormat(type="json_object"):
            yield json_constraint("response_format", {"type": "object"})
        case _ResponseFormat(type="json_schema", json_schema=named):
            if named is None:
                raise invalid("response_format.json_schema", "is required")
            if named.schema is None:
                raise invalid("response_format.json_schema.schema", "is required")
            yield json_constraint("response_format.json_schema.schema", named.schema)
        case _ResponseFormat(type="structural_tag"):
            raise _no_structural_tags("response_format.type")
        case _ResponseFormat(type=None, json_schema=_NamedSchema()):
            raise invalid("response_format.type", "is required")


def _of_vllm(sent: _StructuredOutputs) -> Iterator[Constraint]:
    if sent.structural_tag is not None:
        raise _no_structural_tags("structured_outputs.structural_tag")
    if sent.json is not None:
        yield json_constraint("structured_outputs.json", sent.json)
    if sent.json_object:
        yield json_constraint("structured_outputs.json_object", {"type": "object"})
    if sent.regex is not None:
        yield Regex("structured_outputs.regex", sent.regex)
    if sent.choice is not None:
        yield Choice("structured_outputs.choice", sent.choice)
    if sent.grammar is not None:
        yield Grammar("structured_outputs.grammar", sent.grammar)


def _of_older_vllm(fields: _Fields) -> Iterator[Constraint]:
    if fields.structural_tag != NULL:
        raise _no_structural_tags("structural_tag")
    if (schema := fields.read("guided_json", _Schema | str)) is not None:
        yield json_constraint("guided_json", schema)
    if (pattern := fields.read("guided_regex", str)) is not None:
        yield Regex("guided_regex", pattern)
    if (options := fields.read("guided_choice", _Options)) is not None:
        yield Choice("guided_choice", options)
    if (source := fields.read("guided_grammar", str)) is not None:
        yield Grammar("guided_grammar", source)


def _whitespace(fields: _Fields, outputs: _StructuredOutputs) -> Whitespace | None:
    patterns = {
        "structured_outputs.disable_any_whitespace": "" if outputs.disable_any_whitespace else None,
        "structured_outputs.whitespace_pattern": outputs.whitespace_pattern,
        "guided_whitespace_pattern": fields.read("guided_whitespace_pattern", _Pattern),
    }
    asked = [Whitespace(param, each) for param, each in patterns.items() if each is not None]
    if len(asked) > 1:
        raise invalid(asked[1].param, f"cannot be used together with {asked[0].param}")
    return asked[0] if asked else None


def json_constraint(param: str, schema: _Schema | str) -> Json:
    if isinstance(schema, str):  # vLLM also takes a schema's text
        schema = read_field(schema.encode(), _Schema, param, MAX_CONSTRAINT_BYTES)
    if schema is False or schema is None:
        raise invalid(param, "allows no value at all")
    return Json(param, msgspec.json.encode({} if schema is True else schema).decode())


def _no_structural_tags(param: str) -> ApiError:
    problem = "asks for structural tags, which this server does not support; use tools or a grammar"
    return unsupported(param, problem)
