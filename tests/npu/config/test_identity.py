"""A worker loads the files that the tree is pinned to, and gives no token once they change."""

import os
import shutil

import pytest
from msgspec.structs import replace
from PIL import Image

from bench.checkpoints import builders
from npu.batch import Chunk, Sampling
from npu.config.identity import (
    fingerprint,
    read_descriptions,
    read_own_template,
    require_own_template,
)
from npu.config.spec import ModelError, read_spec, weight_files
from npu.kept.memory import Memory
from npu.runner.language import LanguageRunner
from npu.runner.vision import VisionRunner
from npu.weights import digest
from npu.weights.loader import Checkpoint
from tests.npu.images import embeddings_of


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return builders.qwen2_5_vl(tmp_path_factory.mktemp("original"))


@pytest.fixture
def folder(original, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return shutil.copytree(original, tmp_path / "model")


def pinned(folder, **changes):
    weights = {n: digest.read_weights(folder / n, lambda: None) for n in weight_files(folder)}
    descriptions = read_descriptions(folder)
    return replace(read_spec(folder), weights=weights, descriptions=descriptions, **changes)


def flip_a_bit(file):
    """In place, with the size and the time of modification as they were."""
    before = file.stat()
    with file.open("r+b") as opened:
        [byte] = os.pread(opened.fileno(), 1, before.st_size // 2)
        os.pwrite(opened.fileno(), bytes([byte ^ 1]), before.st_size // 2)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def shards(folder):
    return [folder / name for name in weight_files(folder)]


def language(spec):
    return LanguageRunner(spec, num_blocks=1, tick=len)


def step(runner):
    [draw] = runner.step([Chunk([1, 2, 3], 0, [0], Sampling())])
    return draw.token, draw.logprob


def test_the_fingerprint_follows_the_content_and_nothing_else(original, folder):
    seen = [fingerprint(pinned(original))]
    for unread in ("README.md", "merges.txt", "tokenizer.model", "vocab.json"):
        (folder / unread).write_text("{}")
    assert fingerprint(pinned(folder)) == seen[0]
    seen.append(fingerprint(pinned(folder, quantize_at_load="int8")))
    flip_a_bit(shards(folder)[-1])
    seen.append(fingerprint(pinned(folder)))
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        builders.edit_json(folder / name, version="2")
        seen.append(fingerprint(pinned(folder)))
    assert len(set(seen)) == 6


def test_the_operators_own_template_is_pinned_too(folder, tmp_path):
    (file := tmp_path / "mine.jinja").write_text("{{ messages }}")
    spec = pinned(folder, own_template=read_own_template(str(file)))
    assert fingerprint(spec) != fingerprint(pinned(folder))
    require_own_template(spec)
    file.write_text("{{ messages[0] }}")
    with pytest.raises(ModelError, match=r"mine\.jinja has changed"):
        require_own_template(spec)


def test_only_the_first_start_reads_the_weights_to_check_them(folder, monkeypatch):
    spec = pinned(folder)
    monkeypatch.delattr(digest, "_scan")
    assert pinned(folder) == spec
    shutil.rmtree(digest.cache_home())
    step(language(spec))


def test_a_damaged_note_of_a_digest_is_not_believed(folder):
    spec = pinned(folder)
    for note in (digest.cache_home() / "digests").iterdir():
        note.write_text("0000" + note.read_text()[4:])
    assert pinned(folder) == spec


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda folder: flip_a_bit(shards(folder)[0]), r"model-00001.* has changed"),
        (lambda folder: shards(folder)[0].unlink(), r"model-00001.* was removed"),
        (lambda folder: flip_a_bit(folder / "tokenizer.json"), r"tokenizer\.json has changed"),
        (lambda folder: (folder / "generation_config.json").unlink(), r"config\.json was removed"),
        (lambda folder: (folder / "chat_template.json").touch(), r"template\.json was added"),
    ],
)
def test_a_worker_refuses_other_files_until_the_right_ones_are_back(
    original, folder, change, words
):
    spec = pinned(folder)
    change(folder)
    with pytest.raises(ModelError, match=words):
        Checkpoint(spec, len)
    shutil.rmtree(folder)
    shutil.copytree(original, folder)
    assert step(language(spec)) == step(language(read_spec(original)))


def test_a_file_that_changes_during_the_load_is_refused(folder):
    changed = []

    def tick(where):
        if where.endswith("layers.1.mlp.down_proj.weight") and not changed:
            changed.append(flip_a_bit(shards(folder)[0]))

    with pytest.raises(ModelError, match=r"model-00001.* has changed"):
        LanguageRunner(pinned(folder), num_blocks=1, tick=tick)


def test_mapped_weights_that_change_give_errors_even_after_they_change_back(folder):
    spec = pinned(folder)
    runner, tower = language(spec), VisionRunner(spec, tick=len)
    assert not runner.watch.is_touched()
    for _ in range(2):
        for file in shards(folder):
            flip_a_bit(file)
        assert runner.watch.is_touched()
        with pytest.raises(ModelError, match=r"\.safetensors has changed"):
            step(runner)
        with pytest.raises(ModelError, match=r"\.safetensors has changed"):
            embeddings_of(tower, Image.new("RGB", (56, 56)))


def test_what_leaves_the_mapped_bytes_alone_harms_no_running_worker(folder):
    runner = language(pinned(folder))
    expected = step(runner)
    for file in shards(folder):
        file.touch()
    runner.watch.check(was_read=False)
    for change in (lambda file: file.chmod(0o400), lambda file: file.unlink()):
        for file in shards(folder):
            change(file)
        assert step(runner) == expected
    assert not runner.watch.is_touched()


def test_a_damaged_int8_cache_fails_its_worker_and_is_made_again(folder, caplog, monkeypatch):
    spec = pinned(folder, quantize_at_load="int8")
    expected = step(runner := language(spec))
    [file] = digest.cache_home().glob("weights/*/*layers.0.mlp.down_proj*")
    with file.open("r+b") as opened:
        opened.write(b"\x7f" * 8192)
    with pytest.raises(ModelError, match=r"down_proj.*in the weight cache, has changed"):
        step(runner)
    assert step(language(spec)) == expected
    assert f"{file}, in the weight cache, is damaged" in caplog.text

    flip_a_bit(file)
    assert step(language(spec)) == expected
    monkeypatch.delattr("npu.weights.cache._checksum")  # a restart verifies nothing again
    assert step(language(spec)) == expected


def test_a_worker_whose_keeper_has_the_weights_outlasts_a_damaged_int8_cache(folder):
    (memory := Memory()).is_shared = True
    spec = pinned(folder, quantize_at_load="int8")
    runner = LanguageRunner(spec, num_blocks=1, tick=len, memory=memory)
    [file] = digest.cache_home().glob("weights/*/*layers.0.mlp.down_proj*")
    os.utime(file)
    assert not runner.watch.is_touched()
