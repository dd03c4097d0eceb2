"""Every kind of work that a burst of clients can pile into one turn of the loop shows progress."""

import asyncio
import socket
import ssl
from contextlib import asynccontextmanager, closing

import pytest
from aiohttp import web

from actors.api.http.server import Runner
from supervisor.admin.listeners import tls_context
from tests.certificates import certificate

STEPS = 50
GET = b"GET / HTTP/1.0\r\n\r\n"


@asynccontextmanager
async def connected(tls=None):
    """A client's two streams, and a list that has a "tick" or a "step" for each as it came."""
    trace = []

    async def plod(request):
        for _ in range(STEPS):
            trace.append("step")
            await asyncio.sleep(0)
        return web.Response()

    app = web.Application()
    app.add_routes([web.get("/", plod)])
    runner = Runner(app, lambda: trace.append("tick"))
    sock = socket.create_server(("127.0.0.1", 0))
    await runner.listen(sock, tls)
    try:
        async with asyncio.timeout(60):
            reader, writer = await asyncio.open_connection(*sock.getsockname())
            with closing(writer):
                await next_tick(trace)
                yield reader, writer, trace
    finally:
        await runner.cleanup()


async def next_tick(trace):
    while "tick" not in trace:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    trace.clear()


async def test_each_step_of_a_handler_is_progress():
    async with connected() as (reader, writer, trace):
        writer.write(GET)
        assert b" 200 " in await reader.readline()
    assert " ".join(trace).count("tick step") == STEPS


async def test_bytes_that_reach_no_handler_and_a_hang_up_are_progress():
    async with connected() as (_, writer, trace):
        writer.write(GET[:5])
        await next_tick(trace)
        writer.close()
        await next_tick(trace)
        assert "step" not in trace


@pytest.mark.parametrize("name", ["localhost", "127.0.0.1"])  # an address is sent as no name
async def test_the_first_half_of_a_tls_handshake_is_progress(tmp_path, name):
    hello = ssl.MemoryBIO()
    client = ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), hello, server_hostname=name)
    with pytest.raises(ssl.SSLWantReadError):
        client.do_handshake()

    async with connected(tls_context("api", *certificate(tmp_path))) as (reader, writer, trace):
        writer.write(hello.read())
        assert await reader.read(1) == b"\x16"  # a handshake record
        assert trace == ["tick"]
