"""Through HTTP, a quantized model answers as transformers does with its format's arithmetic."""

import asyncio
from functools import partial

import pytest

from bench.checkpoints.awq import write_awq
from bench.checkpoints.builders import FAMILIES, qwen2, qwen2_5_vl
from bench.checkpoints.gptq import write_gptq
from bench.checkpoints.w8a8 import write_compressed_w8a8, write_modelslim
from tests.e2e import test_devices
from tests.e2e.parity import QUESTION, STORY, serve
from tests.npu.simulated.machine import Machine
from tests.oracle import Oracle, noise
from tests.w8a8_oracle import W8A8Oracle, assert_rounds_alike, by_role

heavy = partial(pytest.param, marks=pytest.mark.heavy)
MIXED = by_role(k_proj="FLOAT", v_proj="W8A8_MIX", down_proj="W8A8_DYNAMIC", rest="W8A8")


@pytest.mark.parametrize(
    ("family", "write", "ranks"),
    [
        # The ranks get three of the MLP's five groups and two, and inputs from all of them.
        heavy("qwen2", partial(write_gptq, desc_act=True), 2, id="GPTQ in 8 bits, with desc_act"),
        heavy(
            "qwen2.5-vl",
            partial(write_gptq, bits=4, format="gptq_v2", group_size=-1),
            1,
            id="GPTQ in 4 bits, per channel, behind a float tower",
        ),
        pytest.param("qwen3", write_awq, 2, id="AWQ"),
    ],
)
async def test_weight_only_is_the_dequantized_model(tmp_path, session, family, write, ranks):
    quantized, floats = write(FAMILIES[family](tmp_path / "source"), tmp_path)
    with serve(quantized, ranks, ranks, oracle=Oracle(floats)) as served:
        asked = [(STORY * 4, ()), (QUESTION, served.images(0))]
        await asyncio.gather(*(served.ask(session, *each) for each in asked))


@pytest.mark.parametrize(
    ("build", "write", "ranks"),
    [
        pytest.param(
            partial(qwen2_5_vl, tower={"depth": 1, "fullatt_block_indexes": [0]}),
            partial(write_modelslim, recipe=MIXED, smoothed=True, in_int64=True),
            2,
            id="ModelSlim, of every type, with its tower",
        ),
        heavy(qwen2, partial(write_compressed_w8a8, static=True), 4, id="compressed-tensors"),
    ],
)
async def test_w8a8_is_the_documented_arithmetic(tmp_path, session, build, write, ranks):
    """With one layer, an activation that rounds the other way affects only its own token."""
    quantized = write(source := build(tmp_path / "source", num_hidden_layers=1), tmp_path)
    oracle = W8A8Oracle(source, quantized, ranks)
    with serve(quantized, ranks, ranks, oracle=oracle) as served:
        served.compare = assert_rounds_alike
        asked = [(STORY * 4, ()), (QUESTION, [noise(60, 60)] * served.sees)]
        await asyncio.gather(*(served.ask(session, *each, tokens=60) for each in asked))


@pytest.mark.heavy
@pytest.mark.parametrize("version", ["2.13.0", "2.7.1"])
async def test_ascend_serves_w8a8_and_4_bits_in_its_decode_graphs(tmp_path, session, version):
    machine, source = Machine(tmp_path, version), qwen2(tmp_path / "source", num_hidden_layers=1)
    if version == "2.7.1":
        quantized, floats = write_awq(source, tmp_path)
    else:
        quantized, floats = write_modelslim(source, tmp_path, MIXED, smoothed=True), source
    settings = ("model.device=npu", "prefill.replicas=0", "decode.tensor_parallel=2")
    settings += ("model.on_self_test_failure=refuse", "model.dtype=float16")
    with test_devices.serve(quantized, floats, *settings, env=machine.env) as served:
        if floats == source:
            served.oracle = W8A8Oracle(source, quantized, ranks=2)
        rank = test_devices.pid(served.server, "decode-0.rank-1")
        machine.has_replayed(rank)
        await test_devices.ask_several(served, session)
        assert machine.has_replayed(rank)
