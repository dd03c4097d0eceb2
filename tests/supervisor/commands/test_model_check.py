import shutil

import pytest

from actors.planning.devices import model_for
from bench.checkpoints import builders, gptq
from bench.checkpoints.builders import edit_json
from conf.schema import Conf, ModelConf
from npu.config.spec import ModelError, read_spec
from npu.runner.dry_run import check_tensors
from supervisor.commands.model_check import check_files
from supervisor.commands.startup_log import describe_model


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return builders.qwen2_5_vl(tmp_path_factory.mktemp("original"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        ("tokenizer.json", {"model": {}}, r"tokenizer\.json is not a valid tokenizer"),
        ("tokenizer_config.json", {"chat_template": "{% if %}"}, "template is broken at line 1"),
        (
            "tokenizer_config.json",
            {"chat_template": "{{ a.b }}"},
            "cannot render.*'a' is undefined",
        ),
        ("tokenizer_config.json", {"chat_template": "chatml"}, "does not write a user's message"),
        ("generation_config.json", {"top_p": 7}, r"generation_config\.json.*top_p"),
        ("config.json", {"vocab_size": 400}, "token 40.*resize_token_embeddings"),
        ("config.json", {"num_hidden_layers": 3}, r"has no tensor model\.layers\.2\."),
    ],
)
def test_what_would_stop_a_start_stops_the_check(folder, file, changes, words):
    edit_json(folder / file, **changes)
    conf = Conf(ModelConf(str(folder), device="cpu"))
    with pytest.raises(ModelError, match=words):
        check_files(conf, model_for(conf, folder))


def test_the_tower_and_quantized_layers_are_checked_too(folder, tiny_model, tmp_path):
    quantized, _ = gptq.write_gptq(builders.qwen2(tmp_path / "floats"), tmp_path / "gptq")
    for sound in (folder, tiny_model, quantized):
        check_tensors(read_spec(sound))
    vision = builders.TOWER | {"out_hidden_size": 128, "intermediate_size": 108}
    edit_json(folder / "config.json", vision_config=vision)
    with pytest.raises(ModelError, match=r"visual\.blocks\.0\.mlp.*107.*implies.*108"):
        check_tensors(read_spec(folder))


def test_the_defaults_in_force_are_described(folder, tiny_model):
    edit_json(folder / "generation_config.json", eos_token_id=9, do_sample=False, top_k=20)
    assert describe_model(read_spec(folder, processor={"max_pixels": 784_000})) == [
        "stop tokens: 9, 402 '<|im_end|>'",
        "sampling defaults: temperature 0, top_p 1.0, top_k 20, min_p 0.0, repetition_penalty 1.0",
        "image size: 3,136 to 784,000 pixels; at most 1,000 tokens an image",
    ]
    assert describe_model(read_spec(tiny_model))[2] == (
        "image size: longest edge 2048 pixels, in tiles of 512; at most 1,088 tokens an image"
    )
