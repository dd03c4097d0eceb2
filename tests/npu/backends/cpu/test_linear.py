"""The linear kernel of every build that this CPU can run, in every format, on odd shapes."""

import math
import multiprocessing
from dataclasses import replace

import pytest
import torch

from npu.backends.base import Fusion
from npu.quantization.matrices import FloatMatrix, W8A8Matrix, WeightOnlyMatrix, pack_words
from tests.npu.backends.conformance import (
    REFERENCE,
    at_load,
    linear_of,
    random_linear,
    random_w8a8,
    random_weight_only,
    rounds_to_bytes,
)
from tests.npu.backends.cpu.builds import DTYPES, SANITIZED
from tests.npu.backends.cpu.builds import native as native

KINDS = ["qkv", "swiglu", "gelu", "residual"]
# Each makes a matrix of (inputs, outputs).
FORMATS = {
    "float32": lambda k, n: FloatMatrix(torch.randn(n, k) / k**0.5),
    "float16": lambda k, n: FloatMatrix(torch.randn(n, k).half() / k**0.5),
    "bfloat16": lambda k, n: FloatMatrix(torch.randn(n, k).bfloat16() / k**0.5),
    "int8": lambda k, n: at_load(torch.randn(n, k) / k**0.5),
    "8 bits in groups": lambda k, n: random_weight_only(k, n, torch.arange(k) // 128),
    "4 bits in groups": lambda k, n: random_weight_only(k, n, torch.arange(k) // 32, 4),
    "4 bits, scattered": lambda k, n: random_weight_only(k, n, torch.randperm(k) // 64, 4),
    "dynamic W8A8": random_w8a8,
    "static W8A8": lambda k, n: random_w8a8(k, n, 0.02),
}


def bound_of(backend, matrix):
    """Relative to the largest result. Fixed point keeps float16's 11 bits, and bytes keep 7."""
    if "float32" in backend.description or isinstance(matrix, W8A8Matrix):
        return 1e-5
    if isinstance(matrix, FloatMatrix):
        is_fixed = "bfloat16" in backend.description and matrix.weight.dtype == torch.bfloat16
        return 2**-11 if is_fixed else 1e-5
    has_4_bits = "bfloat16" in backend.description and matrix.bits == 4
    in_bytes = has_4_bits or rounds_to_bytes(backend, matrix)
    return 2**-5 if in_bytes else 2**-11


def assert_projects(backend, linear, x, row_counts=None, bound=None):
    bound = bound or max(bound_of(backend, each.read()) for each in linear.projections)
    kernel, before = backend.prepare(linear), torch.randn(len(x) + 1, linear.outputs)
    expected = before[:-1].clone()
    REFERENCE.prepare(linear)(x, expected)
    row_counts = row_counts or [len(x)]
    if SANITIZED:  # those builds are a hundred times slower
        row_counts = [min(row_counts[-1], max(200_000 // linear.flops_per_row, 1))]
    for rows in row_counts:
        out = before.clone()
        kernel(x[:rows], out[:rows])
        assert (out[:rows] - expected[:rows]).abs().max() <= bound * expected.abs().max()
        assert torch.equal(out[rows:], before[rows:])


def linear_in(name, kind, inputs, outputs):
    return random_linear(
        kind, inputs, outputs, "float32", make=lambda _, n: FORMATS[name](inputs, n)
    )


def whole_bytes(rows, inputs):
    """Activations that lose nothing when they are rounded to bytes, in blocks or by the row."""
    x = torch.randint(-127, 128, (rows, inputs)).float()
    x[:, ::32] = 127
    return x / 64


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("stored", "dtype"), [*((dtype, dtype) for dtype in DTYPES), ("bfloat16", "float32")]
)
def test_projections_match_the_reference(native, kind, stored, dtype):
    for inputs, outputs in [(6, 5), (33, 17), (64, 48), (70, 41), (602, 27), (1610, 67)]:
        linear, x = random_linear(kind, inputs, outputs, stored), torch.randn(213, inputs) + 0.5
        assert_projects(native(dtype), linear, x, [1, 2, 5, 11, 17, 49, 213])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("desc_act", [False, True])
def test_weight_only_projections_match_the_reference(native, kind, dtype, bits, desc_act):
    shapes = [(8, 5, 4), (104, 41, 24), (264, 112, 128), (72, 331, 72), (2280, 19, 96)]
    for inputs, outputs, size in shapes:
        orders = [torch.randperm(inputs) if desc_act else torch.arange(inputs) for _ in range(3)]
        groups = [order // size for order in orders]
        linear = random_linear(kind, inputs, outputs, "float32", groups, size == 128, bits)
        assert_projects(native(dtype), linear, torch.randn(101, inputs) + 0.5, [1, 4, 13, 101])


@pytest.mark.parametrize("name", list(FORMATS)[3:6] + list(FORMATS)[7:])
def test_integer_products_lose_nothing_but_the_rounding_of_activations(native, name):
    backend = native("bfloat16")
    for inputs, outputs in [(8, 5), (104, 41), (2056, 35)]:
        linear = linear_in(name, "biased residual", inputs, outputs)
        # 16-bit activations have a unit of their own, in which bytes are not whole.
        is_widened = bound_of(backend, linear.projections[0].read()) == 2**-11
        bound = 2**-11 if is_widened else 1e-5
        assert_projects(backend, linear, whole_bytes(15, inputs), [1, 15], bound)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("input_scale", [None, 0.01, 0.25])
def test_w8a8_rounds_and_clamps_its_activations_as_documented(native, dtype, input_scale):
    x = torch.randn(9, 300)
    x[0], x[1] = 0, torch.arange(-127, 23, 0.5) / 4  # halves, which go to even
    linear = linear_of(random_w8a8(300, 37, input_scale))
    assert_projects(native(dtype), linear, x)


@pytest.mark.parametrize("kind", ["qkv", "swiglu"])
def test_the_matrices_of_a_linear_may_differ_in_format(native, kind):
    names = list(FORMATS)[:7]
    for first in range(len(names)):
        trio = [FORMATS[names[(first + step) % len(names)]] for step in (0, 2, 0)]
        linear = random_linear(kind, 136, 21, "float32", make=lambda i, n, t=trio: t[i](136, n))
        for dtype in ("float32", "bfloat16"):
            assert_projects(native(dtype), linear, torch.randn(14, 136))


def test_static_w8a8_matrices_keep_their_own_input_scales(native):
    linear = linear_of(*(random_w8a8(64, 9, scale) for scale in (0.01, 0.04, None, 0.01)))
    assert_projects(native("bfloat16"), linear, torch.randn(3, 64))


def test_an_rms_norm_may_have_a_bias(native):
    linear = random_linear("gelu", 70, 9, "float32")
    linear = replace(linear, norm=replace(linear.norm, is_rms=True))
    assert_projects(native(), linear, torch.randn(3, 70) + 1)


def test_scales_that_float16_cannot_hold_are_kept_exactly(native):
    matrix = random_weight_only(128, 9, torch.arange(128) // 32, 4)
    matrix = replace(matrix, scales=matrix.scales * 1e-7)
    assert_projects(native(), linear_of(matrix), torch.randn(3, 128))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FORMATS)
def test_a_row_has_the_same_bits_in_any_batch(native, dtype, name):
    inputs, most = (264, 15) if SANITIZED else (2120, 200)
    x = torch.randn(most, inputs) * torch.rand(most, 1).mul(8).exp()
    for kind in ["gelu"] if SANITIZED else KINDS:
        linear = linear_in(name, kind, inputs, 35)
        kernel = native(dtype).prepare(linear)
        whole = kernel(x, torch.ones(most, linear.outputs))
        for count in [1, 7] if SANITIZED else [*range(1, 15), 25, 97]:
            rows = slice(count, 2 * count)
            assert torch.equal(kernel(x[rows], torch.ones(count, linear.outputs)), whole[rows])


@pytest.mark.parametrize("name", ["bfloat16", "int8"])
@pytest.mark.parametrize("size", [1e-6, 0.99, 1.0, 3e4])
def test_no_sum_overflows_with_the_largest_values(native, name, size):
    """A token that is parallel to a row of weights has the largest sum that lengths allow."""
    for inputs in [16, 64, 256, 768, 3072]:
        rows = torch.stack([torch.ones(inputs), torch.eye(inputs)[3], torch.randn(inputs)])
        rows = torch.cat([rows, -rows, 0 * rows, rows * 0.995]).bfloat16()
        linear = linear_of((at_load if name == "int8" else FloatMatrix)(rows * size))
        for x in (rows.float(), rows[1].float().repeat(12, 1)):
            assert_projects(native("bfloat16"), linear, x)


@pytest.mark.parametrize("bits", [8, 4])
def test_no_sum_of_bytes_saturates(native, bits):
    words = pack_words(torch.full((3, 512), (1 << bits) - 1, dtype=torch.uint8), bits).T
    one_group = torch.zeros(512, dtype=torch.int32)
    matrix = WeightOnlyMatrix(words, one_group, torch.zeros(1, 3).byte(), torch.ones(1, 3))
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, 512)
    assert_projects(native("bfloat16"), linear_of(matrix), x, bound=2**-11)


@pytest.mark.parametrize("group", [-1, 2])
def test_a_quantized_projection_refuses_a_group_that_has_no_scales(native, group):
    linear = random_linear("residual", 8, 5, "float32", torch.arange(8) // 4)
    linear.projections[0].read().of_input[7] = group
    with pytest.raises(ValueError, match="outside the scales"):
        native().prepare(linear)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_row_that_is_not_finite_shows_and_stays_in_its_row(native, name, bad):
    for kind in ("swiglu", "residual"):
        x, out = torch.randn(15, 72), torch.zeros(15, 41)
        x[1, 67] = bad
        native("bfloat16").prepare(linear_in(name, kind, 72, 41))(x, out)
        assert not out[1].isfinite().any()
        assert (~out.isfinite()).sum() == 41


@pytest.mark.parametrize("make", [FloatMatrix, at_load])
@pytest.mark.parametrize("place", [3, 599])
def test_a_weight_of_nan_shows_in_its_output(native, make, place):
    weight, out = torch.randn(41, 600).bfloat16(), torch.empty(3, 41)
    weight[7, place] = math.nan
    native("bfloat16").prepare(linear_of(make(weight)))(torch.randn(3, 600), out)
    assert out[:, 7].isnan().all()
    assert out.isnan().sum() == 3


@pytest.mark.skipif(bool(SANITIZED), reason="too much work for those builds")
@pytest.mark.parametrize(
    ("name", "bits"), [("bfloat16", 16), ("int8", 8), ("4 bits in groups", 4.75)]
)
def test_packing_reports_progress_and_takes_no_more_than_its_bits(native, name, bits):
    backend, ticks = native("bfloat16"), []
    backend.pace.tick = ticks.append
    tensors = backend.pack([FORMATS[name](2048, 1024)], Fusion(2048, (1024,), None, "none", False))
    assert len(ticks) >= 4
    assert 8 * sum(each.nbytes for each in tensors.values()) / 2048 / 1024 < bits + 0.02


@pytest.mark.parametrize("name", ["words", "scales", "zeros", "order", "bias"])
def test_packed_tensors_of_the_wrong_shape_are_refused(native, name):
    backend, fusion = native("bfloat16"), Fusion(128, (40,), None, "none", False)
    matrix = replace(FORMATS["4 bits, scattered"](128, 40), bias=torch.ones(40))
    tensors = backend.pack([matrix], fusion)
    tensors[f"0.packed.{name}"] = tensors[f"0.packed.{name}"][1:]
    with pytest.raises(ValueError, match="wrong shape"):
        backend.bind(tensors, fusion)(torch.zeros(1, 128), torch.zeros(1, 40))


@pytest.mark.parametrize(
    ("x", "out"),
    [
        (torch.zeros(2, 7), torch.zeros(2, 5)),
        (torch.zeros(2, 6), torch.zeros(1, 5)),
        (torch.zeros(2, 6), torch.zeros(2, 4)),
        (torch.zeros(2, 6).half(), torch.zeros(2, 5)),
        (torch.zeros(6, 2).T, torch.zeros(2, 5)),
        (torch.zeros(6), torch.zeros(5)),
    ],
)
def test_a_projection_refuses_tensors_of_the_wrong_form(native, x, out):
    with pytest.raises(ValueError, match=r"wrong|contiguous"):
        native().prepare(random_linear("residual", 6, 5, "float32"))(x, out)


@pytest.mark.skipif(bool(SANITIZED), reason="too much work for those builds")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_number_of_threads_changes_no_bit(native):
    backend, x = native("bfloat16"), torch.randn(130, 264)
    kernels = [backend.prepare(linear_in(name, "swiglu", 264, 300)) for name in FORMATS]
    results = torch.zeros(3, len(kernels), 130, 300).share_memory_()

    def compute(threads, outs):
        backend._threads = threads  # a process starts its pool once, so each size needs a child
        for kernel, out in zip(kernels, outs, strict=True):
            kernel(x, out)

    for threads, outs in zip([1, 2, 5], results, strict=True):
        child = multiprocessing.get_context("fork").Process(target=compute, args=(threads, outs))
        child.start()
        child.join(60)
        child.kill()
        assert child.exitcode == 0
    assert results.any(dim=3).all()
    assert (results == results[0]).all()
