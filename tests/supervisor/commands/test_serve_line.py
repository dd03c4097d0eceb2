"""What `vigil serve` makes of a whole line, with the model's files and the memory plan."""

import json
import shlex
from collections import Counter
from pathlib import Path

import pytest
from msgspec.structs import replace

from actors.api.inputs.model_rules import Defaults, ModelRules
from actors.planning.fit import require_fit
from conf.loader import ConfError
from npu.config.identity import fingerprint
from npu.config.spec import read_spec
from npu.quantization.methods import Scheme
from supervisor.__main__ import _parser
from supervisor.commands.flags.model import choose_model
from supervisor.commands.flags.settings import load_accepted
from supervisor.commands.flags.vllm import parse_flags
from tests.published import describe_w8a8, write_config

MANUAL = Path(__file__).parents[3] / "docs/migrating.md"
TEXT, VISION = "qwen2-32b-gptq", "qwen2.5-vl-7b-epd"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


def check(folder, words, cards=8, card_mb=65536):
    """As --check for Ascend cards, up to the files that a plan does not need."""
    words = shlex.split(words) if isinstance(words, str) else words
    host = ["--device", "npu", "--set", f"memory.cards_mb={[card_mb] * cards}"]
    flags = parse_flags(_parser(), [str(folder), *words, *host], takes_model=True)
    conf, model = choose_model(load_accepted(flags), flags.problems, for_plan=True)
    require_fit(conf, model)
    return conf, model


def test_auto_is_the_longest_context_that_fits(tmp_path):
    folder = write_config(tmp_path, VISION)
    conf, model = check(folder, "--max-model-len auto")
    assert conf.model.max_len == model.text.max_positions

    small = {"cards": 3, "card_mb": 24000}
    longest = check(folder, "--max-model-len auto", **small)[0].model.max_len
    assert model.block_size < longest < model.text.max_positions
    with pytest.raises(ConfError, match="does not fit"):
        check(folder, f"--max-model-len {longest + model.block_size}", **small)

    stated = check(folder, "--max-model-len auto --kv-cache-memory-bytes 56M")[0]
    assert stated.model.max_len == 56 * 2**20 // model.kv_bytes_per_token


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("layout", ["text", "vision", "nested"])
def test_an_override_equals_the_same_edit_of_config_json(tmp_path, key, layout):
    name = TEXT if layout == "text" else VISION
    folder = write_config(tmp_path / "plain", name)
    config = json.loads((folder / "config.json").read_text())
    sections = {k: v for k, v in config.get("rope_scaling", {}).items() if k == "mrope_section"}
    edited = write_config(tmp_path / "edited", name, rope_scaling=YARN | sections, rope_theta=5e6)
    if layout == "nested":
        text = {k: v for k, v in config.items() if k not in ("vision_config", "rope_scaling")}
        text["rope_parameters"] = sections | {"rope_theta": text.pop("rope_theta")}
        write_config(folder, name, text_config=text)

    overrides = json.dumps({key: YARN, "rope_theta": 5e6})
    model = check(folder, ["--hf-overrides", overrides, "-tp", "4"])[1]
    assert model.text == read_spec(edited).text != read_spec(folder).text


def test_null_removes_a_key_and_an_override_makes_another_model(tmp_path):
    plain = check(write_config(tmp_path / "plain", TEXT), "")[1]
    folder = write_config(tmp_path / "scaled", TEXT, rope_scaling=YARN)
    model = replace(
        check(folder, "--hf-overrides.rope_scaling null")[1], weights=plain.descriptions
    )
    assert model.text == plain.text
    assert fingerprint(model) != fingerprint(replace(model, config_overrides={}))


def test_the_sampling_defaults_come_from_where_the_flags_say(tmp_path):
    folder = write_config(tmp_path / "model", TEXT)
    (folder / "generation_config.json").write_text('{"do_sample": false, "top_k": 5}')
    (tmp_path / "generation_config.json").write_text('{"top_p": 0.5}')

    def defaults(words):
        return ModelRules.of(check(folder, words)[1]).defaults

    assert defaults("--generation-config auto") == Defaults(do_sample=False, top_k=5)
    assert defaults("--generation-config vllm") == Defaults()
    assert defaults(f"--generation-config {tmp_path}") == Defaults(top_p=0.5)
    warm = "--override-generation-config.temperature 0.3"
    assert defaults(warm) == Defaults(temperature=0.3, top_k=5)
    with pytest.raises(ConfError, match=r"model\.sampling\.temprature is not one of"):
        defaults("--override-generation-config.temprature 0.3")


def test_the_models_refusal_and_the_plans_join_those_of_the_flags(tmp_path):
    folder = write_config(tmp_path, TEXT)
    with pytest.raises(ConfError, match=r"\(1\) --enable-lora.*\(2\) the memory plan does not fit"):
        check(folder, "--enable-lora", card_mb=8000)
    (folder / "quant_model_description.json").write_text('{"a.weight": "W4A8_DYNAMIC"}')
    with pytest.raises(ConfError, match=r"\(1\) --load-format.*\(2\) .*a.weight.*'W4A8_DYNAMIC'"):
        check(folder, "--load-format sharded_state --quantization ascend")


def test_quantization_ascend_rounds_a_float_model_and_leaves_a_w8a8_one_as_it_is(tmp_path):
    folder = write_config(tmp_path, VISION)
    assert check(folder, "--quantization ascend")[1].quantized_schemes == (Scheme(8),)
    _, model = check(describe_w8a8(folder), "--quantization ascend")
    assert model.quantized_schemes == (Scheme(8, 0, "dynamic"),)


@pytest.fixture(scope="module")
def tutorials(shared_data):
    if not (file := shared_data / "vllm" / "tutorial_lines.jsonl").exists():
        pytest.skip("the outside test data has no lines from vllm-ascend's tutorials")
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_every_flag_of_the_tutorials_is_known(tutorials):
    for line in tutorials:
        problems = parse_flags(_parser(), line["words"], takes_model=True).problems
        assert not [each for each in problems if "unknown flag" in each], line["page"]
    assert f"have {len(tutorials)} `vllm serve` lines" in MANUAL.read_text()


def published(folder, name):
    if name == "Qwen2.5-VL-7B":
        return write_config(folder, VISION)
    layers, hidden, intermediate, heads = {
        "Qwen2.5-72B": (80, 8192, 29568, 64),
        "Qwen3-8B": (36, 4096, 12288, 32),
        "Qwen3-14B": (40, 5120, 17408, 40),
        "Qwen3-32B": (64, 5120, 25600, 64),
    }[name]
    qwen3 = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "max_position_embeddings": 40960,
    }
    return write_config(
        folder,
        TEXT,
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_attention_heads=heads,
        head_dim=128,
        torch_dtype="bfloat16",
        quantization_config=None,
        **(qwen3 if name.startswith("Qwen3") else {}),
    )


def test_a_tutorials_line_passes_as_it_is_or_after_what_its_one_message_says(tutorials, tmp_path):
    outcomes = Counter()
    for index, line in enumerate(each for each in tutorials if each["model"]):
        folder, words = published(tmp_path / str(index), line["model"]), line["words"][1:]
        if line["modelslim"]:
            describe_w8a8(folder)
        try:
            check(folder, words)
            outcomes["passes"] += 1
        except ConfError as refusal:
            for at in reversed(range(len(words))):
                if words[at].startswith("--") and f"{words[at]}: " in str(refusal):
                    del words[at : at + 2]
            check(folder, words)
            outcomes["sharded" if "--load-format" in str(refusal) else "flags"] += 1
    manual = " ".join(MANUAL.read_text().split())
    assert f"{outcomes.total()} of them serve Qwen2.5, Qwen2.5-VL or dense Qwen3" in manual
    assert f"| {outcomes['passes']} | Pass as they are" in manual
    assert f"| {outcomes['sharded']} | Load a checkpoint" in manual
    assert f"| {outcomes['flags']} | Start one half" in manual
