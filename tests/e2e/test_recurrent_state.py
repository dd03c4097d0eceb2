"""Through HTTP, Qwen3.5's recurrent state in a keeper, through a store and on simulated NPUs."""

import asyncio
import json
import os
import signal

import pytest

from bench.checkpoints.qwen3_5 import qwen3_5
from bench.hosts.stores import Store
from tests.e2e import parity
from tests.e2e.harness import counter, healed, idle, inject, restarts, until
from tests.e2e.parity import STORY
from tests.e2e.test_devices import ask_several, pid, serve
from tests.npu.simulated.machine import Machine


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return qwen3_5(tmp_path_factory.mktemp("qwen3.5"))


@pytest.fixture(scope="module")
def served(folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "template.jinja"
    template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    path.write_text("{% if tools %}<tool_call><function=f><parameter=a>{% endif %}" + template)
    with parity.serve(folder, 1, 1, f"model.chat_template={path}") as served:
        yield served


async def killed_after(tokens, served, session, text):
    """Checks an answer whose decode is killed. Returns the successor's counters."""
    server, draws, before = served.server, [], restarts(served.server)
    victim = pid(server, "decode-0")
    inject(server, "decode-0", "slow")  # or it could finish before we have read that far
    body = served.body(text, tokens=900, stream=True)
    async with session.post(f"{server.url}/v1/chat/completions", json=body) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                draws += json.loads(line[6:])["choices"][0]["logprobs"]["content"]
                if victim and len(draws) >= tokens:
                    os.kill(victim, signal.SIGKILL)
                    victim = None
    await healed(server, before, "decode-0")
    assert len(draws) == 900
    served.check(text, (), draws)
    await idle(server)
    await until(lambda: counter(server, "decode-0", "steps") > 0)
    return server.actors()["decode-0"]["counters"]


async def test_a_resumed_request_goes_on_from_a_snapshot_that_its_keeper_held(served, session):
    counters = await killed_after(120, served, session, STORY)
    assert counters["transfers"] == 0 and counters["prefix_hits"] >= 128
    assert counters["prefix_queries"] - counters["prefix_hits"] <= 2 * 128


@pytest.mark.heavy
async def test_the_state_crosses_a_smaller_store_and_outlasts_a_followers_failure(folder, session):
    """Valkey is the way between hosts. One state is 72 KB, and the store has 50 KB for it."""
    if obstacle := Store.obstacle("valkey"):
        pytest.skip(obstacle)
    with (
        Store("valkey") as store,
        parity.serve(folder, 1, 2, *store.keys, "transfer.capacity_mb=0.1") as served,
    ):
        server = served.server
        await asyncio.gather(*(served.ask(session, f"{n} {STORY * 3}") for n in range(4)))
        await until(lambda: counter(server, "decode-0.rank-0", "transfers") == 4)

        bodies = [served.body(STORY, tokens=300, seed=seed) for seed in range(3)]
        posts = asyncio.gather(*(served.post(session, body) for body in bodies))
        await until(lambda: counter(server, "decode-0.rank-0", "transfers") == 7)
        inject(server, "decode-0.rank-1", "oom")
        answers = [answer for status, answer in await posts if status == 200]
        assert len(answers) == 2
        for answer in answers:
            served.check(STORY, (), answer["choices"][0]["logprobs"]["content"])


@pytest.mark.heavy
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


async def test_a_forced_call_is_written_in_xml_and_arrives_as_json(served, session):
    """The model is random, so the grammar alone shapes its answer."""
    properties = {"city": {"enum": ["Oslo", "Rome"]}, "days": {"enum": [2, 3]}}
    function = {
        "name": "weather",
        "parameters": {"properties": properties, "required": [*properties]},
    }
    fields = {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}
    body = served.body("Go.", tokens=300, ignore_eos=False, parallel_tool_calls=False, **fields)
    status, answer = await served.post(session, body)
    assert status == 200, answer
    [choice] = answer["choices"]
    [call] = choice["message"]["tool_calls"]
    city, days = json.loads(call["function"]["arguments"]).values()
    written = b"".join(bytes(draw["bytes"]) for draw in choice["logprobs"]["content"]).decode()
    assert f"<function=weather>\n<parameter=city>\n{city}\n</parameter>\n" in written
    assert choice["finish_reason"] == "tool_calls" and days in (2, 3)
