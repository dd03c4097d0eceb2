"""The status page tells the truth about each kind of trouble."""

import asyncio
import os
import signal

import aiohttp
import pytest

from bench.checkpoints import builders
from supervisor.drill.server import Server
from tests.browser import Page, chromium
from tests.e2e.conftest import STRIKABLE
from tests.e2e.harness import chat, endless, idle, inject, send, until, waiting_for

LONG_ID = "0123456789abcdef0123456789abcd"
# These are the elements that reach past the window, or whose own text is cut.
CUT_OFF = """return [...document.querySelectorAll('main *')].filter(node =>
    !node.closest('pre, svg')
    && (node.getBoundingClientRect().right > innerWidth || node.scrollWidth > node.clientWidth + 1
        && node.clientWidth)).map(node => node.outerHTML.slice(0, 80))"""
# Notes each banner with rank 0's row, since a symptom shows only until the verdict.
RECORD = """window.seen = [];
    const text = selector => document.querySelector(selector)?.innerText ?? '';
    new MutationObserver(() => seen.push([text('#banner'), text("tr[data-key='decode-0.rank-0']")]))
        .observe(document.body, {subtree: true, childList: true, characterData: true})"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return builders.llama3(tmp_path_factory.mktemp("page"), max_position_embeddings=65536)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture(scope="module")
def ranked_server(model):
    settings = "prefill.replicas=0", "decode.tensor_parallel=2", "router.on_failure=resume"
    settings += ("decode.standby=true",)
    with Server(f"model.name={model}", "engine.kv_cache_mb=200", *settings, *STRIKABLE) as server:
        yield server


@pytest.fixture
async def server(ranked_server):
    await asyncio.to_thread(ranked_server.wait_ready)
    yield ranked_server
    await asyncio.to_thread(ranked_server.wait_ready)
    await idle(ranked_server)


@pytest.fixture
async def page(browser, server):
    browser.get(server.admin_url)
    page = Page(browser)
    await page.shows("#actors", "api-0")
    return page


async def abandon(streams):
    for stream in streams:
        stream.cancel()
    await asyncio.gather(*streams, return_exceptions=True)


async def test_a_failure_with_no_verdict_turns_the_banner_red_and_is_on_the_timeline(
    server, session, page
):
    assert await page.shows("#banner", "actors are ready") == "good"
    await page.shows("tr[data-key='decode-0.rank-1.standby']", "cpu, pid")
    inject(server, "decode-0.rank-0", "nan")
    assert (await send(session, server, chat())).error == "device_error"
    assert await page.shows("#banner", "Requests are failing device_error at decode-0") == "bad"
    await page.shows("#events", "failed 1 request with device_error")


async def test_a_dead_api_lists_the_streams_that_it_cut(server, page):
    async with aiohttp.ClientSession(headers={"x-request-id": "cut"}) as session:
        streams = [send(session, server, endless()) for _ in range(2)]
        await until(lambda: server.actors()["api-0"]["in_flight"] == 2)
        os.kill(server.actors()["api-0"]["pid"], signal.SIGKILL)
        await asyncio.gather(*streams)
    await page.shows("#events", "api-0 crashed")
    page.find("#events summary").click()
    await page.shows("#events details[open]", "It held 2 requests: cut")


async def test_a_hung_rank_is_blamed_and_all_120_of_its_requests_are_shown_as_resumed(
    server, session, page
):
    streams = [send(session, server, endless()) for _ in range(120)]
    await waiting_for(server, "its next token", 120)
    page.browser.execute_script(RECORD)
    inject(server, "decode-0.rank-1", "hang")
    await page.shows("#events", "decode-0.rank-1 stalled")
    seen = page.browser.execute_script("return seen")
    blamed = [banner for banner, _ in seen if "is not moving" in banner]
    assert blamed and blamed[0].startswith("decode-0.rank-1 is not moving"), seen
    assert any("waiting" in row for _, row in seen), seen

    opened = "for (const each of document.querySelectorAll('details')) each.open = true"
    page.browser.execute_script(opened)
    await page.shows("#events", "It held 120 requests. 120 resumed, and 0 ended")
    await abandon(streams)


async def test_a_restart_that_a_paused_supervisor_takes_late_is_shown_as_done(server, page):
    before = server.actors()["transfer-0"]["restarts"]
    server.process.send_signal(signal.SIGSTOP)
    try:
        page.find("button[data-replica=transfer-0]").click()
        page.browser.switch_to.alert.accept()
        page.find("button[data-replica=transfer-0]").click()  # asks nothing, and sends nothing
        await page.shows("#banner", "Lost the supervisor")
        assert page.text("#note") == "Asked the supervisor to restart transfer-0."
    finally:
        server.process.send_signal(signal.SIGCONT)
    assert await page.shows("#note", "transfer-0 was restarted") == "good"
    assert server.actors()["transfer-0"]["restarts"] == before + 1
    await until(lambda: not page.find("#note").is_displayed())


async def test_a_phone_shows_every_column_whole_and_an_old_event_has_its_date(server, page):
    phone = {"width": 390, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    page.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    try:
        async with aiohttp.ClientSession(headers={"x-request-id": LONG_ID}) as session:
            stream = send(session, server, endless())
            await page.shows("#requests", LONG_ID)
            assert page.browser.execute_script(CUT_OFF) == []
            await abandon([stream])
    finally:
        page.browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    noon = "return clock(new Date(2024, 1, 3, 12) / 1000)"
    assert page.browser.execute_script(noon) == "3 Feb 2024 12:00:00"


async def test_the_page_follows_the_conf_and_says_why_the_server_is_not_there(
    model, browser, session
):
    slow = "heartbeat_interval_s=2", "heartbeat_timeout_s=8", "on_hang=report"
    settings = "prefill.replicas=0", *(f"supervisor.{each}" for each in slow)
    with Server(f"model.name={model}", *settings, *STRIKABLE) as server:
        browser.get(server.admin_url)
        page = Page(browser)
        inject(server, "api-0", "drop")
        dropped = send(session, server, chat())
        while "api-0 left a request waiting" not in (banner := page.text("#banner")):
            assert "silent" not in banner and "undefined" not in banner and not dropped.done()
            await asyncio.sleep(0.1)
        await abandon([dropped])

        server.admin("/admin/actors/decode-0/stop", {"wait": True})
        assert await page.shows("#banner", "/ready fails") == "bad"
    assert await page.shows("#banner", "Vigil has stopped It got SIGTERM") == "bad"
