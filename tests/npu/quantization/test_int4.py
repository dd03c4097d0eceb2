"""model.quantization = "int4": the rounding, and the calibration that guides it."""

import math

import pytest
import torch
from msgspec.structs import replace

from bench import perplexity
from bench.checkpoints import builders
from bench.checkpoints.experts import qwen3_moe
from bench.checkpoints.qwen3_5 import qwen3_5
from npu.batch import EMPTY_STATE, Chunk, Steps
from npu.config.spec import read_spec
from npu.quantization import int4
from npu.quantization.int4 import InputSummary, Int4Form
from npu.runner import calibration, language
from npu.runner.language import LanguageRunner
from tests.npu.distributed.test_ranks import BLOCKS, PROMPT, TOP, Replica, assert_alike
from tests.npu.quantization.test_int8 import cache as cache

INPUTS = 512


def inputs_with_strong_directions(tokens):
    """As in real models: a large mean, a few large features, and noise."""
    fixed = torch.Generator().manual_seed(0)
    directions = torch.randn(6, INPUTS, generator=fixed)
    return (torch.randn(tokens, 6) + 1) @ directions + torch.randn(tokens, INPUTS)


def rounded(weight, sample=None, columns=range(INPUTS)):
    form = Int4Form(len(weight), columns)
    summary = None if sample is None else InputSummary.of(sample)
    return form.unpack(form.make(weight.__getitem__, weight.shape[1], lambda: summary)).dequantize()


def quantized(folder, dtype="auto"):
    return replace(read_spec(folder, dtype), quantize_at_load="int4")


@pytest.fixture
def weight():
    torch.manual_seed(1)
    return torch.randn(70, INPUTS) / 50


def test_blind_rounding_beats_scaling_by_the_largest_weight(weight):
    groups = weight.view(70, -1, 32)
    step = groups.abs().amax(2, keepdim=True) / 7
    plain = ((groups / step).round() * step).view(weight.shape)
    assert (rounded(weight) - weight).norm() < 0.87 * (plain - weight).norm()
    assert Int4Form(70, range(INPUTS)).size * 8 == 4.5 * weight.numel()


def test_a_sample_of_inputs_cuts_the_error_on_other_inputs(weight):
    sample, others = inputs_with_strong_directions(200), inputs_with_strong_directions(500)
    blind, guided = (others @ (rounded(weight, each) - weight).T for each in (None, sample))
    assert guided.square().mean() < blind.square().mean() / 3


@pytest.mark.parametrize("has_sample", [False, True])
def test_the_weights_are_the_same_for_any_columns_and_threads(weight, monkeypatch, has_sample):
    monkeypatch.setattr(int4, "_ROWS_AT_ONCE", 16)
    sample, threads = (
        inputs_with_strong_directions(40) if has_sample else None,
        torch.get_num_threads(),
    )
    whole = rounded(weight, sample)
    assert torch.get_num_threads() == threads
    assert torch.equal(rounded(weight, sample, range(64, 160)), whole[:, 64:160])
    with calibration.single_threaded():
        assert torch.equal(rounded(weight, sample), whole)


@pytest.mark.parametrize("sample", [None, torch.randn(3, INPUTS), torch.zeros(9, INPUTS)])
def test_zeros_stay_zeros_and_nan_shows_in_its_row_alone(weight, sample):
    weight[3], weight[5, 40] = 0, math.nan
    result = rounded(weight, sample)
    assert not result[3].any()
    assert result.isnan().any(dim=1).nonzero().tolist() == [[5]]


def test_a_model_is_calibrated_once_and_keeps_its_head_in_8_bits(tmp_path, cache, monkeypatch):
    spec, found = quantized(builders.llama3(tmp_path / "model", dtype=torch.bfloat16)), []

    def summarize(*arguments):
        found.append(calibration.summarize_inputs(*arguments))
        return found[-1]

    asked, of = [], int4._Feedback.of
    monkeypatch.setattr(int4._Feedback, "of", lambda summary: asked.append(1) or of(summary))
    monkeypatch.setattr(language, "summarize_inputs", summarize)
    for _ in range(2):
        LanguageRunner(spec, num_blocks=1, tick=len)
    assert [len(each) for each in found] == [len(asked)] == [7 * spec.text.layers]
    [head] = cache.glob("*/*.int8")
    assert "embed_tokens" in head.name
    assert len(list(cache.glob("*/*.int4"))) == len(asked)


def test_ranks_and_the_reference_draw_as_one_runner_does(tmp_path):
    spec = quantized(builders.qwen3(tmp_path / "model", dtype=torch.bfloat16), "float32")
    chunks = [Chunk(PROMPT[:40], 0, BLOCKS, TOP)]
    alone, reference = (
        LanguageRunner(spec, num_blocks=len(BLOCKS), tick=len, backend=backend).step(chunks)
        for backend in ("auto", "reference")
    )
    assert_alike(reference, alone)
    assert_alike(Replica(spec, 2).step(chunks), alone)


@pytest.mark.parametrize(("write", "is_calibrated"), [(qwen3_5, True), (qwen3_moe, False)])
def test_recurrent_layers_are_calibrated_and_experts_are_not(tmp_path, write, is_calibrated):
    spec = quantized(write(tmp_path / "model"))
    assert bool(calibration.summarize_inputs(spec, len)) == is_calibrated
    runner = LanguageRunner(spec, num_blocks=len(BLOCKS), tick=len, steps=Steps(state_pages=1))
    pages = (EMPTY_STATE, 0) if spec.text.states else None
    [drawn] = runner.step([Chunk(PROMPT[:40], 0, BLOCKS, TOP, pages=pages)])
    assert math.isfinite(drawn.logprob)


@pytest.mark.heavy
def test_calibration_lowers_the_real_model_s_perplexity(smollm, tmp_path, monkeypatch):
    windows = perplexity.windows_of(read_spec(smollm), perplexity.default_text(), 256, 8)

    def loss(spec):
        losses, _ = perplexity.score(spec, windows)
        return sum(losses) / len(losses)

    exact, guided = loss(read_spec(smollm)), loss(quantized(smollm))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another cache"))
    monkeypatch.setattr(language, "summarize_inputs", lambda *_: {})
    blind = loss(quantized(smollm))
    print(f"the loss rises by {guided - exact:.3f}, and by {blind - exact:.3f} without calibration")
    assert 0 < guided - exact < 0.7 * (blind - exact)
