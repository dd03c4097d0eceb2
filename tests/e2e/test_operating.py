"""What an operator sees of a fault: on the page, in the terminal, in metrics and on disk."""

import asyncio
import json
import os
import re
import shlex
import signal
import ssl
import subprocess
import sys
import urllib.request
from urllib.error import HTTPError

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.browser import Page, chromium
from tests.certificates import certificate
from tests.e2e.harness import chat, endless, idle, inject, picture, send, until, waiting_for

KEY = "the-admin-key"
HOSTILE = "<img src=x onerror=document.title='struck'><script>alert(1)</script>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("operating")


@pytest.fixture(scope="module")
def server(tiny, folder):
    """Its admin port has a key and TLS."""
    cert, key = certificate(folder)
    settings = f"admin.tls_cert={cert}", f"admin.tls_key={key}", f"admin.key={KEY}"
    names = f"model.served_name={json.dumps(HOSTILE)}"
    server = tiny(*settings, names, f"log.incident_dir={folder / 'incidents'}")
    server.admin_url = server.admin_url.replace("http:", "https:")
    server.flags = ["--set", f"admin.port={server.admin_url.rpartition(':')[2]}"]
    server.flags += [word for each in settings[:2] for word in ("--set", each)]
    tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=cert))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), tls)

    def fetch(path, body=None, **headers):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(server.admin_url + path, data, headers)
        with opener.open(request, timeout=60) as response:
            return response.read().decode()

    server.fetch = fetch
    server.admin = lambda *call: json.loads(fetch(*call, Authorization=f"Bearer {KEY}"))
    with server:
        yield server


def command(server, *words, key=KEY, last=()):
    env = os.environ | ({"VIGIL_ADMIN_KEY": key} if key else {})
    line = [sys.executable, "-m", "supervisor", *words, *server.flags, *last]
    done = subprocess.run(line, capture_output=True, text=True, env=env, timeout=120)
    return done.returncode, done.stdout + done.stderr


def metrics(server):
    families = text_string_to_metric_families(server.fetch("/metrics"))
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


async def test_the_log_ends_with_a_request_that_works_when_pasted(server, session):
    line = await until(lambda: re.search(r"try: (curl .*)", server.log()))
    _, url, _, header, _, body = shlex.split(line[1])
    async with session.post(url, data=body, headers=[header.split(": ")]) as response:
        assert (await response.json())["model"] == HOSTILE
    assert f"the status page is at {server.admin_url}/" in server.log()


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/admin/actors", {}, 401),
        ("/status.json", {}, 401),
        ("/admin/actors", {"Authorization": f"Bearer {KEY}x"}, 401),
        ("/metrics", {"Host": "rebound.example:8001"}, 403),
        ("/admin/actors", {"Authorization": f"Bearer {KEY}", "Origin": "null"}, 403),
    ],
)
def test_the_admin_port_wants_its_key_its_own_name_and_its_own_page(server, path, headers, status):
    with pytest.raises(HTTPError) as caught:
        server.fetch(path, **headers)
    assert caught.value.code == status


def test_the_commands_show_restart_and_scale_the_tree(server):
    assert command(server, "scale", "decode", "2") == (0, "decode has 2 replicas\n")
    assert command(server, "restart", "decode-1") == (
        0,
        "decode-1 has been restarted, and is ready\n",
    )
    status, table = command(server, "status")
    pid = server.actors()["decode-1"]["pid"]
    assert status == 0 and re.search(rf"^decode-1 +ready +\S+ +cpu +{pid} +1 .* KV 0%", table, re.M)
    assert "decode-1 last ended as requested: the operator restarted it" in table
    as_served = "org/model", "--trust-remote-code", "-tp", "1"
    stopped = "decode-0 has been stopped\ndecode-1 has been stopped\n"
    assert command(server, "stop", "decode", *as_served) == (0, stopped)
    stage = command(server, "status", "decode", *as_served)[1]
    assert re.findall(r"^(\S+) +stopped ", stage, re.M) == ["decode-0", "decode-1"]
    assert "api-0" not in stage
    assert command(server, "start", "decode") == (0, "decode-0 is ready\ndecode-1 is ready\n")
    status, error = command(server, "stop", "decode", last=("--port", "7"))
    assert status == 1 and ", not 7; give the admin port" in error
    server.admin("/admin/scale", {"stage": "decode", "replicas": 1, "wait": True})
    listed = json.loads(command(server, "status", "--json")[1])["actors"]
    assert [each["name"] for each in listed] == list(server.actors())

    status, error = command(server, "restart", "decode-1")
    assert status == 1 and error.startswith("vigil: no actor is named 'decode-1'; there are api-0")
    status, error = command(server, "status", key=None)
    assert status == 1 and "VIGIL_ADMIN_KEY" in error and error.count("\n") == 1


async def test_a_hang_is_counted_and_leaves_a_folder_with_its_batch_and_no_secret(
    server, session, folder
):
    await send(session, server, chat())
    await idle(server)
    steps = "vigil_steps_total", "prefill-0", "prefill"
    await until(lambda: metrics(server)[steps])
    before = metrics(server)
    inject(server, "prefill-0", "hang")
    body = chat("a private question", picture())
    headers = {"x-request-id": "the-victim"}
    async with session.post(f"{server.url}/v1/chat/completions", json=body, headers=headers) as got:
        assert (await got.json())["error"]["code"] == "actor_hung"

    [incident] = await until(lambda: list(folder.glob("incidents/*Z-prefill-0")))
    files = {file.name: file.read_text() for file in incident.iterdir()}
    [work], verdict = json.loads(files["batch.json"]), json.loads(files["verdict.json"])
    assert (work["request"], work["grids"], work["tokens"] > 64) == (
        "the-victim",
        [[1, 1, 1]],
        True,
    )
    assert (verdict["reason"], verdict["requests"]) == ("stalled", ["the-victim"])
    assert "in trigger" in files["stacks.txt"]
    assert "torch " in files["versions.txt"] and "stall_timeout_s = 1.5" in files["conf.toml"]
    assert not re.search(f"{KEY}|private|base64", "".join(files.values()))

    await asyncio.to_thread(server.wait_ready)
    after = metrics(server)
    assert after[steps] >= before[steps]
    assert after["vigil_restarts_total", "prefill-0", "stalled", "prefill"] == 1
    assert after["vigil_actor_state", "prefill-0", "prefill", "ready"] == 1
    assert after["vigil_time_to_detect_seconds_count", "stalled", "prefill"] == 1
    assert after["vigil_time_to_detect_seconds_sum", "stalled", "prefill"] >= 1.5


async def test_the_page_shows_a_fault_its_cost_the_recovery_and_the_loss_of_the_supervisor(
    server, tmp_path
):
    with chromium(tmp_path) as browser:
        page = Page(browser)
        text, find, shows = page.text, page.find, page.shows
        browser.execute_cdp_cmd("Security.setIgnoreCertificateErrors", {"ignore": True})
        browser.get(server.admin_url)
        await shows("#banner", "This page needs admin.key")
        find("#key").send_keys("wrong\n")
        await shows("#banner", "That is not admin.key")
        find("#key").send_keys(f"{KEY}\n")
        await shows("#banner", "All 6 actors are ready")
        assert text("#model") == HOSTILE

        async with aiohttp.ClientSession(headers={"x-request-id": HOSTILE}) as session:
            request = send(session, server, endless())
            await waiting_for(server, "its next token")
            await shows("#requests", f"{HOSTILE}\tdecode-0")
            await until(lambda: re.search(r"Output tokens a second\s+[1-9]", text("#charts")))
            os.kill(server.actors()["decode-0"]["pid"], signal.SIGSEGV)
            assert (await request).error == "actor_crashed"
        await shows("#events", "decode-0 crashed: killed by SIGSEGV")
        await until(lambda: re.search(r"(?s)decode-0 ready.*decode-0 crashed", text("#events")))
        await shows("#banner", "All 6 actors are ready decode-0 crashed")
        find("#events summary").click()
        await shows("#events details[open]", f"It held 1 request: {HOSTILE}")
        await shows("#events details[open] pre", "most recent call first")
        assert not browser.find_elements("css selector", "img, main script")

        find("button[data-replica=encoder-0]").click()
        browser.switch_to.alert.accept()
        await shows("#events", "encoder-0 stop: the operator restarted it")
        assert text("#events details[open] pre")  # still open, though it has moved down
        errors = [each for each in browser.get_log("browser") if each["level"] == "SEVERE"]
        assert [each for each in errors if each["source"] != "network"] == []  # those are the 401s

        server.process.send_signal(signal.SIGSTOP)
        try:
            await shows("#banner", "Lost the supervisor")
        finally:
            server.process.send_signal(signal.SIGCONT)
        await shows("#banner", "All 6 actors are ready")
