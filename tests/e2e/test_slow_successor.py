"""Requests while the only decode replica loads for longer than a new request waits."""

import asyncio
import json
import os
import signal

from tests.e2e.api_harness import Reply, call, open_call
from tests.e2e.harness import chat, inject, until, waiting_for

CHAT = "/v1/chat/completions"
# A disk that holds each read of the weights for as long as a file exists.
SLOW_DISK = """
import os, sys, time

def hold(event, args):
    if event == "open" and str(args[0]).endswith(".safetensors"):
        while os.path.exists({gate!r}):
            time.sleep(0.05)

sys.addaudithook(hold)
"""


async def test_a_resumed_stream_waits_with_keep_alives_and_new_requests_are_told_when(
    tiny, tmp_path
):
    gate = tmp_path / "gate"
    (tmp_path / "sitecustomize.py").write_text(SLOW_DISK.format(gate=str(gate)))
    settings = "router.on_failure=resume", "router.stage_wait_s=0.5", "prefill.replicas=0"
    with tiny(*settings, env={"PYTHONPATH": str(tmp_path)}) as server:

        def kill_decode():
            gate.touch()
            os.kill(server.actors()["decode-0"]["pid"], signal.SIGKILL)

        body = chat(tokens=1500, stream=True, stream_options={"include_usage": True})
        inject(server, "decode-0", "slow")  # or the stream could end before the kill
        with open_call(server, CHAT, body) as stream:
            kill_decode()
            await waiting_for(server, "a decode replica to start")
            new = call(server, CHAT, chat())
            assert (new.status, new.json["error"]["code"]) == (503, "stage_unavailable")
            assert "within 0.5 s; decode-0" in new.json["error"]["message"]
            # The second comes 10 s after the death at the earliest.
            for _ in range(2):
                while (line := stream.readline()) != b": keep-alive\n":
                    assert line and b'"error"' not in line
            gate.unlink()
            *_, last, usage = Reply(200, {}, stream.read().lstrip()).events
        assert last["choices"][0]["finish_reason"] == "length", json.dumps(usage)
        assert usage["usage"]["completion_tokens"] == 1500

        await asyncio.to_thread(server.wait_ready)
        kill_decode()
        await until(lambda: int(call(server, "/ready").headers.get("Retry-After", 0)) > 1)
        assert int(call(server, CHAT, chat()).headers["Retry-After"]) > 1
        gate.unlink()
