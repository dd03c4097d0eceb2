"""Through HTTP, Qwen3.5's recurrent state on simulated NPUs, between hosts and in a keeper."""


import pytest

from bench.checkpoints.qwen3_5 import qwen3_5
from tests.e2e.test_devices import ask_several, pid, serve
from tests.npu.simulated.machine import Machine

pytestmark = pytest.mark.heavy


async def test_ascend_hands_the_state_to_two_ranks_that_decode_in_graphs(tmp_path, session):
    """Its heads have the real size, which attention takes in only one of its layouts."""
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [11, 11, 10]}
    folder = qwen3_5(tmp_path / "model", head_dim=256, rope_parameters=rope)
    machine = Machine(tmp_path)
    settings = ("model.device=npu", "model.dtype=float16", "model.on_self_test_failure=refuse")
    settings += ("encoder.devices=[[0]]", "prefill.devices=[[0]]", "decode.devices=[[0,1]]")
    settings += ("decode.tensor_parallel=2", "model.processor.max_pixels=70000")
    with serve(folder, folder, *settings, env=machine.env) as served:
        server = served.server
        machine.has_replayed(follower := pid(server, "decode-0.rank-1"))
        await ask_several(served, session, served.images(0))
        assert machine.has_replayed(follower)
