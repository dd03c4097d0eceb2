"""On the CPU, a sequence's logits have the same bits however its tokens came to be computed."""

import random
from dataclasses import dataclass

import pytest
import torch
from msgspec.structs import replace

from bench.checkpoints import builders
from bench.checkpoints.experts import qwen3_moe
from npu.backends.cpu.builds import is_built, supported_instruction_sets
from npu.batch import Chunk, Sampling
from npu.config.spec import BLOCK_SIZE, read_spec
from npu.runner.language import LanguageRunner
from npu.sampling.cpu import CpuSampler

SEQUENCES, ANSWER, BLOCKS_EACH = 32, 4, 10
COMMON = random.Random(0).choices(range(builders.VOCAB), k=3 * BLOCK_SIZE)
PROMPTS = [
    COMMON + random.Random(i).choices(range(builders.VOCAB), k=1 + 3 * i) for i in range(SEQUENCES)
]


def blocks_of(i):
    return list(range(i * BLOCKS_EACH, (i + 1) * BLOCKS_EACH))


@dataclass
class Model:
    """A runner, and what it answers to each prompt alone."""

    runner: LanguageRunner
    block_bytes: int
    texts: list
    # By (sequence, tokens so far).
    logits: dict

    def step(self, parts, blocks=blocks_of):
        """Computes (sequence, start, end) together. Returns the logits and the token after each."""
        chunks = [Chunk(self.texts[i][a:b], a, blocks(i), Sampling()) for i, a, b in parts]
        seen, draw = [], CpuSampler.draw

        def watch(sampler, logits, draws):
            seen.extend(logits.clone())
            return draw(sampler, logits, draws)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(CpuSampler, "draw", watch)
            drawn = self.runner.step(chunks)
        return seen, drawn

    def check(self, parts, blocks=blocks_of):
        """Takes a step, and returns how many of its logits there were to compare."""
        logits = zip(parts, self.step(parts, blocks)[0], strict=True)
        known = [
            (row, self.logits[i, end]) for (i, _, end), row in logits if (i, end) in self.logits
        ]
        assert sum(not torch.equal(*pair) for pair in known) == 0
        return len(known)

    def forget(self):
        everything = range(SEQUENCES * BLOCKS_EACH)
        nans = memoryview(b"\xff" * (len(everything) * self.block_bytes))
        self.runner.write_kv(everything, 0, len(everything) * BLOCK_SIZE, nans)


BUILDS = list(filter(is_built, supported_instruction_sets()))
MODELS = {
    "bfloat16": (builders.qwen3, None),
    "int8": (builders.qwen3, "int8"),
    "int4": (builders.qwen3, "int4"),
    "experts": (qwen3_moe, None),
}


@pytest.fixture(scope="module", params=[(b, name) for b in BUILDS for name in MODELS], ids="-".join)
def answered(request, tmp_path_factory):
    build, (write, weights) = request.param[0], MODELS[request.param[1]]
    folder = write(tmp_path_factory.mktemp("model"), dtype=torch.bfloat16)
    spec = replace(read_spec(folder, "bfloat16"), quantize_at_load=weights)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        runner = LanguageRunner(spec, num_blocks=SEQUENCES * BLOCKS_EACH, tick=len, backend=build)
    model = Model(runner, BLOCK_SIZE * spec.kv_bytes_per_token, list(map(list, PROMPTS)), {})
    for i, text in enumerate(model.texts):
        start = 0
        for _ in range(ANSWER):
            [model.logits[i, len(text)]], [drawn] = model.step([(i, start, len(text))])
            start = len(text)
            text.append(drawn.token)
    assert all(row.isfinite().all() for row in model.logits.values())
    return model


@pytest.fixture
def model(answered):
    answered.forget()
    return answered


def decode_together(model, blocks=blocks_of):
    for step in range(ANSWER - 1):
        parts = [(i, len(each) + step, len(each) + step + 1) for i, each in enumerate(PROMPTS)]
        assert model.check(parts, blocks) == SEQUENCES


def test_in_one_batch(model):
    assert model.check([(i, 0, len(each)) for i, each in enumerate(PROMPTS)]) == SEQUENCES
    decode_together(model)


def test_in_any_chunks_among_any_others(model):
    rng, done, compared = random.Random(1), [0] * SEQUENCES, 0
    while live := [i for i in range(SEQUENCES) if done[i] < len(model.texts[i]) - 1]:
        parts = []
        for i in rng.sample(live, rng.randint(1, len(live))):
            limit = max(len(PROMPTS[i]), done[i] + 1)
            start, done[i] = done[i], min(done[i] + rng.choice([1, 2, 7, 23, 50]), limit)
            parts.append((i, start, done[i]))
        compared += model.check(parts)
    assert compared == SEQUENCES * ANSWER


def test_from_blocks_that_another_sequence_computed(model):
    def sharing(i):
        return blocks_of(0)[:3] + blocks_of(i)[3:]

    model.step([(0, 0, len(COMMON))])
    parts = [(i, len(COMMON), len(each)) for i, each in enumerate(PROMPTS)]
    assert model.check(parts, sharing) == SEQUENCES
    decode_together(model, sharing)


def test_after_a_hand_over(model):
    model.step([(i, 0, len(each)) for i, each in enumerate(PROMPTS)])
    sent = [model.runner.read_kv(blocks_of(i), 0, len(each)) for i, each in enumerate(PROMPTS)]
    model.forget()
    for i, data in enumerate(sent):
        model.runner.write_kv(blocks_of(i)[::-1], 0, len(PROMPTS[i]), data)
    decode_together(model, lambda i: blocks_of(i)[::-1])


def test_after_a_resume_that_computes_the_output_as_a_prompt(model):
    assert model.check([(i, 0, len(each) + 2) for i, each in enumerate(PROMPTS)]) == SEQUENCES


def test_with_several_new_tokens_in_one_step(model):
    model.step([(i, 0, len(each)) for i, each in enumerate(PROMPTS)])
    for i, each in enumerate(PROMPTS):
        assert model.check([(i, len(each), len(each) + ANSWER - 1)]) == 1
