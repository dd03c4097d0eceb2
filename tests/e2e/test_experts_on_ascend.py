"""Through HTTP, simulated NPUs serve a mixture of experts with no host wait, and in graphs."""

import pytest
import torch

from bench.checkpoints.experts import qwen3_5_moe, qwen3_moe
from bench.checkpoints.w8a8 import write_modelslim
from tests.e2e.parity import Served
from tests.e2e.test_devices import ask_several, pid, serve
from tests.npu.simulated.machine import Machine
from tests.w8a8_oracle import by_role

pytestmark = pytest.mark.heavy


class ServedWithExperts(Served):
    def compare(self, logprobs, expected):
        """In 16 bits a near tie may give a token another expert, so a few may be far off."""
        errors = (torch.tensor(logprobs) - torch.tensor(expected)).abs()
        assert errors.quantile(0.75) < 0.1, errors


async def check(folder, floats, machine, session, *settings):
    settings += ("model.device=npu", "prefill.replicas=0", "decode.tensor_parallel=2")
    with serve(folder, floats, *settings, env=machine.env) as served:
        server, served = served.server, ServedWithExperts(served.server, served.oracle, served.ids)
        machine.has_replayed(follower := pid(server, "decode-0.rank-1"))
        await ask_several(served, session, served.images(0))
        assert machine.has_replayed(follower)
        return server.log()


async def test_two_ranks_serve_qwen3_5_moe_in_w8a8(tmp_path, session):
    source = qwen3_5_moe(tmp_path / "source", layout="apart")
    folder = write_modelslim(source, tmp_path, by_role(expert="W8A8_DYNAMIC", rest="FLOAT"))
    settings = ("model.dtype=float16", "model.on_self_test_failure=refuse")
    cards = ("encoder.devices=[[0]]", "decode.devices=[[0,1]]", "model.processor.max_pixels=100000")
    await check(folder, source, Machine(tmp_path), session, *settings, *cards)


async def test_2_7_1_serves_qwen3_moe_without_the_operators_that_fail(tmp_path, session):
    machine = Machine(
        tmp_path, "2.7.1", WRONG="npu_moe_init_routing_v2", MISSING="npu_grouped_matmul"
    )
    folder = qwen3_moe(tmp_path / "model")
    log = await check(folder, folder, machine, session)
    assert "; plain torch for dispatch, grouped; decode graphs" in log
