"""Every weight comes through the store, so a successor that has it reads and packs nothing."""

import pytest
import torch
from msgspec.structs import replace

from bench.checkpoints.builders import FAMILIES
from npu.backends.accelerator import Accelerator
from npu.backends.base import Linear, Projection
from npu.batch import Chunk, Sampling
from npu.config.spec import read_spec
from npu.kept.memory import Memory
from npu.runner.language import LanguageRunner
from npu.runner.vision import VisionRunner
from npu.weights.safetensors import TensorFile
from npu.weights.store import LocalStore
from tests.npu.backends import conformance, subjects


class Holding(Memory):
    def __init__(self, store):
        self.weights = lambda *_: store


def copy_of(store):
    """As another process would get it: equal values, in memory of their own."""
    copied = LocalStore()
    for key, tensors in store:
        assert all(each.is_contiguous() for each in tensors.values()), key
        copied.get(key, lambda held=tensors: {k: v.clone() for k, v in reversed(held.items())})
    return copied


@pytest.mark.parametrize(
    ("family", "at_load"), [*((f, None) for f in FAMILIES), ("llama3", "int8")]
)
def test_a_successor_reads_no_weights_and_answers_alike(tmp_path, monkeypatch, family, at_load):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    spec = replace(read_spec(FAMILIES[family](tmp_path / "model")), quantize_at_load=at_load)

    def answers(language_memory=None, vision_memory=None):
        language = LanguageRunner(spec, num_blocks=4, tick=len, memory=language_memory)
        results = [language.step([Chunk([5, 6, 7], 0, [0], Sampling(top_logprobs=3))])]
        if spec.vision is None:
            return results, [language.store]
        vision = VisionRunner(spec, tick=len, memory=vision_memory)
        return [*results, bytes(vision.try_blank())], [language.store, vision.store]

    expected, stores = answers()
    monkeypatch.delattr(TensorFile, "read")
    monkeypatch.delattr("npu.weights.cache.WeightCache.get")
    assert answers(*(Holding(copy_of(store)) for store in stores))[0] == expected


@pytest.mark.parametrize("subject", subjects.SUBJECTS)
def test_a_kernel_is_bound_to_the_stores_own_tensors(subject):
    makers = [
        lambda: conformance.FloatMatrix(torch.randn(16, 64).half()),
        lambda: conformance.random_weight_only(64, 16, torch.randperm(64) // 32, bits=4),
        lambda: conformance.random_w8a8(64, 16, 1 / 32),
    ]
    for make in makers:
        first, second = (subjects.build(subject, "float16") for _ in range(2))
        x = conformance.given(first, torch.randn(2, 64))
        expected = first.prepare(Linear((Projection.of(make(), "a"),)))(x, first.empty(2, 16))
        second.store = copy_of(first.store)
        kernel = second.prepare(Linear((Projection("a", 16, 64, pytest.fail),)))
        assert torch.equal(kernel(x, second.empty(2, 16)), expected)
        ((_, tensors),) = second.store
        max(tensors.values(), key=lambda each: each.nbytes).zero_()
        assert not torch.equal(kernel(x, second.empty(2, 16)), expected)


def test_a_back_end_that_fell_back_never_binds_anothers_layout():
    fused, fallen = (subjects.build("ascend-2.13.0", "float16") for _ in range(2))
    fallen.fall_back("swiglu", Accelerator)
    assert fallen.packing == fused.packing
    fallen.fall_back("w8a8", Accelerator)
    assert fallen.packing != fused.packing
