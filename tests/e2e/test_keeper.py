"""Weights and KV outlive their workers, on the CPU and on the simulated NPU."""

import asyncio
import mmap
import os
import re
import signal
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from bench.checkpoints.builders import qwen2
from supervisor.drill.client import Outcome, stream_chat
from supervisor.drill.server import Server
from tests.e2e.conftest import STRIKABLE
from tests.e2e.harness import DEADLINE_S, chat, counter, healed, inject, restarts, succeeds, until
from tests.npu.simulated.machine import Machine

SETTINGS = (*STRIKABLE, "router.on_failure=resume", "engine.kv_cache_mb=4")


def long_chat(tokens):
    return chat(f"{os.urandom(4).hex()} " + "Tell me about the weather. " * 12, tokens=tokens)


async def resumed(session, server, body, *victims, number=signal.SIGKILL, after=40):
    """The answer of a stream during which the first victim gets the signal."""
    before, pid, outcome = restarts(server), server.actors()[victims[0]]["pid"], Outcome()
    stream = asyncio.create_task(stream_chat(session, server.url, body, DEADLINE_S, outcome))
    while len(outcome.chunk_times_s) < after and not stream.done():  # noqa: ASYNC110
        await asyncio.sleep(0.002)
    os.kill(pid, number)
    assert (await stream).error is None, outcome.error_message
    await healed(server, before, *victims)
    return outcome


async def counters(server, name):
    await until(lambda: counter(server, name, "started"))
    return server.actors()[name]["counters"]


async def kept(server, keeper, **expected):
    await until(lambda: all(counter(server, keeper, k) == v for k, v in expected.items()))


async def logprob(session, server, body):
    """Of the first token. It comes before any bias."""
    body = body | {"max_tokens": 1, "logprobs": True}
    async with session.post(f"{server.url}/v1/chat/completions", json=body) as response:
        return (await response.json())["choices"][0]["logprobs"]["content"][0]["logprob"]


def damage_every_block(server):
    """Writes over the KV pools, which are the keeper's only regions of a few megabytes."""
    for link in Path(f"/proc/{server.actors()['keeper-0']['pid']}/fd").iterdir():
        if "vigil-kept" in os.readlink(link) and 2 << 20 < link.stat().st_size <= 6 << 20:
            with link.open("r+b") as file, mmap.mmap(file.fileno(), 0) as pool:
                pool[::512] = bytes(byte ^ 0x40 for byte in pool[::512])


async def test_a_successor_goes_on_from_kept_weights_and_checked_blocks(tmp_path, session):
    settings = ("model.dtype=float32", "supervisor.heartbeat_timeout_s=1")
    settings += ("supervisor.integrity_interval_s=3600",)  # or a scrub would find the damage first
    with Server(f"model.name={qwen2(tmp_path)}", *SETTINGS, *settings) as server:
        await kept(server, "keeper-0", weight_sets=1, pools=2)
        body = long_chat(600)
        inject(server, "decode-0", "slow")  # so that it cannot finish before the kill
        text = (await resumed(session, server, body, "decode-0")).text
        successor = server.log().rpartition("restart: pid")[2]
        assert "so it reads none" in successor and " tensors, " not in successor
        # A successor that described itself otherwise would record a new canary baseline.
        assert len(set(re.findall(r"decode-0 +(.*; KV for)", server.log()))) == 1
        decode = await counters(server, "decode-0")
        # It computed at most the block that was being committed, and the one after it.
        assert decode["prefix_queries"] - decode["prefix_hits"] <= 17
        assert decode["blocks_verified"] * 16 >= decode["prefix_hits"] > 100
        assert (decode["transfers"], decode["blocks_damaged"]) == (0, 0)
        assert text == (await succeeds(session, server, body | {"cache_salt": "other"})).text

        before = restarts(server)
        damage_every_block(server)
        for name in ("prefill-0", "decode-0"):
            os.kill(server.actors()[name]["pid"], signal.SIGKILL)
        await healed(server, before, "prefill-0", "decode-0")
        assert text.startswith((await succeeds(session, server, body | {"max_tokens": 40})).text)
        decode = await counters(server, "decode-0")
        assert decode["blocks_damaged"] == decode["blocks_verified"] > 0

        everyone = ("keeper-0", "prefill-0", "decode-0")
        assert text == (await resumed(session, server, body, *everyone, number=signal.SIGSTOP)).text

        server.admin("/admin/actors/decode-0/restart", {"wait": True})
        await kept(server, "keeper-0", weight_sets=1, pools=2)
        for name in ("prefill-0", "decode-0"):
            server.admin(f"/admin/actors/{name}/stop", {"wait": True})
        await kept(server, "keeper-0", weight_sets=0, pools=0, kept_bytes=0)


def on_ascend(tmp_path, machine, *settings):
    settings += ("model.device=npu", "prefill.replicas=0", "engine.max_batch_tokens=100")
    settings += ("engine.max_sequences=2", "model.on_self_test_failure=refuse")
    return Server(f"model.name={qwen2(tmp_path / 'model')}", *SETTINGS, *settings, env=machine.env)


@pytest.mark.heavy
async def test_ascend_ranks_hand_their_kv_to_standbys_and_their_keepers_free_it(tmp_path, session):
    machine = Machine(tmp_path, "2.7.1")
    with on_ascend(tmp_path, machine, "decode.tensor_parallel=2", "decode.standby=true") as server:
        # A token that is no whole character would have no chunk of its own.
        letter = Tokenizer.from_file(str(tmp_path / "model/tokenizer.json")).token_to_id("a")
        body = long_chat(48) | {"logit_bias": {letter: 100}}
        ranks = ("decode-0.rank-1", "decode-0.rank-0")
        waiting = server.actors(with_standbys=True)["decode-0.rank-0.standby"]
        assert waiting["state"] == "standby"
        expected = await logprob(session, server, body)
        await resumed(session, server, body, *ranks, after=12)
        assert server.actors()[ranks[1]]["pid"] == waiting["pid"]
        leader = await counters(server, ranks[1])
        assert (leader["prefix_hits"] >= 128, leader["blocks_damaged"]) == (True, 0)
        # The next standby has warmed up beside the blocks that this request finds.
        assert await logprob(session, server, body) == pytest.approx(expected, abs=0.05)

        server.admin("/admin/actors/decode-0/stop", {"wait": True})
        await until(lambda: [len(machine.shared(card)) for card in (0, 1)] == [1, 1])  # the probes


@pytest.mark.heavy
async def test_ascend_ranks_load_for_themselves_where_the_driver_cannot_share(tmp_path, session):
    with on_ascend(
        tmp_path, Machine(tmp_path, NO_SHARING="1"), "decode.tensor_parallel=2"
    ) as server:
        assert "npu:0 cannot share its memory: the keeper's bytes read back" in server.log()
        assert "npu:1 cannot share its memory: RuntimeError: aclrtIpcMem" in server.log()
        await succeeds(session, server)
        await kept(server, "keeper-0", weight_sets=0, pools=0)
