"""However the server is stopped, its requests get an outcome and no process is left."""

import asyncio
import os
import re
import signal

from tests.e2e.harness import (
    chat,
    endless,
    inject,
    processes,
    send,
    succeeds,
    until,
    waiting_for,
)


async def exit_status(server):
    status = await asyncio.to_thread(server.process.wait, 60)
    await until(lambda: not processes(server))
    return status


async def status_of(session, server, path):
    async with session.get(server.url + path) as response:
        return response.status


async def test_sigterm_to_the_whole_group_lets_streams_finish_and_refuses_new_ones(tiny, session):
    patient = ("decode.heartbeat_timeout_s=300", "supervisor.drain_s=300")
    with tiny("supervisor.drain_delay_s=2", *patient) as server:
        inject(server, "decode-0", "slow")  # or a stream could end before decode is stopped
        streams = [send(session, server, chat(tokens=300)) for _ in range(10)]
        await waiting_for(server, "its next token", 10)
        decode = server.actors()["decode-0"]["pid"]
        os.kill(decode, signal.SIGSTOP)  # holds the streams open for as long as we need

        os.killpg(server.process.pid, signal.SIGTERM)

        await until(lambda: server.actors()["api-0"]["state"] == "draining")
        assert await status_of(session, server, "/ready") == 503
        # During the delay a request is still read, and after it no longer.
        assert (await send(session, server, chat(model="other"))).status == 404
        while (outcome := await send(session, server, chat(model="other"))).status == 404:
            pass
        assert (outcome.status, outcome.error) == (503, "shutting_down")
        assert await status_of(session, server, "/health") == 200

        os.kill(decode, signal.SIGCONT)
        assert [each.output_tokens for each in await asyncio.gather(*streams)] == [300] * 10
        assert await exit_status(server) == 0
        assert "verdict" not in server.log()


async def test_a_second_ctrl_c_stops_at_once(tiny, session):
    with tiny("supervisor.drain_s=3000") as server:
        stream = send(session, server, endless())
        await waiting_for(server, "its next token")
        os.killpg(server.process.pid, signal.SIGINT)
        await until(lambda: server.actors()["api-0"]["state"] == "draining")
        os.killpg(server.process.pid, signal.SIGINT)
        assert await exit_status(server) == 0
        assert (await stream).error is not None
        assert "Traceback" not in server.log()


async def test_sigkill_of_the_supervisor_leaves_nothing_not_even_a_frozen_actor(tiny, session):
    segments = set(os.listdir("/dev/shm"))
    with tiny("supervisor.on_hang=report") as server:
        await succeeds(session, server)
        inject(server, "prefill-0", "spin")
        request = send(session, server, chat())
        await waiting_for(server, "its prefill")
        os.kill(server.actors()["decode-0"]["pid"], signal.SIGSTOP)
        # Other tests' segments come and go. One of this tree's would stay.
        await until(lambda: set(os.listdir("/dev/shm")) <= segments)

        server.process.kill()

        assert await exit_status(server) == -signal.SIGKILL
        assert (await request).error == "connection_error"


async def test_a_signal_while_the_model_loads_exits_cleanly(tiny):
    with tiny(wait=False) as server:
        await until(lambda: re.search("api-0 +start", server.log()))
        os.killpg(server.process.pid, signal.SIGTERM)
        assert await exit_status(server) == 0
        assert "Traceback" not in server.log()
