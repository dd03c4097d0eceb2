"""Which requests a `corrupt` verdict fails, lists or sends round again."""

import asyncio
from types import SimpleNamespace

import pytest

from actors.api.errors import Fault
from actors.api.health import corruption
from actors.api.lifecycle import attempt, request_state
from actors.messages import Leased, Preempted, Prefilled, Started
from npu.batch import SampledToken
from supervisor.ipc.messages import Census
from tests.actors.api.in_memory import InMemoryApi

VERDICT = {"reason": "corrupt", "suspect_s": 10, "corruptions": 1}


@pytest.fixture
async def api(monkeypatch):
    api = InMemoryApi(on_failure="resume")
    for module in (corruption, attempt, request_state):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=api.clock.now))
    before = asyncio.all_tasks()
    yield api
    for task in asyncio.all_tasks() - before - {asyncio.current_task()}:
        task.cancel()


async def streaming(api, decode, prefill=None, store=None, cached_tokens=0):
    """A request that has had its first token. Returns its task and its attempt's id."""
    task, _ = await api.submit()
    id = (await api.reserve(decode, cached_tokens)).id
    if prefill is not None:
        await api.reply(store, Leased(id, []))
        await api.reply(prefill, Started(id))
        await api.reply(prefill, Prefilled(id, SampledToken(7, 0.0)))
    await api.token(decode, id, 7)
    decode.link.take()
    return task, id


async def assert_spoiled(task, name):
    assert task.done()
    with pytest.raises(Fault, match=f"{name} is corrupt") as fault:
        await task
    assert fault.value.code == "device_error"


async def test_a_stream_of_a_corrupt_decode_is_not_resumed(api):
    decode = await api.up("decode")
    task, _ = await streaming(api, decode)
    await api.up("decode", index=1)
    await api.down(decode, **VERDICT)
    await assert_spoiled(task, "decode-0")


async def test_a_stream_that_had_moved_on_from_the_corrupt_decode_fails_too(api):
    decode = await api.up("decode")
    task, id = await streaming(api, decode)
    other = await api.up("decode", index=1)
    api.router.retire(decode.who)
    await api.reply(decode, Preempted(id))
    await api.token(other, (await api.reserve(other)).id, 8)
    await api.down(decode, **VERDICT)
    await assert_spoiled(task, "decode-0")


async def test_a_corrupt_prefill_fails_the_streams_that_took_its_kv_since_its_good_check(api):
    store, prefill, decode = [await api.up(role) for role in ("transfer", "prefill", "decode")]
    earlier, _ = await streaming(api, decode, prefill, store)
    await api.clock.advance(11)
    handed_over, _ = await streaming(api, decode, prefill, store)
    api.router.retire(prefill.who)
    from_cache, _ = await streaming(api, decode, cached_tokens=2)
    untouched, _ = await streaming(api, decode)
    await api.down(prefill, **VERDICT)

    await assert_spoiled(handed_over, "prefill-0")
    await assert_spoiled(from_cache, "prefill-0")
    assert not earlier.done() and not untouched.done()
    assert api.told_supervisor[-1].names == ["r1", "r2"]


async def test_a_request_with_no_output_yet_begins_again_out_of_reach_of_the_old_cache(api):
    decode = await api.up("decode")
    task, _ = await api.submit()
    old = await api.reserve(decode, cached_tokens=2)
    await api.down(await api.up("prefill"), **VERDICT)
    new = decode.link.take()[-1].request
    assert not task.done()
    assert new.cache_scope != old.cache_scope


@pytest.mark.parametrize(("on_failure", "waits"), [("resume", True), ("fail", False)])
async def test_with_resume_a_request_that_begins_again_outwaits_a_long_load(api, on_failure, waits):
    api = InMemoryApi(on_failure=on_failure)
    decode = await api.up("decode")
    task, _ = await api.submit()
    await api.reserve(decode)
    api.router.retire(decode.who)
    await api.down(await api.up("prefill"), **VERDICT)
    for second in range(60):
        api.router.expect(Census(replicas={"decode": 1}, loading_s={"decode": second / 2}))
        await api.clock.advance(0)
        await api.clock.advance(0.5)
    if waits:
        await api.reserve(await api.up("decode", index=1))
        assert not task.done()
    else:
        assert task.exception().code == "stage_unavailable"


async def test_the_verdict_lists_only_the_requests_that_ended_since_the_good_check(api):
    decode = await api.up("decode")
    for wait_s in (6, 6, 1):
        task, id = await streaming(api, decode)
        await api.token(decode, id, 8, "stop")
        await task
        api.corruption.ended(api.requests[-1])
        await api.clock.advance(wait_s)
    api.requests.clear()
    await api.down(decode, **VERDICT)
    assert api.told_supervisor[-1].names == ["r1", "r2"]


async def test_a_request_whose_body_is_still_being_read_notices_no_verdict(api):
    api.requests.append(state := request_state.RequestState("r0", 0, 0.0, set()))
    prefill = await api.up("prefill")
    async with attempt.new_attempt(state) as reading:
        await api.down(prefill, **VERDICT)
    assert reading.error is None and api.corruption.epochs == {"prefill": 1}
