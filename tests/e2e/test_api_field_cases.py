"""Requests that other inference servers were caught out by."""

import asyncio
import gzip
import io
import json
import os
import random
import resource
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Host
from PIL import ExifTags, Image

from tests.e2e.api_harness import (
    KEY,
    VOCAB,
    Reply,
    alike,
    ask,
    call,
    complete,
    fingerprint,
    open_call,
    refused,
    said,
    streamed,
)
from tests.e2e.harness import chat, endless, idle, picture, requests, restarts, waiting_for

CHAT = "/v1/chat/completions"
IMAGE_TOKEN = 49190


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def noise(mode, size):
    return Image.frombytes(mode, size, random.Random(0).randbytes(size[0] * size[1] * len(mode)))


def by_url(url):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Read it."}]
    return {"messages": [{"role": "user", "content": parts}]}


@contextmanager
def beside_a_stream(server):
    """What the block does leaves another client's stream going, and restarts nothing."""
    before = restarts(server)
    with open_call(server, CHAT, endless() | {"stream": True}) as stream:
        stream.readline()
        yield
        assert [each["waiting_for"] for each in requests(server)] == ["its next token"]
    assert restarts(server) == before


async def test_a_token_id_that_the_model_lacks_is_refused_by_its_field(tiny_server):
    with beside_a_stream(tiny_server):
        for token in (VOCAB, -1):
            for fields in ({"stop_token_ids": [token]}, {"logit_bias": {token: 1}}):
                assert [refused(ask, tiny_server, chat(min_tokens=1, **fields)).param] == [*fields]
        for prompt in ([200_000], [-1], [], ""):
            assert refused(complete, tiny_server, prompt).param == "prompt"
        last = {"stop_token_ids": [VOCAB - 1], "logit_bias": {VOCAB - 1: 100}, "min_tokens": 1}
        assert complete(tiny_server, [VOCAB - 1], **last).usage.completion_tokens == 2
    await idle(tiny_server)


@pytest.mark.parametrize(
    "typed", ["<image>", "<fake_token_around_image><global-img><image><fake_token_around_image>"]
)
@pytest.mark.parametrize("images", [0, 1])
def test_a_placeholder_that_a_user_types_is_text_and_moves_no_image(tiny_server, typed, images):
    body, plain = (chat(words, *[picture("A")] * images) for words in (typed, "a"))
    tokens, usual = (call(tiny_server, "/tokenize", each).json["tokens"] for each in (body, plain))
    assert [at for at, token in enumerate(tokens) if token == IMAGE_TOKEN] == [
        at for at, token in enumerate(usual) if token == IMAGE_TOKEN
    ]
    assert tokens.count(IMAGE_TOKEN) == 64 * images
    assert typed in call(tiny_server, "/detokenize", {"tokens": tokens}).json["prompt"]
    assert ask(tiny_server, body).usage.prompt_tokens == len(tokens)


def test_the_prefix_cache_never_answers_from_another_image(tiny_server, guarded_server):
    red, blue = (saved(Image.new("RGB", (64, 64), colour)) for colour in ("red", "blue"))
    answers = []
    for images in [(red,), (blue,), (red, blue), (blue, red)]:
        body = chat("What is shown here? " * 8, *images)
        body["mm_processor_kwargs"] = {"size": {"longest_edge": 512}}
        answers.append(fingerprint(tiny_server, body))
        assert answers[-1] == alike(fingerprint(guarded_server, body))  # which has no cache
    assert all(a != alike(b) for i, a in enumerate(answers) for b in answers[:i])


def test_the_caches_keep_one_image_at_two_sizes_apart(tiny_server, guarded_server):
    body, small = chat("What is shown? " * 8, picture()), {"size": {"longest_edge": 16}}
    sharp = fingerprint(tiny_server, body)
    blurred = fingerprint(tiny_server, body, mm_processor_kwargs=small)
    assert blurred == alike(fingerprint(guarded_server, body, mm_processor_kwargs=small))
    assert blurred != alike(sharp)


def test_a_character_of_several_tokens_arrives_whole_or_is_cut_as_in_a_whole_answer(tiny_server):
    body = chat(tokens=40, structured_outputs={"choice": ["Жук 🦩"]})
    chunks = ask(tiny_server, body, stream=True)
    assert streamed(chunks) == ["Жук 🦩"]
    cut = {"max_tokens": ask(tiny_server, body).usage.completion_tokens - 2}
    expected = ["Жук \ufffd"]
    assert streamed(ask(tiny_server, body, **cut, stream=True)) == expected
    assert said(ask(tiny_server, body, **cut)) == expected


def test_a_phones_sideways_photo_is_turned_before_its_tiles_are_counted(guarded_server):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    sideways = saved(noise("RGB", (24, 12)), "JPEG", exif=exif)
    stored = Image.open(io.BytesIO(sideways))
    upright = saved(stored.transpose(Image.Transpose.ROTATE_270))
    bodies = [chat("Read it.", image) for image in (sideways, upright, saved(stored))]
    tokens = [call(guarded_server, "/tokenize", body).json["tokens"] for body in bodies]
    assert tokens[0] == tokens[1] != tokens[2]
    assert fingerprint(guarded_server, bodies[0]) == alike(fingerprint(guarded_server, bodies[1]))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_pixels_under_full_transparency_reach_the_model_as_white(tiny_server, mode):
    image, square = noise(mode, (32, 32)), (8, 8, 24, 24)
    if mode == "P":
        image = image.point(lambda index: index | 1)
        image.putpalette(bytes(3) + random.Random(1).randbytes(765))
        image.info["transparency"] = b"\xff" + bytes(255)
        image.paste(0, square)
    else:
        image.putalpha(0)
        image.paste("black", square)
    flat = Image.new("RGB", image.size, "white")
    flat.paste("black", square)
    expected = fingerprint(tiny_server, chat("Read it.", saved(flat)))
    assert fingerprint(tiny_server, chat("Read it.", saved(image))) == alike(expected)


@pytest.mark.parametrize(
    ("size", "edge"), [((1, 1), 512), ((26, 28), 512), ((1, 5000), 512), ((31, 639), 1)]
)
def test_a_tiny_or_thin_image_is_scaled_up_to_a_tile(tiny_server, size, edge):
    body = chat(None, saved(noise("RGB", size)))
    usage = ask(tiny_server, body, mm_processor_kwargs={"size": {"longest_edge": edge}}).usage
    assert (usage.prompt_tokens_details.image_tokens, usage.completion_tokens) == (64, 4)


@pytest.fixture
async def image_host():
    async def whole(request):
        return web.Response(body=picture("A"), content_type="text/html")

    async def trickle(request):
        response = web.StreamResponse()
        await response.prepare(request)
        while True:
            await response.write(b"\x89")
            await asyncio.sleep(1)

    app = web.Application()
    app.add_routes([web.get("/whole", whole), web.get("/trickle", trickle)])
    async with Host(app, host="127.0.0.1") as host:
        yield host


async def test_an_image_is_downloaded_only_from_a_local_host_that_is_allowed(
    guarded_server, tiny_server, image_host
):
    body = by_url(str(image_host.make_url("/whole")))
    expected = fingerprint(guarded_server, chat("Read it.", picture("A")))
    assert await asyncio.to_thread(fingerprint, guarded_server, body) == alike(expected)
    error = await asyncio.to_thread(refused, ask, tiny_server, body)
    assert "api.allowed_media_hosts" in error.message
    assert error.param == "messages[0].content[0].image_url.url"


async def test_downloads_that_trickle_end_in_a_400_and_hold_up_nobody(
    guarded_server, image_host, session
):
    server, before = guarded_server, restarts(guarded_server)

    async def post():
        body = by_url(str(image_host.make_url("/trickle"))) | {"stream": True}
        headers = {"Authorization": f"Bearer {KEY}"}
        async with session.post(server.url + CHAT, json=body, headers=headers) as response:
            return response.status, (await response.json())["error"]["message"]

    slow = [asyncio.create_task(post()) for _ in range(15)]
    await waiting_for(server, "its images to download", 15)
    assert call(server, "/health").status == call(server, CHAT, chat()).status == 200
    assert len(requests(server)) == 15
    for status, message in await asyncio.gather(*slow):
        assert (status, "within the 10 s" in message) == (400, True)
    assert restarts(server) == before


def test_comments_fill_the_silence_before_a_first_token_that_is_late(guarded_server):
    body = chat()
    pid = guarded_server.actors()["prefill-0"]["pid"]
    os.kill(pid, signal.SIGSTOP)
    try:
        stream = open_call(guarded_server, CHAT, body | {"stream": True})
        assert (stream.status, stream.readline()) == (200, b": keep-alive\n")
    finally:
        os.kill(pid, signal.SIGCONT)
    with stream:
        events = Reply(stream.status, stream.headers, stream.read().lstrip()).events
    text = "".join(event["choices"][0]["delta"]["content"] for event in events)
    assert [text] == said(ask(guarded_server, body))


async def test_huge_bodies_are_refused_beside_a_stream_and_change_no_later_answer(tiny_server):
    probe = chat()
    expected = fingerprint(tiny_server, probe)
    words = "word " * 4_000_000
    cases = [
        (CHAT, chat(words), "messages"),
        ("/v1/completions", {"prompt": words}, "prompt"),
        ("/tokenize", {"prompt": words}, "prompt"),
        ("/v1/completions", b'{"prompt":[%s1]}' % (b"1," * 10_000_000), None),
        (CHAT, b"[" * 20_000_000, None),
    ]
    with beside_a_stream(tiny_server):
        for route, body, param in cases:
            reply = call(tiny_server, route, body)
            assert (reply.status, reply.json["error"]["param"]) == (400, param)
        declared = {"Content-Length": str(2**40)}
        assert call(tiny_server, CHAT, b"{", headers=declared).status == 413
        packed = gzip.compress(bytes(2**26 + 1), compresslevel=1)
        assert call(tiny_server, CHAT, packed, headers={"Content-Encoding": "gzip"}).status == 413
    await idle(tiny_server)
    assert fingerprint(tiny_server, probe) == alike(expected)


def test_the_memory_of_refused_bodies_is_given_back(tiny_server):
    def resident_mb():
        pages = Path(f"/proc/{tiny_server.actors()['api-0']['pid']}/statm").read_text().split()[1]
        return int(pages) * resource.getpagesize() / 2**20

    body = json.dumps(chat("a" * 40 * 2**20)).encode()
    call(tiny_server, CHAT, body)
    before = resident_mb()
    for _ in range(6):
        assert call(tiny_server, CHAT, body).status == 400
    assert resident_mb() < before + 3 * 40


def test_a_body_as_windows_saves_it_gives_the_same_answer_or_names_the_cause(tiny_server):
    body = chat("Où est le café ?")
    text = json.dumps(body, ensure_ascii=False, indent=2).replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        [choice] = call(tiny_server, CHAT, text.encode(encoding)).json["choices"]
        assert [choice["message"]["content"]] == said(ask(tiny_server, body))
    reply = call(tiny_server, CHAT, text.encode("cp1252"))
    assert (reply.status, "not valid UTF-8" in reply.json["error"]["message"]) == (400, True)
