"""Videos whose embeddings are larger than the store, and so reach an engine in batches."""

import asyncio
import os
import signal
from contextlib import ExitStack

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from bench.checkpoints.qwen3_5 import qwen3_5
from bench.checkpoints.qwen3_vl import qwen3_vl
from bench.hosts.stores import Store
from tests.actors.api.inputs.decoder.files import pdf, text_page
from tests.actors.api.inputs.decoder.videos import video
from tests.e2e.harness import (
    counter,
    healed,
    idle,
    restarts,
    send,
    settled_counter,
    until,
    waiting_for,
)
from tests.e2e.media_parts import pdf_part, video_part
from tests.e2e.parity import QUESTION, lossless, serve
from tests.oracle import noise

# A pair of frames has 6 rows of 2 KiB. Half of the store is for embeddings, and holds 8 pairs.
PAIRS, STORE = 20, "transfer.capacity_mb=0.2"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return qwen3_vl(tmp_path_factory.mktemp("model"), max_position_embeddings=32768)


@pytest.fixture(scope="module", params=["shm", pytest.param("valkey", marks=pytest.mark.heavy)])
def served(request, folder):
    with ExitStack() as stack:
        keys = [STORE, "api.allowed_media_hosts=127.0.0.1", "decode.kv_cache_mb=4"]
        keys.append("prefill.heartbeat_timeout_s=600")  # a test holds it stopped
        if request.param != "shm":
            if obstacle := Store.obstacle(request.param):
                pytest.skip(obstacle)
            keys += stack.enter_context(Store(request.param)).keys
        yield stack.enter_context(serve(folder, 1, 1, *keys))


def frames(seed):
    return [noise(96, 64, 100 * seed + index) for index in range(2 * PAIRS)]


async def test_more_videos_than_the_store_and_decode_can_hold_all_get_transformers_answer(
    served, session
):
    seeds = (0, 1, 1, 2, 3, 4, 0, 5)
    await asyncio.gather(
        *(served.ask(session, f"{n}?", frames=frames(seed)) for n, seed in enumerate(seeds)),
        *(served.ask(session, QUESTION, frames=frames(seed)[:4]) for seed in range(4)),
    )
    await idle(served.server)


async def test_choices_and_later_questions_take_a_video_from_the_prefix_cache(served, session):
    async def work():
        encoded = await asyncio.to_thread(settled_counter, server, "encoder-0", "images_encoded")
        return encoded, counter(server, "prefill-0", "step_tokens")

    server, seen = served.server, frames(6)
    before = await work()
    status, answer = await served.post(session, served.body(QUESTION, frames=seen, n=3))
    assert status == 200, answer
    assert await served.ask(session, "Why?", frames=seen) < 40
    await until(lambda: counter(server, "encoder-0", "images_encoded") >= before[0] + PAIRS)
    encoded, computed = (now - then for now, then in zip(await work(), before, strict=True))
    # The first batch is encoded before any engine is asked.
    assert PAIRS <= encoded <= PAIRS + 4
    assert computed < answer["usage"]["prompt_tokens"] + 3 * 40


@pytest.mark.heavy
@pytest.mark.parametrize("prefills", [1, 0])
async def test_a_recurrent_state_waits_for_each_batch(prefills, tmp_path, session):
    """Qwen3.5's rows are a quarter as wide, so this store holds 25 of a video's 40 pairs."""
    keys = ("transfer.capacity_mb=0.15", f"prefill.replicas={prefills}", "model.max_len=2048")
    keys += ("decode.kv_cache_mb=16",)
    first, second, third = (frames(0) + frames(1), frames(2) + frames(3), frames(0) + frames(4))
    with serve(qwen3_5(tmp_path, max_position_embeddings=32768), 1, 1, *keys) as served:
        videos = enumerate((first, first, second))
        await asyncio.gather(*(served.ask(session, f"{n}?", frames=each) for n, each in videos))
        assert await served.ask(session, "Why?", frames=first) < 48
        # Its first half has KV in the cache, but no snapshot, so it needs its embeddings again.
        await served.ask(session, "Why?", frames=third)
        await idle(served.server)


async def test_a_video_may_come_from_a_url(served, session):
    async def ask(url):
        body = served.body(QUESTION, frames=seen)
        body["messages"][0]["content"][0] = {"type": "video_url", "video_url": {"url": str(url)}}
        return await served.post(session, body)

    async def host_it(request):
        return web.Response(body=lossless(seen))

    seen = frames(7)
    async with RawTestServer(host_it) as host:
        status, answer = await ask(host.make_url("/clip.mp4"))
    assert status == 200, answer
    served.check(QUESTION, (), answer["choices"][0]["logprobs"]["content"], frames=seen)


async def test_a_pdf_may_be_larger_than_the_store_but_one_page_may_not(served, session):
    body = served.body(QUESTION, tokens=1)
    body["messages"][0]["content"] = [pdf_part(pdf(*map(text_page, "abcdefgh")))]
    status, answer = await served.post(
        session, body | {"mm_processor_kwargs": {"max_pixels": 16 * 32**2}}
    )
    assert status == 200, answer
    assert answer["usage"]["prompt_tokens_details"]["image_tokens"] > 8 * 6

    status, answer = await served.post(session, served.body(QUESTION, [noise(320, 320)]))
    assert (status, answer["error"]["code"]) == (503, "transfer_failed")
    assert "transfer.capacity_mb" in answer["error"]["message"]


@pytest.mark.heavy
@pytest.mark.parametrize("victim", ["encoder-0", "prefill-0", "transfer-0"])
async def test_a_video_resumes_if_an_actor_dies_after_its_first_batch(served, session, victim):
    server, before = served.server, restarts(served.server)
    pids = {name: actor["pid"] for name, actor in server.actors().items()}
    os.kill(pids["prefill-0"], signal.SIGSTOP)  # so that the first batch is made, and no other
    asked = asyncio.create_task(served.ask(session, QUESTION, frames=frames(ord(victim[0]))))
    await waiting_for(server, "its prefill")
    os.kill(pids[victim], signal.SIGKILL)
    if victim != "prefill-0":
        os.kill(pids["prefill-0"], signal.SIGCONT)
    await asked
    await healed(server, before, victim)
    await idle(server)


@pytest.mark.heavy
async def test_a_stream_has_a_token_in_every_step_while_ten_minutes_are_read(folder, session):
    sizes = ("model.max_len=32768", "decode.kv_cache_mb=96", "engine.max_batch_tokens=256")
    one_row_each = "speculation.method=none"
    with serve(folder, 1, 1, STORE, "prefill.replicas=0", one_row_each, *sizes) as served:
        server, data = served.server, video(1200, 2)

        def beside_the_stream():
            """The rows of decode's steps, if the stream has one in each, that are not its own."""
            counters = server.actors()["decode-0"]["counters"]
            return counters["step_tokens"] - counters["steps"]

        stream = send(session, server, served.body("1", tokens=32000, logprobs=False))
        await until(lambda: counter(server, "decode-0", "steps"))
        before = beside_the_stream()
        body = served.body(QUESTION, tokens=1, media_io_kwargs={"video": {"num_frames": 128}})
        body["messages"][0]["content"] = [video_part(data)]
        status, answer = await served.post(session, body)
        assert status == 200, answer
        assert answer["usage"]["prompt_tokens_details"]["image_tokens"] == 64 * 6
        cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
        await until(
            lambda: beside_the_stream() - before >= answer["usage"]["prompt_tokens"] - cached
        )
        await asyncio.to_thread(settled_counter, server, "decode-0", "steps")
        assert beside_the_stream() - before == answer["usage"]["prompt_tokens"] - cached
        assert not stream.done() and not any(restarts(server).values())
        stream.cancel()
