"""Serves a small random checkpoint, and compares its log-probabilities with transformers'."""

import asyncio
import json
import os
import signal
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pytest

from actors.api.inputs.tokenizer.chat import ChatTokenizer
from bench.checkpoints.builders import VOCAB
from npu.config.spec import read_spec
from supervisor.drill.server import Server
from tests.actors.api.inputs.decoder.videos import video
from tests.e2e.conftest import STRIKABLE
from tests.e2e.harness import counter, healed, idle, inject, restarts, until, user
from tests.e2e.media_parts import video_part
from tests.oracle import Oracle, noise, png

STORY = "The keeper of the lighthouse wrote down every ship that passed in 2024. "
QUESTION = "这两张图片有什么不同？请用中文回答。"  # noqa: RUF001 - Chinese punctuation
# Decode's cache holds one context, which four answers of LONG tokens outgrow.
CONTEXT, LONG, CHUNK = 1024, 300, 23
FPS = 2
LOSSLESS = {"codec": "libx264rgb", "pix_fmt": "rgb24", "qp": "0"}


@dataclass
class Served:
    server: Server
    oracle: Oracle
    # The chat route names a token by its bytes, so those that have none are never drawn.
    ids: dict[bytes, int]
    tolerance: float = 1e-3

    @property
    def sees(self):
        return hasattr(self.oracle.model.config, "vision_config")

    def images(self, seed):
        """Two images, or none for a text model."""
        return two_images(seed) if self.sees else []

    def frames(self, seed):
        """Eight frames in four seconds, all of which every family takes. A text model has none."""
        return [noise(96, 64, 8 * seed + index) for index in range(8 * self.sees)]

    def body(self, text, images=(), tokens=12, frames=(), **fields):
        message = user(text, *map(png, images))
        if frames:
            others = message["content"] if images else [{"type": "text", "text": text}]
            message["content"] = [video_part(lossless(frames)), *others]
        unspellable = set(range(VOCAB)) - set(self.ids.values())
        return {
            "messages": [message],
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

    async def ask(self, session, text, images=(), oracle=None, frames=(), **fields):
        """Checks an answer against transformers. Returns how many prompt tokens were computed."""
        body = self.body(text, images, frames=frames, return_token_ids=True, **fields)
        status, answer = await self.post(session, body)
        assert status == 200, answer
        usage, draws = answer["usage"], answer["choices"][0]["logprobs"]["content"]
        assert len(draws) == fields.get("tokens", 12)
        prompt = self.check(text, images, draws, oracle, frames)
        assert (answer["prompt_token_ids"], usage["prompt_tokens"]) == (prompt, len(prompt))
        return usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]

    def prompt(self, text, images, frames, oracle=None):
        oracle = oracle or self.oracle
        return (
            oracle.video_prompt(text, images, frames, FPS)
            if frames
            else oracle.prompt(text, images)
        )

    def check(self, text, images, draws, oracle=None, frames=()):
        oracle, output = oracle or self.oracle, [self.ids[bytes(d["bytes"])] for d in draws]
        prompt = self.prompt(text, images, frames, oracle)
        if frames:
            rows = oracle.video_logprobs(prompt + output, images, frames, FPS)[len(prompt) - 1 :]
        else:
            rows = oracle.logprobs(prompt + output, images)[len(prompt) - 1 :]
        self.compare([draw["logprob"] for draw in draws], rows[range(len(output)), output].tolist())
        return prompt

    def compare(self, logprobs, expected):
        assert logprobs == pytest.approx(expected, abs=self.tolerance)


@contextmanager
def serve(folder, prefill=1, decode=1, *overrides, oracle=None, tolerance=1e-3):
    """`prefill` and `decode` are those stages' numbers of ranks."""
    vocabulary, spec = ChatTokenizer(folder, None).vocabulary, read_spec(folder, "float32")
    ids = {vocabulary.bytes_of(token): token for token in range(VOCAB) if vocabulary.is_text(token)}
    replicas = max(decode // spec.text.kv_heads, 1)  # of each KV head
    with Server(
        f"model.name={folder}",
        "model.dtype=float32",
        f"prefill.tensor_parallel={prefill}",
        f"decode.tensor_parallel={decode}",
        f"decode.kv_cache_mb={CONTEXT * spec.kv_bytes_per_token * replicas / 2**20}",
        f"model.max_len={CONTEXT}",
        # Chunks begin and end within images, and off the blocks' edges.
        f"engine.max_batch_tokens={CHUNK}",
        "router.on_failure=resume",
        *STRIKABLE,
        *overrides,
    ) as server:
        yield Served(server, oracle or Oracle(folder), ids, tolerance)


def lossless(frames):
    return video(list(map(np.asarray, frames)), FPS, **LOSSLESS)


def two_images(seed):
    """Of 6 by 9 and 7 by 3 tokens, with partial windows."""
    return [noise(250, 170, seed), noise(90, 200, seed)]


async def check_text_and_images(served, session):
    asked = [(STORY * 4, ()), (QUESTION, served.images(0)), ("1", ())]
    computed = await asyncio.gather(*(served.ask(session, *each) for each in asked))
    assert computed[0] > 2 * CHUNK


async def check_a_video(served, session):
    """An image follows it. The second question finds both in the prefix cache."""
    if served.sees:
        images, frames = [noise(60, 90)], served.frames(0)
        assert await served.ask(session, QUESTION, images, frames=frames) > 2 * CHUNK
        assert await served.ask(session, QUESTION + "Why?", images, frames=frames) < 40


async def check_a_prefix_hit(served, session):
    text, images = "Once more: " + STORY * 4, served.images(1)
    assert await served.ask(session, text, images) > 2 * CHUNK
    assert await served.ask(session, text, images) <= 16
    assert await served.ask(session, text + "Why?", images) < 32


async def check_preemption(served, session):
    server, (decode, *_) = served.server, _decode_ranks(served.server)
    await idle(server)
    before = counter(server, decode, "preemptions")
    asked = [(f"{n} {QUESTION}", served.images(n), served.frames(n)) for n in range(2, 6)]
    await asyncio.gather(
        *(served.ask(session, *each, frames=frames, tokens=LONG) for *each, frames in asked)
    )
    await until(lambda: counter(server, decode, "preemptions") > before)


async def check_a_resume(served, session):
    """The last rank of decode is killed at the first token."""
    server, images, draws = served.server, served.images(6), []
    before, victims = restarts(server), _decode_ranks(server)
    pid = server.actors()[victims[-1]]["pid"]
    frames = served.frames(6)
    tokens = min(850, CONTEXT - len(served.prompt(QUESTION, images, frames)))
    body = served.body(QUESTION, images, tokens, frames, stream=True)
    inject(server, victims[0], "slow")  # so that it cannot finish before the kill
    async with session.post(f"{server.url}/v1/chat/completions", json=body) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                if not draws:
                    os.kill(pid, signal.SIGKILL)
                draws += json.loads(line[6:])["choices"][0]["logprobs"]["content"]
    await healed(server, before, *victims)
    assert len(draws) == tokens
    served.check(QUESTION, images, draws, frames=frames)
    # The new decode did go on with it.
    await until(lambda: counter(server, victims[0], "steps") > 0)


BRIEF = (check_text_and_images, check_a_video, check_a_prefix_hit)
CHECKS = (*BRIEF, check_preemption, check_a_resume)


def _decode_ranks(server):
    return [name for name in server.actors() if name.startswith("decode-0")]
