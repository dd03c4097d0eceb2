import json
import math
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from npu.backends.cpu.builds import is_built, supported_instruction_sets
from npu.batch import Chunk, Sampling
from npu.config.spec import BLOCK_SIZE, ModelError, read_spec
from npu.runner import progress
from npu.runner.language import LanguageRunner

BACKENDS = ["reference", *filter(is_built, supported_instruction_sets())]
GREEDY = Sampling()
TOKENS = random.Random(0).choices(range(211), k=150)
BLOCKS = [7, 3, 21, 0, 12, 39, 5, 30, 8, 1]


def load(folder, backend="auto", dtype="float32", tick=len, num_blocks=40):
    return LanguageRunner(
        read_spec(folder, dtype), num_blocks=num_blocks, tick=tick, backend=backend
    )


def oracle(folder, tokens):
    """transformers' log-probabilities after each token."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].log_softmax(-1)


def assert_greedy(draw, logprobs):
    assert draw.token == logprobs.argmax()
    assert draw.logprob == pytest.approx(logprobs.max().item(), abs=1e-4)


def poison(runner, spec, blocks):
    tokens = len(blocks) * BLOCK_SIZE
    runner.write_kv(blocks, 0, tokens, memoryview(b"\xff" * (tokens * spec.kv_bytes_per_token)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_any_mix_of_chunks_over_stale_blocks_matches_transformers(tiny_llama, backend):
    runner = load(tiny_llama, backend)
    runner.warm_up()
    poison(runner, read_spec(tiny_llama), range(40))
    rng = random.Random(1)
    free = rng.sample(range(40), 40)
    texts = [rng.choices(range(211), k=160) for _ in range(4)]
    expected = [oracle(tiny_llama, text) for text in texts]
    done = [0] * 4
    while live := [i for i in range(4) if done[i] < 160]:
        chunks, wanted = [], []
        for i in rng.sample(live, rng.randint(1, len(live))):
            start, done[i] = done[i], min(done[i] + rng.choice([1] * 8 + [2, 7, 50]), 160)
            sampling = rng.choice([GREEDY, GREEDY, None])
            chunks.append(Chunk(texts[i][start : done[i]], start, free[i::4], sampling))
            wanted += [expected[i][done[i] - 1]] if sampling else []
        for draw, logprobs in zip(runner.step(chunks), wanted, strict=True):
            assert_greedy(draw, logprobs)


@pytest.mark.parametrize("backend", ["reference", "auto"])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
def test_every_checkpoint_dtype_runs_in_every_dtype(make_llama, stored, backend):
    folder = make_llama(stored, tie_word_embeddings=True)
    expected = oracle(folder, TOKENS)[-1]
    for dtype, bound in [("float32", 1e-4), ("float16", 0.01), ("bfloat16", 0.08)]:
        (draw,) = load(folder, backend, dtype).step([Chunk(TOKENS, 0, BLOCKS, GREEDY)])
        assert draw.logprob == pytest.approx(expected[draw.token].item(), abs=bound)
        assert draw.logprob == pytest.approx(expected.max().item(), abs=bound)


def test_kv_leaves_in_the_canonical_layout(tiny_llama):
    runner = load(tiny_llama)
    runner.step([Chunk(TOKENS, 0, BLOCKS)])
    with torch.no_grad():
        output = AutoModelForCausalLM.from_pretrained(tiny_llama)(torch.tensor([TOKENS]))
    (cache,) = (value for value in output.values() if hasattr(value, "layers"))
    layers = torch.stack([torch.cat([layer.keys, layer.values]) for layer in cache.layers])
    expected = layers.permute(2, 0, 1, 3, 4)[:, :, :, 13:70]
    data = runner.read_kv(BLOCKS, 13, 70)
    assert len(data) == 57 * read_spec(tiny_llama).kv_bytes_per_token
    actual = torch.frombuffer(data, dtype=torch.float32)
    torch.testing.assert_close(actual, expected.flatten(), atol=1e-4, rtol=0)


def test_kv_moved_in_pieces_to_another_back_end_continues_the_sequence(tiny_llama):
    source, target = load(tiny_llama), load(tiny_llama, "reference")
    source.step([Chunk(TOKENS[:-1], 0, BLOCKS)])
    for start, end in [(37, 149), (5, 5), (0, 5), (5, 37)]:
        target.write_kv(range(20, 30), start, end, source.read_kv(BLOCKS, start, end))
    (draw,) = target.step([Chunk(TOKENS[-1:], 149, range(20, 30), GREEDY)])
    assert_greedy(draw, oracle(tiny_llama, TOKENS)[-1])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("sampling", [GREEDY, Sampling(1.0, 0.9, seed=3)])
def test_nan_fails_only_its_own_sequence(tiny_llama, backend, sampling):
    runner = load(tiny_llama, backend)
    poison(runner, read_spec(tiny_llama), [2])
    bad, good = runner.step([Chunk([1], 4, [2], sampling), Chunk(TOKENS, 0, BLOCKS, GREEDY)])
    assert math.isnan(bad.logprob)
    assert_greedy(good, oracle(tiny_llama, TOKENS)[-1])


def test_a_sampled_token_is_the_same_however_its_prompt_was_cut(tiny_llama):
    runner, expected = load(tiny_llama), oracle(tiny_llama, TOKENS)[-1]
    tokens = set()
    for seed in range(8):
        sampling = Sampling(1.5, 0.9, seed)
        (whole,) = runner.step([Chunk(TOKENS, 0, BLOCKS, sampling)])
        _, last = runner.step(
            [Chunk([1], 0, [2], sampling), Chunk(TOKENS[-1:], 149, BLOCKS, sampling)]
        )
        assert whole.token == last.token
        assert last.logprob == pytest.approx(expected[last.token].item(), abs=1e-4)
        tokens.add(last.token)
    assert len(tokens) > 4


@pytest.mark.parametrize(
    "chunk",
    [
        Chunk([1], 0, [40]),
        Chunk([1], 0, [-1]),
        Chunk([1], 16, [0]),
        Chunk([1], -1, [0]),
        Chunk([], 0, [0]),
        Chunk([211], 0, [0]),
        Chunk([1], 512, range(40)),
        Chunk([1, 1], 0, [0], embeddings=[(1, memoryview(bytearray(2 * 54 * 4)))]),
    ],
)
def test_a_chunk_that_does_not_fit_raises(tiny_llama, chunk):
    with pytest.raises((ValueError, IndexError)):
        load(tiny_llama).step([chunk])


@pytest.mark.parametrize("backend", ["reference", "auto"])
def test_a_slow_machine_ticks_within_layers_and_gives_the_same_answer(
    tiny_llama, backend, monkeypatch
):
    ticks = []
    runner = load(tiny_llama, backend, tick=ticks.append)
    assert "model.layers.2.mlp.down_proj.weight" in ticks
    runner.step([Chunk(TOKENS, 0, BLOCKS)])
    assert ticks.count("layer 1") == 1

    monkeypatch.setattr(progress, "TICK_INTERVAL_S", 1e-9)
    runner.warm_up()
    ticks.clear()
    (draw,) = runner.step([Chunk(TOKENS, 0, BLOCKS, GREEDY)])
    assert ticks.count("layer 1") > 4 * (len(TOKENS) // progress.SLICE_ROWS) + len(TOKENS) // 16
    assert_greedy(draw, oracle(tiny_llama, TOKENS)[-1])


def test_a_warm_up_goes_through_the_whole_model_only_once(tiny_llama):
    ticks = []
    load(tiny_llama, "reference", tick=ticks.append).warm_up()
    assert ticks.count("layer 2") == 1


def test_a_stall_while_the_machine_is_measured_does_not_count(monkeypatch):
    clock = iter([0, 1, 1, 101])
    monkeypatch.setattr(progress, "time", SimpleNamespace(perf_counter=clock.__next__))
    paced = progress.Pace(len)
    paced.calibrate(lambda: list(paced.slices(1000, 1000)), runs=2)
    assert paced.slice_rows(1000, 1) == 1000 * progress.TICK_INTERVAL_S


@pytest.mark.parametrize(
    ("rows", "flops_per_row", "lengths"),
    [
        (0, 10**7, []),
        (5, 10**7, [5]),
        (71, 10**7, [71]),
        (72, 10**7, [48, 24]),
        (108, 10**7, [48, 60]),
        (60, 4 * 10**7, [48, 12]),
        (4, 10**10, [4]),
        (5, 10**10, [1] * 5),
    ],
)
def test_no_slice_is_a_few_last_rows_unless_the_others_are_already_late(
    rows, flops_per_row, lengths
):
    slices = progress.Pace(len).slices(rows, flops_per_row)
    assert [len(range(rows)[each]) for each in slices] == lengths


def test_a_replayed_step_still_ticks(tiny_llama):
    ticks = []
    runner = load(tiny_llama, tick=ticks.append)
    for position in range(2):
        ticks.clear()
        runner.step([Chunk([1], position, [0])])
        assert ticks[0] == "layer 0"


def test_large_decode_steps_are_right_as_their_size_comes_and_goes(tiny_llama):
    runner, expected = load(tiny_llama), oracle(tiny_llama, TOKENS[:4])
    for position, count in enumerate((40, 40, 35, 35)):
        chunks = [Chunk([TOKENS[position]], position, [block], GREEDY) for block in range(count)]
        for draw in runner.step(chunks):
            assert_greedy(draw, expected[position])
        if position == 2:  # a prompt's step of the same size
            (draw,) = runner.step([Chunk(TOKENS[:35], 0, [37, 38, 39], GREEDY)])
            assert_greedy(draw, oracle(tiny_llama, TOKENS[:35])[-1])


def test_a_large_cache_takes_no_memory_until_it_is_used(tiny_llama):
    def resident_pages():
        return int(Path("/proc/self/statm").read_text().split()[1])

    before = resident_pages()
    runner = load(
        tiny_llama, num_blocks=2**30 // (BLOCK_SIZE * read_spec(tiny_llama).kv_bytes_per_token)
    )
    runner.warm_up()
    assert (resident_pages() - before) * 4096 < 2**27


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [({"num_hidden_layers": 4}, "no tensor model.layers.3"), ({"vocab_size": 5}, "embed_tokens")],
)
def test_weights_that_contradict_the_config_are_named(tiny_llama, copy_of, changes, complaint):
    config = copy_of(tiny_llama, weights=True) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(ModelError, match=complaint):
        load(config.parent)


def test_a_truncated_weight_file_is_named(tiny_llama, copy_of):
    shard = next(copy_of(tiny_llama, weights=True).glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(ModelError, match=shard.name):
        load(shard.parent)
