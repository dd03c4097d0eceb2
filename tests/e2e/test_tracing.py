"""The trace of a request that outlives its decode actor, at a stand-in collector."""

import asyncio
import os
import signal
from itertools import pairwise

from tests.collector import CALLER_ID, TRACE_ID, TRACEPARENT, Collector
from tests.e2e.harness import chat, inject, picture, succeeds, until


async def test_a_trace_has_each_stage_and_attempt_and_the_verdict_but_no_prompt(tiny, session):
    settings = "router.on_failure=resume", "decode.replicas=2"
    body = chat("a private question", picture(), tokens=600, stream=True)
    with (
        Collector() as collector,
        tiny(f"tracing.otlp_endpoint={collector.url}", *settings) as server,
    ):
        # Ties go to the older replica, which is slow, or the stream could end before the kill.
        server.admin("/admin/actors/decode-1/restart", {"wait": True})
        inject(server, "decode-0", "slow")
        url, headers = f"{server.url}/v1/chat/completions", {"traceparent": TRACEPARENT}
        async with session.post(url, json=body, headers=headers) as response:
            first = await response.content.readline()
            [request] = server.admin("/admin/requests")["requests"]
            victim = request["actor"]
            os.kill(server.actors()[victim]["pid"], signal.SIGKILL)
            assert b'"error"' not in await response.read()

        [root] = await until(lambda: collector.below(CALLER_ID))
        intake, failed, resumed = collector.below(root.id)
        assert (root.name, root.error, intake.name) == ("POST /v1/chat/completions", "", "intake")
        assert root.fields["gen_ai.usage.output_tokens"] == 600
        assert (failed.error, resumed.error) == (f"{victim} crashed: killed by SIGKILL", "")
        assert root.start <= failed.start < failed.end <= resumed.start < resumed.end <= root.end

        stages = collector.below(failed.id)
        assert [(s.name, s.fields.get("vigil.actor")) for s in stages if s.name != "queue"] == [
            ("encode", "encoder-0"),
            ("prefill", "prefill-0"),
            ("transfer", None),
            ("decode", victim),
        ]
        assert all(one.end == next.start for one, next in pairwise(stages))
        assert (stages[0].start, stages[-1].end) == (failed.start, failed.end)
        assert collector.below(resumed.id)[-1].name == "decode"

        response_id = root.fields["gen_ai.response.id"]
        assert response_id.encode() in first
        await until(lambda: f"response_id={response_id} trace_id={TRACE_ID}" in server.log())
        assert not any(text in b"".join(collector.bodies) for text in (b"private", b"base64"))

        collector.answers.clear()
        for _ in range(3):
            await succeeds(session, server)
        server.process.terminate()
        assert await asyncio.to_thread(server.process.wait, 60) == 0
