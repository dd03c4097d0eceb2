import json
import subprocess
import sys

import msgspec
import pytest

from npu.config.spec import ModelError, ModelSpec, read_spec, weight_files


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_spec_needs_no_weights_and_survives_the_wire(smolvlm, copy_of):
    spec = read_spec(copy_of(smolvlm), processor={"size": {"longest_edge": 1024}})
    assert (spec.text.layers, spec.text.kv_heads, spec.text.head_dim) == (30, 3, 64)
    assert (spec.dtype, spec.image_placeholder) == ("bfloat16", "<image>")
    assert spec.kv_bytes_per_token == 3 * 30 * 2 * 64 * 2
    assert spec.embedding_bytes_per_token == 576 * 2
    assert spec.max_image_rows == 5 * 64
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(spec), type=ModelSpec) == spec


def test_end_tokens_come_from_both_configs(smollm, copy_of):
    folder = copy_of(smollm)
    edit(folder / "generation_config.json", eos_token_id=[7, 8])
    assert read_spec(folder).eos_tokens == (7, 8, 2)
    (folder / "generation_config.json").unlink()
    assert read_spec(folder).eos_tokens == (2,)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"architectures": ["GPT2Model"]}, "GPT2Model is not supported.*LlamaForCausalLM"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "llama3.*low_freq_factor"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope scaling.*linear"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope scaling.*yarn"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 8}}, "quantization_config"),
        ({"hidden_act": "relu"}, "hidden_act 'relu'"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_key_value_heads": 2}, "9 heads cannot share 2"),
        ({"torch_dtype": "float64"}, "float64"),
    ],
)
def test_a_config_that_would_be_served_wrongly_is_refused(smollm, copy_of, changes, complaint):
    folder = copy_of(smollm)
    edit(folder / "config.json", **changes)
    with pytest.raises(ModelError, match=complaint):
        read_spec(folder)


@pytest.mark.parametrize("text", [None, "{", "[]"])
def test_a_missing_or_broken_config_is_named(tmp_path, text):
    if text:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(ModelError, match=r"config\.json"):
        read_spec(tmp_path)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"sise": {"longest_edge": 512}}, "sise.longest_edge.*model.processor.size.longest_edge"),
        ({"size": {"longest_egde": 512}}, "size.longest_egde.*model.processor.size.longest_edge"),
        ({"size": 512}, "size.*model.processor.size.longest_edge"),
        ({"size": {"longest_edge": "big"}}, "size.longest_edge: Expected `int`"),
        ({"size": {"longest_edge": 0}}, "size.longest_edge"),
        ({"size": {"longest_edge": 4000}}, "size.longest_edge: at most 3072"),
        ({"max_image_size": {"longest_edge": 256}}, "max_image_size.longest_edge: must be 512"),
        ({"do_resize": False}, "do_resize"),
        ({"image_std": [0.5, 0.0, 0.5]}, "image_std"),
        ({"image_mean": [0.5]}, "image_mean"),
    ],
)
def test_an_unusable_processor_option_is_named(smolvlm, options, complaint):
    with pytest.raises(ModelError, match=f"model.processor.{complaint}"):
        read_spec(smolvlm, processor=options)


def test_a_text_model_takes_no_processor_options(smollm):
    with pytest.raises(ModelError, match=r"model\.processor\.size .*no images"):
        read_spec(smollm, processor={"size": {"longest_edge": 512}})


def test_weight_files_follow_the_index_if_there_is_one(smollm, tiny_llama):
    assert weight_files(smollm) == ["model.safetensors"]
    shards = sorted(path.name for path in tiny_llama.glob("*.safetensors"))
    assert len(shards) > 1
    assert weight_files(tiny_llama) == shards


def test_what_the_supervisor_imports_loads_no_torch():
    code = (
        "import sys, npu.config.spec, npu.multimodal.layout, npu.batch;"
        "import npu.platform.threads, npu.platform.preload;"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
