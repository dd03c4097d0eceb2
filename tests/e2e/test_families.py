"""Through HTTP, each family's float32 log-probabilities are transformers', by every route."""

import asyncio
import json
import os
import signal
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from actors.api.inputs.tokenizer.chat import ChatTokenizer
from bench.checkpoints.builders import FAMILIES, QWEN_TOKENS, VOCAB
from supervisor.drill.server import Server
from tests.actors.api.inputs.decoder.videos import video
from tests.e2e.conftest import STRIKABLE
from tests.e2e.harness import counter, healed, idle, restarts, until, user
from tests.e2e.media_parts import video_part
from tests.oracle import Oracle, noise, png

# (family, prefill's tensor parallel, decode's). Each entry costs a server.
TEXT_TREES = [("llama3", 1, 1), ("qwen2", 1, 1), ("qwen3", 1, 1)]
VISION_TREES = [("qwen2.5-vl", 1, 1)]

STORY = "The keeper of the lighthouse wrote down every ship that passed in 2024. "
QUESTION = "这两张图片有什么不同？请用中文回答。"  # noqa: RUF001 - Chinese punctuation
# A token's KV is 512 bytes in all. Decode's cache must be outgrown by four answers of LONG tokens.
DECODE_KV_MB, LONG = 0.5, 300


@dataclass
class Served:
    server: Server
    oracle: Oracle
    # The chat route names a token by its bytes, so those that have none are never drawn.
    ids: dict[bytes, int]

    def body(self, text, images=(), tokens=12, **fields):
        unspellable = set(range(VOCAB)) - set(self.ids.values())
        return {
            "messages": [user(text, *map(png, images))],
            "max_tokens": tokens,
            "logit_bias": dict.fromkeys(unspellable, -100),
            "temperature": 1,
            "seed": 1,
            "ignore_eos": True,
            "logprobs": True,
            **fields,
        }

    async def post(self, session, body):
        async with session.post(f"{self.server.url}/v1/chat/completions", json=body) as response:
            return response.status, await response.json()

    async def ask(self, session, text, images=(), oracle=None, **fields):
        """Checks an answer against transformers. Returns how many prompt tokens were computed."""
        status, answer = await self.post(session, self.body(text, images, **fields))
        assert status == 200, answer
        usage, draws = answer["usage"], answer["choices"][0]["logprobs"]["content"]
        assert len(draws) == fields.get("tokens", 12)
        assert usage["prompt_tokens"] == len(self.check(text, images, draws, oracle))
        return usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]

    def check(self, text, images, draws, oracle=None):
        oracle = oracle or self.oracle
        prompt, output = oracle.prompt(text, images), [self.ids[bytes(d["bytes"])] for d in draws]
        rows = oracle.logprobs(prompt + output, images)[len(prompt) - 1 :]
        expected = rows[range(len(output)), output].tolist()
        assert [draw["logprob"] for draw in draws] == pytest.approx(expected, abs=1e-3)
        return prompt


@contextmanager
def serve(folder, family, prefill, decode):
    FAMILIES[family](folder)
    vocabulary = ChatTokenizer(folder, None).vocabulary
    ids = {vocabulary.bytes_of(token): token for token in range(VOCAB) if vocabulary.is_text(token)}
    with Server(
        f"model.name={folder}",
        "model.dtype=float32",
        f"prefill.tensor_parallel={prefill}",
        f"decode.tensor_parallel={decode}",
        f"decode.kv_cache_mb={DECODE_KV_MB * max(decode // 2, 1)}",  # 2 KV heads, replicated
        "model.max_len=1024",
        # Chunks begin and end within images, and off the blocks' edges.
        "engine.max_batch_tokens=23",
        "router.on_failure=resume",
        *STRIKABLE,
    ) as server:
        yield Served(server, Oracle(folder), ids)


def mapped_files(pid):
    return Path(f"/proc/{pid}/maps").read_text()


def name_of(tree):
    return "{} prefill {} decode {}".format(*tree)


@pytest.fixture(scope="module", params=VISION_TREES, ids=name_of)
def seeing(request, tmp_path_factory):
    with serve(tmp_path_factory.mktemp("model"), *request.param) as served:
        yield served


def two_images(seed):
    """Of 6 by 9 and 7 by 3 tokens, with partial windows."""
    return [noise(250, 170, seed), noise(90, 200, seed)]


@pytest.mark.parametrize("tree", TEXT_TREES, ids=name_of)
async def test_a_text_model_answers_as_transformers_does(tree, tmp_path, session):
    with serve(tmp_path, *tree) as served:
        texts = [STORY * 4, QUESTION, "1"]
        cold = await asyncio.gather(*(served.ask(session, text) for text in texts))
        assert cold[0] > 2 * 23
        assert await served.ask(session, texts[0]) <= 16

        actors = served.server.actors()
        assert not any(name.startswith("encoder") for name in actors)
        for actor in actors.values():
            assert "/PIL/" not in mapped_files(actor["pid"])


async def test_text_and_two_images_are_answered_as_transformers_does(seeing, session):
    images = two_images(0)
    await asyncio.gather(
        seeing.ask(session, STORY * 4),
        seeing.ask(session, QUESTION, images),
        seeing.ask(session, QUESTION, [noise(1, 1), noise(3, 500), noise(639, 31)]),
    )


async def test_positions_survive_a_prefix_hit_within_an_image_and_after_it(seeing, session):
    first, second = two_images(1)
    assert await seeing.ask(session, STORY * 2, [first, second]) > 54 + 21
    # The hit ends after both images, whose embeddings are then not read at all.
    assert await seeing.ask(session, STORY * 2 + "Why?", [first, second]) < 32
    # This one ends within the first image, whose last block also holds the start of another.
    oracle, other = seeing.oracle, [first, noise(200, 90, 1)]
    prompt = oracle.prompt(QUESTION, other)
    hit = len(prompt) - await seeing.ask(session, QUESTION, other)
    assert prompt[hit - 1 : hit + 1] == [QWEN_TOKENS["image_pad"]] * 2


async def test_positions_survive_preemption(seeing, session):
    server = seeing.server
    await idle(server)
    (decode, *_) = (name for name in server.actors() if name.startswith("decode-0"))
    before = counter(server, decode, "preemptions")
    await asyncio.gather(
        *(seeing.ask(session, QUESTION, two_images(seed), tokens=LONG) for seed in range(2, 6))
    )
    await until(lambda: counter(server, decode, "preemptions") > before)


async def test_positions_survive_the_death_of_decode(seeing, session):
    server, images, draws = seeing.server, two_images(6), []
    before = restarts(server)
    victims = [name for name in before if name.startswith("decode-0")]
    pid = server.actors()[victims[-1]]["pid"]
    body = seeing.body(QUESTION, images, tokens=850, stream=True)
    async with session.post(f"{server.url}/v1/chat/completions", json=body) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                if not draws:
                    os.kill(pid, signal.SIGKILL)
                draws += json.loads(line[6:])["choices"][0]["logprobs"]["content"]
    await healed(server, before, *victims)
    assert len(draws) == 850
    seeing.check(QUESTION, images, draws)
    # The new decode did go on with it.
    await until(lambda: counter(server, victims[0], "steps") > 0)


async def test_a_request_may_set_its_own_pixel_bounds(seeing, session):
    images = [noise(250, 140, 7), noise(30, 40, 7)]
    await seeing.ask(session, QUESTION, images)  # whose embeddings must not be mistaken for these
    bounds = {"min_pixels": 8000, "max_pixels": 12000}
    oracle = Oracle(seeing.oracle.model.name_or_path, **bounds)
    await seeing.ask(session, QUESTION, images, oracle, mm_processor_kwargs=bounds)


async def test_a_schema_holds_though_there_are_more_logits_than_tokens(seeing, session):
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 3, "maxItems": 3}
    form = {"type": "json_schema", "json_schema": {"name": "flags", "schema": schema}}
    padding = dict.fromkeys(range(len(seeing.oracle.tokenizer), VOCAB), 100)
    body = seeing.body("1", tokens=200, response_format=form, logit_bias=padding, ignore_eos=False)
    status, answer = await seeing.post(session, body)
    assert status == 200, answer
    assert len(json.loads(answer["choices"][0]["message"]["content"])) == 3

    status, answer = await seeing.post(session, seeing.body("1", logit_bias=padding))
    assert (status, answer["choices"][0]["message"]["content"]) == (200, "")


async def test_a_video_before_an_image_is_answered_as_transformers_does(seeing, session):
    frames, image = [noise(90, 61, seed) for seed in range(17)], noise(60, 90)
    lossless = {"codec": "libx264rgb", "pix_fmt": "rgb24", "qp": "0"}

    async def check(rate, indices, **fields):
        """Returns how many prompt tokens were cached."""
        body = seeing.body(QUESTION, [image], return_token_ids=True, **fields)
        data = video(list(map(np.asarray, frames)), rate, **lossless)
        body["messages"][0]["content"].insert(0, video_part(data))
        status, answer = await seeing.post(session, body)
        assert status == 200, answer
        prompt = seeing.oracle.prompt(QUESTION, [frames[0], image])
        at = prompt.index(QWEN_TOKENS["image_pad"])
        prompt[at : at + 6] = [QWEN_TOKENS["video_pad"]] * (6 * len(indices) // 2)
        assert answer["prompt_token_ids"] == prompt
        draws = answer["choices"][0]["logprobs"]["content"]
        output = [seeing.ids[bytes(draw["bytes"])] for draw in draws]
        seen, fps = [frames[index] for index in indices], len(indices) / len(frames) * rate
        rows = seeing.oracle.video_logprobs(prompt + output, [image], seen, fps)[len(prompt) - 1 :]
        expected = rows[range(len(output)), output].tolist()
        assert [draw["logprob"] for draw in draws] == pytest.approx(expected, abs=1e-3)
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    eight = [0, 2, 4, 6, 8, 10, 12, 14]
    await check(4, eight)
    assert await check(4, eight) >= 48
    # The same pictures at other times, which outrun their indexes, must not hit that prefix.
    await check(1, eight, media_io_kwargs={"video": {"num_frames": 8}})
    await check(4, [0, 4, 8, 12], mm_processor_kwargs={"fps": 1})


async def test_what_the_model_cannot_see_is_a_400_that_says_why(seeing, session):
    refused = {
        "too thin at 1x5000": seeing.body("?", [noise(1, 5000)], stream=True),
        "maximum context length is 1024": seeing.body("?", [noise(1000, 1000)]),
        "is not an MP4, MOV, WebM or MKV video": {
            "messages": [{"role": "user", "content": [video_part(b"\0")]}]
        },
        "max_pixels must be": seeing.body("?", mm_processor_kwargs={"max_pixels": 10**9}),
    }
    for why, body in refused.items():
        status, answer = await seeing.post(session, body)
        assert status == 400, answer
        assert why in answer["error"]["message"]
