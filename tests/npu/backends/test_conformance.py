"""Every back end's operations against the reference. `-k ascend` or `-k cuda` selects a device."""

import math

import pytest
import torch

from npu.backends.accelerator import Accelerator
from npu.backends.base import Norm
from tests.npu.backends import conformance, subjects
from tests.npu.backends.conformance import REFERENCE, assert_close, given, random, random_linear

# One row, a few, and many take different paths.
ROW_COUNTS = (1, 2, 19, 70)
# For each input, its group.
GROUPINGS = {
    "in order": lambda: torch.arange(256) // 128,
    "a short last group": lambda: torch.arange(164) // 64,
    "groups of 24": lambda: torch.arange(100) // 24,
    "per channel": lambda: torch.zeros(164),
    "one whole group": lambda: torch.zeros(128),
    "desc_act": lambda: torch.randperm(192) // 32,
    "desc_act, each its own": lambda: [torch.randperm(192) // 64 for _ in range(3)],
    "a shard of desc_act": lambda: torch.randperm(512)[:132] // 64,
    "a shard from mid-group": lambda: torch.arange(96, 288) // 128,
}
STEPS = {
    "mixed": [(0, 1), (0, 67), (128, 129), (61, 63), (120, 150), (15, 16), (0, 5)],
    "decode": [(0, 1), (127, 128), (128, 129), (16, 17), (300, 301)],
    "one long stream": [(700, 701)],
    "one short stream": [(2, 3)],
    "a chunk after a long prefix": [(510, 515)],
}


@pytest.fixture(params=["float16", "bfloat16"])
def dtype(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture(params=subjects.SUBJECTS)
def backend(request, dtype):
    return subjects.build(request.param, dtype)


@pytest.fixture(params=subjects.ACCELERATORS)
def accelerator(request, dtype):
    return subjects.build(request.param, dtype)


@pytest.mark.parametrize("kind", ["qkv", "swiglu", "gelu", "residual", "biased residual", "head"])
def test_projections_match_the_reference(backend, dtype, kind):
    for inputs, outputs in [(70, 41), (1160, 18)]:
        linear = random_linear(kind, inputs, outputs, dtype)
        conformance.check_linear(backend, dtype, linear, (1, 2, 19))


@pytest.mark.parametrize("kind", ["swiglu", "gelu", "residual"])
def test_int8_projections_match_the_reference(backend, dtype, kind):
    linear = random_linear(kind, 2176, 13, dtype, torch.arange(2176) // 128, symmetric=True)
    conformance.check_linear(backend, dtype, linear, ROW_COUNTS[:2])
    linear = random_linear(kind, 96, 67, dtype, torch.arange(96) // 32)
    conformance.check_linear(backend, dtype, linear, ROW_COUNTS[2:])


@pytest.mark.parametrize("grouping", GROUPINGS)
def test_int8_projections_take_any_grouping(backend, dtype, grouping):
    groups = GROUPINGS[grouping]()
    inputs = len(groups[0] if isinstance(groups, list) else groups)
    linear = random_linear("qkv", inputs, 10, dtype, groups)
    conformance.check_linear(backend, dtype, linear, (1, 3, 70))


@pytest.mark.parametrize("groups", [None, torch.arange(72) // 32], ids=["floats", "int8"])
def test_a_row_of_nan_stays_in_its_row(backend, dtype, groups):
    x, out = torch.randn(3, 72), backend.empty(3, 41)
    x[1, 71] = math.nan
    out = backend.prepare(random_linear("swiglu", 72, 41, dtype, groups))(given(backend, x), out)
    assert out.isnan().sum(1).tolist() == [0, 41, 0]


@pytest.mark.parametrize("head_dim", [24, 128])
def test_head_norm_matches_the_reference_and_leaves_the_values(backend, dtype, head_dim):
    weight, expected = random(dtype, 5, head_dim), random(dtype, 19, 7 * head_dim)
    qkv = given(backend, expected)
    backend.normalize_heads(qkv, Norm(given(backend, weight), None, 0.1))
    REFERENCE.normalize_heads(expected, Norm(weight, None, 0.1))
    assert_close(qkv, expected, dtype)
    assert torch.equal(qkv[:, 5 * head_dim :].cpu().float(), expected[:, 5 * head_dim :])


@pytest.mark.parametrize("step", STEPS)
def test_paged_attention_matches_the_reference_amid_stale_nan(backend, dtype, step):
    conformance.check_paged_attention(backend, dtype, (7, 1, 64), STEPS[step])


@pytest.mark.parametrize("shape", [(14, 2, 128), (2, 2, 24), (20, 1, 16), (3, 3, 256)], ids=str)
def test_paged_attention_takes_any_heads(backend, dtype, shape):
    conformance.check_paged_attention(backend, dtype, shape, [(0, 11), (20, 21)])
    conformance.check_paged_attention(backend, dtype, shape, [(33, 34)])


@pytest.mark.parametrize(
    ("head_dim", "lengths", "rotated"),
    [(80, [64, 64, 16, 4, 1], True), (80, [132], True), (64, [49], False)],
    ids=["windows", "a whole image", "a tile"],
)
def test_vision_attention_matches_the_reference(backend, dtype, head_dim, lengths, rotated):
    conformance.check_segment_attention(backend, dtype, 2, head_dim, lengths, rotated)


@pytest.mark.parametrize("top_ks", [[1, 5, 40, 1024], [3000] * 4, [1025, 3000, 2999, 2]], ids=str)
@pytest.mark.parametrize("top_p", [1e-6, 0.3, 0.9, 1.0])
def test_sampling_keeps_the_likeliest_tokens_and_all_their_equals(
    accelerator, dtype, top_ks, top_p
):
    logits = random(dtype, 4, 3000) * 2
    logits[:, ::7] = -math.inf
    limits = torch.tensor(top_ks, dtype=torch.int32), torch.full((4,), top_p)
    largest_k = max(top_k % 3000 for top_k in top_ks)
    kept = accelerator.keep_likeliest(*map(accelerator.place, (logits, *limits)), largest_k).cpu()
    for row, top_k, actual in zip(logits.double(), top_ks, kept, strict=True):
        falling = row.sort(descending=True).values
        likelier = torch.searchsorted(-falling, -row)
        is_kept = likelier < top_k
        shares = falling.masked_fill(falling < falling[top_k - 1], -math.inf).softmax(0)
        mass = (shares.cumsum(0) - shares)[likelier]
        is_kept &= (mass < top_p) | (top_p == 1)
        is_clear = ((mass - top_p).abs() > 1e-5) | (mass == 0) | (top_p == 1)
        assert torch.equal(actual[is_clear], row.masked_fill(~is_kept, -math.inf)[is_clear].float())


@pytest.mark.parametrize("subject", ["ascend-device", "cuda-device"])
def test_a_captured_step_replays_on_other_lengths_and_blocks(subject, dtype):
    backend: Accelerator = subjects.build(subject, dtype)
    cache = conformance.Cache(backend, dtype, 2, 128, [600, 600])
    cache.pages.normal_()
    qkv, out = given(backend, torch.randn(2, 18 * 128)), backend.empty(2, 14 * 128)
    batch = cache.metadata([(4, 5), (599, 600)])

    def work():
        backend.store_kv(qkv, None, cache.pages, batch)
        out.copy_(backend.attend(qkv, cache.pages, batch, out))

    work()
    replay = backend.capture(work)
    batch.load(cache.spans([(598, 599), (200, 201)]))
    replay(batch)
    replayed = out.cpu()
    work()
    assert_close(replayed, out.cpu().float(), dtype)
