"""4-bit checkpoints against transformers on the floats that they stand for."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from bench.checkpoints.awq import write_awq, write_compressed
from bench.checkpoints.builders import edit_json, qwen2
from bench.checkpoints.gptq import write_gptq
from npu.config import footprint
from npu.config.spec import ModelError, read_spec
from npu.distributed.shard import Shard
from npu.quantization import packed
from npu.runner.dry_run import check_tensors
from npu.weights.loader import Checkpoint
from tests.npu.quantization.test_gptq import (
    BACKENDS,
    DOWN,
    TOKENS,
    assert_matches,
    edit_tensors,
    load,
)
from tests.oracle import Oracle
from tests.published import write_config

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM", "zero_point": True}
WRITERS = {
    "AWQ": write_awq,
    "AWQ, with a short last group": partial(write_awq, group_size=64),
    "GPTQ": partial(write_gptq, bits=4),
    "GPTQ, with desc_act": partial(write_gptq, bits=4, desc_act=True, format="gptq_v2"),
    "compressed-tensors": write_compressed,
    "compressed-tensors, reordered": partial(write_compressed, sym=True, desc_act=True),
    "compressed-tensors, in 8 bits": partial(write_compressed, bits=8),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return qwen2(tmp_path_factory.mktemp("qwen2"), dtype=torch.float16)


@pytest.mark.parametrize("writer", WRITERS)
def test_every_back_end_gives_transformers_log_probabilities(source, tmp_path, monkeypatch, writer):
    monkeypatch.setattr(packed, "_WEIGHTS_AT_ONCE", 128 * 24)
    quantized, floats = WRITERS[writer](source, tmp_path)
    check_tensors(read_spec(quantized))
    expected = Oracle(floats).logprobs(TOKENS)
    for backend in BACKENDS:
        assert_matches(load(quantized, backend), expected, 1e-4)

    whole = load_file(floats / "model.safetensors")[f"{DOWN}.weight"]
    weights, bits = Checkpoint(read_spec(quantized), len), 8 if "8 bits" in writer else 4
    for rows, columns in [(range(5, 70), range(160)), (range(128), range(104, 152))]:
        part = weights.projection(DOWN, 128, 160, rows=rows, columns=columns).read()
        assert 8 * part.words.nbytes == bits * len(rows) * len(columns)
        assert torch.equal(part.dequantize(), whole[rows][:, columns])


def test_awq_s_layout_is_the_published_one(source, tmp_path):
    """Words worked out by hand, so that the writer in these tests cannot share a mistake."""

    def plant(tensors):
        tensors[f"{DOWN}.qweight"][0, 0] = 0x75316420  # outputs 0 to 7 have the levels 0 to 7
        tensors[f"{DOWN}.qzeros"][0, 0] = 0x000F0001  # 1 for output 0, and 15 for output 1
        tensors[f"{DOWN}.scales"][0, :8] = 2

    quantized, _ = write_awq(source, tmp_path)
    edit_tensors(quantized, plant)
    down = Checkpoint(read_spec(quantized), len).projection(DOWN, 128, 160).read()
    assert down.dequantize()[:8, 0].tolist() == [-2, -28, 4, 6, 8, 10, 12, 14]


def test_a_32b_model_is_planned_in_4_bits_but_for_what_it_skips(tmp_path):
    def gib(**changes):
        spec = read_spec(
            write_config(tmp_path, "qwen2-32b-gptq", quantization_config=AWQ | changes)
        )
        return footprint.language_weights(spec, Shard.of(spec)).total / 2**30

    assert gib() == pytest.approx(18.6, abs=0.05)
    assert gib(modules_to_not_convert=["visual", "mlp.gate"]) == gib()
    attention = 64 * 5120 * (2 * 5120 + 2 * 1024) * (2 - 0.5 - 5 / 128) / 2**30
    assert gib(modules_to_not_convert=["self_attn"]) == pytest.approx(gib() + attention, abs=0.01)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"version": "gemv"}, "version 'gemv'"),
        ({"bits": 3}, "bits 3"),
        ({"zero_point": False}, "zero_point False"),
        ({"group_size": 36}, "multiple of 8"),
    ],
)
def test_an_awq_that_is_not_served_names_the_cause(tmp_path, change, complaint):
    folder = write_config(tmp_path, "qwen2-32b-gptq")
    edit_json(folder / "config.json", quantization_config=AWQ | change)
    with pytest.raises(ModelError, match=complaint):
        read_spec(folder)
