"""Grammars and penalties in a real tree, through preemption and the death of decode."""

import asyncio
import json
import os
import signal

import jsonschema
import openai
import pytest

from bench.structured import record_schema, response_format
from tests.e2e.harness import (
    DEADLINE_S,
    chat,
    counter,
    healed,
    idle,
    inject,
    restarts,
    succeeds,
    until,
)

# Half a megabyte holds 1024 of the tiny model's tokens.
SMALL_CACHE = "decode.kv_cache_mb=0.5"


@pytest.fixture(scope="module")
def server(tiny):
    with tiny("model.dtype=float32", "router.on_failure=resume", SMALL_CACHE) as server:
        yield server


@pytest.fixture
async def client(server):
    options = {"api_key": "none", "max_retries": 0, "timeout": DEADLINE_S}
    async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", **options) as client:
        yield client


def steered(number):
    """A long answer, in which each draw depends on the grammar and on all three penalties."""
    prompt = f"{number}:" + " word" * 270  # three such fit into the cache, but not their answers
    penalties = {"presence_penalty": 1.5, "frequency_penalty": 0.7, "repetition_penalty": 1.3}
    fields = {"temperature": 0.8, "seed": number, "top_k": 40, **penalties}
    return chat(prompt, tokens=700, response_format=response_format(record_schema(16)), **fields)


async def tokens_of(client, body):
    """The bytes of each token, as it comes."""
    stream = await client.chat.completions.create(
        model=(await client.models.list()).data[0].id,
        messages=body["messages"],
        stream=True,
        logprobs=True,
        extra_body=body,
    )
    async for chunk in stream:
        for choice in chunk.choices:
            assert choice.finish_reason in (None, "stop")
            for entry in choice.logprobs.content if choice.logprobs else ():
                yield bytes(entry.bytes or ())


async def all_tokens(client, body):
    return [token async for token in tokens_of(client, body)]


async def test_32_schema_requests_in_too_small_a_cache_all_end_valid_with_no_restart(
    server, session
):
    before, preemptions = restarts(server), counter(server, "decode-0", "preemptions")
    schemas = [record_schema(number) for number in range(32)]
    bodies = [chat(tokens=900, response_format=response_format(schema)) for schema in schemas]
    outcomes = await asyncio.gather(*(succeeds(session, server, body) for body in bodies))
    for outcome, schema in zip(outcomes, schemas, strict=True):
        assert outcome.finish_reason == "stop"
        jsonschema.validate(json.loads(outcome.text), schema)
    await until(lambda: counter(server, "decode-0", "preemptions") > preemptions)
    await idle(server)
    assert restarts(server) == before


async def test_preemption_changes_no_token_under_penalties_and_a_grammar(server, client):
    bodies = [steered(number) for number in range(3)]
    alone = [await all_tokens(client, body) for body in bodies]
    await idle(server)
    preemptions = counter(server, "decode-0", "preemptions")
    assert await asyncio.gather(*(all_tokens(client, body) for body in bodies)) == alone
    await until(lambda: counter(server, "decode-0", "preemptions") > preemptions)


async def test_the_death_of_decode_changes_no_token_under_penalties_and_a_grammar(server, client):
    alone = await all_tokens(client, steered(7))
    await idle(server)
    before, pid = restarts(server), server.actors()["decode-0"]["pid"]
    inject(server, "decode-0", "slow")  # so that it cannot finish before the client has read
    resumed = []
    async for token in tokens_of(client, steered(7)):
        resumed.append(token)
        if len(resumed) == 10:
            os.kill(pid, signal.SIGKILL)
    assert resumed == alone
    await healed(server, before, "decode-0")
    await until(lambda: counter(server, "decode-0", "steps") > 0)  # its successor did the rest
