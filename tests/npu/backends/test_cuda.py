"""What the CUDA back end does beyond the conformance suite, and what the interpreter misses."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.npu.backends import conformance, subjects
from tests.npu.backends.conformance import given, random_linear

pytest.importorskip("triton")

from npu.backends.cuda import linear, weight_only
from npu.backends.cuda.card import Card

pytestmark = pytest.mark.heavy

KERNELS = {"one_row", "few_rows", "widen", "finish", "_attend", "_merge"}
KERNELS |= {"_normalize", "_store_kv", "round_rows", "integer_product"}
KERNELS |= {"_convolve", "_recur", "_normalize_and_gate", "_gate"}
EXPERT_KERNELS = {"route", "sort", "spread", "multiply", "combine"}
# The most shared memory that one program may have: on a V100, an RTX 3090 and an H100.
SHARED_BYTES = {70: 96 << 10, 80: 99 << 10, 90: 227 << 10}


@pytest.fixture(params=["cuda-interpreted", "cuda-device"])
def build(request):
    torch.manual_seed(0)
    return lambda dtype="float16": subjects.build(request.param, dtype)


@pytest.mark.parametrize(
    ("capability", "dtype"), [(70, "float16"), (80, "bfloat16"), (90, "bfloat16")]
)
def test_a_warm_up_compiles_every_kernel_and_each_fits_the_card(capability, dtype):
    command = [sys.executable, "-m", "tests.npu.backends.cuda_compiler", str(capability), dtype]
    env, root = os.environ | {"TRITON_INTERPRET": "0"}, Path(__file__).parents[3]
    done = subprocess.run(command, env=env, cwd=root, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert {kernel["name"] for kernel in kernels} == (KERNELS | EXPERT_KERNELS) - (
        {"few_rows"} if capability < 80 else set()
    )
    for kernel in kernels:
        assert not kernel["is_late"], kernel
        assert kernel["shared_bytes"] <= SHARED_BYTES[capability], kernel
        assert kernel["spilled_bytes"] == 0, kernel
        assert kernel["loads_16_bytes"] or kernel["name"] in ("route", "sort"), kernel
        if kernel["name"] in ("_attend", "few_rows", "integer_product", "multiply"):
            assert kernel["uses_matrix_units"] == Card(capability, 1).has_matrix_units, kernel


@pytest.mark.parametrize("card", [Card(70, 4), Card(90, 1)], ids=str)
def test_each_cards_tiles_and_splits_give_the_same_results(build, card):
    backend = build()
    backend.card = card
    conformance.check_paged_attention(backend, "float16", (7, 1, 128), [(270, 271)])
    conformance.check_paged_attention(
        backend, "float16", (2, 1, 32), [(9, 10), (60, 70), (0, 1), (4, 5), (0, 3)]
    )
    for lengths in ([20], [17, 3]):
        conformance.check_segment_attention(backend, "float16", 1, 80, lengths)
    quantized = random_linear("swiglu", 320, 9, "float16", torch.arange(320) // 128)
    conformance.check_linear(backend, "float16", quantized, [3, 9])
    nibbles = random_linear("swiglu", 320, 9, "float16", torch.arange(320) // 128, bits=4)
    for each in (nibbles, conformance.linear_of(conformance.random_w8a8(320, 9, 1 / 32))):
        conformance.check_linear(backend, "float16", each, [3, 65])


def test_one_stream_on_a_large_card_splits_its_keys_the_most_ways(build):
    backend = build()
    backend.card = Card(90, 132)
    conformance.check_paged_attention(backend, "float16", (2, 1, 16), [(2040, 2041)])


def test_float32_is_as_precise_as_on_the_cpu(build):
    backend = build("float32")
    conformance.check_paged_attention(backend, "float32", (4, 2, 128), [(60, 70), (0, 1)])
    for groups in (None, torch.arange(96) // 32):
        each = random_linear("swiglu", 96, 9, "float32", groups)
        conformance.check_linear(backend, "float32", each, [1, 3, 70])


def test_many_rows_widen_int8_weights_a_slab_at_a_time(build, monkeypatch):
    monkeypatch.setattr(weight_only, "_SLAB", 256 * 64)
    wide = random_linear("head", 64, 530, "float16", torch.arange(64) // 32)
    conformance.check_linear(build(), "float16", wide, [linear.FEW_ROWS + 1])


def test_a_decode_step_reads_no_length_from_the_host_so_a_graph_can_replay_it(build):
    backend = build()
    cache = conformance.Cache(backend, "float16", 1, 64, [300, 300])
    cache.pages.normal_()
    qkv, (expected, out) = given(backend, torch.randn(2, 4 * 64)), backend.empty(2, 2, 2 * 64)
    captured, later = cache.metadata([(0, 1), (299, 300)]), cache.metadata([(290, 291), (17, 18)])
    lengths = captured.kv_lengths
    captured.load(cache.spans([(290, 291), (17, 18)])).kv_lengths = lengths
    for batch, result in [(captured, out), (later, expected)]:
        backend.store_kv(qkv, None, cache.pages, batch)
        backend.attend(qkv, cache.pages, batch, result)
    assert torch.equal(out, expected)
