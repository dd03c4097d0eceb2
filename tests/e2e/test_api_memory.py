"""The API stays within api.max_memory_mb, and answers a small request beside any flood."""

import asyncio
import json
import re
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from supervisor.drill.sustained import flood
from tests.e2e.api_harness import call
from tests.e2e.harness import chat, counter, idle, restarts, succeeds, until, waiting_for

BUDGET_MB = 320  # about the least that takes a body of 63 MiB
COMPLETIONS = "/v1/completions"


@pytest.fixture(scope="module")
def server(tiny):
    settings = f"api.max_memory_mb={BUDGET_MB}", "api.allowed_media_hosts=127.0.0.1"
    patience = "supervisor.heartbeat_timeout_s=2", "supervisor.stall_timeout_s=3"
    with tiny(*settings, *patience, "prefill.replicas=0", "model.max_len=2048") as server:
        yield server


@pytest.fixture
async def within_budget(server, session):
    """Runs a load beside small requests, and returns its ends and the API's growth in MB."""
    folder = Path(f"/proc/{server.actors()['api-0']['pid']}")

    def megabytes(field):
        return int(re.search(rf"{field}:\s*(\d+)", (folder / "status").read_text())[1]) / 1024

    async def run(load):
        await succeeds(session, server)
        (folder / "clear_refs").write_text("5")  # resets the high-water mark
        before, at_rest = restarts(server), megabytes("VmRSS")
        task = asyncio.create_task(load)
        while not task.done():
            await succeeds(session, server)
            await asyncio.wait([task], timeout=0.3)
        growth_mb = megabytes("VmHWM") - at_rest
        assert growth_mb < BUDGET_MB
        await idle(server)
        await until(lambda: counter(server, "api-0", "memory_bytes") == 0)
        await until(lambda: megabytes("VmRSS") < at_rest + BUDGET_MB / 4)
        assert restarts(server) == before
        return task.result(), growth_mb

    return run


async def test_a_wide_answer_is_built_as_it_is_read(server, within_budget):
    ends, growth_mb = await within_budget(flood.wide_answers(server, 1, prompt_tokens=500))
    assert ends == {200: 1}
    assert growth_mb < 30  # the answer alone has about 40 MB


async def test_unfinished_uploads_are_held_back_and_then_refused(server, within_budget):
    ends, _ = await within_budget(flood.unfinished_uploads(server, 40, flood.BODY_BYTES, 4))
    assert ends.keys() <= {429, "held"} and ends[429] >= 36


async def test_compressed_bodies_count_at_their_full_size(server, within_budget):
    ends, _ = await within_budget(flood.compressed_bodies(server, 40))
    assert ends.keys() <= {400, 429} and ends[429]


@pytest.mark.parametrize(
    ("megabytes", "end", "status"), [(60, "", 400), (24, "🦩", 400), (60, "🦩", 413)]
)
async def test_the_copies_of_a_text_count(server, within_budget, megabytes, end, status):
    body = json.dumps(chat("a" * megabytes * 2**20 + end)).encode()
    ends, _ = await within_budget(flood.post_all(server, "/v1/chat/completions", [body]))
    assert ends == {status: 1}


@pytest.mark.parametrize("length", [59 * 2**20, None])  # four fit in three quarters
async def test_downloads_count(server, within_budget, length):
    async def large(request):
        response = web.StreamResponse()
        response.content_length = length
        await response.prepare(request)
        for _ in range(59):
            await response.write(bytes(2**20))
        return response

    app = web.Application()
    app.router.add_get("/", large)
    async with TestServer(app) as host:
        part = {"type": "image_url", "image_url": {"url": str(host.make_url("/"))}}
        body = json.dumps({"messages": [{"role": "user", "content": [part]}]}).encode()
        ends, _ = await within_budget(flood.post_all(server, "/v1/chat/completions", [body] * 12))
    assert ends.keys() <= {400, 429}
    assert ends[400] >= (4 if length else 3)  # which fit, and are found to be no images


def test_an_answer_in_batches_is_the_same_json_whole_and_streamed(server):
    body = {"prompt": list(range(100, 700)), "echo": True, "logprobs": 20, "temperature": 0}
    body |= {"max_tokens": 0}
    one, whole = (call(server, COMPLETIONS, body | {"n": n}) for n in (1, 5))
    assert "Content-Length" in one.headers and "Content-Length" not in whole.headers
    assert (whole.json.keys(), whole.json["usage"]) == (one.json.keys(), one.json["usage"])
    expected = [one.json["choices"][0] | {"index": index} for index in range(5)]
    assert whole.json["choices"] == expected
    events = call(server, COMPLETIONS, body | {"n": 5, "stream": True}).events
    assert [event["choices"][0] for event in events] == expected


async def test_uploads_take_no_place_in_the_queue(server, session):
    uploads = asyncio.create_task(flood.unfinished_uploads(server, 1024, 1, hold_s=60))
    try:
        await waiting_for(server, "the client to send its body", 1024)
        await succeeds(session, server, chat(n=2))
        page = call(server, "/metrics").data.decode()
        assert re.findall(r"vllm:num_requests_(?:waiting|running){.*} (.*)", page) == ["0.0"] * 2
    finally:
        uploads.cancel()
        await asyncio.wait([uploads])
    await idle(server)
