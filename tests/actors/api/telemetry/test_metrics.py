from types import SimpleNamespace

import pytest

from actors.api.telemetry import metrics
from actors.api.telemetry.request_stats import RequestStats
from supervisor.ipc.messages import Census, Row


@pytest.fixture
def api(monkeypatch):
    request_stats = RequestStats(100, on_failure=lambda name, error: None)
    api = SimpleNamespace(now=0.0, requests={1: None}, queued=0, uploads=0)
    api.request_stats = request_stats
    monkeypatch.setattr(metrics, "time", SimpleNamespace(monotonic=lambda: api.now))
    args = SimpleNamespace(names=["m"], replicas={"decode": 1}, decode_capacity=1600)
    args.model = SimpleNamespace(block_size=16)
    api.metrics = metrics.Metrics(args, api, api.request_stats)
    return api


def value(api, name):
    [line] = [each for each in api.metrics.page().splitlines() if each.startswith(name.encode())]
    return float(line.split()[-1])


def test_under_load_only_what_a_gateway_routes_by_is_written_at_every_scrape(api):
    assert value(api, "vllm:generation_tokens_total") == 0
    api.request_stats.generated_tokens, api.queued, api.now = 5, 1, 0.95
    assert value(api, "vllm:num_requests_waiting") == 1
    assert value(api, "vllm:generation_tokens_total") == 0
    api.now = 1.0
    assert value(api, "vllm:generation_tokens_total") == 5


def test_with_no_request_in_flight_the_totals_are_exact_at_once(api):
    api.metrics.page()
    api.request_stats.generated_tokens, api.requests = 5, {}
    assert value(api, "vllm:generation_tokens_total") == 5


def test_the_kv_cache_is_that_of_all_decode_replicas_and_follows_their_number(api):
    def row(name, used, leads=True):
        counters = {"kv_blocks": 100, "kv_blocks_used": used}
        return Row(name, name.partition("-")[0], "ready", leads, 0, 0, counters, {}, {})

    rows = [row("prefill-0", 99), row("decode-0", 10), row("decode-1.rank-0", 40)]
    api.metrics.census = Census([*rows, row("decode-1.rank-1", 0, False)], {"decode": 2})
    assert value(api, "vllm:kv_cache_usage_perc") == value(api, "vllm:gpu_cache_usage_perc") == 0.25
    assert b'num_gpu_blocks="200"' in api.metrics.page()


def test_iteration_tokens_are_those_of_the_engines_steps_and_not_the_encoders(api):
    engine = {"steps": 2, "step_tokens": 50}
    api.metrics.census = Census(
        totals={"encoder": {"steps": 9}, "prefill": engine, "decode": engine}
    )
    assert value(api, "vllm:iteration_tokens_total_count") == 4
    assert value(api, "vllm:iteration_tokens_total_sum") == 100
