import asyncio
import random

import pytest

from actors.api.errors import ApiError
from actors.api.memory.budget import CLAIM_S, MB, WAIT_S, MemoryAccount, MemoryBudget
from tests.stepped_clock import SteppedClock


@pytest.fixture
def clock():
    return SteppedClock()


@pytest.fixture
def budget(clock):
    return MemoryBudget(512 * MB, clock)


async def taking(budget, clock, size, tenant="", **options):
    account = MemoryAccount(budget, tenant)
    task = asyncio.create_task(account.take(size, "a body", **options))
    await clock.advance(0)
    return account, task


async def test_a_request_waits_for_room_and_then_gets_429_while_a_small_one_passes(budget, clock):
    first, _ = await taking(budget, clock, 192 * MB)
    await taking(budget, clock, 192 * MB)
    (_, served), (refused, late) = [await taking(budget, clock, n * MB) for n in (100, 150)]
    _, small = await taking(budget, clock, MB)
    assert small.result() is None and not served.done() and budget.contended

    first.close()
    await clock.advance(WAIT_S - 0.1)
    assert served.result() is None and not late.done()
    await clock.advance(0.1)
    assert (late.exception().status, late.exception().code) == (429, "overloaded")
    assert "api.max_memory_mb is 512" in late.exception().message
    assert (refused.held, budget.used, budget.contended) == (0, 293 * MB, False)


async def test_the_waits_of_one_request_add_up(budget, clock):
    await taking(budget, clock, 300 * MB)
    other, _ = await taking(budget, clock, 80 * MB)
    account, first = await taking(budget, clock, 50 * MB)
    await clock.advance(WAIT_S - 0.5)
    other.close()
    await first
    second = asyncio.create_task(account.take(50 * MB, "a body"))
    await clock.advance(0)
    await clock.advance(0.5)
    assert second.exception().status == 429


async def test_what_an_idle_server_could_not_hold_gets_413_at_once(budget, clock):
    _, task = await taking(budget, clock, 400 * MB)
    assert task.exception().status == 413


async def test_the_largest_bodies_that_are_let_in_together_can_each_be_decoded(budget, clock):
    uploads = [await taking(budget, clock, 63 * MB, spare=189 * MB) for _ in range(40)]
    admitted = [account for account, task in uploads if task.done()]
    assert len(admitted) == 4
    await MemoryAccount(budget).take_for_decoding(189 * MB, 189 * MB, admitted[0])
    for _, task in uploads:
        task.cancel()


async def test_beyond_a_number_of_waiters_the_refusal_is_immediate(budget, clock):
    await taking(budget, clock, 384 * MB)
    tasks = [(await taking(budget, clock, 2 * MB))[1] for _ in range(400)]
    assert sum(not task.done() for task in tasks) == 128
    await clock.advance(WAIT_S)
    assert {task.exception().status for task in tasks} == {429}


async def test_of_downloads_that_grow_together_as_many_finish_as_fit(budget, clock):
    await taking(budget, clock, 10 * MB)

    async def download(account):
        try:
            for _ in range(60):
                await account.take(MB, "a download")
                await asyncio.sleep(0)
        except ApiError:
            for _ in range(3):  # an error takes some turns of the loop to reach the route
                await asyncio.sleep(0)
            account.close()

    accounts = [MemoryAccount(budget) for _ in range(12)]
    tasks = [asyncio.create_task(download(each)) for each in accounts]
    for _ in range(100):
        await clock.advance(0)
    assert all(task.done() for task in tasks)
    assert sorted(each.held for each in accounts) == [0] * 6 + [60 * MB] * 6


async def test_a_key_that_fills_the_budget_makes_room_for_another_and_then_has_it_back(
    budget, clock
):
    async def refill():
        """The greedy key sends a new request for each that has ended."""
        while (taken := await taking(budget, clock, MB, "greedy"))[1].done():
            if taken[1].exception():
                return
            held.append(taken[0])
        taken[1].cancel()

    held = []
    await refill()
    assert len(held) == 480
    _, first_try = await taking(budget, clock, 5 * MB, "modest")
    await clock.advance(WAIT_S)
    assert first_try.exception().status == 429

    for _ in range(300):
        held.pop().close()
        await refill()
    modest, retry = await taking(budget, clock, 5 * MB, "modest")
    assert (len(held), retry.result()) == (256, None)

    modest.close()
    await clock.advance(CLAIM_S)
    await refill()
    assert len(held) == 480


async def test_the_answer_that_fills_the_budget_ends_and_a_modest_one_goes_on(budget):
    greedy, modest = MemoryAccount(budget), MemoryAccount(budget)
    with pytest.raises(ApiError, match="unsent answer") as caught:
        for _ in range(512):
            greedy.generated(MB)
    modest.generated(MB)
    assert caught.value.status == 429 and budget.used == 450 * MB


async def test_an_answer_that_is_read_or_that_a_flood_surrounds_is_never_ended(budget, clock):
    for _ in range(480):
        await taking(budget, clock, MB)
    answer = MemoryAccount(budget)
    for _ in range(100):
        answer.generated(20 * MB)
        answer.sent(20 * MB)
    assert answer.held == 0


@pytest.mark.parametrize("seed", range(5))
async def test_in_any_order_of_events_the_limit_holds_and_nothing_leaks(budget, clock, seed):
    draw, live = random.Random(seed), []

    async def request(size):
        account = MemoryAccount(budget)
        try:
            await account.take(size, "a body")
            await asyncio.Future()
        finally:
            account.close()

    for _ in range(400):
        if live and draw.random() < 0.4:
            live[draw.randrange(len(live))].cancel()
        live.append(asyncio.create_task(request(int(2 ** draw.uniform(10, 27)))))
        await clock.advance(draw.choice((0, 0, 0.5)))
        assert budget.used <= budget.limit
    for task in live:
        task.cancel()
    await asyncio.gather(*live, return_exceptions=True)
    assert (budget.used, budget.contended) == (0, False)
