"""Structured output and tools through the official client.

Most run on the tiny model, whose random weights would never keep to a format by themselves.
"""

import asyncio
import json
import os
import re
from pathlib import Path
from typing import Literal

import jsonschema
import openai
import pytest
from pydantic import BaseModel, Field
from tokenizers import Tokenizer

from tests.costly_schema import costly_schema
from tests.e2e.harness import (
    chat,
    client_of,
    idle,
    processes,
    restarts,
    send,
    succeeds,
    until,
    user,
)
from tests.openai_schemas import validator

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 99},
        "tags": {"type": "array", "items": {"enum": ["a", "b"]}, "maxItems": 2},
        "alive": {"type": "boolean"},
    },
    "required": ["name", "age", "tags", "alive"],
    "additionalProperties": False,
}


def tool(name, description="", **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


WEATHER = tool("weather", "The weather in a city", city={"enum": ["Paris", "Zürich", "Oslo"]})
LAMP = tool("lamp", "Turns the lamp on or off", on={"type": "boolean"})
TOOLS = [WEATHER, LAMP]


def named(name):
    return {"type": "function", "function": {"name": name}}


def with_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def asking(*messages, **fields):
    messages = list(messages or [user("Say something.")])
    return {"model": "", "messages": messages, "temperature": 0, "max_tokens": 300} | fields


def valid_calls(message, tools=TOOLS):
    """Names and arguments, which must fit the tool's schema and have no other keys."""
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in tools}
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls]
    for name, arguments in calls:
        jsonschema.validate(json.loads(arguments), schemas[name] | {"additionalProperties": False})
    return calls


@pytest.fixture(scope="module")
def client(tiny_server):
    with client_of(tiny_server) as client:
        yield client


@pytest.fixture(scope="module")
def smollm(text_server):
    with client_of(text_server) as client:
        yield client


@pytest.fixture(scope="module")
def favour(tiny_model):
    """A logit_bias of +100 on the tokens that spell these texts."""
    tokenizer = Tokenizer.from_file(str(tiny_model / "tokenizer.json"))

    def bias(*texts):
        encodings = tokenizer.encode_batch(list(texts), add_special_tokens=False)
        return {str(token): 100 for each in encodings for token in each.ids}

    return bias


def answer(client, *messages, **fields):
    return client.chat.completions.create(**asking(*messages, **fields)).choices[0]


def test_json_object_gives_an_object(client, favour):
    choice = answer(client, response_format={"type": "json_object"}, logit_bias=favour("}"))
    assert choice.finish_reason == "stop"
    assert isinstance(json.loads(choice.message.content), dict)


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": with_schema(SCHEMA)},
        {"extra_body": {"structured_outputs": {"json": SCHEMA}}},
        {"extra_body": {"guided_json": json.dumps(SCHEMA)}},
    ],
)
def test_every_sample_follows_the_schema(client, fields):
    completion = client.chat.completions.create(**asking(temperature=1, seed=1, n=2, **fields))
    assert [choice.finish_reason for choice in completion.choices] == ["stop", "stop"]
    for choice in completion.choices:
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)


@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("regex", r"\d{3}-[a-f]{2}", "[0-9]{3}-[a-f]{2}"),
        ("choice", ["é 😀", "<end_of_utterance>"], "é 😀|<end_of_utterance>"),
        ("choice", ["a <image> b"], "a <image> b"),
        ("grammar", 'root ::= "SELECT " column\ncolumn ::= "id" | "name"', "SELECT (id|name)"),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client's, for completions
def test_vllms_fields_old_and_new_constrain_chats_and_completions(client, kind, value, pattern):
    choice = answer(client, extra_body={"structured_outputs": {kind: value}})
    assert re.fullmatch(pattern, choice.message.content)
    older = {f"guided_{kind}": value}
    completion = client.completions.create(model="", prompt="Go:", max_tokens=50, extra_body=older)
    assert re.fullmatch(pattern, completion.choices[0].text)
    assert (choice.finish_reason, completion.choices[0].finish_reason) == ("stop", "stop")


class Country(BaseModel):
    name: Literal["Spain", "France", "Peru"]


class City(BaseModel):
    name: str = Field(max_length=12)
    country: Country
    coastal: bool | None = None


def test_the_client_parses_an_answer_into_a_pydantic_model(smollm):
    request = asking(user("Describe Paris, France, in JSON."), response_format=City)
    city = smollm.chat.completions.parse(**request).choices[0].message.parsed
    assert (city.name, city.country.name) == ("Paris", "France")


def test_the_client_parses_a_calls_arguments_into_a_pydantic_model(client):
    tools = [openai.pydantic_function_tool(City)]
    completion = client.chat.completions.parse(**asking(tools=tools, tool_choice=named("City")))
    [call] = completion.choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, City)


def test_a_model_that_only_wants_to_write_blanks_still_finishes_its_json(client, favour):
    choice = answer(client, response_format=with_schema(SCHEMA), logit_bias=favour(" ", "\n"))
    assert choice.finish_reason == "stop"
    jsonschema.validate(json.loads(choice.message.content), SCHEMA)
    assert re.match(r"\{\s{1,5}\S", choice.message.content)


def test_a_schema_that_cannot_be_enforced_is_a_400_that_names_the_keyword(client):
    with pytest.raises(openai.BadRequestError, match="dependencies") as refusal:
        answer(client, response_format=with_schema({"dependencies": {"a": ["b"]}}))
    assert refusal.value.param == "response_format.json_schema.schema"


def test_a_keyword_that_no_grammar_enforces_is_checked_on_the_finished_answer(client):
    def pair(second):
        items = [{"const": "a"}, {"const": second}]
        schema = {"type": "array", "prefixItems": items, "minItems": 2, "maxItems": 2}
        return schema | {"uniqueItems": True}

    choice = answer(client, response_format=with_schema(pair("b")))
    assert json.loads(choice.message.content) == ["a", "b"]
    as_call = {"tools": [tool("f", tags=pair("a"))], "tool_choice": "required"}
    for fields in ({"response_format": with_schema(pair("a"))}, as_call):
        fields |= {"model": "", "messages": [user("Go.")], "parallel_tool_calls": False}
        with pytest.raises(openai.BadRequestError, match="uniqueItems") as refusal:
            client.chat.completions.create(**fields)
        assert refusal.value.code == "answer_breaks_schema"
        with pytest.raises(openai.APIError, match="uniqueItems"):
            for chunk in client.chat.completions.create(**fields, stream=True):
                assert chunk.choices[0].finish_reason is None
    assert answer(client, response_format=with_schema(pair("a")), max_tokens=2).message.content


def slow_compilers(server):
    """The compile processes that are at work with a lowered priority, as in the slow pool."""
    found = []
    for each in server.admin("/admin/actors")["auxiliaries"]:
        try:
            stat = Path(f"/proc/{each['pid']}/stat").read_text().rpartition(")")[2].split()
        except (FileNotFoundError, ProcessLookupError):
            continue
        if each["kind"] == "grammar_worker" and stat[0] == "R" and int(stat[16]) > os.nice(0):
            found.append(each["pid"])
    return found


async def test_a_costly_schema_delays_nobody_and_is_dropped_when_its_client_leaves(
    tiny_server, session
):
    before = restarts(tiny_server)
    costly = send(session, tiny_server, chat(response_format=with_schema(costly_schema("left"))))
    [compiler] = await until(lambda: slow_compilers(tiny_server))
    cheap = chat(guided_regex="[a-z]{40}", ignore_eos=False)
    await asyncio.gather(succeeds(session, tiny_server), succeeds(session, tiny_server, cheap))
    assert not costly.done()
    costly.cancel()
    await idle(tiny_server)
    await until(lambda: compiler not in processes(tiny_server))
    assert restarts(tiny_server) == before


def test_a_schema_that_takes_too_long_to_compile_is_a_400(client):
    with pytest.raises(openai.BadRequestError, match="s of CPU time"):
        answer(client, response_format=with_schema(costly_schema()))


@pytest.mark.parametrize("name", ["weather", "lamp"])
def test_a_named_tool_is_called_once(client, name):
    choice = answer(client, tools=TOOLS, tool_choice=named(name))
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert [called for called, _ in valid_calls(choice.message)] == [name]


@pytest.fixture(scope="module")
def several_calls(favour):
    """Fields under which the model goes on calling, and stops as soon as it may."""
    return {
        "tools": TOOLS,
        "tool_choice": "required",
        "logit_bias": favour("<end_of_utterance>"),
        "extra_body": {"min_tokens": 80},
    }


def test_required_calls_may_be_parallel_and_stream_as_they_come_whole(client, several_calls):
    whole = answer(client, **several_calls)
    assert len({call.id for call in whole.message.tool_calls}) > 1
    with client.chat.completions.stream(**asking(**several_calls)) as stream:
        pieces = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        streamed = stream.get_final_completion().choices[0]
    assert valid_calls(streamed.message) == valid_calls(whole.message)
    assert sum(piece.index == 0 for piece in pieces) > 2
    assert not streamed.message.content
    assert streamed.finish_reason == whole.finish_reason == "tool_calls"


def test_without_parallel_calls_a_required_call_ends_the_answer(client):
    choice = answer(client, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    assert (choice.finish_reason, len(valid_calls(choice.message))) == ("tool_calls", 1)


def test_a_call_that_is_cut_short_says_so(client):
    choice = answer(client, tools=TOOLS, tool_choice="required", max_tokens=3)
    assert choice.finish_reason == "length"
    assert not (choice.message.content or choice.message.tool_calls)


def test_answers_with_calls_follow_openais_schemas(client, several_calls, shared_data):
    create = client.chat.completions.with_raw_response.create
    whole = json.loads(create(**asking(**several_calls)).text)
    validator(shared_data, "CreateChatCompletionResponse").validate(whole)
    events = create(**asking(**several_calls), stream=True).http_response.read().decode()
    chunks = [json.loads(line) for line in re.findall(r"(?m)^data: (\{.*)$", events)]
    assert chunks[-1]["choices"][0]["finish_reason"] == "tool_calls"
    for chunk in chunks:
        validator(shared_data, "CreateChatCompletionStreamResponse").validate(chunk)


def exchange(city, result):
    function = {"name": "weather", "arguments": json.dumps({"city": city})}
    call = {"id": f"call_{city}", "type": "function", "function": function}
    return [
        user(f"What is the weather in {city}?"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": result},
    ]


# Enough of an example for a very small model to follow.
HABIT = [
    *exchange("Paris", "rain"),
    {"role": "assistant", "content": "It is rain."},
    *exchange("Zürich", "snow"),
    {"role": "assistant", "content": "It is snow."},
]


def test_under_auto_the_model_calls_a_tool_and_then_answers_from_its_result(smollm):
    messages = [*HABIT, user("What is the weather in Oslo?")]
    called = answer(smollm, *messages, tools=TOOLS, max_tokens=40)
    assert called.finish_reason == "tool_calls"
    assert valid_calls(called.message) == [("weather", '{"city": "Oslo"}')]

    result = {"role": "tool", "tool_call_id": called.message.tool_calls[0].id, "content": "fog"}
    said = answer(smollm, *messages, called.message, result, tools=TOOLS, max_tokens=8)
    assert said.message.tool_calls is None
    assert "fog" in said.message.content


def test_under_none_a_call_that_the_model_writes_is_content(client):
    call = '<tool_call>\n{"name": "lamp", "arguments": {"on": true}}\n</tool_call>'
    choice = answer(client, tools=TOOLS, tool_choice="none", extra_body={"guided_choice": [call]})
    assert (choice.message.content, choice.message.tool_calls) == (call, None)
    assert choice.finish_reason == "stop"


def many_tools(filler):
    description = filler * (2000 // len(filler))
    tools = [tool(f"tool_{i}", description, on={"type": "boolean"}) for i in range(127)]
    return [*tools, tool("write", description, text={"type": "string", "maxLength": 65536})]


def test_128_tools_of_2_kb_work_where_the_context_holds_them(client, favour):
    tools = many_tools(" telecommunications")  # one token, which keeps the prompt quick
    fields = {"tools": tools, "logit_bias": favour('"'), "parallel_tool_calls": False}
    assert len(valid_calls(answer(client, tool_choice="required", **fields).message, tools)) == 1
    assert answer(client, tools=tools, tool_choice="auto", max_tokens=2).message.content


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_tools_that_overflow_the_context_get_a_400_that_names_the_limit(smollm, tool_choice):
    with pytest.raises(openai.BadRequestError, match="8192") as refusal:
        answer(smollm, tools=many_tools("Does a thing. "), tool_choice=tool_choice)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "tools")
