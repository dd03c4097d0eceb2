"""Each family's language model against transformers, and the configs that are refused."""

import json

import msgspec
import pytest
import torch
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from bench.checkpoints.builders import FAMILIES, VOCAB, edit_json
from npu.batch import Chunk, Sampling, Scoring
from npu.config.spec import ModelError, ModelSpec, read_spec
from npu.models.rotary import Rotary
from npu.runner.language import LanguageRunner
from tests.oracle import Oracle

TRAINED = "original_max_position_embeddings"
LLAMA_3_2_BAND = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, TRAINED: 8192}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, TRAINED: 64}
SHORT = {"max_position_embeddings": 256}
VARIANTS = {
    "llama3": ("llama3", {}),
    "llama3 untied, with biases": (
        "llama3",
        {"tie_word_embeddings": False, "attention_bias": True, "mlp_bias": True, "nested": True},
    ),
    "qwen2": ("qwen2", {}),
    "qwen2 tied, in bfloat16": ("qwen2", {"tie_word_embeddings": True, "dtype": torch.bfloat16}),
    "qwen2 with YaRN": ("qwen2", {"rope_parameters": YARN, **SHORT}),
    "qwen3": ("qwen3", {}),
    "qwen3 with biases and its own YaRN": (
        "qwen3",
        {
            "rope_parameters": YARN | {"attention_factor": 0.8, "beta_fast": 4, "beta_slow": 2},
            "attention_bias": True,
            "nested": True,
            **SHORT,
        },
    ),
    "qwen2.5-vl": ("qwen2.5-vl", {}),
    "qwen2.5-vl tied": ("qwen2.5-vl", {"tie_word_embeddings": True, "nested": True}),
}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return {name: build(tmp_path_factory.mktemp(name)) for name, build in FAMILIES.items()}


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_log_probability_is_transformers_in_prefill_and_in_decode(variant, tmp_path):
    family, options = VARIANTS[variant]
    folder = FAMILIES[family](tmp_path, **options)
    tokens = torch.randint(400, [100], generator=torch.Generator().manual_seed(0)).tolist()
    expected = Oracle(folder).logprobs(tokens)
    spec = read_spec(folder, "float32")
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(spec), type=ModelSpec) == spec

    for backend in ("reference", "auto"):
        runner = LanguageRunner(spec, num_blocks=8, tick=len, backend=backend)
        runner.warm_up()
        scoring = Scoring(tokens[1:91])
        runner.step([Chunk(tokens[:90], 0, range(8), scoring=scoring)])
        got = [score.logprob for score in scoring.scores]
        assert got == pytest.approx(expected[range(90), tokens[1:91]].tolist(), abs=1e-4)
        for at in range(90, 100):
            (draw,) = runner.step([Chunk([tokens[at]], at, range(8), Sampling(top_logprobs=VOCAB))])
            got = [logprob for _, logprob in sorted(draw.top)]
            assert got == pytest.approx(expected[at].tolist(), abs=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_both_forms_of_a_config_mean_the_same_model(family, published, tmp_path):
    flat, nested = published[family], FAMILIES[family](tmp_path, nested=True)
    assert "rope_parameters" not in (flat / "config.json").read_text()
    assert "rope_parameters" in (nested / "config.json").read_text()
    assert msgspec.structs.replace(read_spec(nested), folder=str(flat)) == read_spec(flat)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_key_that_is_left_out_has_transformers_default(family, published, copy_of):
    path = copy_of(published[family]) / "config.json"
    config = json.loads(path.read_text())
    bare = {key: config[key] for key in ("architectures", "model_type")}
    if "vision_config" in config:
        bare["vision_config"] = {"out_hidden_size": 8192}
    path.write_text(json.dumps(bare))
    whole = AutoConfig.from_pretrained(path.parent)
    spec, theirs = read_spec(path.parent), whole.get_text_config().to_dict()
    theirs |= theirs.pop("rope_parameters")
    pairs = [(spec.text, theirs), (spec.vision, whole.to_dict().get("vision_config"))]
    for ours, expected in ((json.loads(msgspec.json.encode(a)), b) for a, b in pairs if a):
        shared = ours.keys() & expected.keys()
        assert len(shared) >= 9
        assert {key: ours[key] for key in shared} == {key: expected[key] for key in shared}


@pytest.mark.parametrize(
    ("family", "theta", "scaling"),
    [
        ("llama3", 5e5, {"rope_type": "llama3", "factor": 32.0, **LLAMA_3_2_BAND}),
        ("qwen3", 1e6, {"rope_type": "yarn", "factor": 4.0, TRAINED: 32768}),
    ],
)
def test_published_scalings_turn_as_transformers_does_to_the_contexts_end(
    published, copy_of, family, theta, scaling
):
    folder, far = copy_of(published[family]), torch.arange(1, 131072, 1023, dtype=torch.int32)
    real = {"head_dim": 128, "max_position_embeddings": 131072, "rope_theta": theta}
    edit_json(folder / "config.json", rope_scaling=scaling, **real)
    cos, sin = LlamaRotaryEmbedding(AutoConfig.from_pretrained(folder))(torch.ones(1), far[None])
    out = Rotary(read_spec(folder).text)(far[:, None])
    expected = torch.cat([cos[0, :, :64], sin[0, :, :64]], dim=1)
    torch.testing.assert_close(out, expected, atol=1e-4, rtol=0)


def test_a_position_turns_alike_from_the_table_and_beside_one_beyond_its_end(published):
    text = read_spec(published["qwen2"]).text
    rotary, last = Rotary(text), text.max_positions - 1
    places = torch.tensor([[last], [0], [last // 2], [0], [2 * last + 999]], dtype=torch.int32)
    computed = rotary(places)
    for rows in (1, 4, 4):
        assert torch.equal(rotary(places[:rows]), computed[:rows])


def test_yarn_stretches_the_context_as_qwen_says_to_turn_it_on(published, copy_of):
    folder = copy_of(published["qwen2"])
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
    edit_json(folder / "config.json", rope_scaling=scaling)
    assert read_spec(folder).text.max_positions == 16384


@pytest.mark.parametrize(
    ("family", "changes", "complaint"),
    [
        (
            "qwen3",
            {"architectures": ["Qwen3NextForCausalLM"]},
            "Next.*supported: .*Qwen3ForCausalLM",
        ),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "sliding-window"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "sliding-window"),
        ("qwen2.5-vl", {"use_sliding_window": True, "max_window_layers": 0}, "sliding-window"),
        ("qwen2", {"model_type": "qwen3"}, "model_type 'qwen3'"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention"),
        ("qwen2", {"rope_scaling": {"type": "dynamic"}}, "'dynamic'.*default, llama3, yarn"),
        ("qwen2", {"rope_scaling": {"type": "mrope"}}, "'mrope'"),
        ("qwen2", {"rope_scaling": YARN | {"mscale": 2}}, "yarn.*mscale"),
        ("qwen2", {"rope_scaling": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("qwen3", {"attention_bias": "yes"}, "bool"),
        ("qwen2.5-vl", {"rope_scaling": None}, r"mrope_section \[16, 24, 24\].* 8 pairs"),
        ("qwen2.5-vl", {"rope_scaling": {"mrope_interleaved": True}}, "mrope_interleaved"),
        ("qwen2.5-vl", {"vision_config": {"hidden_act": "gelu"}}, "hidden_act 'gelu'"),
        ("qwen2.5-vl", {"vision_config": {}}, "out_hidden_size 3584.*128"),
        ("qwen2.5-vl", {"vision_config": {"out_hidden_size": 128, "num_heads": 3}}, "divide"),
    ],
)
def test_an_option_that_would_be_served_wrongly_is_refused(
    published, copy_of, family, changes, complaint
):
    folder = copy_of(published[family])
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ModelError, match=complaint):
        read_spec(folder)
