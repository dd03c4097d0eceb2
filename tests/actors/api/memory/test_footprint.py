import asyncio
import base64
import json
import threading
import tracemalloc
from contextlib import suppress

import msgspec
import pytest

from actors.api.errors import ApiError
from actors.api.inputs.model_rules import ModelRules
from actors.api.inputs.query import Prompt, plan_queries
from actors.api.memory.budget import MB, MemoryAccount, MemoryBudget
from actors.api.memory.decoding import DecodingPool
from actors.api.memory.footprint import measure_body, request_bytes, token_bytes
from actors.api.openai.request.chat import parse_chat
from actors.api.openai.request.completion import parse_completion
from actors.messages import Token
from supervisor.runtime.clock import AwakeClock

RULES = ModelRules(50_000)
IMAGE = "data:image/png;base64," + base64.b64encode(bytes(range(256)) * 2**13).decode()


def chat(content, **fields):
    return {"messages": [{"role": "user", "content": content}], **fields}


def tool(schema):
    return {"type": "function", "function": {"name": "f", "parameters": schema}}


BODIES = {
    "image": chat([{"type": "image_url", "image_url": {"url": IMAGE}}]),
    "wide text": chat("some words\n" * 200_000 + "🦩"),
    "one wide word": chat("a" * 2**21 + "🦩"),
    "parts": chat([{"type": "text", "text": "a"}] * 16_000),
    "schema": chat("a", tools=[tool({"type": "object", "examples": [{"a": {}}] * 50_000})]),
    "ids": {"prompt": list(range(1000, 41_000)) * 5},
}


@pytest.mark.parametrize("name", BODIES)
async def test_parsing_takes_no_more_than_was_estimated(name):
    body = json.dumps(BODIES[name]).encode()
    footprint = await measure_body(body, max_tokens=0)
    tracemalloc.start()
    try:
        with suppress(ApiError):
            (parse_completion if name == "ids" else parse_chat)(body, RULES)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(body) < peak <= footprint.working


async def test_an_image_costs_the_same_in_every_dialect_and_a_file_costs_what_text_does():
    async def working(part):
        body = json.dumps(chat([part, {"type": "text", "text": "🦩"}])).encode()
        return (await measure_body(body, max_tokens=2**17)).working

    png = base64.b64encode(b"\x89PNG" + bytes(2**21)).decode()
    as_url, as_text = await working({"url": f"data:;base64,{png}"}), await working({"text": png})
    assert as_url < as_text / 10
    assert await working({"source": {"data": png}}) == pytest.approx(as_url, rel=0.01)
    assert await working({"file_data": f"data:;base64,{png}"}) == pytest.approx(as_text, rel=0.01)


@pytest.mark.parametrize("top", [0, 20])
def test_a_token_with_its_alternatives_takes_no_more_than_was_estimated(top):
    token = Token("1099511627776.1", 40_000, -1.5, None, ((40_001, -2.5),) * top)
    packed = msgspec.msgpack.encode([token] * 1000)
    tracemalloc.start()
    try:
        tokens = msgspec.msgpack.decode(packed, type=list[Token])
        size, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert token_bytes(top) / 2 < size / len(tokens) <= token_bytes(top)


def test_a_full_batch_of_long_requests_fits_in_the_default_budget():
    options = parse_completion(b'{"prompt": "a"}', RULES).options
    queries = plan_queries([Prompt([[1] * 32_000], "prompt")], options, (), 0)
    each = request_bytes(queries, 4 * 32_000, 0) + 8000 * token_bytes(None)
    assert 256 * each < 512 * MB / 2


async def test_a_thread_keeps_its_memory_after_its_client_has_left():
    budget, began, finish = MemoryBudget(512 * MB, AwakeClock()), *(threading.Event() for _ in "ab")

    def work(body):
        began.set()
        finish.wait(60)

    pool = DecodingPool()
    task = asyncio.create_task(pool.decode(MemoryAccount(budget), work, b"a" * MB, 100))
    await asyncio.to_thread(began.wait, 60)
    task.cancel()
    await asyncio.wait([task])
    assert budget.used >= 3 * MB
    finish.set()
    await asyncio.to_thread(pool.threads.shutdown)
    await asyncio.sleep(0.01)
    assert budget.used == 0
