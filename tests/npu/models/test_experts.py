"""The families with a mixture of experts, against transformers and at their real sizes."""

import json
import shutil
from unittest.mock import Mock

import msgspec
import pytest
import torch
from safetensors.torch import load_file, save_file

from bench.checkpoints.builders import VOCAB, edit_json
from bench.checkpoints.experts import qwen3_5_moe, qwen3_moe, qwen3_vl_moe
from npu.backends.reference import ReferenceBackend
from npu.batch import Chunk, Sampling, Scoring
from npu.config import footprint
from npu.config.spec import ModelError, ModelSpec, read_spec
from npu.distributed.shard import Shard, workable_sizes
from npu.models.decoder import Decoder
from npu.runner.dry_run import check_tensors
from npu.runner.language import LanguageRunner
from npu.weights.loader import Checkpoint
from tests.npu.backends.cpu.builds import native as native
from tests.oracle import Oracle

TOKENS = torch.randint(400, [64], generator=torch.Generator().manual_seed(0)).tolist()
VARIANTS = {
    "qwen3-moe": (qwen3_moe, {}),
    "as transformers 5 saves it": (qwen3_moe, {"layout": "fused", "nested": True}),
    "with dense layers, not renormalized": (
        qwen3_moe,
        {
            "num_hidden_layers": 4,
            "decoder_sparse_step": 2,
            "mlp_only_layers": [3],
            "norm_topk_prob": False,
        },
    ),
    "qwen3-vl-moe": (qwen3_vl_moe, {}),
}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return qwen3_moe(tmp_path_factory.mktemp("qwen3-moe"))


def scores(spec, backend="auto"):
    runner, scoring = (
        LanguageRunner(spec, num_blocks=4, tick=len, backend=backend),
        Scoring(TOKENS[1:]),
    )
    runner.step([Chunk(TOKENS[:-1], 0, range(4), scoring=scoring)])
    return [score.logprob for score in scoring.scores]


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_log_probability_is_transformers_in_prefill_and_in_decode(variant, tmp_path):
    build, options = VARIANTS[variant]
    expected = Oracle(folder := build(tmp_path, **options)).logprobs(TOKENS)
    spec = read_spec(folder, "float32")
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(spec), type=ModelSpec) == spec
    check_tensors(spec)

    for backend in ("reference", "auto"):
        runner = LanguageRunner(spec, num_blocks=4, tick=len, backend=backend)
        runner.warm_up()
        runner.step([Chunk(TOKENS[:60], 0, range(4), scoring=(scoring := Scoring(TOKENS[1:61])))])
        got = [score.logprob for score in scoring.scores]
        assert got == pytest.approx(expected[range(60), TOKENS[1:61]].tolist(), abs=1e-4)
        # These steps are replays, and each token takes other experts.
        for at in range(60, 64):
            (draw,) = runner.step([Chunk([TOKENS[at]], at, range(4), Sampling(top_logprobs=VOCAB))])
            got = [logprob for _, logprob in sorted(draw.top)]
            assert got == pytest.approx(expected[at].tolist(), abs=1e-4)


@pytest.mark.parametrize("width", [64, 128], ids=["square gate_up_proj", "square down_proj"])
def test_every_layout_is_the_same_model_even_where_one_tensor_is_square(width, tmp_path):
    folders = [
        qwen3_moe(tmp_path / layout, layout=layout, moe_intermediate_size=width)
        for layout in ("apart", "fused", "transposed")
    ]
    for at_load in (None, "int8"):
        specs = (msgspec.structs.replace(read_spec(f), quantize_at_load=at_load) for f in folders)
        apart, fused, transposed = map(scores, specs)
        assert apart == fused == transposed


def test_int8_at_load_rounds_the_experts_and_leaves_the_router(published):
    spec = msgspec.structs.replace(read_spec(published), quantize_at_load="int8")
    Decoder(spec, Shard.of(spec), Checkpoint(spec, len), backend := ReferenceBackend(len))
    held = {key: {each.dtype for each in tensors.values()} for key, tensors in backend.store}
    assert [held[key] for key in held if "mlp.gate[" in key] == [{torch.float32}] * 2
    assert [torch.int32 in held[key] for key in held if "mlp.experts" in key] == [True] * 2
    errors = torch.tensor(scores(spec)) - torch.tensor(scores(read_spec(published)))
    assert 0 < errors.abs().median() < 0.05


@pytest.mark.parametrize("layout", ["apart", "transposed"])
def test_a_rank_holds_what_was_planned_and_a_successor_reads_nothing(layout, tmp_path):
    spec = read_spec(qwen3_moe(tmp_path, layout=layout))
    shards = [Shard.of(spec, rank, 4) for rank in range(4)]
    owned = [spec.text.experts.routing(shard).own for shard in shards]
    assert owned == [range(3), range(3, 6), range(6, 8), range(8, 10)]
    for shard in (shards[0], shards[3]):
        backend, first, second = ReferenceBackend(len), Checkpoint(spec, len), Checkpoint(spec, len)
        for weights in (first, second):
            Decoder(spec, shard, weights, backend)
            weights.finish()
        held = sum(each.nbytes for _, tensors in backend.store for each in tensors.values())
        assert held == footprint.language_weights(spec, shard).total
        assert second.bytes_read == 0


@pytest.mark.parametrize(
    ("shape", "billions", "sizes"),
    [
        ((48, 2048, 32, 768), 30.5, [1, 2, 4, 8, 16, 32]),
        ((94, 4096, 64, 1536), 235.1, [1, 2, 4, 8, 16, 32, 64]),
    ],
)
def test_the_published_models_are_planned_at_their_published_sizes(
    shape, billions, sizes, tmp_path
):
    keys = ("num_hidden_layers", "hidden_size", "num_attention_heads", "moe_intermediate_size")
    config = {"model_type": "qwen3_moe", "head_dim": 128, "torch_dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config | dict(zip(keys, shape, strict=True))))
    spec = read_spec(tmp_path)
    whole = footprint.language_weights(spec, Shard.of(spec)).total
    assert whole / 2e9 == pytest.approx(billions, abs=0.05)
    assert footprint.language_weights(spec, Shard.of(spec, 7, 8)).total < 1.03 * whole / 8
    assert workable_sizes(spec) == sizes


def test_the_plan_sizes_like_layers_once_and_tells_quantized_ones_apart(tmp_path, monkeypatch):
    def planned(quantized_layers):
        names = (f"model.layers.{i}.mlp.experts.0.up_proj.weight" for i in quantized_layers)
        description = json.dumps(dict.fromkeys(names, "W8A8_DYNAMIC"))
        (tmp_path / "quant_model_description.json").write_text(description)
        return footprint.language_weights(spec := read_spec(tmp_path), Shard.of(spec)).total

    config = {"model_type": "qwen3_moe", "num_hidden_layers": 94, "torch_dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(footprint, "_tensor", sized := Mock(wraps=footprint._tensor))
    assert planned([]) - planned([1, 50, 93]) == 3 * 128 * 768 * (2048 - 4)
    assert sized.call_count < 2 * 94


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"num_experts_per_tok": 11}, "cannot take 11 of 10 experts"),
        ({"num_experts": 0}, "num_experts"),
        ({"use_sliding_window": True}, "sliding-window"),
        ({"num_experts": 9}, r"mlp\.gate\.weight is F32 \[10, 128\]"),
        ({"moe_intermediate_size": 64}, r"experts\.0\.gate_proj\.weight is F32 \[96, 128\]"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(changes, complaint, published, tmp_path):
    folder = shutil.copytree(published, tmp_path / "model")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ModelError, match=complaint):
        check_tensors(read_spec(folder))


def test_a_missing_expert_is_named_and_so_are_too_few_for_the_ranks(tmp_path):
    spec = read_spec(qwen3_moe(tmp_path, num_experts=3))
    with pytest.raises(
        ModelError, match=r"more than the model's 3 experts; sizes that work: 1, 2$"
    ):
        Shard.of(spec, 0, 4)
    file = tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    del tensors[name := "model.layers.1.mlp.experts.2.up_proj.weight"]
    save_file(tensors, file)
    with pytest.raises(ModelError, match=f"has no tensor {name}"):
        check_tensors(spec)


def test_qwen3_5_has_its_shared_expert_in_either_published_layout(tmp_path):
    fused, apart = (qwen3_5_moe(tmp_path / each, layout=each) for each in ("fused", "apart"))
    expected = Oracle(fused).logprobs(TOKENS)[range(len(TOKENS) - 1), TOKENS[1:]].tolist()
    for folder, backend in ((fused, "auto"), (apart, "reference")):
        assert scores(read_spec(folder), backend) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("method", ["int8", "int4"])
def test_rounded_experts_are_cached_in_three_files_a_layer(method, tmp_path, monkeypatch):
    def load(rank):
        weights, backend = Checkpoint(spec, len), ReferenceBackend(len)
        Decoder(spec, Shard.of(spec, rank, 2), weights, backend)
        return {key: tensors for key, tensors in backend.store if "mlp.experts" in key}

    monkeypatch.setenv("XDG_CACHE_HOME", str(cache := tmp_path / "cache"))
    spec = read_spec(qwen3_moe(tmp_path / "model", layout="transposed"))
    spec = msgspec.structs.replace(spec, quantize_at_load=method)
    made = [load(rank) for rank in range(2)]
    assert len(list(cache.glob("vigil/weights/*/*.mlp.experts.*"))) == 2 * 2 * 3
    monkeypatch.delattr(f"npu.quantization.{method}.{method.title()}Form.make")
    torch.testing.assert_close([load(rank) for rank in range(2)], made, rtol=0, atol=0)


def test_a_model_that_has_packed_all_its_weights_needs_its_files_no_more(tmp_path, native):
    folder = qwen3_moe(tmp_path, dtype=torch.bfloat16, tie_word_embeddings=True)
    weights = Checkpoint(spec := read_spec(folder), len)
    model = Decoder(spec, Shard.of(spec), weights, native(spec.dtype))
    weights.finish()
    model.embed(tokens := torch.tensor(TOKENS), before := torch.empty(64, spec.text.hidden))
    (folder / "model.safetensors").write_bytes(b"")
    weights.watch.check()
    model.embed(tokens, after := torch.empty_like(before))
    assert torch.equal(before, after)
