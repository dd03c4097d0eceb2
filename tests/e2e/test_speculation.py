"""Through HTTP, speculation after a hand-over, with images, on several ranks and on NPUs."""

import re
from urllib.request import urlopen

import pytest

from bench.checkpoints.builders import qwen2, qwen2_5_vl
from bench.checkpoints.mtp import with_mtp_head
from bench.checkpoints.qwen3_5 import qwen3_5
from tests.e2e import parity
from tests.e2e.harness import until
from tests.e2e.parity import QUESTION, STORY
from tests.e2e.test_devices import PIXELS, ask_several, pid, serve
from tests.npu.simulated.machine import Machine

ON_ASCEND = ("model.device=npu", "model.on_self_test_failure=refuse", "encoder.devices=[[0]]")
ON_ASCEND += ("prefill.devices=[[0]]", "decode.tensor_parallel=2", "decode.devices=[[0,1]]")


def speculated(server):
    """The drafts, their tokens, the accepted ones, and those summed over the positions."""
    with urlopen(f"{server.url}/metrics") as response:
        page = response.read().decode()
    names = ("drafts", "draft_tokens", "accepted_tokens", "accepted_tokens_per_pos")
    pattern = r"(?m)^vllm:spec_decode_num_%s_total\{.*\} (.+)$"
    return [sum(map(float, re.findall(pattern % name, page))) for name in names]


async def check_that_guesses_are_accepted(served, session):
    """Two tokens are all that it may draw, so any guess is often right."""
    bias = dict.fromkeys(list(served.ids.values())[70:72], 100)
    before = speculated(served.server)[2]
    await served.ask(session, QUESTION, served.images(3), tokens=60, logit_bias=bias)
    await served.ask(session, STORY, tokens=40, logit_bias=bias, frequency_penalty=0.1)
    await until(lambda: speculated(served.server)[2] > before + 5)
    drafts, tokens, accepted, by_position = speculated(served.server)
    assert drafts <= tokens and by_position == accepted < tokens


async def test_a_draft_model_follows_a_hand_over_and_its_keeper_holds_it(tmp_path, session):
    folder, draft = qwen2_5_vl(tmp_path / "model"), qwen2(tmp_path / "draft")
    with parity.serve(folder, 1, 1, f"speculation.model={draft}", "decode.kv_cache_mb=2") as served:
        await check_that_guesses_are_accepted(served, session)
        await parity.check_a_prefix_hit(served, session)
        await parity.check_a_resume(served, session)
        log = served.server.log()
        successor = log[log.rindex("SIGKILL") :]
        assert "the keeper lacks" not in log and "a draft's step failed" not in log
        assert successor.count("its keeper has the weights") >= 2


@pytest.mark.heavy
async def test_two_ranks_share_an_mtp_head_whose_kv_prefill_has_written(tmp_path, session):
    folder = with_mtp_head(qwen3_5(tmp_path))
    with parity.serve(folder, 1, 2, "speculation.method=mtp") as served:
        await check_that_guesses_are_accepted(served, session)
        await parity.check_a_prefix_hit(served, session)
        assert "step failed" not in served.server.log()


@pytest.mark.heavy
async def test_ascend_verifies_a_draft_models_guesses_in_its_decode_graphs(tmp_path, session):
    machine, folder = Machine(tmp_path), qwen2_5_vl(tmp_path / "model")
    draft = f"speculation.model={qwen2(tmp_path / 'draft')}"
    with serve(folder, folder, *ON_ASCEND, PIXELS, draft, env=machine.env) as served:
        machine.has_replayed(follower := pid(served.server, "decode-0.rank-1"))
        await check_that_guesses_are_accepted(served, session)
        await ask_several(served, session, served.images(0))
        assert machine.has_replayed(follower) and "step failed" not in served.server.log()


@pytest.mark.heavy
async def test_ascend_runs_an_mtp_head(tmp_path, session):
    machine, folder = Machine(tmp_path), with_mtp_head(qwen3_5(tmp_path / "model"))
    settings = ("speculation.method=mtp", "model.dtype=float16", "model.processor.max_pixels=70000")
    with serve(folder, folder, *ON_ASCEND, *settings, env=machine.env) as served:
        await check_that_guesses_are_accepted(served, session)
        await ask_several(served, session, served.images(0))
        assert "step failed" not in served.server.log()
