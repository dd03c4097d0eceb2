import base64
import contextlib
import json
from operator import attrgetter
from pathlib import Path
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.chat.completion_create_params import CompletionCreateParamsBase
from openai.types.completion_create_params import CompletionCreateParamsBase as TextParams

from actors.api.errors import ApiError
from actors.api.inputs.messages import MAX_IMAGES, RemoteImage
from actors.api.inputs.model_rules import Defaults, ModelRules
from actors.api.inputs.request import Length
from actors.api.openai.request import chat as chat_request
from actors.api.openai.request.options import MAX_N, MAX_STOP_STRINGS
from actors.api.parsing.body import MAX_JSON_DEPTH, MAX_JSON_VALUES
from npu.batch import Sampling
from npu.models.idefics3.tiling import Tiling

HELLO = [{"role": "user", "content": "Héllo"}]
DATA = bytes(range(256))
BASE64 = base64.b64encode(DATA).decode()
URL = "messages[0].content[0].image_url.url"


def parse_chat(data, **defaults):
    rules = ModelRules(1000, Tiling(512, 1024, split=True), Defaults(**defaults))
    return chat_request.parse_chat(data, rules)


def calls(**function):
    return {"messages": [{"role": "assistant", "tool_calls": [{"function": function}]}]}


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
    options = request.options
    assert (request.messages, request.images, options.stop, options.n) == (HELLO, [], (), 1)
    assert (options.sampling, options.length) == (Sampling(temperature=1), Length())
    assert options.model is options.seed is request.tools is request.constraint is None
    assert not (options.stream or options.include_usage or options.logprobs or options.ignore_eos)


@pytest.mark.parametrize(
    ("fields", "name", "value"),
    [
        ({"model": "m"}, "model", "m"),
        ({"n": 2.0, "best_of": 2}, "n", 2),
        ({"temperature": 0}, "sampling.temperature", 0.0),
        ({"temperature": 1e-40}, "sampling.temperature", 0.0),
        ({"top_p": 0}, "sampling.temperature", 0.0),
        ({"top_p": 0.5}, "sampling.top_p", 0.5),
        ({"top_k": 40.0}, "sampling.top_k", 40),
        ({"top_k": 2**40}, "sampling.top_k", 0),
        ({"min_p": 0.05}, "sampling.min_p", 0.05),
        ({"presence_penalty": -2}, "sampling.presence_penalty", -2.0),
        ({"frequency_penalty": 2}, "sampling.frequency_penalty", 2.0),
        ({"repetition_penalty": 1.1}, "sampling.repetition_penalty", 1.1),
        ({"logit_bias": {"999": -100, "1": None}}, "sampling.logit_bias", {999: -100.0}),
        ({"logprobs": True, "top_logprobs": 20}, "sampling.top_logprobs", 20),
        ({"stop_token_ids": [0, 999]}, "stop_tokens", (0, 999)),
        ({"min_tokens": 3}, "length.min_tokens", 3),
        ({"seed": 0}, "seed", 0),
        ({"seed": -1}, "seed", 2**64 - 1),
        ({"seed": 2**64 + 5}, "seed", 5),
        ({"stop": "end"}, "stop", ("end",)),
        ({"stop": ["", "a"]}, "stop", ("a",)),
        ({"max_tokens": "4"}, "length.max_tokens", 4),
        ({"temperature": "0.5"}, "sampling.temperature", 0.5),
        ({"logit_bias": {"1": "-5"}}, "sampling.logit_bias", {1: -5.0}),
        ({"stream": "true"}, "stream", True),
        ({"stop": "4"}, "stop", ("4",)),
        ({"max_tokens": 64.0}, "length.max_tokens", 64),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "length.max_tokens", 2),
        ({"ignore_eos": True}, "ignore_eos", True),
        ({"logprobs": True}, "logprobs", True),
        ({"stream": True}, "stream", True),
        ({"stream_options": {"include_usage": True, "other": 1}}, "include_usage", True),
    ],
)
def test_a_field_arrives_in_the_form_that_an_engine_needs(fields, name, value):
    got = attrgetter(name)(parse_chat(body(**fields)).options)
    assert (got, type(got)) == (value, type(value))


def test_the_models_defaults_fill_in_only_what_the_request_leaves_out():
    own = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "min_p": 0.1, "repetition_penalty": 1.05}
    assert parse_chat(body(top_k=None), **own).options.sampling == Sampling(**own)
    plain = {"temperature": 0, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
    assert parse_chat(body(**plain), **own).options.sampling == Sampling()
    assert parse_chat(body(), do_sample=False).options.sampling.temperature == 0
    assert parse_chat(body(min_tokens=9), max_new_tokens=5).options.length.default_tokens == 9


@pytest.mark.parametrize(
    ("kwargs", "resolution"),
    [
        ({"size": {"longest_edge": 512}}, Tiling(512, 512, split=True)),
        ({"do_image_splitting": False, "size": None}, Tiling(512, 1024, split=False)),
        ({"size": {"longest_edge": 1024}, "do_image_splitting": True}, None),
    ],
)
def test_a_request_may_ask_for_fewer_tiles(kwargs, resolution):
    assert parse_chat(body(mm_processor_kwargs=kwargs)).resolution == resolution


@pytest.mark.parametrize("arguments", ['{"a": 1}', {"a": 1}, "", None])
def test_the_arguments_of_an_earlier_call_reach_the_template_as_an_object(arguments):
    [message] = parse_chat(body(**calls(name="f", arguments=arguments))).messages
    expected = {"name": "f", "arguments": {"a": 1} if arguments else {}}
    assert [call["function"] for call in message["tool_calls"]] == [expected]


@pytest.mark.parametrize("arguments", ['{"a": "cu', "[]", '{"a": 1e999}', '{"a":' * 999])
def test_arguments_that_are_no_json_object_reach_the_template_whole(arguments):
    [message] = parse_chat(body(**calls(name="f", arguments=arguments))).messages
    assert message["tool_calls"][0]["function"]["arguments"] == {"invalid_json": arguments}


@pytest.mark.parametrize(
    ("sent", "read"),
    [
        (rb"\ud83d and", "\ufffd and"),
        (rb"\uDE00\uD83D", "\ufffd\ufffd"),
        (rb"\ud83d\ud83d\ude00", "\ufffd😀"),
        (rb"\\ud83d \\\ud83d", "\\ud83d \\\ufffd"),
    ],
)
def test_half_of_a_surrogate_pair_becomes_the_replacement_character(sent, read):
    assert parse_chat(body().replace("Héllo".encode(), sent)).messages[0]["content"] == read


def test_whole_surrogate_pairs_survive_wherever_the_body_is_sliced():
    messages = [{"role": "user", "content": "a😀" * 300_000}]
    assert parse_chat(json.dumps({"messages": messages}).encode()).messages == messages


def test_every_field_of_openais_client_is_honoured_refused_or_a_documented_hint():
    docs = (Path(__file__).parents[5] / "docs/api.md").read_text()
    fields = {*CompletionCreateParamsBase.__annotations__, *TextParams.__annotations__}
    assert [name for name in sorted(fields) if f"`{name}`" not in docs] == []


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
        "best_of": 2,
        "use_beam_search": True,
        "functions": [{"name": "f" * 5000}],
        "logits_processors": ["a"],
        "logprob_token_ids": [1],
        "kv_transfer_params": {"do_remote_decode": True},
        "repetition_detection": {"min_count": 3},
        "return_prompt_text": True,
        "echo": True,
        "chat_template": "a",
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
        ({"messages": [*HELLO, {"role": "function", "content": "1"}]}, "messages[1].role"),
        (calls(), "messages[0].tool_calls[0].function.name"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        (parts({"type": "text"}), "messages[0].content[0].text"),
        (parts({"type": "input_audio"}), "messages[0].content[0].type"),
        (parts({"type": "picture"}), "messages[0].content[0].type"),
        (parts({"type": "image_url", "image_url": {}}), URL),
        (parts(image(7)), URL),
        (parts(*[image("data:;base64,AA")] * 999), f"messages[0].content[{MAX_IMAGES}]"),
        ({"temperature": 2.5}, "temperature"),
        ({"temperature": 10**400}, "temperature"),
        ({"top_p": "most"}, "top_p"),
        ({"top_p": "nan"}, "top_p"),
        ({"seed": "inf"}, "seed"),
        ({"max_tokens": "4.5"}, "max_tokens"),
        ({"max_tokens": "nan"}, "max_tokens"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        ({"thinking_token_budget": -2}, "thinking_token_budget"),
        ({"seed": 0.5}, "seed"),
        ({"n": 0}, "n"),
        ({"n": MAX_N + 1}, "n"),
        ({"top_k": -2}, "top_k"),
        ({"min_p": 1.5}, "min_p"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"repetition_penalty": 1e-40}, "repetition_penalty"),
        ({"logit_bias": {"1000": 1}}, "logit_bias"),
        ({"logit_bias": {"²": 1}}, "logit_bias"),
        ({"logit_bias": {"1": 101}}, "logit_bias"),
        ({"stop_token_ids": [10**400]}, "stop_token_ids"),
        ({"top_logprobs": 1}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"min_tokens": 3, "max_tokens": 2}, "min_tokens"),
        ({"chat_template_kwargs": []}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"a": "b" * 10**5}}, "chat_template_kwargs"),
        ({"mm_processor_kwargs": {"size": {"longest_edge": 1025}}}, "mm_processor_kwargs"),
        ({"mm_processor_kwargs": {"size": {"longest_edge": 0}}}, "mm_processor_kwargs"),
        ({"mm_processor_kwargs": {"max_pixels": 1}}, "mm_processor_kwargs"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"max_completion_tokens": 10**400}, "max_completion_tokens"),
        ({"stop": [1]}, "stop[0]"),
        ({"stop": ["a"] * (MAX_STOP_STRINGS + 1)}, "stop"),
        ({"stream_options": {"include_usage": 2}}, "stream_options.include_usage"),
    ],
)
def test_a_bad_value_is_refused_with_the_path_to_it(fields, param):
    assert refusal(body(**fields)).param == param


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "not valid JSON: it is empty"),
        (b"[]", "must be a JSON object"),
        (b"{}", "messages is required"),
        (b'{"x":' + b"[" * 100_000, "nested too deeply"),
        (body().decode().encode("cp1252"), "UTF-8"),
        (body(seed=1).replace(b"1", b"9" * 10_000), "seed"),
        (body(seed=1).replace(b"1", b"1e999"), "seed"),
        (body(n=1).replace(b"1", b"1e999"), "n is invalid"),
        (body(temperature=float("nan")), '"temperature": NaN'),
    ],
    ids=range(9),
)
def test_a_body_that_is_not_sound_json_is_refused_with_the_cause(data, words):
    assert words in refusal(data).message


def test_millions_of_values_are_refused_but_commas_in_a_text_are_not_values():
    assert "JSON values" in refusal(body(user="\\", stop=["a"] * MAX_JSON_VALUES)).message
    assert parse_chat(body(user='\\",' * 2 * MAX_JSON_VALUES)) == parse_chat(body())


def test_the_depth_limit_is_exact_and_brackets_in_a_text_are_not_levels():
    def nested(levels):
        # The escapes lie across every offset at which the body is cut into slices.
        text = json.dumps('\\"[x' * 200_000).encode()
        return body()[:-1] + b',"a":%s,"b":%s}' % (text, b"[" * levels + b"]" * levels)

    assert parse_chat(nested(MAX_JSON_DEPTH - 1)) == parse_chat(body())
    assert f"{MAX_JSON_DEPTH} levels" in refusal(nested(MAX_JSON_DEPTH)).message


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


def test_an_http_url_is_left_to_be_downloaded():
    url = "HTTPS://images.invalid/a.png"
    assert parse_chat(body(**parts(image(url)))).images == [RemoteImage(url, URL)]


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("file:///a.png", "must be an http(s) URL or a base64 data URL"),
        (BASE64, "must be an http(s) URL or a base64 data URL"),
        ("data:image/png;base64,", "holds no data"),
        ("data:image/png;base64,AAé*", "not valid base64"),
        (f"data:image/png;base64,{BASE64.encode()}", "repr of Python bytes"),
    ],
    ids=range(5),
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
