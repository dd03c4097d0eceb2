"""Runs an operation on a back end and on the reference, from the same values, and compares."""

import math
from dataclasses import replace

import torch

from npu.backends.base import Linear, Norm, Projection
from npu.backends.reference import ReferenceBackend
from npu.quantization.int8 import Int8Form
from npu.quantization.matrices import FloatMatrix, W8A8Matrix, WeightOnlyMatrix
from npu.runner.attention_metadata import AttentionMetadata
from npu.runner.kv_cache import CacheShape

REFERENCE = ReferenceBackend(lambda label: None)
# A few roundings, relative to the largest value of a row. One wrong key or weight is far more.
BOUNDS = {"float32": 2e-5, "float16": 2**-8, "bfloat16": 2**-5}


def random(dtype, *shape):
    """Float32 values that `dtype` holds exactly."""
    return torch.randn(shape).to(getattr(torch, dtype)).float()


def given(backend, tensor):
    return backend.place(tensor.to(backend.dtype, copy=True))


def assert_close(actual, expected, dtype, by_row=True):
    largest = expected.abs().amax(1) if by_row else expected.abs().max()
    assert ((actual.cpu().float() - expected).abs().amax(1) / largest).max() <= BOUNDS[dtype]


def rounds_to_bytes(backend, matrix):
    """Whether the CPU's dot product of bytes takes the activations of this weight-only matrix."""
    builds = (f"native {name} kernels, bfloat16" for name in ("avx512_vnni", "avx512_bf16", "neon"))
    return isinstance(matrix, WeightOnlyMatrix) and backend.description.startswith(tuple(builds))


def at_load(weight):
    form = Int8Form(len(weight), range(weight.shape[1]))
    return form.unpack(form.make(weight.float().__getitem__, weight.shape[1]))


def linear_of(*matrices, **rest):
    return Linear(tuple(map(Projection.of, matrices)), **rest)


def random_weight_only(inputs, outputs, of_input, bits=8, symmetric=False):
    shape = (inputs * bits // 32, 4 * outputs)
    words = torch.randint(256, shape, dtype=torch.uint8).view(torch.int32)
    zeros = torch.randint(1 << bits, (int(of_input.max()) + 1, outputs), dtype=torch.uint8)
    scales = (torch.rand(zeros.shape) + 0.1) * 5.12 / (1 << bits) / inputs**0.5
    zeros = zeros.fill_(1 << bits - 1) if symmetric else zeros
    return WeightOnlyMatrix(words, of_input.int(), zeros, scales.half().float())


def random_w8a8(inputs, outputs, input_scale=None, offset=-21):
    levels = torch.randint(-128, 128, (outputs, inputs), dtype=torch.int8)
    scales = (torch.rand(outputs) + 0.1) / 50 / inputs**0.5
    if input_scale is None:
        return W8A8Matrix(levels, scales)
    sum_bias = (torch.randint(-9000, 9000, (outputs,)) - offset * levels.sum(1)).int()
    rounding = torch.tensor([[input_scale], [offset]], dtype=torch.float32)
    return W8A8Matrix(levels, scales * input_scale, None, *rounding, sum_bias)


def random_linear(kind, inputs, outputs, dtype, groups=None, symmetric=False, bits=8, make=None):
    """Given each input's group, the weights are quantized. Given a list, each projection's own.

    With the dtype "int8" they are quantized as at load. `make(i, outputs)` gives any matrices.
    """
    is_int8, dtype = dtype == "int8", "float32" if dtype == "int8" else dtype

    def matrix(i, size):
        if make is not None:
            return make(i, size)
        if groups is None:
            weight = torch.randn(size, inputs) / inputs**0.5
            return at_load(weight) if is_int8 else FloatMatrix(weight.to(getattr(torch, dtype)))
        of_input = groups[i] if isinstance(groups, list) else groups
        return random_weight_only(inputs, size, of_input, bits, symmetric)

    def projection(i, size, has_bias):
        bias = random(dtype, size) if has_bias else None
        return Projection.of(replace(matrix(i, size), bias=bias))

    rms = Norm(random(dtype, inputs), None, 1e-2)
    layer = Norm(random(dtype, inputs), random(dtype, inputs), 1e-2)
    biased, bare = projection(0, outputs, True), projection(1, outputs, False)
    return {
        "qkv": Linear((biased, bare, projection(2, 3, True)), rms),
        "swiglu": Linear((biased, bare), rms, "swiglu"),
        "gelu": Linear((biased,), layer, "gelu"),
        "residual": Linear((bare,), residual=True),
        "biased residual": Linear((biased,), residual=True),
        "head": Linear((bare,), rms),
    }[kind]


def check_linear(backend, dtype, linear, row_counts):
    kernel, reference = backend.prepare(linear), REFERENCE.prepare(linear)
    # A byte's error goes with the largest activation near it, however small the row's results are.
    by_row = not any(rounds_to_bytes(backend, each.read()) for each in linear.projections)
    for rows in row_counts:
        x = random(dtype, rows, linear.projections[0].inputs).abs_().sub_(0.5)
        x, expected = x.to(getattr(torch, dtype)).float(), random(dtype, rows + 1, linear.outputs)
        own_x, guarded = given(backend, x), given(backend, expected)
        guarded[:rows] = kernel(own_x, guarded[:rows])
        reference(x, expected[:rows])
        assert_close(guarded, expected, dtype, by_row)
        assert torch.equal(guarded[rows].cpu().float(), expected[rows])
        assert torch.equal(own_x.cpu().float(), x)


class Cache:
    """One layer, full of NaN, in which each sequence has scattered blocks."""

    def __init__(self, backend, dtype, kv_heads, head_dim, lengths):
        self.backend, self._head_dim = backend, head_dim
        size = backend.block_size
        counts = [-(-length // size) for length in lengths]
        blocks = sum(counts) + 1
        self.tables = [each.tolist() for each in (torch.randperm(blocks - 1) + 1).split(counts)]
        shape = CacheShape(1, blocks, kv_heads, head_dim, getattr(torch, dtype))
        self.pages = backend.new_kv_cache(shape).layers[0].fill_(math.nan)

    def spans(self, ranges):
        """For tokens [start, end) of each sequence, leaving out those that are empty."""
        pairs, size = zip(ranges, self.tables, strict=True), self.backend.block_size
        return [(a, b, table[: -(-b // size)]) for (a, b), table in pairs if a < b]

    def metadata(self, ranges):
        size, upload = self.backend.block_size, self.backend.upload
        return AttentionMetadata.causal(self.spans(ranges), size, self._head_dim, upload)


def random_rotary(rows, head_dim):
    angles = torch.rand(rows, head_dim // 2) * 6
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def check_paged_attention(backend, dtype, shape, ranges):
    """Stores what comes before each of `ranges`, and then takes a step over them."""
    heads, kv_heads, head_dim = shape
    lengths = [end for _, end in ranges]
    caches = [Cache(each, dtype, kv_heads, head_dim, lengths) for each in (backend, REFERENCE)]
    results = []
    for step in ([(0, start) for start, _ in ranges], ranges):
        if not (rows := sum(end - start for start, end in step)):
            continue
        qkv = random(dtype, rows, (heads + 2 * kv_heads) * head_dim)
        rotary = random_rotary(rows, head_dim)
        for cache in caches:
            each, metadata = cache.backend, cache.metadata(step)
            own = given(each, qkv)
            each.store_kv(own, each.place(rotary), cache.pages, metadata)
            if step is ranges:
                results.append(given(each, torch.ones(rows + 1, heads * head_dim)))
                results[-1][:rows] = each.attend(own, cache.pages, metadata, results[-1][:rows])
    assert_close(*results, dtype)


def check_segment_attention(backend, dtype, heads, head_dim, lengths, rotated=True):
    rows, results = sum(lengths), []
    qkv, rotary = random(dtype, rows, 3 * heads * head_dim), random_rotary(rows, head_dim)
    for each in (backend, REFERENCE):
        own, metadata = given(each, qkv), each.bidirectional(lengths, head_dim)
        pages = each.scratch_pages(metadata, heads, head_dim, dtype)
        results.append(given(each, torch.ones(rows + 1, heads * head_dim)))
        each.store_kv(own, each.place(rotary) if rotated else None, pages, metadata)
        each.attend(own, pages, metadata, results[-1][:rows])
    assert_close(*results, dtype)
