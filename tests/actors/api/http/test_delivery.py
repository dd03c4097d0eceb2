import asyncio
from contextlib import closing
from types import SimpleNamespace

from actors.api.http.delivery import Delivery
from actors.api.memory.budget import MB, MemoryAccount, MemoryBudget
from tests.stepped_clock import SteppedClock


async def test_a_token_that_comes_as_its_client_leaves_is_not_left_in_the_budget():
    clock, token_came = SteppedClock(), asyncio.Event()
    memory = MemoryAccount(budget := MemoryBudget(512 * MB, clock))
    state = SimpleNamespace(memory=memory, arrived_at=0.0)
    choices = SimpleNamespace(requests=[state], changed=asyncio.Event())

    async def choice():
        await token_came.wait()
        memory.generated(16)

    async def generate():
        async with asyncio.TaskGroup() as group:
            group.create_task(choice())

    async def route():
        with closing(memory):
            await Delivery(None, choices, None, clock).stream(generate())

    handler = asyncio.create_task(route())
    await clock.advance(0)
    handler.cancel()
    token_came.set()
    await clock.advance(0)
    await clock.advance(0)
    assert (handler.cancelled(), budget.used) == (True, 0)
