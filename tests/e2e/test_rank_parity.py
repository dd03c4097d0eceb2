"""Tensor parallel changes no answer, in whatever sizes prefill and decode meet."""

import asyncio

import pytest

from bench.checkpoints import FAMILIES
from supervisor.drill.server import Server
from tests.e2e.harness import counter, idle, picture, until, user
from tests.e2e.test_families import QUESTION, STORY, serve, two_images


@pytest.mark.parametrize("family", FAMILIES)
async def test_prefill_at_2_and_decode_at_4_answer_as_transformers_does(family, tmp_path, session):
    images = two_images(0) if family == "qwen2.5-vl" else ()
    with serve(tmp_path, family, 2, 4) as served:
        await asyncio.gather(served.ask(session, STORY * 4), served.ask(session, QUESTION, images))
        await until(lambda: counter(served.server, "prefill-0.rank-1", "steps"))
        # Decode holds the start of this one, so only the rest crosses.
        assert await served.ask(session, STORY * 4 + "Why?") < 32
        await idle(served.server)


async def test_smolvlm_answers_at_3_as_it_does_at_1(session):
    messages = [user("What does the sign say?", picture("EXIT")), user(STORY + "Go on.")]

    async def answer(server, message):
        body = {"messages": [message], "max_tokens": 8, "temperature": 0, "logprobs": True}
        async with session.post(f"{server.url}/v1/chat/completions", json=body) as response:
            draws = (await response.json())["choices"][0]["logprobs"]["content"]
        return [draw["token"] for draw in draws], [draw["logprob"] for draw in draws]

    async def answers(size):
        sizes = (f"{stage}.tensor_parallel={size}" for stage in ("prefill", "decode"))
        with Server("model.dtype=float32", *sizes) as server:
            return await asyncio.gather(*(answer(server, message) for message in messages))

    for (tokens, logprobs), expected in zip(await answers(3), await answers(1), strict=True):
        assert (tokens, logprobs) == (expected[0], pytest.approx(expected[1], abs=1e-3))
