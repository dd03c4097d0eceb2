"""model.quantization = "int8": its accuracy, and the cache through which workers share it."""

import logging
import math
import os
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from msgspec.structs import replace
from tokenizers import Tokenizer

from bench.checkpoints import builders
from npu.batch import Chunk, Scoring
from npu.config import footprint
from npu.config.spec import read_spec
from npu.distributed.shard import Shard
from npu.quantization import int8
from npu.runner.language import LanguageRunner
from npu.weights.loader import Checkpoint
from tests.npu.distributed.test_ranks import BLOCKS, PROMPT, TOP, Replica, assert_alike
from tests.npu.models.test_parity import PROSE
from tests.npu.shapes_only import ShapesOnly

DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    yield tmp_path / "cache" / "vigil" / "weights"
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)


@pytest.fixture
def folder(tmp_path):
    return builders.llama3(tmp_path / "model", dtype=torch.bfloat16)


def quantized(folder, dtype="auto", **changes):
    return replace(read_spec(folder, dtype), quantize_at_load="int8", **changes)


def down(spec, **block):
    return Checkpoint(spec, len).projection(DOWN, 128, 160, **block).read()


def floats(projection):
    return projection.dequantize()


def test_the_real_model_s_perplexity_rises_by_less_than_2_percent(smollm):
    tokenizer = Tokenizer.from_file(str(smollm / "tokenizer.json"))
    texts = [
        tokenizer.encode(text).ids[:400]
        for text in (PROSE, topics["exceptions"], topics["objects"])
    ]

    def perplexity(spec):
        runner, scores = LanguageRunner(spec, num_blocks=25, tick=len), []
        for tokens in texts:
            scoring = Scoring(tokens[1:])
            runner.step([Chunk(tokens[:-1], 0, range(25), scoring=scoring)])
            scores += [score.logprob for score in scoring.scores]
        return math.exp(-sum(scores) / len(scores))

    exact, rounded = perplexity(read_spec(smollm, "float32")), perplexity(quantized(smollm))
    print(f"perplexity {exact:.3f} in float32, and {rounded:.3f} in int8")
    assert rounded != exact
    assert rounded < 1.02 * exact


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_a_weight_is_within_half_a_step_however_it_is_cut(folder, monkeypatch, device):
    monkeypatch.setattr(int8, "_WEIGHTS_AT_ONCE", 160 * 32)
    spec, exact = quantized(folder, device=device), down(read_spec(folder)).weight.float()
    whole = floats(down(spec))
    assert ((whole - exact).abs() <= exact.abs().amax(1, keepdim=True) / 253.9).all()
    part = down(spec, rows=range(5, 70), columns=range(100, 156))
    assert torch.equal(floats(part), whole[5:70, 100:156])
    if device != "cpu":
        assert part.words.shape == (14, 65)  # as a GPTQ checkpoint has it


def test_ranks_and_the_reference_draw_as_one_runner_does(folder):
    spec, chunks = quantized(folder, "float32"), [Chunk(PROMPT[:40], 0, BLOCKS, TOP)]
    alone, reference = (
        LanguageRunner(spec, num_blocks=len(BLOCKS), tick=len, backend=backend).step(chunks)
        for backend in ("auto", "reference")
    )
    assert_alike(reference, alone)
    assert_alike(Replica(spec, 4).step(chunks), alone)


def test_the_plan_counts_what_is_loaded_and_a_tied_head_is_quantized_too(folder, cache):
    spec = quantized(folder)
    LanguageRunner(spec, num_blocks=1, tick=len)
    files = [file for file in cache.glob("*/*") if file.is_file()]
    assert any("embed_tokens" in file.name for file in files)
    table = 2 * spec.text.vocab * spec.text.hidden
    planned = footprint.language_weights(spec, Shard.of(spec), widened=True).mapped - table
    assert planned == pytest.approx(sum(file.stat().st_size for file in files), rel=0.01)
    assert ShapesOnly(spec).projection(DOWN, 128, 160).read().words.is_meta


def test_every_worker_maps_one_file_and_a_restart_quantizes_nothing(folder, cache, monkeypatch):
    first = down(quantized(folder))
    monkeypatch.delattr(int8.Int8Form, "make")
    second = down(quantized(folder))
    [file] = cache.glob(f"*/{DOWN}*")
    maps = Path("/proc/self/maps").read_text().splitlines()
    starts = {int(line.partition("-")[0], 16) for line in maps if line.endswith(str(file))}
    assert starts == {first.words.data_ptr(), second.words.data_ptr()}


def test_a_changed_checkpoint_is_quantized_anew_and_its_old_weights_are_removed(folder, cache):
    before = floats(down(quantized(folder)))
    [old] = cache.iterdir()
    for file in folder.glob("*.safetensors"):
        data = file.read_bytes()
        header = 8 + int.from_bytes(data[:8], "little")
        file.write_bytes(data[:header] + bytes(len(data) - header))
    assert before.any()
    assert not floats(down(quantized(folder))).any()
    assert not old.exists()


def test_a_file_that_was_cut_short_is_made_again(folder, cache):
    before = floats(down(quantized(folder)))
    [file] = cache.glob(f"*/{DOWN}*")
    size = file.stat().st_size
    os.truncate(file, 100)
    assert torch.equal(floats(down(quantized(folder))), before)
    assert file.stat().st_size == size


def test_without_a_place_for_the_cache_the_model_loads_and_warns_once(folder, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file, where the folder should be")
    with caplog.at_level(logging.WARNING):
        LanguageRunner(quantized(folder), num_blocks=1, tick=len)
    [warning] = caplog.messages
    assert "XDG_CACHE_HOME" in warning


def test_a_vision_tower_stays_in_floats(tmp_path):
    weights = Checkpoint(quantized(builders.qwen2_5_vl(tmp_path / "model")), len)
    assert weights.projection("visual.blocks.0.attn.proj", 160, 160).read().kind == "floats"
    assert weights.projection(DOWN, 128, 160).read().kind == "weight_only"
