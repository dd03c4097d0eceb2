"""W8A8 checkpoints against transformers with their formats' documented arithmetic.

The models have one layer, so that an activation which rounds the other way affects one token.
"""

import json
from functools import partial
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file, save_file

from bench.checkpoints.builders import edit_json, qwen2, qwen2_5_vl
from bench.checkpoints.qwen3_5 import qwen3_5
from bench.checkpoints.w8a8 import write_compressed_w8a8, write_modelslim
from npu.batch import EMPTY_STATE, Chunk, Scoring, Steps
from npu.config import footprint
from npu.config.folder import description_files, require_model
from npu.config.spec import ModelError, read_spec
from npu.distributed.shard import Shard
from npu.runner.dry_run import check_tensors
from npu.runner.language import LanguageRunner
from npu.weights.loader import Checkpoint
from tests.npu.quantization.test_gptq import BACKENDS, TOKENS, load
from tests.w8a8_oracle import W8A8Oracle, assert_rounds_alike, by_role

DOWN, QUERY = "model.layers.0.mlp.down_proj", "model.layers.0.self_attn.q_proj"
DESCRIPTION = "quant_model_description.json"
STATIC = partial(write_modelslim, recipe=by_role(rest="W8A8"))
DYNAMIC = partial(write_modelslim, recipe=by_role(rest="W8A8_DYNAMIC"))
EVERY_TYPE = by_role(k_proj="FLOAT", v_proj="W8A8_MIX", up_proj="W8A8_DYNAMIC", rest="W8A8")
WRITERS = {
    "static, with smoothed norms": partial(STATIC, smoothed=True),
    "static, with deq_scale in int64": partial(STATIC, in_int64=True),
    "dynamic": DYNAMIC,
    "every type, within one product": partial(write_modelslim, recipe=EVERY_TYPE),
    "compressed-tensors, dynamic": partial(write_compressed_w8a8, ignore=".*down_proj"),
    "compressed-tensors, static": partial(write_compressed_w8a8, static=True),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return qwen2(tmp_path_factory.mktemp("qwen2"), num_hidden_layers=1)


def logprobs(folder, backend="auto"):
    """Of a prompt, and then of tokens that are decoded one by one."""
    spec, scorings = read_spec(folder, "float32"), []
    runner = LanguageRunner(
        spec, num_blocks=4, tick=len, backend=backend, steps=Steps(state_pages=2)
    )
    for i, (start, end) in enumerate(pairwise([0, *range(50, 60)])):
        scorings.append(scoring := Scoring(TOKENS[start + 1 : end + 1]))
        pages = (i % 2 if i else EMPTY_STATE, (i + 1) % 2)
        runner.step([Chunk(TOKENS[start:end], start, range(4), scoring=scoring, pages=pages)])
    return [score.logprob for scoring in scorings for score in scoring.scores]


def expected_of(oracle):
    return oracle.logprobs(TOKENS)[range(59), TOKENS[1:]].tolist()


def edit_tensors(folder, edit):
    for file in folder.glob("*.safetensors"):
        tensors = {k: v.clone() for k, v in load_file(file).items()}
        if f"{DOWN}.weight" in tensors:
            edit(tensors)
            save_file(tensors, file)


@pytest.mark.parametrize("writer", WRITERS)
def test_every_back_end_does_the_documented_arithmetic(source, tmp_path, writer):
    quantized = WRITERS[writer](source, tmp_path)
    require_model(quantized)
    check_tensors(read_spec(quantized))
    expected = expected_of(W8A8Oracle(source, quantized))
    for backend in BACKENDS:
        assert_rounds_alike(found := logprobs(quantized, backend), expected)
    with pytest.raises(AssertionError):
        assert_rounds_alike(found, expected_of(W8A8Oracle(source, quantized, rounds=False)))


@pytest.mark.parametrize("delta_net", ["FLOAT", "W8A8_DYNAMIC"])
def test_qwen3_5_is_served_with_its_delta_net_in_floats_or_not(tmp_path, delta_net):
    kinds = ["linear_attention", "full_attention"]
    source = qwen3_5(tmp_path / "source", num_hidden_layers=2, layer_types=kinds)
    recipe = by_role(linear_attn=delta_net, rest="W8A8_DYNAMIC")
    check_tensors(read_spec(quantized := write_modelslim(source, tmp_path, recipe)))
    assert_rounds_alike(logprobs(quantized), expected_of(W8A8Oracle(source, quantized)))


def test_the_static_arithmetic_by_hand(source, tmp_path):
    def plant(tensors):
        tensors[f"{DOWN}.weight"].zero_()[0, :4] = torch.tensor([1, 10, -3, 100])
        tensors[f"{DOWN}.input_scale"].fill_(0.5)
        tensors[f"{DOWN}.input_offset"].fill_(-4)
        tensors[f"{DOWN}.quant_bias"][0] = 1000
        tensors[f"{DOWN}.deq_scale"][0] = 0x3E800000  # 0.25

    edit_tensors(quantized := STATIC(source, tmp_path, in_int64=True), plant)
    x = torch.zeros(1, 160)
    x[0, :4] = torch.tensor([3.25, 3.75, 900, 2])  # 2.5 and 3.5 round to even, and 1796 saturates
    weights = Checkpoint(read_spec(quantized), len)
    assert weights.projection(DOWN, 128, 160).read().multiply(x)[0, 0] == (2 + 40 - 381 + 1000) / 4
    shares = [
        weights.projection(DOWN, 128, 160, columns=own).read().multiply(x[:, own])[0, 0]
        for own in (range(2), range(2, 160))
    ]
    assert shares == [(2 + 40 + 1000) / 4, -381 / 4]


@pytest.mark.parametrize("writer", WRITERS)
def test_the_plan_has_the_size_that_a_worker_holds(source, tmp_path, writer):
    spec = read_spec(WRITERS[writer](source, tmp_path))
    store = LanguageRunner(spec, num_blocks=1, tick=len, backend="reference").store
    held = sum(tensor.nbytes for _, tensors in store for tensor in tensors.values())
    planned = footprint.language_weights(spec, Shard.of(spec), widened=True).total
    assert planned == pytest.approx(held, rel=0.01)


def test_the_description_is_part_of_the_model_and_a_stale_index_is_not(source, tmp_path):
    quantized = DYNAMIC(source, tmp_path)
    (quantized / "model.safetensors.index.json").write_text('{"weight_map": {"a": "gone"}}')
    assert DESCRIPTION in description_files(quantized)
    require_model(quantized)
    (quantized / "quant_model_weights.safetensors.index.json").unlink()
    (quantized / "model.safetensors.index.json").unlink()
    with pytest.raises(ModelError, match=r"not the quant_model_weights\.safetensors\.index\.json"):
        require_model(quantized)


def test_a_quantized_tower_passes_the_check_of_its_tensors(tmp_path):
    quantized = STATIC(qwen2_5_vl(tmp_path / "source"), tmp_path)
    check_tensors(spec := read_spec(quantized))
    qkv = Checkpoint(spec, len).projection("visual.blocks.0.attn.qkv", 480, 160, bias=True).read()
    assert qkv.kind == "w8a8" and qkv.bias is None


@pytest.mark.parametrize(
    ("writer", "damage", "complaint"),
    [
        (STATIC, lambda tensors: tensors.pop(f"{DOWN}.quant_bias"), "no tensor .*quant_bias"),
        (STATIC, lambda tensors: tensors[f"{DOWN}.input_scale"].zero_(), "never calibrated"),
        (DYNAMIC, lambda tensors: tensors[f"{DOWN}.weight_offset"][5].fill_(3), "asymmetric"),
        (
            DYNAMIC,
            lambda tensors: tensors.update({f"{DOWN}.weight": torch.ones(128, 160)}),
            r"F32 \[128, 160\].*int8",
        ),
    ],
)
def test_a_damaged_checkpoint_is_refused(source, tmp_path, writer, damage, complaint):
    edit_tensors(quantized := writer(source, tmp_path), damage)
    with pytest.raises(ModelError, match=complaint):
        load(quantized)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({f"{QUERY}.weight": "W4A8_DYNAMIC"}, f"{DESCRIPTION}: in {QUERY}.weight.*'W4A8_DYNAMIC'"),
        ({"kv_cache_type": "C8"}, "quantized attention .kv_cache_type C8"),
        ({f"{QUERY}.weight": "FLOAT"}, "q_proj.weight is I8"),
    ],
)
def test_a_description_that_is_not_served_names_the_cause(source, tmp_path, change, complaint):
    edit_json((quantized := STATIC(source, tmp_path)) / DESCRIPTION, **change)
    with pytest.raises(ModelError, match=complaint):
        load(quantized)


@pytest.mark.parametrize(
    ("path", "value", "complaint"),
    [
        ("weights.type", "float", "weights of the type 'float'"),
        ("weights.num_bits", 4, "scheme 'W4A8'"),
        ("weights.strategy", "block", "strategy 'block'"),
        ("weights.symmetric", False, "weights' symmetric False"),
        ("input_activations.symmetric", False, "activations' symmetric False"),
        ("format", "marlin-24", "format 'marlin-24'"),
        ("kv_cache_scheme", {"num_bits": 8}, "quantized KV cache"),
        ("sparsity_config", {"format": "sparse-24-bitmask"}, "sparse format"),
        ("ignore", ["re:("], "missing \\)"),
        ("quant_method", "ascend", f"{DESCRIPTION} is missing"),
    ],
)
def test_a_config_that_is_not_served_names_the_cause(source, tmp_path, path, value, complaint):
    file = write_compressed_w8a8(source, tmp_path) / "config.json"
    config = json.loads(file.read_text())["quantization_config"]
    part, _, key = path.rpartition(".")
    (config["config_groups"]["group_0"][part] if part else config)[key] = value
    edit_json(file, quantization_config=config)
    with pytest.raises(ModelError, match=f"config.json: quantization_config: .*{complaint}"):
        read_spec(file.parent)
