"""GPTQ-Int8 checkpoints against transformers on the floats that they stand for."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from bench.checkpoints.builders import VOCAB, edit_json, qwen2
from bench.checkpoints.gptq import write_gptq
from npu.backends.cpu.builds import is_built, supported_instruction_sets
from npu.batch import Chunk, Sampling, Scoring
from npu.config.spec import ModelError, read_spec
from npu.runner.language import LanguageRunner
from npu.weights.loader import Checkpoint
from tests.oracle import Oracle
from tests.published import GPTQ

BACKENDS = ["reference", *filter(is_built, supported_instruction_sets())]
TOKENS = torch.randint(400, [60], generator=torch.Generator().manual_seed(0)).tolist()
DOWN = "model.layers.1.mlp.down_proj"
RECIPES = {
    "Qwen's": {"sym": True},
    "the first format, with zeros of its own": {},
    "the second format": {"format": "gptq_v2"},
    "per channel": {"group_size": -1},
    "a last group that is short": {"group_size": 48, "format": "gptq_v2"},
    "desc_act": {"desc_act": True},
    "desc_act in the second format": {"desc_act": True, "format": "gptq_v2", "group_size": 128},
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return qwen2(tmp_path_factory.mktemp("qwen2"), dtype=torch.float16)


def load(folder, backend="auto", dtype="float32"):
    return LanguageRunner(read_spec(folder, dtype), num_blocks=4, tick=len, backend=backend)


def assert_matches(runner, expected, bound):
    scoring = Scoring(TOKENS[1:56])
    runner.step([Chunk(TOKENS[:55], 0, range(4), scoring=scoring)])
    got = [score.logprob for score in scoring.scores]
    assert got == pytest.approx(expected[range(55), TOKENS[1:56]].tolist(), abs=bound)
    for at in range(55, 60):
        everything = Sampling(top_logprobs=expected.shape[1])
        (draw,) = runner.step([Chunk([TOKENS[at]], at, range(4), everything)])
        got = [logprob for _, logprob in sorted(draw.top)]
        assert got == pytest.approx(expected[at].tolist(), abs=bound)


def edit_tensors(folder, edit):
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_back_end_gives_transformers_log_probabilities(source, tmp_path, recipe):
    quantized, floats = write_gptq(source, tmp_path, **RECIPES[recipe])
    expected = Oracle(floats).logprobs(TOKENS)
    for backend in BACKENDS:
        assert_matches(load(quantized, backend), expected, 1e-4)


@pytest.mark.parametrize(("dtype", "bound"), [("auto", 0.01), ("bfloat16", 0.1)])
def test_16_bit_dtypes_stay_near_transformers(source, tmp_path, dtype, bound):
    quantized, floats = write_gptq(source, tmp_path)
    assert_matches(load(quantized, dtype=dtype), Oracle(floats).logprobs(TOKENS), bound)


def test_the_head_may_be_quantized_too(tmp_path):
    source = qwen2(tmp_path / "source", vocab_size=VOCAB + 1)
    quantized, floats = write_gptq(source, tmp_path, head=True)
    assert_matches(load(quantized), Oracle(floats).logprobs(TOKENS), 1e-4)


def test_the_layout_is_the_published_one(source, tmp_path):
    """Words worked out by hand, so that the writer in these tests cannot share a mistake."""
    quantized, _ = write_gptq(source, tmp_path, group_size=-1)

    def plant(tensors):
        tensors[f"{DOWN}.qweight"][0, :2] = torch.tensor([0x7F818004, 0x01020304])
        tensors[f"{DOWN}.qzeros"][0, 0] = 0x0000FF7F  # zeros of 128, 0, 1 and 1
        tensors[f"{DOWN}.scales"][0, :2] = torch.tensor([0.5, 2.0])

    edit_tensors(quantized, plant)
    down = Checkpoint(read_spec(quantized), len).projection(DOWN, 128, 160).read()
    weights = down.dequantize()[:2, :4]
    assert weights.tolist() == [[-62, 0, 0.5, -0.5], [8, 6, 4, 2]]


@pytest.mark.parametrize("recipe", ["per channel", "a last group that is short", "desc_act"])
@pytest.mark.parametrize(
    ("rows", "columns"), [(range(5, 70), range(160)), (range(128), range(100, 156))]
)
def test_a_slice_is_that_part_of_the_weight_at_a_byte_each(source, tmp_path, recipe, rows, columns):
    quantized, floats = write_gptq(source, tmp_path, **RECIPES[recipe])
    whole = load_file(floats / "model.safetensors")[f"{DOWN}.weight"]
    weights = Checkpoint(read_spec(quantized), len)
    part = weights.projection(DOWN, 128, 160, rows=rows, columns=columns).read()
    assert part.words.nbytes == len(rows) * len(columns)
    assert torch.equal(part.dequantize(), whole[rows][:, columns])


def test_groups_in_order_need_no_g_idx(source, tmp_path):
    quantized, floats = write_gptq(source, tmp_path)
    edit_tensors(quantized, lambda tensors: tensors.pop(f"{DOWN}.g_idx"))
    assert_matches(load(quantized), Oracle(floats).logprobs(TOKENS), 1e-4)


def test_projections_that_run_as_one_may_be_quantized_in_part(source, tmp_path):
    quantized, floats = write_gptq(source, tmp_path, format="gptq_v2")
    keys = "model.layers.0.self_attn.k_proj"

    def unquantize_keys(tensors):
        for name in ("qweight", "qzeros", "scales", "g_idx"):
            del tensors[f"{keys}.{name}"]
        tensors[f"{keys}.weight"] = load_file(floats / "model.safetensors")[f"{keys}.weight"]

    edit_tensors(quantized, unquantize_keys)
    assert_matches(load(quantized), Oracle(floats).logprobs(TOKENS), 1e-4)


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda tensors: tensors.pop(f"{DOWN}.g_idx"), "no tensor .*g_idx"),
        (lambda tensors: tensors.pop(f"{DOWN}.qzeros"), "no tensor .*qzeros"),
        (lambda tensors: tensors[f"{DOWN}.g_idx"][7].fill_(5), "g_idx names a group outside the 5"),
        (lambda tensors: tensors[f"{DOWN}.g_idx"][7].fill_(-1), "g_idx names a group outside"),
        (lambda tensors: tensors[f"{DOWN}.bias"].fill_(1), "has .*down_proj.bias"),
    ],
)
def test_a_damaged_checkpoint_is_refused(source, tmp_path, damage, complaint):
    quantized, _ = write_gptq(source, tmp_path, desc_act=True)
    edit_tensors(quantized, damage)
    with pytest.raises(ModelError, match=complaint):
        load(quantized)


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        (GPTQ | {"bits": 3}, "bits 3.*only 4, 8"),
        (GPTQ | {"quant_method": "fp8"}, "'fp8'.*only 'gptq', 'awq'"),
        (GPTQ | {"checkpoint_format": "marlin"}, "'marlin'"),
        (GPTQ | {"format": "bitblas"}, "'bitblas'"),
        (GPTQ | {"is_marlin_format": True}, "'marlin'"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype"),
        (GPTQ | {"dynamic": {"+:.*mlp.*": {"bits": 4}}}, "dynamic"),
        (GPTQ | {"group_size": 0}, "group_size 0"),
        (GPTQ | {"group_size": 64}, r"scales is F16 \[4, 128\].*\[2, 128\]"),
        (GPTQ | {"group_size": 16}, r"scales is F16 \[4, 128\].*\[8, 128\]"),
        (None, "no quantization_config"),
    ],
)
def test_a_config_that_does_not_describe_the_tensors_is_refused(
    source, tmp_path, config, complaint
):
    quantized, _ = write_gptq(source, tmp_path)
    edit_json(quantized / "config.json", quantization_config=config)
    with pytest.raises(ModelError, match=complaint):
        load(quantized)
