"""The self-test passes what is sound, and finds and replaces what is not."""

import logging
from copy import copy
from dataclasses import replace

import pytest
import torch
from msgspec import structs

from bench.checkpoints.builders import qwen3
from npu.backends.accelerator import OPERATORS, Accelerator
from npu.backends.ascend import AscendBackend
from npu.backends.base import methods_of
from npu.backends.choice import choose_backend
from npu.backends.cpu.backend import CpuBackend
from npu.backends.cpu.builds import INSTRUCTION_SETS
from npu.backends.opening import self_test
from npu.backends.products import Plain
from npu.backends.self_test.checks import Shapes
from npu.batch import Chunk, Sampling
from npu.config.spec import ModelError, read_spec
from npu.platform.errors import DeviceFault
from npu.platform.kinds import KINDS
from npu.quantization.methods import Scheme
from npu.runner.language import LanguageRunner
from tests.npu.backends.subjects import SUBJECTS, build

SCHEMES = (Scheme(8, 128), Scheme(4, 128), Scheme(8, 0, "static"), Scheme(8, 0, "dynamic"))
LANGUAGE = Shapes(heads=4, kv_heads=2, head_dim=64, hidden=256, inner=384, schemes=SCHEMES)
TOWER = Shapes(heads=2, kv_heads=2, head_dim=80, hidden=160, inner=107, is_tower=True)
CPU = torch.device("cpu")


def failures(backend, dtype="bfloat16", parts=(LANGUAGE, TOWER)):
    findings = (each for shapes in parts for each in self_test(backend, shapes, dtype))
    return {finding.operator: finding.failure for finding in findings if finding.failure}


@pytest.mark.parametrize(
    ("subject", "dtype"),
    [(each, "float16") for each in SUBJECTS if each != "plain"]
    + [(each, "bfloat16") for each in SUBJECTS if each not in ("plain", "cuda-interpreted")],
)
def test_a_sound_back_end_passes(subject, dtype):
    per_channel = replace(LANGUAGE, schemes=(Scheme(8),))
    parts = (LANGUAGE, TOWER, *([per_channel] if subject in INSTRUCTION_SETS else []))
    assert failures(build(subject, dtype), dtype, parts) == {}


def seeing_one_key_more(metadata):
    slipped = copy(metadata)
    slipped.rows = metadata.rows + 1
    return slipped


def seeing_2048_keys_at_most(metadata):
    slipped = copy(metadata)
    slipped.rows = metadata.rows % 2048
    return slipped


class Forgetful:
    """Multiplies as if one of a matrix's tensors were zeros."""

    def __init__(self, backend, name):
        self.pack, self._plain, self._name = Plain(backend).pack, Plain(backend), name

    def bind(self, tensors):
        return self._plain.bind({k: v * (self._name not in k) for k, v in tensors.items()})


def forgetting_its_draws(sampler):
    def draw(*arguments, real=sampler.draw):
        counts, result = sampler._counts.clone(), real(*arguments)
        sampler._counts = counts
        return result

    sampler.draw = draw
    return sampler


plain = Accelerator
SLIPS = {
    "rms_norm": lambda self, x, weight, eps: plain.rms_norm(self, x, weight.flip(0), eps),
    "swiglu": lambda self, x: plain.swiglu(self, x.roll(x.shape[1] // 2, 1)),
    "add_rms_norm": lambda self, x, *rest: (plain.add_rms_norm(self, x, *rest)[0], x),
    "decode_attention": lambda self, queries, pages, batch, out: plain.paged_attention(
        self, queries, pages, seeing_2048_keys_at_most(batch), out
    ),
    "weight_only": lambda self: Forgetful(self, "zeros"),
    "w8a8": lambda self: Forgetful(self, "sum_bias"),
    "rotate": lambda self, heads, rotary: plain.rotate(self, heads, rotary.roll(1, 0)),
    "write_kv": lambda self, keys, values, *rest: plain.write_kv(self, keys, keys, *rest),
    "paged_attention": lambda self, queries, pages, batch, out: plain.paged_attention(
        self, queries, pages, seeing_one_key_more(batch), out
    ),
    "segment_attention": lambda self, queries, *rest: plain.segment_attention(
        self, queries * (80 / 128) ** 0.5, *rest
    ),
    "keep_likeliest": lambda self, logits, top_k, *rest: plain.keep_likeliest(
        self, logits, top_k - 1, *rest
    ),
    "normalize_heads": lambda self, qkv, norm: None,
    "store_kv": lambda self, qkv, rotary, *rest: plain.store_kv(self, qkv, None, *rest),
    "prepare": lambda self, held, fusion: plain.bind(self, held, replace(fusion, residual=False)),
    "sampler": lambda self, *sizes: forgetting_its_draws(plain.sampler(self, *sizes)),
}


@pytest.mark.parametrize("operator", OPERATORS)
def test_a_likely_slip_in_any_operator_is_found_and_replaced(operator):
    slip = {methods_of(operator)[-1]: SLIPS[operator]}
    backend = type("Slipped", (Accelerator,), slip)(CPU, "bfloat16", len)
    assert list(failures(backend)) == [operator]
    assert failures(backend) == {}


@pytest.mark.parametrize("text", ["error code is 507035", "The Inner error is reported as above"])
def test_an_operator_that_harms_the_device_is_not_survived(text):
    class Harmful(Accelerator):
        def swiglu(self, x):
            raise RuntimeError(text)

    with pytest.raises(DeviceFault, match=text):
        failures(Harmful(CPU, "bfloat16", len))


def test_a_wrong_cpu_kernel_costs_speed_alone_or_refuses_the_start(tmp_path, monkeypatch, caplog):
    if not isinstance(choose_backend("auto", "float32", len), CpuBackend):
        pytest.skip("the native kernels are not built")
    spec = read_spec(qwen3(tmp_path))

    def draw(spec):
        runner = LanguageRunner(spec, num_blocks=1, tick=len)
        return runner.step([Chunk([5, 6, 7], 0, [0], Sampling())])[0]

    expected = draw(spec)
    monkeypatch.setattr(CpuBackend, "attend", lambda self, qkv, pages, metadata, out: out.zero_())
    with caplog.at_level(logging.WARNING):
        assert draw(spec).logprob == pytest.approx(expected.logprob, abs=1e-4)
    assert "attend failed its self-test on cpu" in caplog.text
    with pytest.raises(ModelError, match=r"attend failed its self-test.*refuse"):
        draw(structs.replace(spec, on_self_test_failure="refuse"))


def test_the_plan_knows_the_shape_of_an_ascend_cache():
    kind, backend = KINDS["npu"], AscendBackend(CPU, "bfloat16", len)
    assert kind.block_size == backend.block_size == 128
    for size, width in {32: 128, 64: 64, 80: 128, 128: 128, 130: 192, 192: 192, 256: 256}.items():
        assert kind.page_width(size) == backend.page_width(size) == width
