"""Chat completions and the model routes, through the official client."""

import asyncio
import os
import signal

import openai
import pydantic
import pytest

from tests.conftest import TEXT_MODEL
from tests.e2e.api_harness import (
    KEY,
    alike,
    ask,
    call,
    fingerprint,
    refused,
    said,
    streamed,
    tokens_of,
)
from tests.e2e.harness import (
    chat,
    client_of,
    counter,
    healed,
    idle,
    inject,
    picture,
    restarts,
    until,
    user,
)
from tests.openai_schemas import validator

SAMPLED = {"temperature": 1.5, "seed": 7}


def test_parse_gives_an_instance_of_the_pydantic_model(text_server):
    class City(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=12)
        is_capital: bool

    completion = client_of(text_server).chat.completions.parse(
        model=TEXT_MODEL,
        messages=[user("Name the capital of France, in JSON.")],
        response_format=City,
        temperature=0,
        max_completion_tokens=60,
    )
    assert completion.choices[0].message.parsed.name == "Paris"


def test_a_model_is_found_by_each_of_its_names_slash_and_all(guarded_server):
    models = client_of(guarded_server, api_key=KEY).models
    assert [model.id for model in models.list()] == ["org/tiny", "alias"]
    assert models.retrieve("org/tiny").id == call(guarded_server, "/v1/models/org/tiny").json["id"]
    with pytest.raises(openai.NotFoundError) as caught:
        models.retrieve("org")
    assert caught.value.code == "model_not_found"
    assert ask(guarded_server, chat(model="alias")).model == "alias"


def test_every_answer_fits_openais_schemas(tiny_server, shared_data):
    def check(name, *documents):
        assert documents
        for document in documents:
            validator(shared_data, name).validate(document)

    body = chat(None, picture(), n=2, logprobs=True, top_logprobs=2)
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    route = "/v1/chat/completions"
    check("CreateChatCompletionResponse", call(tiny_server, route, body).json)
    check("CreateChatCompletionStreamResponse", *call(tiny_server, route, body | stream).events)
    check("ErrorResponse", call(tiny_server, route, {}).json, call(tiny_server, "/nowhere").json)
    check("ListModelsResponse", models := call(tiny_server, "/v1/models").json)
    check("Model", call(tiny_server, f"/v1/models/{models['data'][0]['id']}").json)

    body = {"prompt": ["a", "b"], "logprobs": 2, "max_tokens": 3}
    check("CreateCompletionResponse", call(tiny_server, "/v1/completions", body).json)
    chunks = call(tiny_server, "/v1/completions", body | {"stream": True}).events
    for chunk in chunks:  # the schema has no room for a chunk's null, which clients expect
        chunk["choices"][0]["finish_reason"] = chunk["choices"][0]["finish_reason"] or "stop"
    check("CreateCompletionResponse", *chunks)


def images_encoded(server):
    """A damaged image is started but not encoded, and its report brings the current count."""
    started = counter(server, "encoder-0", "started")
    refused(ask, server, chat(None, picture()[:-200]))
    asyncio.run(until(lambda: counter(server, "encoder-0", "started") > started))
    return counter(server, "encoder-0", "images_encoded")


def test_n_choices_differ_repeat_with_their_seed_and_share_one_prompt(tiny_server):
    body = chat("Count " * 40, picture(), tokens=8, **SAMPLED)
    encoded = images_encoded(tiny_server)
    three = ask(tiny_server, body, n=3)
    alone = ask(tiny_server, body)
    chunks = ask(tiny_server, body, n=3, stream=True, stream_options={"include_usage": True})
    assert len(set(said(three))) == 3
    assert streamed(chunks) == said(three)
    assert said(alone) == said(three)[:1]
    assert [chunk.choices[0].finish_reason for chunk in chunks[-4:-1]] == ["length"] * 3
    for usage in (three.usage, chunks[-1].usage):
        assert (usage.prompt_tokens, usage.completion_tokens) == (alone.usage.prompt_tokens, 24)
    assert images_encoded(tiny_server) <= encoded + 1


def test_usage_counts_the_cached_tokens_and_those_of_images(tiny_server):
    body = chat("Say more. " * 20, picture())
    first, second = (ask(tiny_server, body).usage for _ in range(2))
    assert first.prompt_tokens_details.cached_tokens == 0
    assert second.prompt_tokens_details.cached_tokens == (second.prompt_tokens - 1) // 16 * 16
    assert second.prompt_tokens_details.image_tokens == 64


def test_continuous_usage_grows_with_the_stream(tiny_server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = ask(tiny_server, chat(tokens=40), stream=True, stream_options=options)
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert (counts, counts[-1], chunks[-1].choices) == (sorted(counts), 40, [])


def test_top_logprobs_list_the_likeliest_first_streamed_or_not(tiny_server):
    body = chat(tokens=6, logprobs=True, top_logprobs=3)
    entries = ask(tiny_server, body).choices[0].logprobs.content
    chunks = ask(tiny_server, body, stream=True)
    sent = [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content]
    assert [entry.logprob for entry in sent] == alike([entry.logprob for entry in entries])
    assert len(entries) == 6
    for entry in entries:
        first, second, third = entry.top_logprobs
        assert (first.bytes, first.logprob) == (entry.bytes, alike(entry.logprob))
        assert first.logprob >= second.logprob >= third.logprob


@pytest.mark.parametrize("narrowest", [{"top_k": 1}, {"min_p": 1}, {"top_p": 1e-9}])
def test_the_narrowest_filter_makes_sampling_greedy(tiny_server, narrowest):
    body = chat(tokens=8)
    greedy = said(ask(tiny_server, body))
    assert said(ask(tiny_server, body, **SAMPLED, **narrowest)) == greedy
    assert said(ask(tiny_server, body, **SAMPLED)) != greedy


@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_a_penalty_spreads_the_answer_over_more_of_the_tokens_that_a_bias_favours(
    tiny_server, name
):
    def distinct(**penalty):
        entries = ask(tiny_server, body, **penalty).choices[0].logprobs.content
        return len({entry.token for entry in entries})

    favoured = dict.fromkeys(range(1000, 1030), 50)
    body = chat("Go on", tokens=30, logit_bias=favoured, logprobs=True)
    assert distinct() < distinct(**{name: 2}) <= len(favoured)


def test_stop_token_ids_end_the_answer_but_not_before_min_tokens(tiny_server):
    [token] = tokens_of(tiny_server, "z")
    body = chat(tokens=9, logit_bias={token: 100}, stop_token_ids=[token])
    at_once, later = ask(tiny_server, body), ask(tiny_server, body, min_tokens=5)
    assert (said(at_once), at_once.choices[0].finish_reason) == ([""], "stop")
    assert (later.usage.completion_tokens, later.choices[0].finish_reason) == (6, "stop")
    assert said(ask(tiny_server, body, include_stop_str_in_output=True)) == ["z"]
    body = chat(tokens=9, logit_bias={token: 100}, stop="z", min_tokens=3)
    assert said(ask(tiny_server, body)) == ["zzz"]


def test_a_stop_string_across_tokens_cuts_streamed_and_whole_text_alike(tiny_server):
    body = chat("Go on", tokens=12, logit_bias=dict.fromkeys(range(1000, 1100), 50), logprobs=True)
    choice = ask(tiny_server, body).choices[0]
    text, pieces = choice.message.content, [each.token for each in choice.logprobs.content]
    stop = pieces[5][-1] + pieces[6] + pieces[7][0]
    expected = [text[: text.index(stop)]]
    assert said(ask(tiny_server, body, stop=[stop, "never"])) == expected
    assert streamed(ask(tiny_server, body, stop=stop, stream=True)) == expected


def test_a_developer_is_the_system_and_nulls_and_unknown_fields_change_nothing(tiny_server):
    def body(role):
        return {"messages": [{"role": role, "content": "Be brief."}, user("Hi")]}

    noise = dict.fromkeys(["n", "stop", "tools", "logit_bias", "top_k", "response_format"])
    plain = fingerprint(tiny_server, body("system"))
    assert fingerprint(tiny_server, body("developer"), **noise, num_ctx=1) == alike(plain)
    assert fingerprint(tiny_server, body("user")) != alike(plain)


def test_the_models_generation_config_gives_the_defaults(guarded_server):
    body = {"messages": [user("Hi")], "ignore_eos": True}
    by_default = ask(guarded_server, body)
    assert by_default.usage.completion_tokens == 7
    assert said(by_default) == said(ask(guarded_server, body, temperature=0))
    assert said(by_default) != said(ask(guarded_server, body, top_k=-1, **SAMPLED))


def test_mm_processor_kwargs_give_what_that_setting_gives_a_server(guarded_server, tiny_server):
    body, one_tile = chat("Read it.", picture()), {"size": {"longest_edge": 512}}

    def rows(**kwargs):
        usage = ask(guarded_server, body, mm_processor_kwargs=kwargs).usage
        return usage.prompt_tokens_details.image_tokens

    assert [rows(), rows(**one_tile), rows(do_image_splitting=False)] == [192, 64, 64]
    expected = fingerprint(tiny_server, body)
    assert fingerprint(guarded_server, body, mm_processor_kwargs=one_tile) == alike(expected)
    error = refused(ask, tiny_server, body, mm_processor_kwargs={"size": {"longest_edge": 513}})
    assert (error.param, "from 1 to 512" in error.message) == ("mm_processor_kwargs", True)


async def test_penalized_choices_are_the_same_through_preemption_and_resume(
    guarded_server, tiny_server
):
    favoured = dict.fromkeys(range(1000, 1020), 30)
    penalties = {"frequency_penalty": 0.5, "presence_penalty": 1, "repetition_penalty": 1.1}
    # Two such choices outgrow the cache, even if one starts much later.
    body = chat(tokens=350, n=4, top_k=0, logit_bias=favoured, **penalties, **SAMPLED)
    expected = said(ask(tiny_server, body))
    before = restarts(guarded_server)
    preemptions = counter(guarded_server, "decode-0", "preemptions")
    assert said(ask(guarded_server, body)) == expected
    await until(lambda: counter(guarded_server, "decode-0", "preemptions") > preemptions)

    create = client_of(guarded_server, api_key=KEY).chat.completions.create
    stream = create(model="", messages=body.pop("messages"), stream=True, extra_body=body)
    first = next(stream)
    os.kill(guarded_server.actors()["decode-0"]["pid"], signal.SIGKILL)
    assert streamed([first, *stream]) == expected
    await healed(guarded_server, before, "decode-0")


async def test_an_error_in_a_stream_raises_in_the_client_and_ends_every_choice(tiny_server):
    create = client_of(tiny_server).chat.completions.create
    stream = create(
        model="", messages=[user("Go on")], n=3, stream=True, extra_body={"ignore_eos": True}
    )
    chunks = [next(stream)]
    inject(tiny_server, "decode-0", "nan")
    with pytest.raises(openai.APIError, match="decode-0") as caught:
        chunks.extend(stream)
    assert caught.value.code == "device_error"
    assert not any(chunk.choices[0].finish_reason for chunk in chunks)
    await idle(tiny_server)
