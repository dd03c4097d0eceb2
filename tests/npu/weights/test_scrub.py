"""Every flipped bit in the weights is found, and none reaches the checkpoint."""

import shutil

import pytest
import torch
from msgspec.structs import replace

from npu.config.identity import reread_weights
from npu.config.spec import ModelError, read_spec
from npu.kept.memory import Memory
from npu.runner.language import LanguageRunner
from npu.weights import digest, scrub
from npu.weights.store import LocalStore
from tests.npu.config.test_identity import flip_a_bit, pinned


def load(spec, **options):
    return LanguageRunner(spec, num_blocks=2, tick=lambda _: None, scrubs=True, **options)


def damage(scrubber):
    return [name for group in range(len(scrubber)) if (name := scrubber.damaged(group))]


@pytest.mark.parametrize(("quantization", "wraps"), [(None, True), ("int8", True), (None, False)])
def test_each_of_200_seeded_flips_is_found_in_its_tensor_and_no_file_changes(
    make_llama, tmp_path, monkeypatch, quantization, wraps
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(scrub, "_SLICE_BYTES", 4096)
    if not wraps:  # as on a card that saturates

        def saturated(words):
            return words.sum().clamp(max=2**31 - 1).int()

        monkeypatch.setattr(scrub, "_wrapped_checksum", saturated)
    folder = make_llama(torch.bfloat16, tie_word_embeddings=True)
    scrubber = load(replace(read_spec(folder), quantize_at_load=quantization)).scrubber
    files = [each for place in (folder, tmp_path) for each in place.rglob("*") if each.is_file()]
    before = [file.read_bytes() for file in files]
    for seed in range(200):
        flipped = scrubber.flip_bit(seed)
        [name] = damage(scrubber)
        assert flipped.endswith(name)
        if seed < 199:
            scrubber.flip_bit(seed)
    assert [file.read_bytes() for file in files] == before
    scrubber.flip_bit(199)
    assert damage(scrubber) == []


def test_a_successor_sums_no_weight_to_start_and_finds_what_changed_before_it(
    tiny_llama, monkeypatch
):
    spec, store, memory, sums = read_spec(tiny_llama), LocalStore(), Memory(), []
    memory.weights = lambda *_: store
    flipped = load(spec, memory=memory).scrubber.flip_bit(0)
    with monkeypatch.context() as patch:
        patch.setattr(scrub.WeightScrubber, "_sums", sums.append)
        successor = load(spec, memory=memory)
    [name] = damage(successor.scrubber)
    assert not sums and flipped.endswith(name)


def test_a_file_that_has_rotted_under_its_stamp_is_refused_when_it_is_read_again(
    tiny_llama, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    spec = pinned(folder := shutil.copytree(tiny_llama, tmp_path / "model"))
    reread_weights(spec, spec.weights, lambda _: None)
    name, content = next(iter(spec.weights.items()))
    flip_a_bit(folder / name)
    monkeypatch.setattr(digest.Stamp, "of", lambda _: content.stamp)
    assert digest.read_weights(folder / name, lambda: None) == content

    with pytest.raises(ModelError, match=f"{name} has changed"):
        reread_weights(spec, spec.weights, lambda _: None)
    assert digest.read_weights(folder / name, lambda: None).digest != content.digest
