"""One server with the default restart rules lives through faults that could end or silence it."""

import asyncio
import os
import shutil
import signal

import pytest

from tests.e2e.harness import chat, decoding, endless, inject, send, succeeds, until


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    return shutil.copytree(tiny_model, tmp_path_factory.mktemp("bad-week") / "model")


@pytest.fixture(scope="module")
def server(tiny, model):
    with tiny(f"model.name={model}", "supervisor.max_restarts=5") as server:
        yield server


async def readiness(session, server):
    async with session.get(f"{server.url}/ready") as response:
        return response.status, await response.text()


def decode(server):
    return server.actors()["decode-0"]


async def test_sighup_to_every_process_is_logged_and_loses_nothing(server, session):
    inject(server, "decode-0", "slow")  # or the stream could end between two polls
    stream = send(session, server, chat(tokens=300))
    await decoding(server)
    os.killpg(server.process.pid, signal.SIGHUP)
    assert (await stream).output_tokens == 300
    await until(lambda: "got SIGHUP" in server.log())
    children = server.admin("/admin/actors")
    assert not any(each["restarts"] for each in children["actors"] + children["auxiliaries"])


async def test_six_kills_of_the_only_decode_only_make_it_wait(server, session):
    for kills in range(6):
        await until(lambda kills=kills: decode(server)["restarts"] == kills)
        await asyncio.to_thread(server.wait_ready)
        os.kill(decode(server)["pid"], signal.SIGKILL)
    await until(lambda: decode(server)["restarts"] == 6)
    await asyncio.to_thread(server.wait_ready)
    await succeeds(session, server)
    [failed] = [e for e in server.admin("/admin/events")["events"] if e["event"] == "failed"]
    assert failed["detail"] == "died 6 times within 600 s of service; next try in 1 s"


@pytest.mark.parametrize("fault", ["frozen", "hung"])
async def test_the_api_notices_a_frozen_supervisor_and_ends_only_stuck_requests(
    server, session, fault
):
    server.admin("/admin/actors/decode-0/restart", {"wait": True})  # wipes its record of deaths
    pid, stream = decode(server)["pid"], send(session, server, endless())
    await decoding(server)
    if fault == "hung":
        inject(server, "decode-0", "hang")
    server.process.send_signal(signal.SIGSTOP)
    try:
        if fault == "frozen":
            async with asyncio.timeout(60):
                while (await readiness(session, server))[0] == 200:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
            await succeeds(session, server)  # the workers need no supervisor to answer
            stream.cancel()
            os.kill(pid, signal.SIGSTOP)
            stream = send(session, server, chat())
        outcome = await stream
        assert outcome.error == "actor_hung"
        assert outcome.error_message.startswith("decode-0 has made no progress")
        status, text = await readiness(session, server)
        assert (status, "The supervisor has been silent" in text) == (503, True)
    finally:
        server.process.send_signal(signal.SIGCONT)
    await until(lambda: decode(server)["pid"] not in (None, pid))
    await asyncio.to_thread(server.wait_ready)
    await succeeds(session, server)
    await until(lambda: "supervisor_stalled" in server.log())


async def test_ready_and_the_status_page_say_why_decode_cannot_start(server, session, model):
    weights = next(model.glob("*.safetensors"))
    hidden = weights.rename(weights.with_suffix(".hidden"))
    try:
        os.kill(decode(server)["pid"], signal.SIGKILL)
        await until(lambda: "cannot start" in (server.admin("/status.json")["unready"] or ""))
        status, text = await readiness(session, server)
        reason = decode(server)["last_exit"]["detail"]
        assert (status, f"decode-0 cannot start: {reason}" in text) == (503, True), text
    finally:
        hidden.rename(weights)
    await asyncio.to_thread(server.wait_ready)
    await succeeds(session, server)
