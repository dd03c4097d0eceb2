"""On the CPU, a request's answer does not depend on how its steps were put together.

The log-probabilities are compared bit for bit, so a difference shows without a near tie.
"""

import asyncio
import random
from collections import defaultdict
from contextlib import asynccontextmanager
from functools import cache

import pytest
import torch
from msgspec.structs import replace

from actors.engine_core.speculation import estimates
from actors.messages import (
    FirstToken,
    Prefill,
    Prefilled,
    Receive,
    Request,
    Reserve,
    Started,
    Token,
)
from bench.checkpoints.builders import qwen2
from bench.checkpoints.qwen3_5 import qwen3_5
from conf.schema import SpeculationConf
from npu.backends.cpu.builds import is_built, supported_instruction_sets
from npu.batch import Sampling
from npu.config.spec import read_spec
from supervisor.ipc.messages import Identity
from tests.actors.engine_core.harness import Engine

TOKENS, RESUMED_AT = 10, 4
_random = random.Random(0)
PROMPTS = [_random.choices(range(400), k=_random.randint(1, 150)) for _ in range(32)]
SAMPLINGS = [Sampling(index % 2, top_p=0.95, seed=index, top_logprobs=4) for index in range(32)]


class Store:
    """Holds KV between two engines of this process."""

    who = Identity("transfer-0", 0)

    def __init__(self):
        self._items = defaultdict(asyncio.Future)

    async def put_kv(self, key, buffer, lease, readers):
        self._items[key].set_result(bytes(buffer.data))
        buffer.release()

    async def get_kv(self, key, lease, allocate):
        buffer = await allocate(len(data := await self._items[key]))
        buffer.data[:] = data
        return buffer


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    builders = {"attention": qwen2, "hybrid": qwen3_5}
    return cache(lambda name: builders[name](tmp_path_factory.mktemp(name), dtype=torch.bfloat16))


@asynccontextmanager
async def started(spec, **options):
    engine = Engine(spec, blocks=400, state_pages=200 if spec.state_bytes else 0, **options)
    await engine.core.start()
    try:
        yield engine
    finally:
        await engine.stop()


async def answer(engine, id):
    await engine.finish(id)
    return [(each.token, each.logprob, each.top) for each in engine.of(id, Token)]


def ask(engine, index, scope, output=()):
    """Requests of different scopes share no cached block."""
    tokens, left = PROMPTS[index] + [token for token, *_ in output], TOKENS - len(output)
    return engine.submit(tokens, SAMPLINGS[index], left, generated=len(output), cache_scope=scope)


async def one_by_one(engine, scope):
    return [await answer(engine, ask(engine, index, scope)) for index in range(32)]


async def together(engine, scope):
    return [await answer(engine, id) for id in [ask(engine, index, scope) for index in range(32)]]


async def handed_over(prefill, decode, index):
    id, prompt = f"handed over {index}", PROMPTS[index]
    request = Request(id, index, prompt, (), SAMPLINGS[index], len(prompt) + TOKENS, ())
    decode.send(Reserve(request))
    decode.send(Receive(id, Store.who))
    prefill.send(Prefill(request, Store.who, 0))
    await prefill.until(lambda: prefill.of(id, Prefilled))
    decode.send(FirstToken(id, prefill.of(id, Prefilled)[0].first))
    return await answer(decode, id)


@pytest.mark.parametrize("kernels", list(filter(is_built, supported_instruction_sets())))
@pytest.mark.parametrize(
    ("model", "quantization"),
    [
        ("attention", None),
        ("attention", "int8"),
        ("attention", "int4"),
        pytest.param("hybrid", None, marks=pytest.mark.heavy),
    ],
)
async def test_32_answers_have_the_same_bits(folders, model, quantization, kernels, monkeypatch):
    spec = replace(read_spec(folders(model)), quantize_at_load=quantization, kernels=kernels)
    assert spec.dtype == "bfloat16"
    found = {}
    async with started(spec, max_batch_tokens=512) as engine:
        alone = await one_by_one(engine, "alone")
        found["in a batch"] = await together(engine, "batch")
        before = engine.core.load().counters["prefix_hits"]
        found["from the prefix cache"] = await together(engine, "alone")
        assert engine.core.load().counters["prefix_hits"] - before > 1500

        ids = [ask(engine, index, "resumed", alone[index][:RESUMED_AT]) for index in range(32)]
        rests = [await answer(engine, id) for id in ids]
        assert not any(engine.of(id, Started)[0].cached_tokens for id in ids)
        found["after a resume"] = [a[:RESUMED_AT] + b for a, b in zip(alone, rests, strict=True)]

        async with started(spec, max_batch_tokens=37, decodes=False) as prefill:
            prefill.core._stores = engine.core._stores = {Store.who: Store()}
            found["after a hand-over"] = [await handed_over(prefill, engine, n) for n in range(32)]

    async with started(spec, max_batch_tokens=7) as engine:
        found["in chunks of 7"] = await one_by_one(engine, "")

    # The draft is the model with attention in 8 bits: mostly right for that, and else mostly wrong.
    draft = replace(read_spec(folders("attention")), quantize_at_load="int8", kernels=kernels)
    monkeypatch.setattr(estimates.Costs, "prices", lambda _: estimates.Prices(0.01, 0))
    options = {"speculation": SpeculationConf("draft"), "max_batch_tokens": 512}
    async with started(replace(spec, draft=draft), **options) as engine:
        found["with speculation"] = await one_by_one(engine, "")
        counters = engine.core.load().counters
        assert counters["drafts"] > 32
        assert counters["accepted_tokens"] > (64 if model == "attention" else 0)

    differences = {
        condition: sum(own != other for own, other in zip(answers, alone, strict=True))
        for condition, answers in found.items()
    }
    assert differences == dict.fromkeys(found, 0)
