"""A bug in a handler, which no request to the real server is known to reach."""

import aiohttp
import pytest
from aiohttp import web

from actors.api.http.app import make_app
from actors.api.http.recording import recording
from actors.api.http.server import Runner
from actors.api.openai.dialect import CHAT
from actors.api.telemetry.request_stats import RequestStats
from conf.schema import ApiConf
from supervisor.telemetry.logs import Lines

PROMPT = "squeamish-ossifrage"


@pytest.mark.parametrize("streaming", [False, True])
async def test_a_bug_ends_its_request_and_logs_the_place_but_not_the_prompt(caplog, streaming):
    async def buggy(request):
        if streaming:
            response = web.StreamResponse()
            await response.prepare(request)
            await response.write(b"begun")
        raise KeyError(await request.text())

    request_stats = RequestStats(16, on_failure=lambda name, error: None)
    runner = Runner(
        make_app(ApiConf(), [web.post(CHAT.path, buggy)], recording(request_stats)), lambda: None
    )
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        url = f"http://127.0.0.1:{runner.addresses[0][1]}{CHAT.path}"
        async with aiohttp.request("POST", url, data=PROMPT, headers={"x-request-id": "a"}) as got:
            if streaming:
                with pytest.raises(aiohttp.ClientPayloadError):
                    await got.read()
            else:
                assert (got.status, (await got.json())["error"]["code"]) == (500, "internal_error")
    finally:
        await runner.cleanup()
    log = "\n".join(map(Lines("api-0", "text").format, caplog.records))
    assert "KeyError in the handling of a request request_id=a" in log
    assert "in buggy" in log
    assert PROMPT not in log
    assert request_stats.failures["internal_error"] == 1
