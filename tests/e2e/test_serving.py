"""The default tree with the real models, as the official client sees it."""

import asyncio
import os
import signal

import openai
import pytest

from tests.conftest import TEXT_MODEL, VISION_MODEL
from tests.e2e.harness import (
    chat,
    client_of,
    counter,
    endless,
    healed,
    idle,
    picture,
    requests,
    restarts,
    send,
    settled_counter,
    succeeds,
    until,
    user,
    waiting_for,
)


def test_the_serial_number_on_the_tire_is_read_streamed_or_not(vision_server, photos):
    image, question, answer = photos["tire"]
    create = client_of(vision_server).chat.completions.create
    request = {"model": VISION_MODEL, "messages": [user(question, image)], "temperature": 0}

    whole = create(**request)
    *chunks, last = create(**request, stream=True, stream_options={"include_usage": True})

    assert whole.choices[0].message.content.strip() == answer == "3702692432"
    assert "".join(c.choices[0].delta.content for c in chunks) == whole.choices[0].message.content
    assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "stop"
    assert last.usage.total_tokens == whole.usage.total_tokens


def test_a_text_model_answers_and_starts_no_encoder(text_server):
    client = client_of(text_server)
    messages = [user("What is the capital of France?")]
    answer = client.chat.completions.create(model=TEXT_MODEL, messages=messages, temperature=0)
    assert "Paris" in answer.choices[0].message.content
    assert [model.id for model in client.models.list()] == [TEXT_MODEL]
    assert list(text_server.actors()) == [
        "api-0",
        "transfer-0",
        "keeper-0",
        "prefill-0",
        "decode-0",
    ]
    with pytest.raises(openai.BadRequestError, match="takes only text"):
        client.chat.completions.create(model=TEXT_MODEL, messages=[user("Hi", picture())])


def test_seed_top_p_stop_and_max_tokens_do_what_they_say(text_server):
    def say(**fields):
        request = {"model": TEXT_MODEL, "messages": [user("Tell a story.")], "max_tokens": 12}
        [choice] = client_of(text_server).chat.completions.create(**request | fields).choices
        return choice.message.content, choice.finish_reason

    greedy, reason = say(temperature=0)
    assert reason == "length"
    assert say(temperature=2, top_p=1e-6)[0] == greedy
    assert say(temperature=2, seed=1) == say(temperature=2, seed=1) != say(temperature=2, seed=2)
    assert say(temperature=2) != say(temperature=2)
    stop = greedy[10:18]
    assert say(temperature=0, stop=stop) == (greedy[: greedy.index(stop)], "stop")


@pytest.mark.parametrize(
    ("number", "code", "reason"),
    [(signal.SIGKILL, "actor_crashed", "crashed"), (signal.SIGSTOP, "actor_hung", "silent")],
    ids=["SIGKILL", "SIGSTOP"],
)
@pytest.mark.parametrize("actor", ["encoder-0", "prefill-0", "decode-0"])
async def test_a_faulted_worker_fails_its_request_and_restarts_alone(
    vision_server, session, actor, number, code, reason
):
    body, wait = {
        "encoder-0": (chat(None, *(picture() for _ in range(30))), "the embeddings of its images"),
        "prefill-0": (chat(f"{number} " + "word " * 8000), "its prefill"),
        "decode-0": (endless(), "its next token"),
    }[actor]
    before = restarts(vision_server)
    request = send(session, vision_server, body)
    await waiting_for(vision_server, wait)

    os.kill(vision_server.actors()[actor]["pid"], number)

    outcome = await request
    assert (outcome.error, outcome.finish_reason) == (code, None)
    assert outcome.error_message.startswith(actor)
    assert outcome.status == (200 if actor == "decode-0" else 503)
    await healed(vision_server, before, actor)
    assert vision_server.actors()[actor]["last_exit"]["reason"] == reason
    await succeeds(session, vision_server, chat(None, *[picture()] * (actor == "encoder-0")))
    await idle(vision_server)


async def test_an_image_is_encoded_once_also_when_it_arrives_twice_at_once(tiny, session):
    def encoded():
        return sum(counter(server, f"encoder-{n}", "images_encoded") for n in (0, 1))

    with tiny("encoder.replicas=2", "prefill.replicas=2", "decode.replicas=2") as server:
        image, other = picture(), picture()
        bodies = [chat(None, image), chat(None, other, image, image), chat(None, image, other)]
        await asyncio.gather(*(succeeds(session, server, body) for body in bodies))
        await succeeds(session, server, chat(None, image))

        # Replicas share the work by their load.
        streams = [send(session, server, endless()) for _ in range(4)]
        await waiting_for(server, "its next token", 4)
        assert sorted(each["actor"] for each in requests(server)) == sorted(
            ["decode-0", "decode-1"] * 2
        )
        for stream in streams:
            stream.cancel()
        await idle(server)
        await until(lambda: encoded() >= 2)  # counters come with heartbeats
        assert encoded() == 2


async def test_embeddings_and_kv_pass_through_the_store(tiny_server, session):
    await idle(tiny_server)
    cached = tiny_server.admin("/admin/transfer")["cached_bytes"]
    started = counter(tiny_server, "prefill-0", "started")
    await succeeds(session, tiny_server, chat(None, picture()))
    await idle(tiny_server)
    assert tiny_server.admin("/admin/transfer")["cached_bytes"] == cached + 64 * 64 * 4
    await until(lambda: counter(tiny_server, "prefill-0", "started") == started + 1)


async def test_a_client_that_leaves_stops_the_encoder_mid_image(vision_server, session):
    await idle(vision_server)
    encoded = settled_counter(vision_server, "encoder-0", "images_encoded")
    request = send(session, vision_server, chat(None, *(picture() for _ in range(30))))
    await waiting_for(vision_server, "the embeddings of its images")
    request.cancel()
    await idle(vision_server)
    assert counter(vision_server, "encoder-0", "images_encoded") < encoded + 30


@pytest.mark.parametrize(
    ("body", "status", "code", "param"),
    [
        (chat(model="other"), 404, "model_not_found", "model"),
        (chat(tokens=131072), 400, "context_length_exceeded", "max_tokens"),
        (chat("word " * 140000), 400, "context_length_exceeded", "messages"),
        (chat("Hi", b"not an image"), 400, "invalid_image", "messages[0].content[0].image_url.url"),
        (
            chat("Hi", picture(), picture()[:-200]),
            400,
            "invalid_image",
            "messages[0].content[1].image_url.url",
        ),
    ],
    ids=["model", "max_tokens", "prompt", "header", "truncated"],
)
async def test_a_bad_request_gets_an_error_that_names_the_field(
    tiny_server, session, body, status, code, param
):
    url, headers = f"{tiny_server.url}/v1/chat/completions", {"x-request-id": "mine"}
    async with session.post(url, json=body | {"stream": True}, headers=headers) as response:
        error = (await response.json())["error"]
    assert (response.status, error["code"], error["param"]) == (status, code, param)
    assert response.headers["x-request-id"] == "mine"
    await idle(tiny_server)


async def test_an_unknown_route_gets_openais_error_and_a_request_id(tiny_server, session):
    async with session.get(f"{tiny_server.url}/nowhere") as response:
        assert (await response.json())["error"].keys() == {"message", "type", "code", "param"}
    assert response.status == 404
    assert response.headers["x-request-id"]


def test_only_the_workers_load_torch(tiny_server):
    def has_torch(pid):
        with open(f"/proc/{pid}/maps") as maps:
            return "libtorch" in maps.read()

    loaded = {name for name, actor in tiny_server.actors().items() if has_torch(actor["pid"])}
    assert loaded == {"encoder-0", "prefill-0", "decode-0"}
    assert not has_torch(tiny_server.process.pid)
