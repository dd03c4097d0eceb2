"""Requests of every kind for engines in this process, and the models that they run."""

import asyncio
from functools import cache

import pytest
import torch
from msgspec.structs import replace

from actors.messages import Token, TokenRules
from bench.checkpoints.builders import qwen3
from bench.checkpoints.mtp import with_mtp_head
from bench.checkpoints.qwen3_5 import qwen3_5
from npu.backends import opening
from npu.backends.accelerator import Accelerator
from npu.batch import Sampling
from npu.config.spec import read_spec
from npu.runner import warm_up
from tests.actors.engine_core.test_overlap import started

LENGTH = 30
# With few tokens to choose from, one wrong count changes the output.
LIKED = dict.fromkeys(range(300, 306), 30.0)
PENALIZED = Sampling(0.8, seed=3, frequency_penalty=0.7, repetition_penalty=1.1, logit_bias=LIKED)
BAD_WORDS = TokenRules(b"\xff" * 40, tuple((each, each) for each in LIKED))
KINDS = {
    "greedy": {"sampling": Sampling(top_logprobs=3)},
    "random": {"sampling": Sampling(1.0, top_p=0.9, top_k=40, seed=9)},
    "penalties": {"sampling": PENALIZED},
    "repetition": {"sampling": Sampling(repetition_penalty=3, logit_bias=LIKED)},
    "stop": {"sampling": PENALIZED, "stop_tokens": (301, 302), "min_tokens": 13},
    "bad words": {"sampling": Sampling(logit_bias=LIKED), "token_rules": BAD_WORDS},
    "grammar": {
        "sampling": Sampling(0.9, seed=5, presence_penalty=2),
        "grammar": "start: /([a-z]{2,5} ){5}[0-9]{3}/",
    },
}
PROMPTS = {kind: [20 * n + i for i in range(9)] for n, kind in enumerate(KINDS)}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    builders = {"attention": qwen3, "hybrid": lambda folder: with_mtp_head(qwen3_5(folder))}
    return cache(lambda name: builders[name](tmp_path_factory.mktemp(name)))


class Subject:
    """A model on a device, and its answers without speculation."""

    def __init__(self, folder, device):
        self.spec = replace(read_spec(folder, "float32"), device=device)
        self.pages = 64 if self.spec.state_bytes else 0
        with asyncio.Runner() as runner:
            self.expected = runner.run(self._answers())
        assert 13 < len(self.expected["stop"]) < LENGTH

    def started(self, spec=None, **options):
        return started(spec or self.spec, **{"state_pages": self.pages} | options)

    async def _answers(self):
        async with self.started() as engine:
            return await answers(engine, submit(engine))

    async def check(self, engine, ids):
        for kind, answer in (await answers(engine, ids)).items():
            self.compare(answer, self.expected[kind])

    def compare(self, answer, expected):
        """The CPU's kernels give the same bits. torch's round differently for other rows."""
        assert [each[:2] for each in answer] == [each[:2] for each in expected]
        error = 0 if self.spec.device == "cpu" else 1e-4
        for (*_, logprobs), (*_, wanted) in zip(answer, expected, strict=True):
            assert logprobs == pytest.approx(wanted, abs=error, rel=0)


def on_device(patch, device):
    """ "cuda" is an accelerator's path in plain torch."""
    if device == "cuda":
        patch.setattr(warm_up, "run_largest_steps", lambda *_: None)
        patch.setattr(
            opening, "open_backend", lambda *_: Accelerator(torch.device("cpu"), "float32", len)
        )


def submit(engine, kinds=KINDS):
    return {kind: engine.submit(PROMPTS[kind], max_tokens=LENGTH, **KINDS[kind]) for kind in kinds}


def heard(engine, id):
    return [
        (each.token, each.finish, [each.logprob, *(logprob for _, logprob in each.top)])
        for each in engine.of(id, Token)
    ]


async def answers(engine, ids):
    for id in ids.values():
        await engine.finish(id)
    return {kind: heard(engine, id) for kind, id in ids.items()}


def counters(engine):
    return engine.core._speculator.counters
