"""Every build of the kernels that this CPU can run, against the reference, on odd shapes."""

import math
import os
import shutil
from pathlib import Path

import pytest
import torch

from actors.engine_core.scheduler import SHORTEST_TAIL
from npu.backends import choice, cpu
from npu.backends.base import Norm
from npu.backends.cpu.backend import CpuBackend
from npu.backends.cpu.builds import INSTRUCTION_SETS, is_built, supported_instruction_sets
from npu.backends.reference import ReferenceBackend
from npu.batch import Chunk
from npu.config.spec import BLOCK_SIZE, ModelError
from npu.quantization.matrices import FloatMatrix
from npu.runner.attention_metadata import AttentionMetadata
from npu.runner.kv_cache import CacheShape, HostKVCache
from tests.npu.backends.conformance import REFERENCE, at_load, linear_of, random_linear

DTYPES = ["float32", "bfloat16", "float16"]
# From test_kernels_sanitized.py: a folder of builds that take the place of the installed ones.
if SANITIZED := os.environ.get("SANITIZED_KERNELS"):
    cpu.__path__.insert(0, SANITIZED)


@pytest.fixture(params=list(INSTRUCTION_SETS))
def native(request):
    if SANITIZED and not Path(SANITIZED, f"_{request.param}.so").exists():
        pytest.skip(f"{request.param} was not built with the sanitizer")
    if not SANITIZED and request.param not in supported_instruction_sets():
        pytest.skip(f"this CPU lacks {request.param}")
    if not is_built(request.param) and not shutil.which("c++"):
        pytest.skip("there is no compiler to build the kernels with")
    torch.manual_seed(0)
    return lambda dtype="float32": CpuBackend(request.param, dtype, lambda label: None)


def assert_close(actual, expected, backend, fixed_point=False):
    """One build rounds operands to bfloat16's 8 bits. Fixed point must keep float16's 11."""
    rounds = "avx512_bf16 kernels, bfloat16" in backend.description
    bound = 2**-6 if rounds else 2**-11 if fixed_point else 1e-5
    assert (actual - expected).abs().max() <= bound * expected.abs().max()


def assert_projects(backend, linear, x):
    if SANITIZED:  # those builds are a hundred times slower
        x = x[: max(2_000_000 // linear.flops_per_row, 1)]
    guarded = torch.randn(len(x) + 1, linear.outputs)
    expected = guarded.clone()
    backend.prepare(linear)(x, guarded[:-1])
    REFERENCE.prepare(linear)(x, expected[:-1])
    narrow = linear.projections[0].read().kind != "floats" and "float32" not in backend.description
    pairs = any(f"{name} kernels, bf" in backend.description for name in ("avx2", "avx512_vnni"))
    assert_close(guarded, expected, backend, narrow or pairs)
    assert torch.equal(guarded[-1], expected[-1])


@pytest.mark.parametrize("kind", ["qkv", "swiglu", "gelu", "residual"])
@pytest.mark.parametrize(
    ("stored", "dtype"), [*((dtype, dtype) for dtype in DTYPES), ("bfloat16", "float32")]
)
def test_projections_match_the_reference(native, kind, stored, dtype):
    backend = native(dtype)
    for inputs, outputs in [(6, 5), (33, 17), (64, 48), (70, 41), (602, 27), (802, 17), (1610, 35)]:
        linear = random_linear(kind, inputs, outputs, stored)
        for rows in [1, 2, 3, 5, 10, 11, 16, 17, 21, 22, 49, 192, 213]:
            assert_projects(backend, linear, torch.randn(rows, inputs) + 0.5)


@pytest.mark.parametrize("kind", ["qkv", "swiglu", "gelu", "residual"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("desc_act", [False, True])
def test_quantized_projections_match_the_reference(native, kind, dtype, desc_act):
    backend = native(dtype)
    for inputs, outputs, group_size in [(4, 5, 4), (100, 41, 24), (260, 112, 128), (68, 3301, 68)]:
        order = torch.randperm(inputs) if desc_act else torch.arange(inputs)
        linear = random_linear(kind, inputs, outputs, "float32", order // group_size)
        for rows in [1, 2, 4, 5, 8, 9, 201 if outputs < 1000 else 3]:
            assert_projects(backend, linear, torch.randn(rows, inputs) + 0.5)


@pytest.mark.parametrize("kind", ["qkv", "swiglu", "gelu", "residual"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_projections_quantized_at_load_match_the_reference(native, kind, dtype):
    backend = native(dtype)
    for inputs, outputs in [(4, 5), (36, 16), (100, 41), (64, 128), (8, 4112), (1604, 83)]:
        linear = random_linear(kind, inputs, outputs, "int8")
        for rows in [1, 2, 3, 4, 7, 9, 98, 101]:
            assert_projects(backend, linear, torch.randn(rows, inputs) + 0.5)


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("size", [1e-6, 0.99, 1.0, 3e4])
def test_fixed_point_survives_the_largest_sums_and_values(native, quantized, size):
    """A token that is parallel to a row of weights has the largest sum that lengths allow."""
    backend = native("bfloat16")
    for inputs in [16, 64, 256, 768, 3072]:
        rows = torch.stack([torch.ones(inputs), torch.eye(inputs)[3], torch.randn(inputs)])
        rows = torch.cat([rows, -rows, 0 * rows, rows * 0.995]).bfloat16()
        weight = rows * size
        linear = linear_of(at_load(weight) if quantized else FloatMatrix(weight))
        for x in (rows.float(), rows[1].float().repeat(12, 1)):
            out, expected = torch.empty(2, 12, 12)
            backend.prepare(linear)(x, out)
            REFERENCE.prepare(linear)(x, expected)
            assert_close(out, expected, backend, fixed_point=True)


@pytest.mark.parametrize("group", [-1, 2])
def test_a_quantized_projection_refuses_a_group_that_has_no_scales(native, group):
    linear = random_linear("residual", 8, 5, "float32", torch.arange(8) // 4)
    linear.projections[0].read().of_input[7] = group
    with pytest.raises(ValueError, match="outside the scales"):
        native().prepare(linear)(torch.zeros(1, 8), torch.zeros(1, 5))


@pytest.mark.parametrize("rows", [3, 40])
@pytest.mark.parametrize("stored", ["bfloat16", "int8"])
@pytest.mark.parametrize("kind", ["swiglu", "residual"])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_row_that_is_not_finite_shows_and_stays_in_its_row(native, rows, stored, kind, bad):
    x, out = torch.randn(rows, 68), torch.zeros(rows, 41)
    x[1, 67] = bad
    native("bfloat16").prepare(random_linear(kind, 68, 41, stored))(x, out)
    assert not out[1].isfinite().any()
    assert (~out.isfinite()).sum() == 41


@pytest.mark.parametrize("rows", [3, 40])
@pytest.mark.parametrize("quantized", [False, True])
def test_a_weight_of_nan_shows_in_its_output(native, rows, quantized):
    weight, out = torch.randn(41, 68).bfloat16(), torch.empty(rows, 41)
    weight[7, 67] = math.nan
    linear = linear_of(at_load(weight) if quantized else FloatMatrix(weight))
    native("bfloat16").prepare(linear)(torch.randn(rows, 68), out)
    assert out[:, 7].isnan().all()
    assert out.isnan().sum() == rows


def causal(cache, ranges):
    free = torch.randperm(len(cache.layers[0])).tolist()
    chunks = [
        Chunk([0] * (b - a), a, free[12 * i : 12 * i + 12]) for i, (a, b) in enumerate(ranges)
    ]
    spans = [(chunk.start, chunk.end, chunk.blocks) for chunk in chunks]
    return chunks, AttentionMetadata.causal(
        spans, BLOCK_SIZE, cache.shape.head_dim, REFERENCE.upload
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim"), [(9, 3, 64), (2, 2, 72), (7, 1, 6), (4, 2, 128), (1, 1, 256)]
)
def test_attention_matches_the_reference_amid_stale_nan(native, dtype, heads, kv_heads, dim):
    backend = native(dtype)
    cache = HostKVCache(CacheShape(1, 96, kv_heads, dim, getattr(torch, dtype)))
    (pages,) = cache.layers
    pages.fill_(math.nan)
    ranges = [(0, 1), (0, 67), (16, 17), (130, 131), (61, 63), (45, 150), (31, 32), (0, 5)]
    chunks, metadata = causal(cache, ranges)
    for chunk in chunks:
        for position in range(chunk.start):
            block, slot = divmod(position, BLOCK_SIZE)
            pages[chunk.blocks[block], :, :, slot].normal_()
    qkv = torch.randn(len(metadata.rows), (heads + 2 * kv_heads) * dim)
    angles = torch.rand(len(qkv), dim // 2) * 6
    rotary = torch.cat([angles.cos(), angles.sin()], dim=1)

    expected_qkv, expected_pages = qkv.clone(), pages.clone()
    REFERENCE.store_kv(expected_qkv, rotary, expected_pages, metadata)
    backend.store_kv(qkv, rotary, pages, metadata)
    torch.testing.assert_close(qkv, expected_qkv)
    torch.testing.assert_close(pages, expected_pages, equal_nan=True)

    out, expected = torch.empty(2, len(qkv), heads * dim)
    REFERENCE.attend(qkv, pages, metadata, expected)
    backend.attend(qkv, pages, metadata, out)
    assert_close(out, expected, backend)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("quantized", [False, True])
def test_a_prompt_has_the_same_bits_wherever_it_is_cut(native, dtype, quantized):
    backend, tokens = native(dtype), SHORTEST_TAIL + 26
    project = backend.prepare(random_linear("gelu", 32, 48, "int8" if quantized else dtype))
    cache = HostKVCache(CacheShape(1, 12, 1, 16, getattr(torch, dtype)))
    x, (pages,), (_, metadata) = torch.randn(tokens, 32), cache.layers, causal(cache, [(0, tokens)])

    def from_row(first):
        rows, qkv, out = metadata.select(slice(first, None)), torch.empty(tokens, 48), x[:, :16] * 0
        project(x[first:], qkv[first:])
        backend.store_kv(qkv[first:], None, pages, rows)
        backend.attend(qkv[first:], pages, rows, out[first:])
        return torch.cat([qkv, out], dim=1)[first:]

    whole = from_row(0)
    for first in range(1, tokens - SHORTEST_TAIL + 1):
        assert torch.equal(from_row(first), whole[first:]), first


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [1, 49, 131])
def test_bidirectional_attention_matches_the_reference(native, dtype, tokens):
    backend = native(dtype)
    (pages,) = HostKVCache(CacheShape(1, 9, 3, 80, getattr(torch, dtype))).layers
    expected_pages = pages.fill_(math.nan).clone()
    qkv, metadata = torch.randn(tokens, 9 * 80), REFERENCE.bidirectional([tokens], 80)
    out, expected = torch.empty(2, tokens, 3 * 80)
    for each, cache, result in [(backend, pages, out), (REFERENCE, expected_pages, expected)]:
        each.store_kv(qkv, None, cache, metadata)
        each.attend(qkv, cache, metadata, result)
    torch.testing.assert_close(pages, expected_pages, rtol=0, atol=0, equal_nan=True)
    assert_close(out, expected, backend)


@pytest.mark.parametrize("dim", [2, 24, 128])
def test_head_norm_matches_the_reference_and_leaves_the_values(native, dim):
    backend, norm = native(), Norm(torch.randn(5, dim), None, 1e-2)
    before = torch.randn(19, 7 * dim)
    qkv, expected = before.clone(), before.clone()
    backend.normalize_heads(qkv, norm)
    REFERENCE.normalize_heads(expected, norm)
    torch.testing.assert_close(qkv, expected)
    assert torch.equal(qkv[:, 5 * dim :], before[:, 5 * dim :])
    with pytest.raises(ValueError, match="fewer heads"):
        backend.normalize_heads(torch.zeros(1, 4 * dim), norm)


@pytest.mark.parametrize("vocab", [1, 7, 513, 49155])
def test_greedy_takes_the_first_best_token_and_flags_logits_that_are_not_finite(native, vocab):
    logits = torch.randn(7, vocab) * 4 - 50
    logits[1, vocab // 2] = logits[1, -1] = 0
    logits[2, -1] = -20
    logits[3, -1], logits[4, 0], logits[5, 0], logits[6] = math.nan, math.inf, -math.inf, math.nan
    actual, expected = native().greedy(logits), REFERENCE.greedy(logits)
    assert [token for token, _ in actual[:3]] == [token for token, _ in expected[:3]]
    assert [p for _, p in actual[:3]] == pytest.approx([p for _, p in expected[:3]], abs=1e-5)
    for token, logprob in actual[3:] + expected[3:]:
        assert 0 <= token < vocab
        assert math.isnan(logprob)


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


@pytest.mark.parametrize(
    ("row", "tables"),
    [
        ([0, 1, 0], [4]),
        ([0, 1, 0], [-1]),
        ([16, 17, 0], [0]),
        ([0, 1, 1], [0]),
        ([0, 1, -1], [0]),
        ([-1, 0, 0], [0]),
        ([2**31 - 1, 2**31 - 1, 0], [0]),
    ],
)
def test_attention_refuses_tables_that_point_outside_the_cache(native, row, tables):
    (pages,) = HostKVCache(CacheShape(1, 4, 1, 8, torch.float32)).layers
    metadata = REFERENCE.bidirectional([1], 8)
    metadata.rows[0], metadata.tables[:] = torch.tensor(row), torch.tensor(tables)
    with pytest.raises(ValueError, match="outside"):
        native().store_kv(torch.zeros(1, 24), None, pages, metadata)
    with pytest.raises(ValueError, match=r"outside|no key"):
        native().attend(torch.zeros(1, 24), pages, metadata, torch.zeros(1, 8))


def test_a_replay_reads_its_tensors_afresh_and_checks_the_tables_again(native):
    backend = native()
    (pages,) = HostKVCache(CacheShape(1, 4, 1, 8, torch.float32)).layers
    qkv, metadata = torch.zeros(1, 24), backend.bidirectional([1], 8)
    replay = backend.capture(lambda: backend.store_kv(qkv, None, pages, metadata))
    qkv.normal_()
    metadata.tables[0] = 3
    replay(metadata)
    assert torch.equal(pages[3, 0, :, 0].flatten(), qkv[0, 8:])
    metadata.tables[0] = 4
    with pytest.raises(ValueError, match="outside the cache"):
        replay(metadata)


@pytest.mark.skipif(bool(SANITIZED), reason="too much work for those builds")
def test_a_long_replay_does_each_operation_once_and_ticks_on_the_way(native):
    ticks, backend = [], native()
    backend.pace.tick = ticks.append
    add = backend.prepare(linear_of(FloatMatrix(torch.eye(256)), residual=True))
    x, out = torch.ones(64, 256), torch.zeros(64, 256)

    def work():
        for layer in range(4000):
            backend.pace.mark(str(layer))
            add(x, out)

    backend.capture(work)(None)
    assert (out == 4000).all()
    layers = [int(label) for label in ticks]
    assert layers == sorted(set(layers))
    assert layers[0] == 0 < layers[-1]


def test_without_the_kernels_torch_runs_and_says_so(monkeypatch):
    monkeypatch.setattr(choice, "is_built", lambda name: False)
    backend = choice.choose_backend("auto", "bfloat16", print)
    assert isinstance(backend, ReferenceBackend)
    assert "native kernels were not built" in backend.description
    with pytest.raises(ModelError, match="available: auto, reference"):
        choice.choose_backend("avx2", "bfloat16", print)
