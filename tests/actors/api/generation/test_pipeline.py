import asyncio

import pytest

from actors.api.errors import ApiError, Fault
from actors.api.generation import pipeline
from actors.api.generation.pipeline import MAX_MOVES
from actors.messages import (
    Abort,
    Compute,
    FirstToken,
    Lease,
    Leased,
    Preempted,
    Prefill,
    Prefilled,
    Receive,
    Reserve,
)
from npu.batch import SampledToken
from supervisor.ipc.messages import Down, Identity
from tests.actors.api.in_memory import PROMPT, InMemoryApi


def kinds(replica):
    return [type(message) for message in replica.link.take()]


async def test_a_request_goes_through_prefill_and_then_holds_nothing():
    api = InMemoryApi()
    store, prefill, decode = [await api.up(role) for role in ("transfer", "prefill", "decode")]
    task, output = await api.submit()
    id = (await api.reserve(decode)).id
    assert (kinds(store), kinds(prefill), prefill.load) == ([Lease], [], 1)

    await api.reply(store, Leased(id, []))
    assert (kinds(prefill), kinds(decode)) == ([Prefill], [Receive])
    await api.reply(prefill, Prefilled(id, SampledToken(7, 0.0)))
    assert (kinds(decode), prefill.load) == ([FirstToken], 0)
    await api.token(decode, id, 7)
    assert (kinds(store), store.load) == ([Abort], 0)

    await api.token(decode, id, 8, "stop")
    await task
    assert (output.tokens, decode.load, kinds(decode)) == ([7, 8], 0, [])


async def test_a_prompt_that_cannot_fit_is_refused_before_any_actor_hears_of_it():
    api = InMemoryApi()
    decode = await api.up("decode")
    task, _ = await api.submit(max_tokens=62)
    with pytest.raises(ApiError, match="needs 65") as refusal:
        await task
    assert (refusal.value.code, kinds(decode)) == ("context_length_exceeded", [])


async def test_cancelling_a_request_aborts_its_work_at_every_replica():
    api = InMemoryApi()
    replicas = store, _, decode = [await api.up(r) for r in ("transfer", "prefill", "decode")]
    task, _ = await api.submit()
    await api.reply(store, Leased((await api.reserve(decode)).id, []))
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
    assert [(kinds(each)[-1], each.load) for each in replicas] == [(Abort, 0)] * 3


async def test_a_death_fails_the_request_at_once_and_names_the_actor():
    api = InMemoryApi()
    decode = await api.up("decode")
    task, _ = await api.submit()
    await api.reserve(decode)
    await api.down(decode)
    assert task.done()
    with pytest.raises(Fault, match="decode-0 crashed: killed by SIGKILL"):
        await task


async def test_a_resumed_request_goes_on_from_its_tokens_until_it_has_moved_too_often():
    api = InMemoryApi(on_failure="resume")
    task, output = await api.submit()
    for move in range(MAX_MOVES + 1):
        assert not task.done()
        decode = await api.up("decode", move)
        request = await api.reserve(decode)
        assert (list(request.tokens), request.generated) == (PROMPT + output.tokens, move)
        await api.token(decode, request.id, 10 + move)
        await api.down(decode)
    with pytest.raises(Fault) as fault:
        await task
    assert (fault.value.code, output.tokens) == ("actor_crashed", [10, 11, 12])


async def test_a_death_that_takes_several_replicas_down_counts_as_one_fault():
    api = InMemoryApi(on_failure="resume")
    task, _ = await api.submit()
    for death in range(MAX_MOVES + 1):
        keeper = Down(Identity("keeper-0", death), "keeper", "crashed", "killed by SIGKILL")
        for index in range(3):
            decode = await api.up("decode", death, index=index)
            await api.clock.advance(1.1)
            await api.reserve(decode)
            await api.down(decode, "sibling", cause=keeper)
            if task.done():
                break
    assert (death, index) == (MAX_MOVES, 0)
    with pytest.raises(Fault, match="keeper-0 crashed"):
        await task


async def test_a_resumed_request_prefers_the_restarted_replica_and_skips_prefill(monkeypatch):
    monkeypatch.setattr(pipeline, "_SHORT_TOKENS", len(PROMPT))
    api = InMemoryApi(on_failure="resume")
    first, other = await api.up("decode"), await api.up("decode", index=1)
    await api.submit()
    await api.token(first, (await api.reserve(first)).id, 10)
    prefill = await api.up("prefill")
    await api.down(first)
    await api.clock.advance(0.5)
    successor = await api.up("decode", 1)
    request = await api.reserve(successor, cached_tokens=2)
    assert (kinds(successor), kinds(other), kinds(prefill)) == ([Compute], [], [])

    await api.token(successor, request.id, 11)
    await api.down(successor)
    await api.clock.advance(1.1)  # this time no successor comes
    assert kinds(other) == [Reserve]


async def test_a_preempted_request_ignores_a_late_token_of_its_earlier_attempt():
    api = InMemoryApi()
    decode = await api.up("decode")
    task, output = await api.submit()
    first = await api.reserve(decode)
    assert kinds(decode) == [Compute]
    await api.token(decode, first.id, 10)
    await api.reply(decode, Preempted(first.id))

    second = await api.reserve(decode)
    await api.token(decode, first.id, 99)
    await api.token(decode, second.id, 11, "length")
    await task
    assert output.tokens == [10, 11]


async def test_a_new_request_waits_five_seconds_for_a_stage_that_is_down():
    api = InMemoryApi()
    task, _ = await api.submit()
    await api.clock.advance(4.9)
    assert not task.done()
    await api.clock.advance(0.2)
    with pytest.raises(Fault, match="no decode replica was ready within 5 s"):
        await task
