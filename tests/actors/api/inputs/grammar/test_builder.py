"""Each grammar is judged by the texts that it lets a model write, a token at a time."""

import datetime
import enum
import json
import uuid
from pathlib import Path
from typing import Annotated, Literal

import openai
import pytest
from huggingface_hub import snapshot_download
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer
from msgspec.structs import replace
from pydantic import BaseModel, Field
from tokenizers import Tokenizer

from actors.api.errors import ApiError
from actors.api.inputs.grammar.builder import GrammarBuilder
from actors.api.inputs.tools.format import ToolFormat
from actors.api.inputs.tools.offer import MAX_PARALLEL_CALLS, MAX_TOOLS, tool_constraint
from actors.api.openai.request.constraint import parse_constraint
from actors.api.openai.request.tools import parse_tools
from actors.api.parsing.raw_fields import MAX_FIELD_DEPTH
from actors.grammar_tokens import LIMITS

EOS = 2


class Model:
    def __init__(self, *added_tokens):
        folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json"])
        self.text = Tokenizer.from_file(str(Path(folder) / "tokenizer.json"))
        self.text.add_tokens(list(added_tokens))
        self.tokenizer = LLTokenizer(self.text.to_str(), eos_token=EOS)
        self.text.encode_special_tokens = True
        self.builder = GrammarBuilder(self.tokenizer)

    def grammar(self, format=ToolFormat.PLAIN, think=None, **fields):
        body = json.dumps(fields).encode()
        constraint = tool_constraint(parse_tools(body), format, parse_constraint(body))
        return self.builder.build(replace(constraint, think=think))

    def admits(self, grammar, text):
        matcher = LLMatcher(self.tokenizer, grammar, log_level=0, limits=LIMITS)
        for token in self.text.encode(text, add_special_tokens=False).ids:
            matcher.compute_bitmask()
            assert not matcher.is_error(), matcher.get_error()
            if not matcher.try_consume_tokens([token]):
                return False
        return matcher.is_accepting()

    def admitted(self, texts, **fields):
        grammar = self.grammar(**fields)
        return [text for text in texts if self.admits(grammar, text)]

    def refusal(self, **fields):
        with pytest.raises(ApiError) as refusal:
            self.grammar(**fields)
        assert refusal.value.status == 400
        return refusal.value


@pytest.fixture(scope="module")
def model():
    return Model()


@pytest.fixture(scope="module")
def qwen_like():
    """As in Qwen's tokenizer, the tags are added tokens that are not marked special."""
    return Model("<tool_call>", "</tool_call>", "<think>", "</think>")


def obj(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


INT = {"type": "integer"}


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"response_format": {"type": "json_object"}}, ['{"a": [1, {}]}'], ["[]", " {}", "{} "]),
        ({"guided_regex": r"\d{2}/\w"}, ["12/é"], ["12/", "١٢/a", "12/ab"]),
        ({"guided_regex": "a\nb|c d"}, ["a\nb", "c d"], ["ab"]),
        (
            {"guided_json": INT | {"minimum": 5, "exclusiveMinimum": True}},
            ["6"],
            ["5"],
        ),
        ({"guided_grammar": 'start: "a" "b"\n%ignore " "'}, ["a  b"], ["a-b"]),
        ({"guided_regex": ""}, [""], ["a"]),
        ({"guided_choice": ["a", "ab", '"\\\n', "😀", ".*"]}, ["a", "ab", '"\\\n', "😀"], ["x"]),
        ({"guided_grammar": '  root ::= "(" root? ")"'}, ["(())"], ["(()"]),
        ({"guided_grammar": '?start: "a" N\nN: /[0-9]+/'}, ["a12"], ["a"]),
        ({"guided_grammar": 'start: "a ::= b"'}, ["a ::= b"], ["a"]),
    ],
)
def test_a_constraint_admits_its_texts_and_no_others(model, fields, good, bad):
    assert model.admitted(good + bad, **fields) == good


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"guided_choice": ["a<|im_end|>b"]}, "a<|im_end|>b"),
        ({"guided_regex": r"a\x3c\|im_start\|>"}, "a<|im_start|>"),
        ({"guided_grammar": 'root ::= "<|im_end|>"'}, "<|im_end|>"),
        ({"guided_json": {"const": "a <|im_end|>"}}, '"a <|im_end|>"'),
    ],
)
def test_the_spelling_of_a_special_token_is_written_as_text(model, fields, text):
    matcher = LLMatcher(model.tokenizer, model.grammar(**fields), log_level=0)
    tokens = []
    while not matcher.is_stopped():
        tokens.append(int.from_bytes(matcher.compute_bitmask(), "little").bit_length() - 1)
        matcher.consume_token(tokens[-1])
    assert model.text.decode(tokens, skip_special_tokens=True) == text


@pytest.mark.parametrize(
    ("pattern", "admitted"),
    [
        (None, ["", " ", "\n", "\n    "]),
        ("", [""]),
        (" {0,2}", ["", " ", "  "]),
        ("[ ]*", ["", " "]),
        (r"\s*", ["", " ", "\n", "\n    "]),
    ],
)
def test_whitespace_between_json_tokens_is_bounded(model, pattern, admitted):
    gaps = ["", " ", "  ", "\n", "\n\n", "\n    ", "\n     ", " " * 65]
    grammar = model.grammar(guided_json=obj(a=INT), guided_whitespace_pattern=pattern)
    assert [gap for gap in gaps if model.admits(grammar, f'{{"a":{gap}1}}')] == admitted


@pytest.mark.parametrize("pattern", ["x?", "(", "[ ,]"])
def test_a_whitespace_pattern_that_would_break_the_json_is_refused(model, pattern):
    refusal = model.refusal(guided_json=INT, guided_whitespace_pattern=pattern)
    assert refusal.param == "guided_whitespace_pattern"


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (obj(a={"dependencies": {}}), '"dependencies" at #/properties/a'),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"not": {"format": "uri"}}}}, '"not" at #/$defs/a'),
        (obj(a={"format": "date"}, b={"format": "iri"}), "'iri' as \"format\" at #/properties/b"),
        ({"type": "string", "pattern": "(?=a)"}, '"pattern"'),
        ({"type": "string", "pattern": r"\ba"}, '"pattern"'),
        ({"oneOf": [INT, {"type": "number"}]}, '"oneOf" at #'),
        ({"oneOf": [{"const": 1}, {"const": 1.0}]}, '"oneOf" at #'),
        ({"type": "str"}, '"type"'),
        ({"$ref": "#/$defs/missing"}, '"$ref"'),
        ({"$ref": "other.json"}, '"$ref"'),
        ({"type": "integer", "minimum": 1e20}, "minimum"),
        ({"enum": [2**53 + 1]}, '"enum" at #'),
        ({"type": "string", "minLength": 3, "maxLength": 2}, "minLength"),
        ({"type": "object", "properties": 3}, "properties"),
        ({"not": INT, "x-guidance": {"lenient": True}}, '"x-guidance"'),
        ({"$ref": "#"}, "no text can match"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_naming_the_keyword(model, schema, words):
    refusal = model.refusal(guided_json=schema)
    assert refusal.param == "guided_json"
    assert words in refusal.message


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"guided_regex": "a\\"}, "backslash"),
        ({"guided_regex": "(a"}, "unclosed group"),
        ({"guided_regex": "a" * 5000 + "(?=b)"}, "look-around"),
        ({"guided_regex": r"[^\s\S]"}, "no text can match"),
        ({"guided_grammar": "root ::= missing"}, "missing"),
        ({"guided_grammar": "start: missing"}, "missing"),
        ({"guided_grammar": 'start: a\na[stop="x"]: /.*/'}, '"stop"'),
    ],
)
def test_a_bad_regex_or_grammar_is_refused_briefly_with_its_cause(model, fields, words):
    refusal = model.refusal(**fields)
    assert [refusal.param] == list(fields)
    assert words in refusal.message
    assert len(refusal.message) < 1000


A, B, AB, AX = '{"a":1}', '{"b":1}', '{"a":1,"b":1}', '{"a":1,"x":1}'
ABX = '{"a":1,"b":1,"x":1}'


@pytest.mark.parametrize(
    ("schema", "admitted"),
    [
        (obj(a=INT), [A]),
        (obj(a=INT) | {"additionalProperties": True}, [A, AB, AX, ABX]),
        (obj(a=INT) | {"patternProperties": {"^x": INT}, "additionalProperties": False}, [A, AX]),
        (obj(a=INT) | {"required": ["a", "b"]}, [AB]),
        ({"type": "object"}, [A, B, AB, AX, ABX]),
        ({"anyOf": [obj(a=INT), obj(b=INT)]}, [A, B]),
        ({"allOf": [obj(a=INT), obj(b=INT)]}, [AB]),
        ({"$ref": "#/parts/a~1b", "parts": {"a/b": obj(a=INT)}}, [A]),
        ({"$ref": "#/$defs/a", "$defs": {"a": obj(a=INT)}} | obj(b=INT), [AB]),
        ({"$ref": "#it", "$defs": {"a": obj(a=INT) | {"$anchor": "it"}}}, [A]),
        (
            {
                "anyOf": [{"$ref": "#/$defs/a"}, {"allOf": [{"$ref": "#/$defs/a"}, obj(b=INT)]}],
                "$defs": {"a": obj(a=INT)},
            },
            [A, AB],
        ),
        (obj(a=INT) | {"anyOf": [obj(b=INT), obj(x=INT)]}, [AB, AX, ABX]),
        ({"const": {"a": 1}, "default": {"not": {}}, "$defs": {"unused": {"not": {}}}}, [A]),
    ],
)
def test_an_object_gets_only_the_keys_that_it_lists_unless_it_asks_for_more(
    model, schema, admitted
):
    assert model.admitted([A, B, AB, AX, ABX], guided_json=schema) == admitted


def test_what_schema_generators_write_without_meaning_it_is_no_obstacle(model):
    schema = obj(
        a={"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        b={"type": "array", "uniqueItems": False, "items": {"oneOf": [{"const": 1}, {"const": 2}]}},
        uniqueItems={"type": "object", "propertyNames": {"type": "string"}},
    )
    assert model.admits(model.grammar(guided_json=schema), '{"a":-7,"b":[2],"uniqueItems":{"k":1}}')


class Colour(enum.Enum):
    RED = "red"


class Cat(BaseModel):
    kind: Literal["cat"]
    colour: Colour = Field(Colour.RED, description="Of its fur")


class Dog(BaseModel):
    kind: Literal["dog"]
    age: int = Field(ge=0, le=30)


class Person(BaseModel):
    id: uuid.UUID
    born: datetime.date | None = None
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    children: list["Person"] = []


@pytest.mark.parametrize(
    "schema",
    [Person.model_json_schema(), openai.pydantic_function_tool(Person)["function"]["parameters"]],
)
def test_pydantics_schemas_work_as_an_answer_and_as_a_tool(model, schema):
    child = Person(id=uuid.UUID(int=1), pet=Cat(kind="cat"))
    pet = Dog(kind="dog", age=29)
    good = Person(id=child.id, born="2000-02-29", pet=pet, children=[child]).model_dump_json()
    texts = [good, good.replace('"age":29', '"age":31'), good.replace('"red"', '"red","x":1')]
    assert model.admitted(texts, guided_json=schema) == [good]
    calls = [ToolFormat.PLAIN.write("f", json.loads(text)) for text in texts]
    assert model.admitted(calls, tools=[tool("f", schema)], tool_choice="required") == calls[:1]


def tool(name, parameters=None, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


TOOLS = [tool("f", obj(a=INT)), tool("fg")]


@pytest.fixture(params=["plain", "llama3", "hermes"])
def speaker(request):
    """A model and its format."""
    format = ToolFormat(request.param)
    return request.getfixturevalue("qwen_like" if format is ToolFormat.HERMES else "model"), format


def test_a_required_call_is_of_a_known_tool_with_its_own_arguments(speaker):
    model, format = speaker
    f, fg = format.write("f", {"a": 1}), format.write("fg", {})
    good = [f, fg, format.separator.join([f, fg, f])]
    bad = ["", "Hello", f + " Done", format.write("h", {}), format.write("f", {})]
    bad += [format.write("f", {"a": 1, "b": 1}), format.write("fg", {"a": 1})]
    assert model.admitted(good + bad, format=format, tools=TOOLS, tool_choice="required") == good


def test_the_number_of_calls_is_bounded(model):
    call = ToolFormat.PLAIN.write("fg", {})
    texts = ["\n".join([call] * n) for n in (1, 2, MAX_PARALLEL_CALLS, MAX_PARALLEL_CALLS + 1)]
    required = {"tools": TOOLS, "tool_choice": "required"}
    assert model.admitted(texts, **required) == texts[:3]
    assert model.admitted(texts, **required, parallel_tool_calls=False) == texts[:1]


def test_a_named_choice_admits_one_call_of_that_tool_whatever_the_others_schemas(model):
    fg, f = ToolFormat.PLAIN.write("fg", {}), ToolFormat.PLAIN.write("f", {"a": 1})
    tools = [*TOOLS, tool("bad", {"dependencies": {}})]
    assert model.admitted([fg, f, f"{fg}\n{fg}"], tools=tools, tool_choice=tool("fg")) == [fg]


def test_a_strict_tool_keeps_its_schema_while_the_model_is_free_to_answer(speaker):
    model, format = speaker
    tools = [tool("f", obj(a=INT), strict=True), tool("loose", {"dependencies": {}})]
    right, wrong = format.write("f", {"a": 1}), format.write("f", {"a": "1"})
    good = ["", "1 < 2 {}\n", right, format.write("loose", {"z": 1})]
    bad = [wrong, ' {"name": "f", "arguments": {"a": "1"}}']
    if format.tags:
        good.append(f"Let me see.\n{right}")
        bad.append(f"Let me see.\n{wrong}")
    assert model.admitted(good + bad, format=format, tools=tools) == good


def test_beside_a_response_format_the_model_may_still_call_a_tool(speaker):
    model, format = speaker
    good = [format.write("f", {"a": 1}), '{"name": 3}']
    texts = [*good, "Hello", '{"name": "x"}']
    assert model.admitted(texts, format=format, tools=TOOLS, guided_json=obj(name=INT)) == good


def test_each_tool_has_definitions_of_its_own(model):
    tools = [
        tool(name, obj(a={"$ref": "#/$defs/T"}) | {"$defs": {"T": {"type": name}}})
        for name in ("integer", "string")
    ]
    pairs = [("integer", 1), ("string", "s"), ("integer", "s"), ("string", 1)]
    calls = [ToolFormat.PLAIN.write(name, {"a": value}) for name, value in pairs]
    assert model.admitted(calls, tools=tools, tool_choice="required") == calls[:2]


def test_a_tool_may_refer_to_its_own_root(model):
    tools = [tool("f", {"properties": {"next": {"$ref": "#"}}})]
    calls = [ToolFormat.PLAIN.write("f", {"next": each}) for each in ({"next": {}}, {"x": 1})]
    assert model.admitted(calls, tools=tools, tool_choice="required") == calls[:1]


@pytest.mark.parametrize(
    ("parameters", "keyword"), [(obj(a={"dependencies": {}}), "dependencies"), (INT, "type")]
)
def test_a_refusal_names_the_tool(model, parameters, keyword):
    refusal = model.refusal(tools=[*TOOLS, tool("odd", parameters)], tool_choice="required")
    assert refusal.param == "tools[2].function.parameters"
    assert "'odd'" in refusal.message
    assert f'"{keyword}"' in refusal.message


KEYWORDS = """type properties required items prefixItems additionalProperties patternProperties
anyOf oneOf allOf $ref $defs $id const enum minimum exclusiveMaximum format pattern
propertyNames a"""
LEAVES = [
    None,
    True,
    False,
    1,
    -1e300,
    10**30,
    "#",
    "#/a",
    "#/anyOf/0",
    "object",
    "a",
    "\\",
    "é" * 70,
]
JUNK = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(KEYWORDS.split()), inner),
    max_leaves=8,
)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.sampled_from(KEYWORDS.split()), JUNK, max_size=3), st.booleans())
def test_any_junk_as_a_schema_gives_a_working_grammar_or_a_400(model, schema, as_tool):
    as_call = {"tools": [tool("f", schema)], "tool_choice": "required"}
    try:
        grammar = model.grammar(**as_call if as_tool else {"guided_json": schema})
    except ApiError as error:
        assert error.status == 400
    else:
        assert not LLMatcher.validate_grammar(grammar, model.tokenizer)


def test_the_deepest_schema_that_is_taken_can_be_compiled(model):
    schema = INT
    for _ in range(MAX_FIELD_DEPTH - 6):
        schema = {"type": "array", "items": schema}
    grammar = model.grammar(tools=[tool("f", obj(a=schema))], tool_choice="required")
    assert model.admits(grammar, ToolFormat.PLAIN.write("f", {"a": [[]]}))


def test_the_most_tools_that_are_taken_can_be_followed(model):
    text = {"type": "string", "maxLength": 65536}
    tools = [
        tool(f"t{i}", {"properties": {f"p{i}_{j}": text for j in range(8)}})
        for i in range(MAX_TOOLS)
    ]
    grammar = model.grammar(tools=tools, tool_choice="required")
    call = ToolFormat.PLAIN.write("t200", {"p200_7": "text"})
    assert model.admits(grammar, f"{call}\n{call}")


STRICT = [{"function": {"name": "f", "strict": True, "parameters": obj(a=INT)}}]
GOOD_CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
BAD_CALL = GOOD_CALL.replace("1", "true")


@pytest.mark.parametrize("tags", ["model", "qwen_like"])
@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"tools": STRICT}, [GOOD_CALL, "No.", f"So: {GOOD_CALL}"], [BAD_CALL]),
        ({"tools": STRICT, "tool_choice": "required"}, [GOOD_CALL], [BAD_CALL, "No."]),
        ({"guided_json": obj(a=INT)}, ['{"a": 1}'], ["{}", "", 'a</think>{"a": 1}']),
        ({"guided_regex": r"\n?a"}, ["a", "\na"], ["b", ""]),
    ],
    ids=["strict", "required", "json", "regex"],
)
def test_a_constraint_holds_only_after_the_think_block(request, tags, fields, good, bad):
    admitted = request.getfixturevalue(tags).admitted
    rest = f"\nI could 🦩 {BAD_CALL} but no.\n</think>\n\n"
    for think, openings in [("opened", [rest]), ("optional", ["", f"<think>{rest}"])]:
        texts = [opening + answer for answer in good + bad for opening in openings]
        assert admitted(texts, think=think, **fields) == texts[: len(good) * len(openings)]
    assert admitted([*good, "Hm."], think="opened", **fields) == []


def test_a_think_block_in_text_does_not_let_an_unchecked_call_pass_as_prose(model):
    untagged = '<think>a</think>{"name": "f", "arguments": {"a": true}}'
    assert model.admitted([untagged], tools=STRICT, think="optional") == []


def test_an_output_cannot_end_inside_its_think_block(qwen_like):
    matcher = LLMatcher(qwen_like.tokenizer, qwen_like.grammar(guided_json=INT, think="opened"))
    allowed = int.from_bytes(matcher.compute_bitmask(), "little")
    assert (allowed >> EOS & 1, allowed.bit_count()) == (0, qwen_like.tokenizer.vocab_size - 1)


def test_a_schema_is_refused_behind_a_think_block_too(qwen_like):
    schema = INT | {"minimum": 2, "maximum": 1}
    assert qwen_like.refusal(guided_json=schema, think="opened").param == "guided_json"
