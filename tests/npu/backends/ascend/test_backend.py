"""How the Ascend back end keeps within the operators' limits."""

from contextlib import nullcontext
from unittest.mock import MagicMock, Mock

import pytest
import torch

from npu.backends.accelerator import Accelerator
from npu.config.spec import ModelError
from npu.platform.errors import DeviceFault
from npu.runner.attention_metadata import AttentionMetadata
from tests.npu.backends import conformance, subjects
from tests.npu.backends.ascend import wheels
from tests.npu.backends.ascend.stand_ins import CALLS
from tests.npu.backends.conformance import assert_close, random_linear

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


def test_a_layer_runs_on_fused_operators_alone(backend, version):
    up = random_linear("swiglu", 256, 107, "bfloat16", torch.arange(256) // 128)
    conformance.check_linear(backend, "bfloat16", up, [3])
    conformance.check_paged_attention(backend, "bfloat16", (28, 4, 128), [(0, 3), (0, 1)])
    write = {"npu_scatter_nd_update_": 2} if version == "2.7.1" else {"npu_scatter_pa_kv_cache": 1}
    once = ("npu_rms_norm", INT8, "npu_swiglu", "npu_rotary_mul", ATTENTION)
    assert dict(CALLS) == dict.fromkeys(once, 1) | write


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


@pytest.mark.parametrize("shape", [(65, 1, 64), (260, 130, 64), (2, 1, 256)], ids=str)
def test_heads_beyond_the_limits_are_left_to_plain_torch(backend, shape):
    conformance.check_paged_attention(backend, "bfloat16", shape, [(3, 5)])
    assert CALLS[ATTENTION] == 0


@pytest.mark.parametrize(("inputs", "outputs", "calls"), [(8, 65536, 2), (65536, 3, 0)])
def test_an_int8_weight_may_be_larger_than_the_operator_takes(backend, inputs, outputs, calls):
    linear = random_linear("biased residual", inputs, outputs, "bfloat16", torch.zeros(inputs))
    conformance.check_linear(backend, "bfloat16", linear, [2])
    assert CALLS[INT8] == calls


def test_a_replay_updates_the_lengths_first_and_runs_eagerly_what_one_call_cannot(backend):
    pages, batch = torch.randn(2, 5, 128, 1, 128).bfloat16(), sharing_a_prefix(3, 1)
    queries, out = torch.randn(2, 3, 2, 128).bfloat16()
    backend.runtime = Mock(graph=Mock(return_value=nullcontext()))
    replay = backend.capture(lambda: backend.paged_attention(queries, pages, batch, out))
    graph = backend.runtime.NPUGraph.return_value
    assert backend.runtime.graph.call_args.kwargs["auto_dispatch_capture"]

    batch.load(shared_spans(3, 100))
    replay(batch)
    update = {"cpu_update_input": [{"actual_seq_lengths_kv": [100] * 3}]}
    assert graph.mock_calls == [("update", (), update), ("replay", (), {})]
    assert CALLS[ATTENTION] == 1

    batch.load(shared_spans(3, 200))
    replay(batch)
    assert (len(graph.mock_calls), CALLS[ATTENTION]) == (2, 3)


def test_float32_is_refused_with_the_dtypes_that_work(version):
    with pytest.raises(ModelError, match="bfloat16 or float16"):
        subjects.build(f"ascend-{version}", "float32")


@pytest.mark.parametrize("broken", ["__enter__", "__exit__"])
def test_no_eager_step_follows_a_capture_that_was_left_open(backend, monkeypatch, broken):
    backend.runtime = MagicMock()
    with pytest.raises(ZeroDivisionError):
        backend.capture(lambda: 1 / 0)
    getattr(backend.runtime.graph.return_value, broken).side_effect = RuntimeError("107027")
    with pytest.raises(DeviceFault, match=r"engine\.graphs = false: 107027"):
        backend.capture(Mock())
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    with pytest.raises(RuntimeError, match="TASK_QUEUE_ENABLE"):
        backend.capture(Mock())
