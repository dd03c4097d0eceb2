"""Every back end's 4-bit and W8A8 products against the reference."""

import math
from dataclasses import replace

import pytest
import torch

from npu.backends.base import Norm
from npu.quantization.matrices import FloatMatrix
from tests.npu.backends import conformance, subjects
from tests.npu.backends.conformance import given, random, random_linear, random_w8a8

# For each input, its group.
GROUPINGS = {
    "in order": lambda: torch.arange(256) // 128,
    "groups of 32, the last one short": lambda: torch.arange(168) // 32,
    "per channel": lambda: torch.zeros(168),
    "a shard of desc_act": lambda: torch.randperm(512)[:136] // 64,
}
# Powers of two, whose reciprocals an Ascend NPU's 16 bits hold exactly.
INPUT_SCALES = {
    "static": [1 / 64] * 3,
    "dynamic": [None] * 3,
    "each its own": [1 / 32, None, 1 / 64],
}


@pytest.fixture(params=["float16", "bfloat16"])
def dtype(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture(params=subjects.SUBJECTS)
def backend(request, dtype):
    return subjects.build(request.param, dtype)


@pytest.mark.parametrize("grouping", GROUPINGS)
def test_4_bit_projections_take_any_grouping(backend, dtype, grouping):
    groups = GROUPINGS[grouping]()
    linear = random_linear("qkv", len(groups), 10, dtype, groups, bits=4)
    conformance.check_linear(backend, dtype, linear, (1, 3, 70))


def test_4_bit_weights_take_little_more_than_half_a_byte(backend, dtype):
    linear = random_linear("swiglu", 4352, 32, dtype, torch.arange(4352) // 128, bits=4)
    named = tuple(replace(each, key=str(i)) for i, each in enumerate(linear.projections))
    conformance.check_linear(backend, dtype, replace(linear, projections=named), (1,))
    ((_, tensors),) = backend.store
    assert sum(each.nbytes for each in tensors.values()) < 0.7 * 4352 * 64


@pytest.mark.heavy
@pytest.mark.parametrize("scales", INPUT_SCALES)
@pytest.mark.parametrize("kind", ["qkv", "swiglu", "biased residual"])
def test_w8a8_projections_match_the_reference(backend, dtype, kind, scales):
    """Without a norm, whose rounding would move some activations to the next level."""

    def make(i, outputs):
        return random_w8a8(300, outputs, INPUT_SCALES[scales][i])

    linear = replace(random_linear(kind, 300, 21, dtype, make=make), norm=None)
    conformance.check_linear(backend, dtype, linear, (1, 3, 70))


def test_formats_mix_in_one_product(backend, dtype):
    makers = [
        lambda outputs: conformance.random_weight_only(96, outputs, torch.arange(96) // 32, 4),
        lambda outputs: FloatMatrix((torch.randn(outputs, 96) / 10).to(getattr(torch, dtype))),
        lambda outputs: random_w8a8(96, outputs),
    ]
    linear = random_linear("qkv", 96, 24, dtype, make=lambda i, outputs: makers[i](outputs))
    conformance.check_linear(backend, dtype, replace(linear, norm=None), (1, 3, 70))


def test_an_rms_norm_may_have_a_bias(backend, dtype):
    linear = random_linear("head", 96, 24, dtype)
    norm = Norm(random(dtype, 96), random(dtype, 96), 1e-2, is_rms=True)
    conformance.check_linear(backend, dtype, replace(linear, norm=norm), (1, 3, 70))


def test_rounding_hides_no_nan_and_survives_a_row_of_zeros(backend, dtype):
    x = torch.randn(3, 72)
    x[1, 71], x[2] = math.nan, 0
    kernel = backend.prepare(conformance.linear_of(random_w8a8(72, 41)))
    out = kernel(given(backend, x), backend.empty(3, 41)).cpu()
    assert out.isnan().sum(1).tolist() == [0, 41, 0] and not out[2].any()
