import pytest

from actors.api.errors import Fault
from actors.messages import Audit, RequestStatus, StatusReport, Token, Tokens, Wait
from supervisor.ipc.messages import Accuse
from tests.actors.api.in_memory import InMemoryApi


async def audit(api, replica, report):
    """One round of one second. `report` makes the answer from the ids that the audit names."""
    api.auditor.round([replica], api.requests, 1.0)
    for asked in [each for each in replica.link.take() if isinstance(each, Audit)]:
        api.auditor.heard(replica, report(asked.ids))
    await api.clock.advance(1)


def forgotten(ids):
    return StatusReport([])


def idle(ids):
    return StatusReport([RequestStatus(id, 0, Wait.STEP) for id in ids])


def working(ids):
    return StatusReport([RequestStatus(id, 0, Wait.STEP, working=True) for id in ids], busy=True)


async def test_a_forgotten_request_fails_and_the_third_loss_accuses_the_actor():
    api = InMemoryApi()
    decode = await api.up("decode")
    for losses in (1, 2, 3):
        task, _ = await api.submit()
        await audit(api, decode, forgotten)
        with pytest.raises(Fault, match="decode-0 took the request and no longer has it"):
            await task
        accused = [each.who for each in api.told_supervisor if isinstance(each, Accuse)]
        assert accused == [decode.who] * (losses == 3)


async def test_losses_that_are_far_apart_accuse_nobody():
    api = InMemoryApi()
    decode = await api.up("decode")
    for _ in range(4):
        task, _ = await api.submit()
        await audit(api, decode, forgotten)
        assert task.exception().code == "request_lost"
        await api.clock.advance(40)
    assert not any(isinstance(each, Accuse) for each in api.told_supervisor)


async def test_work_that_was_sent_after_the_audit_is_not_missed_in_its_answer():
    api = InMemoryApi()
    decode = await api.up("decode")
    earlier, _ = await api.submit()
    api.auditor.round([decode], api.requests, 1.0)
    later, _ = await api.submit()
    api.auditor.heard(decode, forgotten([]))
    await api.clock.advance(0)
    assert (earlier.exception().code, later.done()) == ("request_lost", False)
    later.cancel()


@pytest.mark.parametrize(
    ("report", "on_hang", "events"),
    [(idle, "restart", ["request_lost"]), (idle, "report", ["report"]), (working, "restart", [])],
)
async def test_a_request_is_starved_only_at_an_actor_that_is_not_working(report, on_hang, events):
    api = InMemoryApi(on_hang=on_hang)
    decode = await api.up("decode")
    task, _ = await api.submit()
    for _ in range(3):
        await audit(api, decode, report)
    assert not task.done()
    for _ in range(20):
        await audit(api, decode, report)
    assert [each.event for each in api.told_supervisor] == events
    if events == ["request_lost"]:
        assert "waiting for the next step for 3.0 s" in task.exception().message
    else:
        assert task.cancel()


async def test_steps_that_serve_every_request_spare_the_audit_until_one_is_left_out():
    api = InMemoryApi()
    decode = await api.up("decode")
    tasks, ids = [], []
    for _ in range(2):
        tasks.append((await api.submit())[0])
        ids.append((await api.reserve(decode)).id)
        decode.link.take()

    async def is_audited_after(served):
        if served:
            await api.reply(decode, Tokens([Token(id, 5, 0.0, None) for id in served]))
        api.auditor.round([decode], api.requests, 0.25)
        if asked := decode.link.take():
            api.auditor.heard(decode, working(ids))
        return bool(asked)

    assert [await is_audited_after(ids) for _ in range(8)] == [False] * 8
    assert [await is_audited_after([]) for _ in range(3)] == [False, False, True]
    assert [await is_audited_after(each) for each in (ids, ids[:1])] == [False, True]
    assert all(task.cancel() for task in tasks)
