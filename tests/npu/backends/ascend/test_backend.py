"""How the Ascend back end keeps within the operators' limits."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import MagicMock, Mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from npu.backends.accelerator import Accelerator
from npu.backends.base import Linear, Norm
from npu.backends.opening import self_test
from npu.backends.self_test.checks import Shapes
from npu.config.spec import ModelError
from npu.models.layers import Block, Transformer
from npu.models.parts.attention import Attention
from npu.models.parts.mlp import Mlp
from npu.platform.errors import DeviceFault
from npu.runner.attention_metadata import AttentionMetadata
from tests.npu.backends import conformance, subjects
from tests.npu.backends.ascend import wheels
from tests.npu.backends.ascend.stand_ins import CALLS
from tests.npu.backends.conformance import assert_close, given, random_linear

ATTENTION, INT8 = "npu_fused_infer_attention_score", "npu_weight_quant_batchmatmul"


@pytest.fixture(params=wheels.VERSIONS)
def version(request):
    return request.param


@pytest.fixture
def backend(version):
    torch.manual_seed(0)
    return subjects.build(f"ascend-{version}", "bfloat16")


def shared_spans(sequences, length):
    return [(length - 1, length, [0, 1])] * sequences


def sharing_a_prefix(sequences, length):
    return AttentionMetadata.causal(shared_spans(sequences, length), 128, 128, lambda each: each)


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and "empty" not in func.__name__:
            self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("groups", [False, True], ids=["floats", "int8"])
@pytest.mark.parametrize("spans", [[(5, 6)], [(5, 6)] * 3, [(5, 6), (0, 9)]], ids=str)
def test_a_layer_is_ten_launches_and_has_the_references_result(backend, spans, groups):
    def linear(kind, inputs, outputs):
        of_input = torch.arange(inputs) // 128 if groups else None
        return random_linear(kind, inputs, outputs, "bfloat16", of_input)

    norm = Norm(torch.ones(256), None, 1e-6)
    qkv = Linear(linear("biased residual", 256, 768).projections, norm)
    up = replace(linear("swiglu", 256, 384), norm=norm)
    linears = (qkv, linear("residual", 256, 256), up, linear("residual", 384, 256))
    rows = sum(end - start for start, end in spans)
    x, rotary = conformance.random("bfloat16", rows, 256), conformance.random_rotary(rows, 128)

    def run(each, layers):
        cache = conformance.Cache(each, "bfloat16", 2, 128, [9] * len(spans))
        mixer = Attention(each, *linears[:2], in_place=False)
        blocks = [Block("", mixer, Mlp(each, *linears[2:], in_place=False))] * layers
        arguments = (given(each, x), [cache.pages.zero_()] * layers, cache.metadata(spans), rotary)
        with Launches() as launches:
            return Transformer(each, blocks)(*arguments), Counter(launches.names)

    (_, one), (result, two) = run(backend, 1), run(backend, 2)
    assert (two - one).total() == 10 and "copy_" not in two - one, two - one
    assert (two - one)["npu_add_rms_norm"] == 2
    assert_close(result, run(conformance.REFERENCE, 2)[0], "bfloat16")


def test_decoding_takes_the_incremental_form_and_prompts_do_if_theirs_is_refused(
    backend, monkeypatch
):
    fused, layouts = torch.ops.npu.npu_fused_infer_attention_score, []

    def without_tnd(*tensors, input_layout, **rest):
        if input_layout == "TND":
            raise RuntimeError("TND takes bfloat16 alone")
        layouts.append(input_layout)
        return fused(*tensors, input_layout=input_layout, **rest)

    monkeypatch.setattr(torch.ops.npu, ATTENTION, without_tnd)
    conformance.check_paged_attention(backend, "bfloat16", (4, 2, 128), [(0, 1), (0, 1)])
    assert layouts == ["BSH"]
    findings = list(self_test(backend, Shapes(4, 2, 128, 256, 384), "bfloat16"))
    assert not any(each.failure for each in findings) and backend.has_graphs
    layouts.clear()
    conformance.check_paged_attention(backend, "bfloat16", (4, 2, 80), [(0, 1), (0, 1), (0, 140)])
    assert layouts == ["BSH"] * 2


def test_rotation_by_a_table_is_what_npu_mrope_makes_of_positions(backend):
    table, positions = conformance.random_rotary(50, 128), torch.randint(50, (3, 9))
    axes = torch.arange(3).repeat_interleave(torch.tensor([16, 24, 24])).tile(2)
    heads = torch.randn(9, 3, 128).bfloat16()
    flat = heads.flatten(1).split(256, dim=1)
    expected = torch.ops.npu.npu_mrope(
        positions, *flat, table.bfloat16(), 128, mrope_section=[16, 24, 24]
    )
    backend.rotate(heads, table.gather(0, positions[axes].T))
    assert torch.equal(heads.flatten(1), torch.cat(expected, dim=1))


def test_sequences_that_share_more_blocks_than_the_cache_has_take_several_calls(backend):
    pages, batch = torch.randn(2, 5, 128, 1, 128).bfloat16(), sharing_a_prefix(5, 200)
    queries, (out, expected) = torch.randn(5, 2, 128).bfloat16(), backend.empty(2, 5, 2, 128)
    backend.paged_attention(queries, pages, batch, out)
    Accelerator.paged_attention(backend, queries, pages, batch, expected)
    assert_close(out.flatten(1), expected.flatten(1).float(), "bfloat16")
    assert CALLS[ATTENTION] == 3


def test_more_than_4096_sequences_take_two_calls(backend):
    queries, keys, values, out = torch.randn(4, 4097, 1, 64).bfloat16()
    backend.segment_attention(queries, keys, values, backend.bidirectional([1] * 4097, 64), out)
    assert torch.equal(out, values)

    pages = backend.empty(2, 4097, 128, 1, 64)
    pages[:, 0].normal_()
    batch = AttentionMetadata.causal([(0, 1, [0])] * 4097, 128, 64, backend.upload)
    backend.paged_attention(queries, pages, batch, out)
    assert torch.equal(out, pages[1, 0, :1].expand_as(out))
    assert CALLS[ATTENTION] == 4


@pytest.mark.parametrize("shape", [(65, 1, 64), (260, 130, 64), (2, 1, 320)], ids=str)
def test_heads_beyond_the_limits_are_left_to_plain_torch(backend, shape):
    conformance.check_paged_attention(backend, "bfloat16", shape, [(3, 5)])
    assert CALLS[ATTENTION] == 0


@pytest.mark.parametrize(("inputs", "outputs", "calls"), [(8, 65536, 2), (65536, 3, 0)])
def test_an_int8_weight_may_be_larger_than_the_operator_takes(backend, inputs, outputs, calls):
    linear = random_linear("biased residual", inputs, outputs, "bfloat16", torch.zeros(inputs))
    conformance.check_linear(backend, "bfloat16", linear, [2])
    assert CALLS[INT8] == calls


@pytest.mark.parametrize(("inputs", "outputs", "calls"), [(8, 65536, 2), (65536, 3, 0)])
def test_a_w8a8_weight_may_be_larger_than_the_operator_takes(backend, inputs, outputs, calls):
    linear = conformance.linear_of(conformance.random_w8a8(inputs, outputs))
    conformance.check_linear(backend, "bfloat16", linear, [2])
    assert (CALLS["npu_quant_matmul"], CALLS["npu_dynamic_quant"]) == (calls, min(calls, 1))


@pytest.mark.parametrize("scale", [None, 1 / 32], ids=["dynamic", "static"])
def test_w8a8_projections_that_round_alike_are_two_launches(backend, scale):
    linear = conformance.linear_of(*(conformance.random_w8a8(64, 16, scale) for _ in "qkv"))
    kernel, x, out = backend.prepare(linear), torch.randn(2, 64).bfloat16(), backend.empty(2, 48)
    with Launches() as launches:
        kernel(x, out)
    assert launches.names == ["npu_quantize" if scale else "npu_dynamic_quant", "npu_quant_matmul"]


def test_an_input_scale_whose_reciprocal_overflows_float16_is_refused(version):
    linear = conformance.linear_of(conformance.random_w8a8(8, 8, 1e-5))
    with pytest.raises(ModelError, match=r"too small for float16.*bfloat16"):
        subjects.build(f"ascend-{version}", "float16").prepare(linear)


def test_a_replay_updates_the_lengths_as_it_runs_and_runs_eagerly_what_one_call_cannot(backend):
    pages, batch = torch.randn(2, 5, 128, 1, 128).bfloat16(), sharing_a_prefix(3, 1)
    queries, out = torch.randn(2, 3, 2, 128).bfloat16()
    backend.runtime = Mock(graph=Mock(return_value=nullcontext()))
    replay = backend.capture(lambda: backend.paged_attention(queries, pages, batch, out))
    graph = backend.runtime.NPUGraph.return_value
    assert backend.runtime.graph.call_args.kwargs["auto_dispatch_capture"]

    batch.load(shared_spans(3, 100))
    replay(batch)
    update = {"cpu_update_input": [{"actual_seq_lengths_kv": [100] * 3}]}
    assert graph.mock_calls == [("replay", (), {}), ("update", (), update)]
    assert CALLS[ATTENTION] == 1

    batch.load(shared_spans(3, 200))
    replay(batch)
    assert (len(graph.mock_calls), CALLS[ATTENTION]) == (2, 3)

    graph.update.side_effect = ValueError("a length")
    with pytest.raises(DeviceFault, match="waits for ever: a length"):
        replay(batch.load(shared_spans(3, 100)))


def test_float32_is_refused_with_the_dtypes_that_work(version):
    with pytest.raises(ModelError, match="bfloat16 or float16"):
        subjects.build(f"ascend-{version}", "float32")


@pytest.mark.parametrize("broken", ["__enter__", "__exit__"])
def test_no_eager_step_follows_a_capture_that_was_left_open(backend, broken):
    backend.runtime = MagicMock()
    with pytest.raises(ZeroDivisionError):
        backend.capture(lambda: 1 / 0)
    getattr(backend.runtime.graph.return_value, broken).side_effect = RuntimeError("107027")
    with pytest.raises(DeviceFault, match="cannot be captured on cpu: 107027"):
        backend.capture(Mock())
