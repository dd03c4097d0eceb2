"""Folders as trainers and download tools leave them, compared with transformers itself."""

import json
import os
import shutil
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from bench.checkpoints import builders
from bench.checkpoints.builders import QWEN_TOKENS, edit_json
from npu.batch import Chunk, Sampling
from npu.config.hub import locate
from npu.config.spec import ModelError, read_spec, weight_files
from npu.config.text_spec import Yarn
from npu.runner.language import LanguageRunner
from npu.weights.digest import read_weights

INDEX = "model.safetensors.index.json"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return builders.qwen2(tmp_path_factory.mktemp("original"))


@pytest.fixture
def folder(original, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return shutil.copytree(original, tmp_path / "model")


def tensors_of(folder):
    return {
        k: v.clone() for name in weight_files(folder) for k, v in load_file(folder / name).items()
    }


def other_tensors(folder):
    return {name: tensor.flip(0) for name, tensor in tensors_of(folder).items()}


def without_shards(folder):
    tensors = tensors_of(folder)
    for name in [*weight_files(folder), INDEX]:
        (folder / name).unlink()
    return tensors


def start(name):
    """All that the supervisor does with the files."""
    spec = read_spec(folder := locate(str(name)))
    for file in weight_files(folder):
        read_weights(folder / file, lambda: None)
    return spec


def saved_again_in_one_file(folder):
    save_file(other_tensors(folder), folder / "model.safetensors")


def saved_again_with_the_old_index_left(folder):
    old = weight_files(folder)
    saved_again_in_one_file(folder)
    for name in old:
        (folder / name).unlink()


def with_shards_of_an_earlier_save(folder):
    save_file(other_tensors(folder), folder / "model-00001-of-00001.safetensors")
    torch.save(other_tensors(folder), folder / "pytorch_model.bin")


def with_a_file_that_the_config_names(folder):
    save_file(other_tensors(folder), folder / "best.safetensors")
    edit_json(folder / "config.json", transformers_weights="best.safetensors")


def pickled_as_views_of_one_buffer(folder):
    tensors = without_shards(folder)
    flat = torch.cat([tensor.flatten() for tensor in tensors.values()])
    views = flat.split([tensor.numel() for tensor in tensors.values()])
    views = {name: view.view_as(tensors[name]) for name, view in zip(tensors, views, strict=True)}
    torch.save(views, folder / "pytorch_model.bin")


def pickled_in_shards(folder):
    tensors = without_shards(folder)
    files = {name: f"pytorch_model-0000{1 + i % 2}-of-00002.bin" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        torch.save({k: v for k, v in tensors.items() if files[k] == file}, folder / file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))


def from_a_trainer(folder):
    tensors = without_shards(folder) | {"v_head.summary.weight": torch.ones(1, 128)}
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", architectures=["FSDPQwen2ForCausalLM"])
    (folder / "training_args.bin").write_bytes(b"not weights")


def without_architectures(folder):
    edit_json(folder / "config.json", architectures=None)


def from_modelscope(folder):
    (folder / "._____temp").mkdir()
    (folder / "._____temp" / "config.json").write_text("{")  # of an attempt that was repeated
    (folder / "configuration.json").write_text('{"framework": "pytorch"}')
    (folder / ".msc").write_bytes(b"\x80")


def with_rows_and_a_matrix_of_zeros(folder):
    tensors = without_shards(folder)
    tensors["model.embed_tokens.weight"][407:] = 0
    tensors["model.layers.1.mlp.down_proj.weight"][:] = 0
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    "change",
    [
        saved_again_in_one_file,
        saved_again_with_the_old_index_left,
        with_shards_of_an_earlier_save,
        with_a_file_that_the_config_names,
        pickled_as_views_of_one_buffer,
        pickled_in_shards,
        from_a_trainer,
        without_architectures,
        from_modelscope,
        with_rows_and_a_matrix_of_zeros,
    ],
)
def test_a_folder_that_transformers_loads_gives_its_answer(folder, change):
    change(folder)
    prompt = [5, 17, 99, 3]
    logits = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([prompt])).logits[0, -1]
    runner = LanguageRunner(start(folder), num_blocks=1, tick=len)
    [draw] = runner.step([Chunk(prompt, 0, [0], Sampling())])
    assert draw.token == logits.argmax()
    assert draw.logprob == pytest.approx(logits.log_softmax(0).max().item(), abs=1e-4)


def test_code_in_a_pickle_is_not_run(folder, tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save(without_shards(folder) | {"extra": Maker()}, folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match=r"pytorch_model\.bin.*mkdir, and Vigil runs no such code"):
        start(folder)
    assert not (tmp_path / "made").exists()


def link_to_nowhere(file):
    file.unlink()
    file.symlink_to("../../blobs/4d7a")


def zero(start, stop):
    def damage(file):
        data = bytearray(file.read_bytes())
        data[start:stop] = bytes(len(data[start:stop]))
        file.write_bytes(data)

    return damage


def left_with_modelscope(file):
    (file.parent / "._____temp").mkdir()
    file.rename(file.parent / "._____temp" / file.name)


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        (None, lambda file: file.write_text(POINTER), "Git LFS pointer.*git lfs pull"),
        ("tokenizer.json", lambda file: file.write_text(POINTER), "Git LFS pointer.*git lfs pull"),
        ("config.json", lambda file: file.write_text(POINTER), "Git LFS pointer.*git lfs pull"),
        (None, lambda file: file.write_text("<!DOCTYPE html>"), "web page.*download it again"),
        (None, link_to_nowhere, "dangling link to ../../blobs/4d7a.*cp -rL"),
        ("config.json", link_to_nowhere, "dangling link"),
        ("generation_config.json", link_to_nowhere, "dangling link"),
        (INDEX, link_to_nowhere, "dangling link"),
        (INDEX, lambda file: file.unlink(), "that lists them"),
        (None, lambda file: file.unlink(), "download or copy the model again"),
        (None, lambda file: os.truncate(file, 100_000), "cut short"),
        (None, zero(200_000, None), "right size.*zeros; download it again"),
        (None, zero(1 << 16, 3 << 15), "right size.*zeros; download it again"),
        (None, zero(0, 1 << 16), "header.*Download it again"),
        (None, lambda file: file.with_name(f"{file.name}.aria2").touch(), "unfinished.*aria2"),
        (None, left_with_modelscope, "unfinished.*_____temp"),
        ("tokenizer_config.json", left_with_modelscope, "unfinished.*_____temp"),
    ],
)
def test_a_bad_download_is_refused_by_name_with_its_cure(folder, name, damage, words):
    file = folder / (name or weight_files(folder)[0])
    damage(file)
    with pytest.raises(ModelError, match=words) as caught:
        start(folder)
    assert file.name in str(caught.value)


@pytest.mark.parametrize(
    ("zeros", "is_gap"),
    [
        # Spare logits, and right behind them in the file the row of the padding token.
        ({"a": [np.s_[-9:]], "b": [np.s_[:1]]}, False),
        # A dead neuron in a matrix that was padded for tensor parallel.
        ({"a": [np.s_[20:29], np.s_[:, -128:], np.s_[:, :64]]}, False),
        ({"a": [np.s_[20:29], np.s_[19, -128:]]}, True),
        ({"a": [np.s_[20:29], np.s_[29, :128]]}, True),
        ({"a": [np.s_[:]], "b": [np.s_[:1]]}, True),
    ],
)
def test_the_zeros_of_a_real_model_are_told_from_a_downloads_gap(tmp_path, zeros, is_gap):
    tensors = {f"{name}.weight": torch.randn(64, 1024) for name in "ab"}
    for name, places in zeros.items():
        for place in places:
            tensors[f"{name}.weight"][place] = 0
    save_file(tensors, file := tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=r"from a\.weight on") if is_gap else nullcontext():
        assert read_weights(file, lambda: None).stamp.size == file.stat().st_size


@pytest.mark.parametrize(
    ("name", "inside", "words"),
    [
        ("models--org--tiny", "snapshots/abc/config.json", "hub id org/tiny, or .*/snapshots/abc$"),
        ("run", "checkpoint-500/config.json", "such as .*/run/checkpoint-500$"),
        ("lora", "adapter_config.json", "LoRA adapter, so merge"),
        ("small", "model-q4.gguf", "GGUF"),
    ],
)
def test_a_folder_that_is_no_model_says_what_to_name(tmp_path, name, inside, words):
    (file := tmp_path / name / inside).parent.mkdir(parents=True)
    file.touch()
    with pytest.raises(ModelError, match=words):
        locate(str(tmp_path / name))


def test_a_link_is_resolved_and_a_dangling_one_is_named(folder, tmp_path):
    (link := tmp_path / "current").symlink_to(folder)
    assert locate(str(link)) == folder
    with pytest.raises(ModelError, match=r"model\.revision is set, but .* is a folder"):
        locate(str(link), "v2")
    shutil.rmtree(folder)
    with pytest.raises(ModelError, match=f"current is a dangling link to {folder}"):
        locate(str(link))


@pytest.mark.parametrize(
    ("config", "generation", "expected"),
    [(0, 0, (0,)), (7, None, (7,)), (None, None, ()), (7, [8, 9], (8, 9, 7)), (-1, 10**6, ())],
)
def test_the_tokenizers_end_token_always_stops(folder, config, generation, expected):
    edit_json(folder / "config.json", eos_token_id=config)
    edit_json(folder / "generation_config.json", eos_token_id=generation)
    assert read_spec(folder).eos_tokens == (*expected, QWEN_TOKENS["im_end"])


def test_a_default_in_text_config_does_not_make_a_letter_a_stop_token(folder):
    edit_json(folder / "config.json", text_config={"eos_token_id": [2, QWEN_TOKENS["endoftext"]]})
    assert read_spec(folder).eos_tokens == (QWEN_TOKENS["im_end"], QWEN_TOKENS["endoftext"])


@pytest.mark.parametrize("family", ["qwen2", "qwen2.5-vl"])
def test_yarn_that_is_added_at_the_top_of_a_resaved_config_takes_effect(tmp_path, family):
    folder = builders.FAMILIES[family](tmp_path / "model", nested=True)
    plain = read_spec(folder).text
    edit_json(folder / "config.json", rope_scaling=YARN)
    text = read_spec(folder).text
    assert (text.rope_scaling, text.max_positions) == (Yarn(4.0, 4096), 16384)
    assert (text.rope_theta, text.mrope_section) == (100.0, plain.mrope_section)


def test_two_scalings_in_one_config_must_agree(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    folder = builders.qwen2_5_vl(tmp_path / "model", nested=True, rope_parameters=rope)
    theirs = AutoConfig.from_pretrained(folder).text_config.rope_parameters
    edit_json(folder / "config.json", rope_scaling=YARN)
    expected = Yarn(theirs["factor"], theirs["original_max_position_embeddings"])
    assert read_spec(folder).text.rope_scaling == expected
    edit_json(folder / "config.json", rope_scaling=YARN | {"factor": 2.0})
    with pytest.raises(ModelError, match="top level differs from the one in text_config"):
        read_spec(folder)
