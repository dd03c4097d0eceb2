"""Queues are bounded in length and in time, and a slow client stalls nobody."""

import asyncio
import json
import resource
import socket
import urllib.error
import urllib.parse
from contextlib import ExitStack

import pytest

from tests.e2e.harness import (
    chat,
    counter,
    endless,
    idle,
    inject,
    picture,
    restarts,
    send,
    succeeds,
    until,
    waiting_for,
)

FEW_FILES = 256


@pytest.fixture(scope="module")
def narrow(tiny):
    """Decodes one request at a time. Its store is too small for two images."""
    limits = ["api.max_queue=2", "api.queue_timeout_s=5", "api.request_timeout_s=10"]
    sizes = ["decode.max_sequences=1", "decode.kv_cache_mb=32", "transfer.capacity_mb=0.05"]
    with ExitStack() as stack:
        files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (FEW_FILES, files[1]))
        try:
            server = stack.enter_context(
                tiny(*limits, *sizes, "admin.faults=false", "api.host=::1")
            )
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, files)
        yield server


async def test_the_queue_refuses_beyond_its_length_and_its_time(narrow, session):
    running = send(session, narrow, endless())
    await waiting_for(narrow, "its next token")
    # One that has been through the encoder is still queued.
    queued = [send(session, narrow, chat(None, picture()))]
    await waiting_for(narrow, "free KV blocks")
    queued.append(send(session, narrow, chat()))
    await waiting_for(narrow, "free KV blocks", 2)

    async with session.post(f"{narrow.url}/v1/chat/completions", json=chat()) as response:
        error = (await response.json())["error"]
    assert (response.status, error["code"]) == (429, "overloaded")
    assert "api.max_queue" in error["message"]
    assert response.headers["Retry-After"]
    async with session.get(f"{narrow.url}/ready") as response:
        assert response.status == 200

    for outcome in await asyncio.gather(*queued):
        assert (outcome.status, outcome.error) == (429, "overloaded")
        assert "free KV blocks" in outcome.error_message
    assert (await running).error == "deadline_exceeded"
    await idle(narrow)


async def test_a_lower_priority_number_leaves_the_queue_first(narrow, session):
    running = send(session, narrow, endless())
    await waiting_for(narrow, "its next token")
    earlier = send(session, narrow, endless())
    await waiting_for(narrow, "free KV blocks")
    urgent = send(session, narrow, chat(priority=-1))
    await waiting_for(narrow, "free KV blocks", 2)
    running.cancel()
    assert (await urgent).error is None
    earlier.cancel()
    await idle(narrow)


async def test_what_could_never_fit_is_refused_at_once(narrow, session):
    outcome = await send(session, narrow, chat(tokens=100_000))
    assert (outcome.status, outcome.error) == (400, "context_length_exceeded")
    assert "engine.kv_cache_mb" in outcome.error_message

    await succeeds(session, narrow, chat(None, picture(), picture()))  # one after the other


def test_a_low_soft_limit_on_open_files_does_not_bound_the_connections(narrow):
    url = urllib.parse.urlsplit(narrow.url)
    with ExitStack() as stack:
        for _ in range(2 * FEW_FILES):
            last = stack.enter_context(socket.create_connection((url.hostname, url.port)))
        last.sendall(b"GET /health HTTP/1.0\r\n\r\n")
        assert b" 200 " in last.recv(64)


def test_faults_cannot_be_injected_unless_the_conf_allows_it(narrow):
    with pytest.raises(urllib.error.HTTPError, match="403"):
        inject(narrow, "decode-0", "crash")


async def test_a_full_store_is_back_pressure_and_the_output_cap_holds(tiny, session):
    with tiny("transfer.capacity_mb=0.05", "api.max_output_tokens=5") as server:
        bodies = [chat(None, picture(), tokens=tokens) for tokens in (None, 3, 100, 10**9) * 2]
        outcomes = await asyncio.gather(*(succeeds(session, server, body) for body in bodies))
        assert [outcome.output_tokens for outcome in outcomes] == [5, 3, 5, 5] * 2
        await idle(server)


async def test_a_thousand_requests_at_once_are_all_answered(tiny_server, session):
    before = restarts(tiny_server)
    await asyncio.gather(*(succeeds(session, tiny_server, chat(tokens=2)) for _ in range(1000)))
    assert restarts(tiny_server) == before
    await idle(tiny_server)


async def test_a_request_with_1024_choices_does_not_shut_out_a_small_one(tiny_server, session):
    def decode(name):
        return counter(tiny_server, "decode-0", name)

    before, started = restarts(tiny_server), decode("started")
    prompts = [f"Story {number}:" for number in range(8)]
    body = {"prompt": prompts, "n": 128, "max_tokens": 2000, "ignore_eos": True}
    wide = asyncio.create_task(session.post(f"{tiny_server.url}/v1/completions", json=body))
    await until(lambda: decode("started") >= started + 256)
    steps = decode("steps")
    await succeeds(session, tiny_server, chat(tokens=4))
    assert decode("steps") - steps < 100  # waiting for a place would take 2,000
    assert not wide.done()
    wide.cancel()
    await idle(tiny_server)
    assert restarts(tiny_server) == before


async def test_a_client_that_does_not_read_stalls_nobody_and_loses_nothing(tiny_server, session):
    before, url = restarts(tiny_server), urllib.parse.urlsplit(tiny_server.url)
    body = json.dumps(chat(tokens=3000, stream=True, logprobs=True)).encode()
    with socket.socket() as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 256)
        sock.connect((url.hostname, url.port))
        head = f"POST /v1/chat/completions HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n"
        sock.sendall(head.encode() + body)

        await succeeds(session, tiny_server)
        await waiting_for(tiny_server, "the client to read")
        await succeeds(session, tiny_server)

        with sock.makefile("rb") as stream:
            *events, done = [line[6:] for line in stream if line.startswith(b"data: ")]
    choices = [json.loads(event)["choices"][0] for event in events]
    assert sum(len(choice["logprobs"]["content"]) for choice in choices) == 3000
    assert (choices[-1]["finish_reason"], done.strip()) == ("length", b"[DONE]")
    assert restarts(tiny_server) == before
    await idle(tiny_server)
