"""Wrong numbers end in a verdict that names their place, and in right answers again."""

import asyncio

import pytest

from bench.checkpoints.builders import qwen2
from supervisor.drill.server import Server
from tests.e2e.conftest import STRIKABLE
from tests.e2e.harness import chat, counter, endless, inject, picture, send, succeeds, until
from tests.e2e.harness import waiting_for as requests_wait_for
from tests.e2e.reloading import Deployment, reload
from tests.npu.simulated.machine import Machine

OFTEN = ("supervisor.integrity_interval_s=1", "router.on_failure=resume")
QUESTION = "What is written here? Tell me of each letter, one after another, and at some length."


def verdicts(server):
    events = server.admin("/admin/events")["events"]
    return [each for each in events if (each["event"], each["reason"]) == ("verdict", "corrupt")]


async def verdict_after(server, known):
    """The first verdict after `known` others, once the tree has healed."""
    [verdict] = await until(lambda: verdicts(server)[known:])
    await asyncio.to_thread(server.wait_ready)
    return verdict


async def next_round(server, session, actor, body):
    """Has the request answered, and returns when the check that follows it has ended."""
    rounds = counter(server, actor, "check_rounds")
    outcome = await succeeds(session, server, body)
    await until(lambda: counter(server, actor, "check_rounds") > rounds)
    return outcome


def margins(outcome):
    return [each.behind for each in outcome.rivals]


async def test_what_a_corrupt_worker_computed_is_in_no_later_answer(tiny, session):
    # A wrong answer has one interval in which to leave before its verdict.
    with tiny(*OFTEN, "supervisor.integrity_interval_s=4", "model.dtype=float32") as server:
        for known, actor in enumerate(("encoder-0", "prefill-0")):
            body = chat(QUESTION, picture(), logprobs=True, top_logprobs=2)
            apart = await next_round(server, session, actor, body | {"cache_salt": "apart"})
            right = pytest.approx(margins(apart), abs=1e-3)
            inject(server, actor, "miscompute")
            await until(lambda known=known: server.log().count("(injected)") > known)
            assert margins(await succeeds(session, server, body)) != right

            verdict = await verdict_after(server, known)
            assert verdict["actor"] == actor and "canary is off by" in verdict["detail"]
            assert margins(await succeeds(session, server, body)) == right
            assert len(verdicts(server)[known]["suspects"]) >= 1

        stream = send(session, server, endless())
        await requests_wait_for(server, "its next token")
        [held] = [each["id"] for each in server.admin("/admin/requests")["requests"]]
        inject(server, "decode-0", "flip_weight")
        outcome = await stream
        assert outcome.error == "device_error"
        await until(lambda: server.actors()["decode-0"]["restarts"] and len(verdicts(server)) == 3)
        assert server.actors()["decode-0"]["last_exit"]["reason"] == "corrupt"
        await until(lambda: held in verdicts(server)[-1]["suspects"])


@pytest.mark.heavy
async def test_a_verdict_names_the_rank_and_its_card_and_a_second_one_retires_the_card(
    tmp_path, session
):
    model, rank = qwen2(tmp_path / "model"), "decode-0.rank-1"
    cards = ("model.device=npu", "prefill.devices=[[0]]", "decode.tensor_parallel=2")
    sizes = ("engine.kv_cache_mb=16", "engine.max_batch_tokens=100", "engine.max_sequences=4")
    settings = (f"model.name={model}", *cards, *sizes, *STRIKABLE, *OFTEN)
    with Server(*settings, "decode.devices=[[0, 1]]", env=Machine(tmp_path).env) as server:
        await next_round(server, session, "decode-0.rank-0", chat())
        inject(server, rank, "miscompute")
        await send(session, server, chat())
        verdict = await verdict_after(server, 0)
        assert verdict["actor"] == rank and verdict["detail"].endswith("on npu:1")
        await succeeds(session, server)

        inject(server, rank, "flip_weight")
        await send(session, server, chat())
        await until(lambda: "has had 2 corrupt verdicts" in server.log())
        assert [each["actor"] for each in verdicts(server)] == [rank, rank]


@pytest.mark.heavy
async def test_no_reload_moves_a_replica_back_to_a_card_that_has_had_a_verdict(tmp_path, session):
    sizes = {"engine.max_batch_tokens": 16, "engine.max_sequences": 1, "engine.graphs": False}
    settings = {"model.device": "npu", "model.dtype": None, "prefill.replicas": 0, **sizes}
    site = Deployment(tmp_path, settings=settings)
    with site.serve(*STRIKABLE, *OFTEN, env=Machine(tmp_path, cards="4,5,6").env) as server:
        inject(server, "decode-0", "miscompute")
        await send(session, server, chat())
        await verdict_after(server, 0)
        for model, card in ((site.b, "npu:1"), (site.a, "npu:2")):
            site.point(model)
            await reload(server)
            assert server.actors()["decode-0"]["devices"] == [card]
