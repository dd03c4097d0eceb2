"""A reload of a real server under load, with two models whose answers tell them apart."""

import asyncio
import os
import shutil
import signal
import sys

import pytest
from safetensors.torch import load_file, save_file

from bench.checkpoints import builders
from tests.browser import Page, chromium
from tests.e2e.harness import endless, processes, requests, send, until, waiting_for
from tests.e2e.reloading import (
    Deployment,
    answer,
    other_generation,
    pids,
    refusal,
    reload,
    totals,
    under_load,
)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = Deployment(tmp_path_factory.mktemp("reload"), settings={"prefill.replicas": 0})
    patient = "decode.heartbeat_timeout_s=600", "decode.stall_timeout_s=600"
    with site.serve("model.max_len=4000", "router.on_failure=resume", *patient):
        yield site


async def command(server, name):
    line = sys.executable, "-m", "supervisor", name, "--url", server.admin_url
    process = await asyncio.create_subprocess_exec(*line, stdout=asyncio.subprocess.PIPE)
    return (await process.communicate())[0].decode()


async def models(session, server):
    async with session.get(f"{server.url}/v1/models") as response:
        return [(each["id"], each["max_model_len"]) for each in (await response.json())["data"]]


async def test_nothing_changes_if_nothing_has_or_if_the_conf_or_the_model_is_bad(
    site, session, tmp_path
):
    server, before = site.server, pids(site.server)
    no_tensor, no_template = (shutil.copytree(site.b, tmp_path / name) for name in "xy")
    shard = min(no_tensor.glob("*.safetensors"))
    save_file(dict(list(load_file(site.b / shard.name).items())[1:]), shard)
    builders.edit_json(no_template / "tokenizer_config.json", chat_template="Hello")
    async with under_load(session, server, clients=1) as seen:
        (site.a / "config.json").touch()
        assert await reload(server) == {"changed": [], "done": True}
        for changes, status, words in [
            ({"decode.replica": 2}, 400, "unknown key decode.replica"),
            ({"admin.faults": True, "log.format": "json"}, 400, "admin.faults, log.format cannot"),
            ({"model.name": str(tmp_path / "z")}, 400, "there is no folder"),
            ({"engine.kv_cache_mb": 10**8}, 400, "the memory plan does not fit"),
            ({"model.name": str(no_template)}, 400, "does not write a user's message"),
            ({"model.name": str(no_tensor)}, 503, "generation 2 did not start: decode-0: "),
        ]:
            site.edit(changes, keep=False)
            got = await refusal(reload(server))
            assert got[0] == status and words in got[2], got
    site.edit({})
    assert (len(seen), pids(server), other_generation(server)) == (1, before, {})


async def test_a_change_of_the_apis_keys_keeps_the_workers_and_the_totals(site, session):
    server, before = site.server, pids(site.server)
    site.edit({"model.served_name": [str(site.link), "alias"], "router.policy": "random"})
    async with under_load(session, server) as seen:
        assert (await reload(server))["changed"] == ["model.served_name", "router.policy"]
    assert len(seen) == 1
    assert {name for name, pid in pids(server).items() if pid != before[name]} == {"api-0"}
    assert await models(session, server) == [(str(site.link), 4000), ("alias", 4000)]


async def test_sighup_moves_new_requests_to_the_linked_model_and_drains_the_old(site, session):
    server, count = site.server, len(processes(site.server))
    before = server.admin("/admin/model")
    site.point(site.b)
    site.edit({"model.max_len": 100, "supervisor.drain_s": 0.1})  # the command line's length wins
    async with under_load(session, server) as seen:
        old_decode = pids(server)["decode-0"]
        os.kill(server.process.pid, signal.SIGHUP)
        await until(lambda: other_generation(server))
        assert (await refusal(reload(server)))[:2] == (409, "change_under_way")
        await until(lambda: server.admin("/admin/model") != before)
        # These connections were opened to the old API, and yet they get the new model.
        answers = await asyncio.gather(*(answer(session, server) for _ in range(4)))
        assert seen[0] not in answers
        await until(lambda: server.admin("/admin/actors")["reload"] is None)
    assert len(seen) == 2 and seen[0][0] != seen[1][0] and seen[0][1] != seen[1][1]
    assert (await models(session, server))[0][1] == 4000
    assert old_decode not in processes(server)
    await until(lambda: len(processes(server)) == count)  # auxiliaries start and end on their own
    finished = server.log().count("request finished")
    key = "vllm:e2e_request_latency_seconds_count", ("engine", "0"), ("model_name", str(site.link))
    assert (await totals(session, server))[key] == finished


@pytest.mark.heavy
async def test_a_request_stays_with_its_generation_through_a_crash_while_that_drains(site, session):
    server, body = site.server, endless() | {"max_tokens": 3000}  # outlasts a late poll
    expected = await answer(session, server, body)
    before, decode = server.admin("/admin/model"), pids(server)["decode-0"]
    site.point(site.a if site.link.resolve() == site.b else site.b)
    request = send(session, server, body)
    await waiting_for(server, "its next token")
    os.kill(decode, signal.SIGSTOP)
    reloading = reload(server)
    await until(lambda: server.admin("/admin/model") != before)
    assert len(requests(server)) == 1 and not reloading.done()
    os.kill(decode, signal.SIGKILL)
    await reloading
    outcome = await request
    assert (outcome.error, outcome.prompt_tokens, outcome.text) == (None, *expected)
    assert requests(server) == []
    assert await answer(session, server, body) != expected


@pytest.mark.heavy
@pytest.mark.parametrize("victim", ["old", "new", "draining"])
async def test_a_reload_outlasts_the_death_of_either_api(site, session, victim):
    server, before, first = site.server, await answer(session, site.server), pids(site.server)
    site.point(site.a if site.link.resolve() == site.b else site.b)
    reloading = reload(server)
    wanted = "draining" if victim == "draining" else "ready"
    other = await until(
        lambda: (a := other_generation(server).get("api-0")) and a["state"] == wanted and a
    )
    os.kill(other["pid"] if victim == "new" else first["api-0"], signal.SIGKILL)
    assert (await reloading)["changed"] == ["model"]
    assert await answer(session, server) != before
    assert not {*first.values()} & {*processes(server)}


@pytest.mark.heavy
async def test_the_command_moves_to_files_that_were_overwritten_in_place(site, session, tmp_path):
    server = site.server
    site.point(site.b)
    await reload(server)
    expected = await answer(session, server)
    site.point(folder := shutil.copytree(site.a, tmp_path / "in-place"))
    await reload(server)
    await asyncio.to_thread(
        server.admin, "/admin/scale", {"stage": "prefill", "replicas": 1, "wait": True}
    )
    before = await answer(session, server)
    shutil.copytree(site.b, folder, dirs_exist_ok=True)
    assert await answer(session, server) == before != expected  # the keeper has its own copy
    assert (await command(server, "reload")).startswith("reloaded, with changes to model; serving")
    assert await answer(session, server) == expected
    assert "prefill-0" in server.actors()  # the conf's number has not changed, so the scale stays


@pytest.mark.heavy
async def test_the_status_page_and_command_show_both_generations(site, session, tmp_path):
    server = site.server
    with chromium(tmp_path) as browser:
        browser.get(server.admin_url)
        page, request = Page(browser), send(session, server, endless())
        await waiting_for(server, "its next token")
        os.kill(decode := pids(server)["decode-0"], signal.SIGSTOP)
        old = server.admin("/admin/actors")["generation"]
        site.point(site.a)
        reloading = reload(server)
        await page.shows("#banner", f"reloading Waiting for the requests of generation {old}")
        await page.shows("#actors", f"generation {old}, which is draining")
        await page.shows("#about", server.admin("/admin/model")["fingerprint"])
        assert f"\ngeneration {old}:\nACTOR" in await command(server, "status")
        os.kill(decode, signal.SIGCONT)
        request.cancel()
        await reloading
        assert await page.shows("#banner", "actors are ready") == "good"
