"""Qwen3.5's files, its plan and its whole model on each device, against transformers."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

from actors.api.inputs.tokenizer.chat import ChatTokenizer
from actors.planning.memory_plan import Sizes
from actors.planning.report import describe
from actors.planning.state_plan import StatePlan
from bench.checkpoints import builders
from bench.checkpoints.builders import QWEN_TOKENS, edit_json
from bench.checkpoints.qwen3_5 import qwen3_5, text_config
from conf.loader import ConfError, load
from npu.batch import EMPTY_STATE, Chunk, Scoring, Steps
from npu.config.spec import ModelError, read_spec
from npu.distributed.shard import workable_sizes
from npu.runner.dry_run import check_tensors
from npu.runner.language import LanguageRunner
from tests.npu.backends.test_conformance_of_models import ASCEND, on_both
from tests.npu.quantization.test_experts import WEIGHT_ONLY
from tests.oracle import Oracle

OPTIONS = {"num_blocks": 6, "steps": Steps(max_tokens=96, state_pages=2)}
TOKENS = torch.randint(400, (90,), generator=torch.Generator().manual_seed(0)).tolist()
OF_27B = {
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "linear_num_value_heads": 48,
    "max_position_embeddings": 262144,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return qwen3_5(tmp_path_factory.mktemp("qwen3.5"))


@pytest.fixture(scope="module")
def of_27b(tmp_path_factory):
    config = {"architectures": ["Qwen3_5ForCausalLM"], "dtype": "bfloat16", **OF_27B}
    (path := tmp_path_factory.mktemp("27b") / "config.json").write_text(json.dumps(config))
    return read_spec(path.parent)


def scores(runner, cuts):
    """The log-probabilities of TOKENS, in steps that end at `cuts`."""
    got, start, source = [], 0, EMPTY_STATE
    for step, end in enumerate(cuts):
        scoring, pages = Scoring(TOKENS[start + 1 : end + 1]), (source, source := step % 2)
        runner.step([Chunk(TOKENS[start:end], start, range(6), scoring=scoring, pages=pages)])
        got, start = got + [each.logprob for each in scoring.scores], end
    return got


def expected(folder, count=89):
    return Oracle(folder).logprobs(TOKENS)[range(count), TOKENS[1 : count + 1]].tolist()


@pytest.mark.parametrize("backend", ["reference", "auto"])
def test_any_chunks_give_transformers_logprobs(folder, backend):
    runner = LanguageRunner(read_spec(folder), tick=len, backend=backend, **OPTIONS)
    runner.warm_up()
    for cuts in ([89], [1, 3, 4, 5, 70, 71, 89]):
        assert scores(runner, cuts) == pytest.approx(expected(folder), abs=1e-4)


@pytest.mark.parametrize(
    "subject", [*ASCEND, pytest.param("cuda-interpreted", marks=pytest.mark.heavy), "cuda-device"]
)
def test_a_card_passes_its_self_test_and_gives_them_in_16_bits(subject, folder, monkeypatch):
    _, on_card = on_both(subject, monkeypatch, LanguageRunner, folder, **OPTIONS)
    assert scores(on_card, [10, 11, 12]) == pytest.approx(expected(folder, 12), abs=0.05)


def test_the_language_model_alone_loads_with_yarn_and_beside_its_mtp_head(tmp_path):
    text = text_config()
    text["rope_parameters"] |= {"rope_type": "yarn", "factor": 4.0}
    text["rope_parameters"] |= {"original_max_position_embeddings": 1024}
    builders.write_qwen_tokenizer(tmp_path, builders.STRING_CONTENT)
    model = builders.randomize(
        transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**text))
    )
    model.save_pretrained(tmp_path)
    wanted = expected(tmp_path)
    tensors = model.state_dict() | {"mtp.fc.weight": torch.zeros(128, 256)}
    save_file(tensors, tmp_path / "model.safetensors")
    runner = LanguageRunner(read_spec(tmp_path), tick=len, **OPTIONS)
    assert scores(runner, [40, 89]) == pytest.approx(wanted, abs=1e-4)


def test_a_turn_ends_at_either_token_and_combining_marks_count_as_letters(folder):
    assert set(read_spec(folder).eos_tokens) == {QWEN_TOKENS["endoftext"], QWEN_TOKENS["im_end"]}
    theirs = transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer.pre_tokenizer
    ours, text = ChatTokenizer(folder, None)._tokenizer.pre_tokenizer, "नमस्ते สวัสดี, it's 12!\u0301"
    assert ours.pre_tokenize_str(text) == theirs.pre_tokenize_str(text)
    assert len(ours.pre_tokenize_str("नमस्ते")) == 1


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"layer_types": ["linear_attention"] * 4}, "layer_types"),
        ({"layer_types": ["full_attention"] * 3}, "layer_types"),
        ({"layer_types": ["sliding_attention"] * 4}, "layer_types"),
        ({"linear_num_value_heads": 10}, "linear_num_value_heads"),
        ({"head_dim": 32}, "mrope_section"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"attn_output_gate": False}, "attn_output_gate"),
    ],
)
def test_a_config_that_would_be_wrong_is_refused(folder, copy_of, change, named):
    path = copy_of(folder) / "config.json"
    edit_json(path, text_config=json.loads(path.read_text())["text_config"] | change)
    with pytest.raises(ModelError, match=named):
        read_spec(path.parent)


def test_the_27b_has_its_published_sizes_and_its_plan_counts_the_states(of_27b):
    assert of_27b.kv_bytes_per_token == 64 << 10
    assert of_27b.state_bytes == (144 << 20) + 48 * 3 * 10240 * 4
    assert workable_sizes(of_27b) == [1, 2, 4, 8]

    def conf(*settings):
        cards = ("memory.cards_mb=[65536,65536]", "decode.tensor_parallel=2", "prefill.replicas=0")
        return load(None, [f"model.name={of_27b.folder}", "model.max_len=32768", *cards, *settings])

    sizes = Sizes.of(conf(), of_27b, on_cards=True)
    blocks, (card, *_) = sizes.kv_blocks["decode"], sizes.devices
    states = StatePlan.of(conf(), of_27b, "decode").pages(blocks) * of_27b.state_bytes
    assert states == pytest.approx(blocks * of_27b.block_size * (64 << 10), rel=0.01)
    assert card.kv(sizes.kv_blocks) == pytest.approx(states, rel=0.01)
    assert sizes.fits and card.budget - card.used(sizes.kv_blocks) < of_27b.state_bytes

    fewer = conf("engine.state_cache_mb=3000")
    assert Sizes.of(fewer, of_27b, on_cards=True).kv_blocks["decode"] > 1.8 * blocks
    lines = "\n".join(describe(fewer, of_27b, on_cards=True))
    assert "20 recurrent states of 150 MB" in lines and "for 10 requests at once" in lines
    for key, needs in [("engine.state_cache_mb=200", "299"), ("transfer.capacity_mb=2", "3.12")]:
        with pytest.raises(ConfError, match=f"{key.partition('=')[0]} is .* needs {needs}"):
            Sizes.of(conf(key), of_27b, on_cards=True)


@pytest.mark.parametrize("form", ["GPTQ-Int4", "GPTQ-Int8 with desc_act", "AWQ"])
def test_weight_only_formats_are_the_floats_that_they_stand_for(form, tmp_path):
    """The queries, gates, keys and values are slices of quantized tensors."""
    source = qwen3_5(tmp_path / "source", linear_num_value_heads=8, linear_key_head_dim=16)
    quantized, floats = WEIGHT_ONLY[form](source, tmp_path)
    check_tensors(spec := read_spec(quantized, "float32"))
    runner = LanguageRunner(spec, tick=len, **OPTIONS)
    assert scores(runner, [40, 89]) == pytest.approx(expected(floats), abs=2e-4)
