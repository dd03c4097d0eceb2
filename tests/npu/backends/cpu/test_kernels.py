"""Every build of the kernels that this CPU can run, against the reference, on odd shapes."""

import math

import pytest
import torch

from npu.backends import choice
from npu.backends.base import Norm
from npu.backends.reference import ReferenceBackend
from npu.batch import Chunk
from npu.config.spec import BLOCK_SIZE, ModelError
from npu.quantization.matrices import FloatMatrix
from npu.runner.attention_metadata import AttentionMetadata
from npu.runner.kv_cache import CacheShape, HostKVCache
from tests.npu.backends.conformance import REFERENCE, linear_of
from tests.npu.backends.cpu.builds import DTYPES, SANITIZED
from tests.npu.backends.cpu.builds import native as native


def assert_close(actual, expected, backend):
    """With bfloat16 KV, one build rounds attention's operands to 8 bits, and others to 12."""
    bound = 1e-5
    if "bfloat16" in backend.description:
        bound = 2**-6 if "avx512_bf16" in backend.description else 2**-11
    assert (actual - expected).abs().max() <= bound * expected.abs().max()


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


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("heads", "dim"), [(1, 32), (3, 20), (7, 16)])
def test_a_query_has_the_same_bits_in_a_prompt_and_alone(native, dtype, heads, dim):
    backend, tokens = native(dtype), 141
    cache = HostKVCache(CacheShape(1, 12, 1, dim, getattr(torch, dtype)))
    (pages,), (_, metadata) = cache.layers, causal(cache, [(0, tokens)])
    qkv = 2 * torch.randn(tokens, (heads + 2) * dim)
    backend.store_kv(qkv, None, pages, metadata)
    whole = backend.attend(qkv, pages, metadata, torch.empty(tokens, heads * dim))
    for count in [1, 5] if SANITIZED else [1, 2, 5, 13, 70]:
        for first in range(0, tokens, 17 if SANITIZED else count):
            rows = slice(first, first + count)
            out = backend.attend(qkv[rows], pages, metadata.select(rows), whole[rows] * 0)
            assert torch.equal(out, whole[rows])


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


def attend_both_ways(backend, queries, keys, values):
    """Causal attention of one head over bfloat16 KV, by `backend` and by the reference."""
    (tokens, dim), qkv = queries.shape, torch.cat([queries, keys, values], dim=1)
    cache = HostKVCache(CacheShape(1, 12, 1, dim, torch.bfloat16))
    (pages,), (_, metadata) = cache.layers, causal(cache, [(0, tokens)])
    backend.store_kv(qkv, None, pages, metadata)
    return [
        each.attend(qkv, pages, metadata, torch.empty(tokens, dim)) for each in (backend, REFERENCE)
    ]


def test_attention_keeps_its_precision_at_any_scale_and_no_sum_overflows(native):
    backend, (q, k, v) = native("bfloat16"), torch.randn(3, 150, 64)
    ones, first = torch.ones_like(q), torch.eye(150)[:, :1]
    cases = {
        "the largest sums": (ones, ones, ones * 255 / 256),
        "the lowest sums": (ones, -ones, ones * -255 / 256),
        "zeros": (0 * q, 0 * k, v),
        "small values": (q * 1e4, k * 1e-4, v * 1e-9),
        "large values": (q * 1e-4, k * 1e4, v * 1e9),
        "a sink without a value": (ones * q[0], k / 4 + first * q[0] * 1.5, v * (1 - first)),
        "a huge value that is ignored": (ones, k - first * 5, v * (1 + first * 1e6)),
        "scores that keep rising": (ones, ones * (torch.arange(150)[:, None] // 32 * 4), v),
    }
    for case in cases.values():
        actual, expected = attend_both_ways(backend, *case)
        assert_close(actual[1:], expected[1:], backend)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("part", range(3), ids=["query", "key", "value"])
def test_attention_shows_what_is_not_finite(native, part, bad):
    for element in (6, 7):
        qkv = torch.randn(3, 140, 24).abs()
        qkv[part, 70, element] = bad
        actual, _ = attend_both_ways(native("bfloat16"), *qkv)
        assert actual[:64].isfinite().all()
        assert not actual[70 : None if part else 71].isfinite().all(dim=1).any()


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
    add = backend.prepare(linear_of(FloatMatrix(torch.eye(256)), residual=True))
    backend.pace.tick = ticks.append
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
