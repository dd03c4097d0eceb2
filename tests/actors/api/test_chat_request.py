import base64
import contextlib
import json
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from actors.api.chat_request import MAX_IMAGES, MAX_JSON_VALUES, MAX_STOP_STRINGS, parse_chat
from actors.api.errors import ApiError

HELLO = [{"role": "user", "content": "Héllo"}]
DATA = bytes(range(256))
BASE64 = base64.b64encode(DATA).decode()
URL = "messages[0].content[0].image_url.url"


def body(**fields):
    return json.dumps({"messages": HELLO, **fields}, ensure_ascii=False).encode()


def parts(*content):
    return {"messages": [{"role": "user", "content": content}]}


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


def refusal(data):
    with pytest.raises(ApiError) as caught:
        parse_chat(data)
    assert caught.value.status == 400
    assert len(caught.value.message.encode()) < 300
    return caught.value


def test_a_bare_request_gets_openais_defaults():
    request = parse_chat(body())
    assert (request.messages, request.images, request.stop) == (HELLO, [], ())
    assert (request.temperature, request.top_p) == (1, 1)
    assert request.model is request.seed is request.max_tokens is None
    assert not (request.stream or request.include_usage or request.logprobs or request.ignore_eos)


@pytest.mark.parametrize(
    ("fields", "name", "value"),
    [
        ({"model": "m"}, "model", "m"),
        ({"temperature": 0}, "temperature", 0),
        ({"temperature": 1e-40}, "temperature", 0),
        ({"top_p": 0}, "temperature", 0),
        ({"top_p": 0.5}, "top_p", 0.5),
        ({"seed": 0}, "seed", 0),
        ({"seed": -1}, "seed", 2**64 - 1),
        ({"seed": 2**64 + 5}, "seed", 5),
        ({"stop": "end"}, "stop", ("end",)),
        ({"stop": ["", "a"]}, "stop", ("a",)),
        ({"max_tokens": 64.0}, "max_tokens", 64),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens", 2),
        ({"ignore_eos": True}, "ignore_eos", True),
        ({"logprobs": True}, "logprobs", True),
        ({"stream": True}, "stream", True),
        ({"stream_options": {"include_usage": True, "other": 1}}, "include_usage", True),
    ],
)
def test_a_field_arrives_in_the_form_that_an_engine_needs(fields, name, value):
    got = getattr(parse_chat(body(**fields)), name)
    assert got == value
    assert name != "max_tokens" or isinstance(got, int)


def test_nulls_unknown_fields_and_neutral_values_change_nothing():
    nulls = dict.fromkeys(["temperature", "stop", "seed", "stream_options", "tools", "n"])
    neutral = {
        "n": 1,
        "top_k": -1,
        "repetition_penalty": 1.0,
        "frequency_penalty": 0.0,
        "logit_bias": {},
        "tools": [],
        "tool_choice": "auto",
        "response_format": {"type": "text", "json_schema": None},
    }
    for fields in (nulls, neutral, {"num_ctx": 4096, "metadata": {"a": [1]}}):
        assert parse_chat(body(**fields)) == parse_chat(body())


@pytest.mark.parametrize(
    ("name", "value"),
    {
        "n": 2,
        "tools": [{"type": "function", "function": {"name": "f" * 5000}}],
        "tool_choice": "required",
        "response_format": {"type": "json_object"},
        "guided_json": {},
        "structured_outputs": {"regex": "a"},
        "presence_penalty": 0.5,
        "repetition_penalty": 0,
        "top_k": 40,
        "min_p": 0.05,
        "logit_bias": {"5": 1},
        "top_logprobs": 1,
        "stop_token_ids": [-1],
        "min_tokens": 1,
        "modalities": ["text", "audio"],
    }.items(),
)
def test_a_feature_that_we_cannot_honour_is_refused_by_name(name, value):
    error = refusal(body(**{name: value}))
    assert (error.param, error.code) == (name, "unsupported_parameter")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": None}, "messages"),
        ({"messages": ["hi"]}, "messages[0]"),
        ({"messages": [{"content": "hi"}]}, "messages[0].role"),
        ({"messages": [{"role": "x" * 9999, "content": "hi"}]}, "messages[0].role"),
        ({"messages": [*HELLO, {"role": "tool", "content": "1"}]}, "messages[1].role"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        (parts({"type": "text"}), "messages[0].content[0].text"),
        (parts({"type": "input_audio"}), "messages[0].content[0].type"),
        (parts({"type": "picture"}), "messages[0].content[0].type"),
        (parts({"type": "image_url", "image_url": {}}), URL),
        (parts(image(7)), URL),
        (parts(*[image("data:;base64,AA")] * 999), f"messages[0].content[{MAX_IMAGES}]"),
        ({"temperature": 2.5}, "temperature"),
        ({"temperature": 10**400}, "temperature"),
        ({"top_p": "1"}, "top_p"),
        ({"seed": 0.5}, "seed"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"max_completion_tokens": 10**400}, "max_completion_tokens"),
        ({"stop": [1]}, "stop[0]"),
        ({"stop": ["a"] * (MAX_STOP_STRINGS + 1)}, "stop"),
        ({"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
    ],
)
def test_a_bad_value_is_refused_with_the_path_to_it(fields, param):
    assert refusal(body(**fields)).param == param


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b"{}", "messages is required"),
        (b'{"x":' + b"[" * 100_000, "nested too deeply"),
        (body().decode().encode("cp1252"), "UTF-8"),
        (body().replace(b"llo", rb"\ud83d and more"), "surrogate"),
        (body(seed=1).replace(b"1", b"9" * 10_000), "seed"),
        (body(seed=1).replace(b"1", b"1e999"), "seed"),
        (body(n=1).replace(b"1", b"1e999"), "n is not supported"),
        (body(temperature=float("nan")), "not valid JSON"),
    ],
    ids=range(10),
)
def test_a_body_that_is_not_sound_json_is_refused_with_the_cause(data, words):
    assert words in refusal(data).message


def test_millions_of_values_are_refused_but_commas_in_a_text_are_not_values():
    assert "JSON values" in refusal(body(user="\\", stop=["a"] * MAX_JSON_VALUES)).message
    assert parse_chat(body(user='\\",' * 2 * MAX_JSON_VALUES)) == parse_chat(body())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_body_saved_on_windows_reads_the_same(encoding):
    assert parse_chat(body().decode().encode(encoding)) == parse_chat(body())


def test_images_come_in_prompt_order_and_a_developer_is_the_system():
    text = {"type": "text", "text": "a"}
    messages = [
        {"role": "developer", "content": [], "name": "n"},
        {"role": "user", "content": [text, image("data:;base64,AQ==")]},
        {"role": "user", "content": [{"type": "image_url", "image_url": "data:;base64,Ag=="}]},
    ]
    request = parse_chat(body(messages=messages))
    assert request.messages == [
        {"role": "system", "content": "", "name": "n"},
        {"role": "user", "content": [text, {"type": "image"}]},
        {"role": "user", "content": [{"type": "image"}]},
    ]
    assert [(i.data, i.param) for i in request.images] == [
        (b"\1", "messages[1].content[1].image_url.url"),
        (b"\2", "messages[2].content[0].image_url.url"),
    ]


@pytest.mark.parametrize(
    "url",
    [
        f"data:image/png;base64,{BASE64}",
        f" DATA:text/plain;charset=utf-8; BASE64, {BASE64}\n",
        "data:;base64," + BASE64.rstrip("="),
        "data:;base64," + base64.urlsafe_b64encode(DATA).decode(),
        "data:;base64," + base64.encodebytes(DATA).decode().replace("\n", "\r\n"),
        "data:;base64," + quote(base64.encodebytes(DATA), safe=""),
    ],
    ids=["plain", "loose header", "unpadded", "url-safe", "wrapped", "percent-encoded"],
)
def test_base64_is_read_as_tools_write_it(url):
    assert parse_chat(body(**parts(image(url)))).images[0].data == DATA


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("https://images.invalid/a.png", "does not fetch"),
        ("file:///a.png", "must be a base64 data URL"),
        (BASE64, "must be a base64 data URL"),
        ("data:image/png;base64,", "holds no data"),
        ("data:image/png;base64,AAé*", "not valid base64"),
        (f"data:image/png;base64,{BASE64.encode()}", "repr of Python bytes"),
    ],
    ids=range(6),
)
def test_an_image_url_that_we_cannot_read_says_why(url, words):
    error = refusal(body(**parts(image(url))))
    assert error.param == URL
    assert words in error.message


NAMES = "role content type text image_url url user name seed stop n top_p max_tokens stream_options"
WORDS = st.sampled_from(NAMES.split())
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.dictionaries(WORDS, JSON, max_size=2), JSON, st.integers(0, 99), st.binary(max_size=3))
def test_any_body_gives_a_request_or_an_api_error(fields, part, at, noise):
    sound = body(**fields)
    for data in (sound, body(**parts(part)), sound[:at] + noise + sound[at:]):
        with contextlib.suppress(ApiError):
            parse_chat(data)
