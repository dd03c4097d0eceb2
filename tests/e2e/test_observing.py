"""What an operator sees of requests: /metrics and the log, held against what clients were told."""

import asyncio
import base64
import json
import os
import re
import signal
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from supervisor.drill.client import open_session
from tests.e2e.api_harness import KEY, call
from tests.e2e.harness import (
    chat,
    endless,
    healed,
    idle,
    inject,
    picture,
    restarts,
    send,
    succeeds,
    until,
    waiting_for,
)

CHAT = "/v1/chat/completions"
PHASES = ("intake", "queue", "encode", "prefill", "transfer", "decode")
# What vLLM's stock dashboard, the inference gateway and production-stack's router read.
EXPECTED = {
    "gauge": """num_requests_running num_requests_waiting num_requests_swapped kv_cache_usage_perc
        gpu_cache_usage_perc cpu_cache_usage_perc cache_config_info gpu_prefix_cache_hit_rate""",
    "counter": """prompt_tokens generation_tokens request_success prefix_cache_hits
        prefix_cache_queries gpu_prefix_cache_hits gpu_prefix_cache_queries""",
    "histogram": """e2e_request_latency_seconds time_to_first_token_seconds
        inter_token_latency_seconds time_per_output_token_seconds request_prompt_tokens
        request_time_per_output_token_seconds request_generation_tokens request_queue_time_seconds
        request_prefill_time_seconds request_decode_time_seconds
        request_max_num_generation_tokens iteration_tokens_total""",
}


@pytest.fixture(scope="module")
def server(tiny):
    settings = "log.format=json", 'model.served_name=["tiny \\"é\\"", "alias"]'
    # torch then prints natively at import, past Python's logging.
    with tiny(*settings, env={"VIGIL_API_KEY": KEY, "OMP_DISPLAY_ENV": "true"}) as server:
        yield server


@pytest.fixture
async def session():
    async with open_session(KEY) as session:
        yield session


class Scrape:
    def __init__(self, server):
        reply = call(server, "/metrics", headers={})
        assert reply.headers["Content-Type"].startswith("text/plain; version=0.0.4")
        self.families = list(text_string_to_metric_families(reply.data.decode()))
        self.samples = [sample for family in self.families for sample in family.samples]

    def __call__(self, name, **labels):
        found = [
            s.value for s in self.samples if s.name == name and labels.items() <= s.labels.items()
        ]
        return sum(found)


def since(before, server):
    after = Scrape(server)
    return lambda name, **labels: after(name, **labels) - before(name, **labels)


def events(server):
    return [json.loads(line) for line in server.log().split("\n")[:-1]]


def post(server, body, id, path=CHAT, key=KEY):
    return call(server, path, body, headers={"Authorization": f"Bearer {key}", "x-request-id": id})


async def line_of(server, id):
    [line] = await until(lambda: [each for each in events(server) if each.get("request_id") == id])
    return line


def test_vllms_series_are_there_with_the_types_and_labels_that_their_readers_need(server):
    scrape = Scrape(server)
    types = {family.name: family.type for family in scrape.families}
    assert len(types) == len(scrape.families)  # Go's parser refuses a family that comes twice
    for kind, names in EXPECTED.items():
        assert {types[f"vllm:{name}"] for name in names.split()} == {kind}
    theirs = [sample for sample in scrape.samples if sample.name.startswith("vllm:")]
    assert {sample.labels["model_name"] for sample in theirs} == {'tiny "é"'}
    for name in EXPECTED["gauge"].split():  # the gateway reads only the first of a family
        assert [sample.name for sample in theirs].count(f"vllm:{name}") == 1
    blocks = str(server.actors()["decode-0"]["counters"]["kv_blocks"])
    assert scrape("vllm:cache_config_info", block_size="16", num_gpu_blocks=blocks) == 1


async def test_the_counts_match_the_requests_across_a_workers_restart(server, session):
    await idle(server)
    before, counts = Scrape(server), restarts(server)
    again = chat("A prompt that comes twice, and is long enough to fill blocks. " * 5, tokens=3)
    bodies = [again, again, chat(None, picture(), tokens=7), chat(tokens=5, n=2)]
    usages = [post(server, body, "counted").json["usage"] for body in bodies]
    inject(server, "decode-0", "crash")
    assert (await send(session, server, chat())).error == "actor_crashed"
    await healed(server, counts, "decode-0")
    streamed = await succeeds(session, server, chat(tokens=6))
    assert post(server, {}, "counted").status == 400
    assert post(server, again, "counted", key="wrong").status == 401

    grew = since(before, server)
    prompt = sum(usage["prompt_tokens"] for usage in usages) + streamed.prompt_tokens
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert grew("vllm:request_success_total", finished_reason="length") == 6
    assert grew("vllm:request_success_total") == grew("vllm:e2e_request_latency_seconds_count") == 6
    assert grew("vllm:request_generation_tokens_sum") == 3 + 3 + 7 + 5 + 5 + 6
    assert grew("vllm:request_generation_tokens_bucket", le="5.0") == 4
    assert grew("vllm:request_max_num_generation_tokens_sum") == 3 + 3 + 7 + 5 + 6
    assert grew("vllm:request_prompt_tokens_sum") == prompt + usages[3]["prompt_tokens"]
    assert grew("vllm:inter_token_latency_seconds_count") == 29 - 6
    assert grew("vllm:iteration_tokens_total_sum") > grew("vllm:iteration_tokens_total_count") > 0
    assert grew("vllm:time_per_output_token_seconds_count") == 29 - 6
    # The request that met the crash had its first token from prefill, or else it had none.
    firsts = grew("vllm:time_to_first_token_seconds_count") - 6
    assert firsts in (0, 1)
    assert grew("vllm:generation_tokens_total") == 29 + firsts
    assert (grew("vllm:prompt_tokens_total") > prompt) == firsts
    assert 0 <= grew("vllm:prompt_tokens_total") - prompt < 2 * streamed.prompt_tokens
    assert grew("vllm:gpu_prefix_cache_hits_total") == grew("vllm:prefix_cache_hits_total")
    assert grew("vllm:prefix_cache_hits_total") >= cached > 0
    for code in ("actor_crashed", "invalid_request", "invalid_api_key"):
        assert grew("vigil_requests_failed_total", code=code) == 1
    assert grew("vigil_requests_failed_total") == 3
    assert grew("vigil_request_phase_seconds_count", phase="encode") == 1
    assert grew("vigil_request_phase_seconds_count", phase="prefill") == 6
    total_s = grew("vllm:e2e_request_latency_seconds_sum")
    assert grew("vigil_request_phase_seconds_sum") == pytest.approx(total_s, rel=0.1)

    def supervisor_has_told():
        grew = since(before, server)
        crashes = grew("vigil_restarts_total", actor="decode-0", reason="crashed")
        return (
            crashes
            == grew("vigil_restarts_total")
            == grew("vigil_steps_total", stage="encoder")
            == 1
        )

    await until(supervisor_has_told)


async def test_the_gauges_follow_a_stream_until_its_client_leaves(server, session):
    await idle(server)
    before = Scrape(server)
    stream = send(session, server, endless())
    await waiting_for(server, "its next token")
    during = Scrape(server)
    assert (during("vllm:num_requests_running"), during("vllm:num_requests_waiting")) == (1, 0)
    await until(lambda: 0 < Scrape(server)("vllm:kv_cache_usage_perc") <= 1)
    await until(lambda: since(before, server)("vllm:generation_tokens_total"))
    stream.cancel()
    await idle(server)
    grew = since(before, server)
    assert grew("vllm:request_success_total", finished_reason="abort") == 1
    assert grew("vllm:num_requests_running") == grew("vigil_requests_failed_total") == 0
    await until(lambda: Scrape(server)("vllm:kv_cache_usage_perc") == 0)


async def test_a_scrape_asks_no_actor_and_a_failure_within_a_stream_counts(server, session):
    before, counts = Scrape(server), restarts(server)
    stream = send(session, server, endless())
    await until(lambda: since(before, server)("vllm:inter_token_latency_seconds_count") > 5)
    os.kill(server.actors()["decode-0"]["pid"], signal.SIGSTOP)
    assert Scrape(server)("vllm:num_requests_running") == 1
    outcome = await stream
    assert (outcome.status, outcome.error) == (200, "actor_hung")
    await healed(server, counts, "decode-0")
    assert since(before, server)("vigil_requests_failed_total", code="actor_hung") == 1
    [line] = [each for each in events(server) if each.get("code") == "actor_hung"]
    assert (line["level"], line["error"]) == ("warning", outcome.error_message)
    assert any("most recent call first" in json.dumps(each) for each in events(server))


def test_the_manual_lists_every_series_and_no_other(server):
    manual = (Path(__file__).parents[2] / "docs" / "metrics.md").read_text()
    rows = [line.split("|")[1:3] for line in manual.splitlines() if line.startswith("| `v")]
    listed = {
        name: kind.strip() for names, kind in rows for name in re.findall(r"`([\w:]+)", names)
    }
    suffixes = {"counter": "_total"}
    served = {f.name + suffixes.get(f.type, ""): f.type for f in Scrape(server).families}
    assert listed == served
    mentioned = re.findall(r"\b(v(?:llm:|igil_)\w+?)(?:_sum|_count|_bucket)?\b", manual)
    assert set(mentioned) == served.keys()


async def test_a_finished_request_has_one_line_whose_phases_add_up(server):
    usage = post(server, chat(None, picture(), tokens=9), "timed").json["usage"]
    line = await line_of(server, "timed")
    assert (line["actor"], line["message"]) == ("api-0", "request finished")
    assert (line["prompt_tokens"], line["generated_tokens"]) == (usage["prompt_tokens"], 9)
    assert (line["images"], line["finish_reason"]) == (1, "length")
    assert line["via"].startswith("encoder-0+prefill-0")
    phases_s = [line[f"{phase}_s"] for phase in PHASES]
    assert sum(phases_s[:-1]) == pytest.approx(line["first_token_s"], abs=0.05)
    assert line["first_token_s"] <= sum(phases_s) <= line["total_s"] + 0.001


async def test_a_request_id_cannot_forge_a_line(server):
    forged = '"} {"level": "error", \\n\\u000a %s {0}'
    post(server, chat(), forged)
    assert (await line_of(server, forged))["level"] == "info"


async def test_the_log_holds_no_prompt_image_or_key(server):
    secret, image = "squeamish-ossifrage", picture()
    url = {"type": "image_url", "image_url": {"url": f"http://127.0.0.1:{secret}/{secret}"}}
    bodies = [
        chat(secret, image, stop=[secret], user=secret),
        chat(secret, secret.encode()),
        chat(secret, model=secret),
        chat(secret, logit_bias={secret: 1}),
        chat(secret, guided_regex=f"({secret}"),
        {"messages": [{"role": secret, "content": secret}]},
        {"messages": [{"role": "user", "content": [url]}]},
        f'{{"messages": {secret}'.encode(),
    ]
    statuses = [post(server, body, f"secret-{n}").status for n, body in enumerate(bodies)]
    assert statuses == [200, 400, 404, 400, 400, 400, 400, 400]
    assert post(server, chat(), "in-query", f"{CHAT}?key={secret}", key=secret).status == 401
    for id in ("in-query", *(f"secret-{n}" for n in range(len(bodies)))):
        await line_of(server, id)
    log = await asyncio.to_thread(server.log)
    for text in (secret, KEY, base64.b64encode(image).decode()[:24]):
        assert text not in log


def test_every_line_of_every_process_is_json_with_its_actor(server):
    lines = events(server)
    assert all({"time", "level", "actor", "message"} <= line.keys() for line in lines)
    assert {line["actor"] for line in lines} >= {"supervisor", "encoder-0", "prefill-0", "decode-0"}
    assert any("OPENMP DISPLAY" in line["message"] for line in lines)
