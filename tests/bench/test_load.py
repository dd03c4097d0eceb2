import asyncio
import base64
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as MockServer
from huggingface_hub import hf_hub_download
from PIL import Image
from tokenizers import Tokenizer

from actors.encoder.images import FORMATS, decode_image
from bench.load import Outcome, Report, main, open_session, run_load, stream_chat
from supervisor.drill.prompts import WORDS, Prompts


def event(**fields):
    return f"data: {json.dumps(fields, ensure_ascii=False)}\n\n".encode()


def usage(prompt_tokens):
    return event(choices=[], usage={"prompt_tokens": prompt_tokens, "completion_tokens": 3})


ROLE = event(choices=[{"delta": {"role": "assistant", "content": ""}}])
TOKEN = event(choices=[{"delta": {"content": "é"}}])
FINISH = event(choices=[{"delta": {}, "finish_reason": "length"}])
DONE = b"data: [DONE]\n\n"
CUT, HANG = object(), object()


def mock(chat):
    async def models(_):
        return web.json_response({"data": [{"id": "mock"}]})

    app = web.Application()
    app.add_routes([web.post("/v1/chat/completions", chat), web.get("/v1/models", models)])
    return MockServer(app, host="127.0.0.1")


def streaming(*pieces):
    async def chat(request):
        response = web.StreamResponse()
        await response.prepare(request)
        for piece in pieces:
            if piece is CUT:
                request.transport.close()
            elif piece is HANG:
                await asyncio.Event().wait()
            else:
                await response.write(piece)
                await asyncio.sleep(0)
        return response

    return chat


async def outcome_of(chat, path="", timeout_s=30):
    async with mock(chat) as server, open_session() as session:
        return await stream_chat(session, str(server.make_url(path)), {}, timeout_s)


@pytest.mark.parametrize("path", ["", "/v1/", "/v1/chat/completions"])
@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
async def test_a_whole_stream_succeeds_and_only_content_is_timed(path, newline):
    stream = b": wait\n\n" + ROLE + TOKEN + TOKEN + FINISH + usage(7) + DONE
    single_bytes = [bytes([byte]) for byte in stream.replace(b"\n", newline)]
    outcome = await outcome_of(streaming(*single_bytes), path)
    assert (outcome.error, outcome.text, outcome.finish_reason) == (None, "éé", "length")
    assert (outcome.prompt_tokens, outcome.output_tokens) == (7, 3)
    first, second = outcome.chunk_times_s
    assert 0 < outcome.first_token_s == first <= second <= outcome.end_s


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        ([event(error={"code": "actor_crashed", "message": "m"}), DONE], "actor_crashed"),
        ([event(error={"code": 500}), DONE], "stream_error"),
        ([FINISH, event(error={"code": 500}), DONE], "bad_stream"),
        ([event(error={"code": 500}), TOKEN, DONE], "bad_stream"),
        ([FINISH, DONE, TOKEN], "bad_stream"),
        ([event(error="words"), DONE], "stream_error"),
        ([DONE], "incomplete_stream"),
        ([FINISH], "incomplete_stream"),
        ([b"data: {\n\n"], "bad_stream"),
        ([CUT], "connection_error"),
    ],
)
async def test_a_stream_that_ends_badly_is_a_failure_under_status_200(ending, error):
    outcome = await outcome_of(streaming(TOKEN, *ending))
    assert (outcome.status, outcome.error) == (200, error)


async def test_a_stream_that_goes_quiet_times_out():
    assert (await outcome_of(streaming(TOKEN, HANG), timeout_s=0.05)).error == "timeout"


@pytest.mark.parametrize(
    ("text", "error"), [('{"error": {"code": "overloaded"}}', "overloaded"), ("<html>", "http_429")]
)
async def test_an_http_error_is_a_failure_with_the_servers_code(text, error):
    async def chat(_):
        return web.Response(status=429, text=text)

    assert (await outcome_of(chat)).error == error


async def test_exactly_the_asked_number_of_requests_is_in_flight():
    concurrency = 110  # above aiohttp's default limit
    together = asyncio.Barrier(concurrency)
    in_flight = peak = 0

    async def chat(_):
        nonlocal in_flight, peak
        in_flight += 1
        peak = max(peak, in_flight)
        await together.wait()
        await asyncio.sleep(0.05)  # A request too many would arrive now.
        in_flight -= 1
        return web.Response(body=FINISH + DONE)

    async with mock(chat) as server, open_session() as session:
        url = str(server.make_url(""))
        report = await run_load(session, url, [{}] * 2 * concurrency, concurrency, timeout_s=20)
    assert (len(report.succeeded), peak) == (2 * concurrency, concurrency)


def test_the_tokens_of_a_failed_request_do_not_count():
    report = Report([Outcome(output_tokens=10), Outcome(output_tokens=9, error="timeout")], 2.0)
    assert report.tokens_per_s == 5


@pytest.mark.parametrize(("fail_at", "status"), [(None, 0), (3, 1)])
async def test_the_command_sends_distinct_prompts_of_the_asked_length(capsys, fail_at, status):
    prompts = []

    async def chat(request):
        body = await request.json()
        assert body["model"] == "mock"
        prompts.append([word for m in body["messages"] for word in m["content"].split()])
        if len(prompts) == fail_at:
            return web.Response(body=TOKEN + event(error={"code": "actor_hung"}) + DONE)
        return web.Response(body=TOKEN + TOKEN + FINISH + usage(len(prompts[-1]) + 9) + DONE)

    async with mock(chat) as server:
        flags = f"--url {server.make_url('')} --requests 20 --concurrency 4 --input-tokens 50"
        assert await asyncio.to_thread(main, flags.split()) == status
    printed = capsys.readouterr().out
    assert f"{20 - status} of 20 requests succeeded" in printed
    assert "50 tokens in and 3 out" in printed
    assert ("1 failed with actor_hung" in printed) == bool(status)
    assert len({words[0] for words in prompts[1:]}) == 20


def test_every_word_is_one_token_of_the_benchmarks_model():
    file = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    encode = Tokenizer.from_file(file).encode
    assert [word for word in WORDS if len(encode(f"{word} {word}").ids) != 2] == []


@pytest.mark.parametrize("kind", FORMATS)
def test_an_image_is_new_bytes_each_time_and_the_same_picture(tmp_path, kind):
    file = tmp_path / f"image.{kind}"
    Image.new("RGB", (8, 8), "red").save(file, kind)
    prompts = Prompts([file])
    urls = [prompts.messages(4)[1]["content"][0]["image_url"]["url"] for _ in range(2)]
    first, second = (base64.b64decode(url.partition(",")[2]) for url in urls)
    assert first != second
    assert decode_image(first).tobytes() == decode_image(file.read_bytes()).tobytes()
