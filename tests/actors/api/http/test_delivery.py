import asyncio
import threading
from contextlib import closing
from types import SimpleNamespace

from actors.api.anthropic.dialect import MESSAGES
from actors.api.http.delivery import Delivery
from actors.api.memory.budget import MB, MemoryAccount, MemoryBudget
from tests.actors.api.dialect_harness import piece, read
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


async def test_a_long_answer_is_searched_for_calls_off_the_event_loop():
    _, response = read(MESSAGES, {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9})
    choices = SimpleNamespace(requests=[SimpleNamespace(memory=None)])
    delivery = Delivery(None, choices, response, SteppedClock())
    short, long = [
        await delivery._render(lambda _: threading.current_thread(), [piece("word " * tokens)])
        for tokens in (100, 32_000)
    ]
    assert short is threading.current_thread() is not long
