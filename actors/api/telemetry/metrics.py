"""GET /metrics: vLLM's series under their old and new names, and our own. It asks no actor."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from actors.api.lifecycle.admission import Admission
from actors.api.telemetry import earlier_totals
from actors.api.telemetry.histogram import Histogram
from actors.api.telemetry.request_stats import RequestStats
from actors.args import ApiArgs
from actors.series import SERIES
from supervisor.ipc.messages import Census
from supervisor.telemetry.metrics import SupervisionCollector

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# Writing all the series takes milliseconds, and a gateway scrapes twenty times a second.
_BUSY_REFRESH_S = 1.0


@dataclass
class _Part(Collector):
    """Some series, whose text is kept for as long as `state` is the same."""

    series: Callable[[], Iterable[Metric]]
    state: Callable[[], object]
    text: bytes = b""
    written_for: object = ()
    written_at: float = float("-inf")

    def collect(self) -> Iterable[Metric]:
        return self.series()

    def read(self, may_lag_s: float) -> bytes:
        now = time.monotonic()
        if now - self.written_at >= may_lag_s and (state := self.state()) != self.written_for:
            self.text, self.written_for, self.written_at = generate_latest(self), state, now
        return self.text


class Metrics:
    def __init__(self, args: ApiArgs, admission: Admission, request_stats: RequestStats) -> None:
        # The supervisor's latest census, which it sends unasked.
        self.census = Census()
        # What the APIs before a reload have counted.
        self.earlier_totals = b""
        self._args = args
        self._admission = admission
        self._request_stats = request_stats
        self._labels = {"model_name": args.names[0], "engine": "0"}
        self._load = _Part(self._load_series, self._load_now)
        self._totals = _Part(
            self._all_totals, lambda: (request_stats.counters(), self.earlier_totals)
        )
        self._tree = _Part(self._tree_series, lambda: self.census)

    def page(self) -> bytes:
        """The page. The series that gateways route by are always fresh, and others may lag."""
        may_lag_s = _BUSY_REFRESH_S if self._admission.requests else 0.0
        return self._load.read(0.0) + self._totals.read(may_lag_s) + self._tree.read(may_lag_s)

    def totals(self) -> bytes:
        """The `earlier_totals` of the next API."""
        return earlier_totals.encode(self._all_totals())

    def _all_totals(self) -> Iterator[Metric]:
        return earlier_totals.added(self.earlier_totals, self._total_series())

    def _load_now(self) -> tuple[int, int, float]:
        waiting = self._admission.queued
        engines = [row.counters for row in self.census.actors if row.role == "decode" and row.leads]
        used, blocks = (
            sum(each.get(key, 0) for each in engines) for key in ("kv_blocks_used", "kv_blocks")
        )
        running = len(self._admission.requests) - waiting - self._admission.uploads
        return waiting, running, used / (blocks or 1)

    def _load_series(self) -> Iterator[Metric]:
        waiting, running, kv_use = self._load_now()
        yield self._gauge("num_requests_waiting", "Requests that no engine has begun", waiting)
        yield self._gauge("num_requests_running", "Requests that an engine has begun", running)
        for name in ("kv_cache_usage_perc", "gpu_cache_usage_perc"):
            yield self._gauge(name, "The part of decode's KV blocks in use, from 0 to 1", kv_use)

    def _tree_series(self) -> Iterator[Metric]:
        replicas = (self.census.replicas or self._args.replicas).get("decode", 0)
        block_size = self._args.model.block_size
        blocks = replicas * (self._args.decode_capacity // block_size)
        shape = {"block_size": str(block_size), "num_gpu_blocks": str(blocks)}
        yield self._gauge("cache_config_info", "Decode's KV cache, in the labels", 1, shape)
        yield self._gauge("num_requests_swapped", "Always 0: preemption recomputes", 0)
        yield self._gauge("cpu_cache_usage_perc", "Always 0: there is no swap space", 0)
        yield self._gauge("engine_sleep_state", "Always awake", 1, {"sleep_state": "awake"})
        for name, meaning, key in (
            ("num_preemptions", "Requests that lost their KV blocks", "preemptions"),
            ("mm_cache_queries", "Images looked up in the embedding cache", "embedding_queries"),
            ("mm_cache_hits", "Images found there", "embedding_hits"),
            ("spec_decode_num_drafts", "Drafts that a step has verified", "drafts"),
            ("spec_decode_num_draft_tokens", "Tokens of those drafts", "draft_tokens"),
            ("spec_decode_num_accepted_tokens", "Those that were right", "accepted_tokens"),
        ):
            total = sum(stage.get(key, 0) for stage in self.census.totals.values())
            yield self._counter(name, meaning, total)
        yield self._accepted_by_position()
        yield self._iteration_tokens()
        yield from SupervisionCollector(lambda: self.census, SERIES).collect()

    def _accepted_by_position(self) -> Metric:
        name, labels = "vllm:spec_decode_num_accepted_tokens_per_pos", [*self._labels, "position"]
        family = CounterMetricFamily(name, "Accepted tokens by place in the draft", labels=labels)
        totals = self.census.totals.get("decode", {})
        for at in range(max(sum(key.startswith("accepted_at_") for key in totals), 1)):
            family.add_metric([*self._labels.values(), str(at)], totals.get(f"accepted_at_{at}", 0))
        return family

    def _iteration_tokens(self) -> Metric:
        """Engines report only sums, so it has one bucket."""
        engines = [self.census.totals.get(role, {}) for role in ("prefill", "decode")]
        steps, tokens = (sum(e.get(key, 0) for e in engines) for key in ("steps", "step_tokens"))
        family = HistogramMetricFamily(
            "vllm:iteration_tokens_total", "Tokens of an engine's step", labels=list(self._labels)
        )
        family.add_metric(list(self._labels.values()), [("+Inf", steps)], tokens)
        return family

    def _total_series(self) -> Iterator[Metric]:
        stats = self._request_stats
        hit_rate = stats.cached_tokens / (stats.prompt_tokens or 1)
        yield self._gauge("gpu_prefix_cache_hit_rate", "Hits over queries, so far", hit_rate)

        yield self._counter("prompt_tokens", "Tokens of prompts", stats.prompt_tokens)
        yield self._counter("generation_tokens", "Tokens generated", stats.generated_tokens)
        yield self._counter("prompt_tokens_cached", "Those found cached", stats.cached_tokens)
        for cache in ("prefix_cache", "gpu_prefix_cache"):
            yield self._counter(f"{cache}_queries", "Tokens looked up", stats.prompt_tokens)
            yield self._counter(f"{cache}_hits", "Tokens found cached", stats.cached_tokens)
        finishes = CounterMetricFamily(
            "vllm:request_success", "Choices that ended", labels=[*self._labels, "finished_reason"]
        )
        for reason, count in stats.finishes.items():
            finishes.add_metric([*self._labels.values(), reason], count)
        yield finishes

        for name, meaning, histogram in (
            ("e2e_request_latency_seconds", "Arrival to the last token", stats.total_s),
            ("time_to_first_token_seconds", "Arrival to the first token", stats.first_token_s),
            ("inter_token_latency_seconds", "One token to the next", stats.token_gap_s),
            ("time_per_output_token_seconds", "One token to the next", stats.token_gap_s),
            ("request_time_per_output_token_seconds", "Mean gap", stats.mean_token_gap_s),
            ("request_queue_time_seconds", "Waits for a turn or for memory", stats.queue_s),
            ("request_prefill_time_seconds", "Encoding, prefill and hand-over", stats.prefill_s),
            ("request_decode_time_seconds", "The first token to the last", stats.decode_s),
            ("request_inference_time_seconds", "Prefill and decode", stats.inference_s),
            ("request_prompt_tokens", "Tokens of a choice's prompt", stats.prompt_length),
            (
                "request_prefill_kv_computed_tokens",
                "Those not cached",
                stats.computed_prompt_length,
            ),
            ("request_generation_tokens", "Tokens of a choice", stats.answer_length),
            ("request_max_num_generation_tokens", "Of the longest choice", stats.longest_answer),
            ("request_params_max_tokens", "The limit of a choice's tokens", stats.asked_length),
            ("request_params_n", "Choices for each prompt", stats.choices),
        ):
            yield self._histogram(name, meaning, histogram)
        yield from self._own_series()

    def _own_series(self) -> Iterator[Metric]:
        failures = CounterMetricFamily(
            "vigil_requests_failed", "Requests that ended in an error", labels=["code"]
        )
        for code, count in self._request_stats.failures.items():
            failures.add_metric([code], count)
        yield failures
        phases = HistogramMetricFamily(
            "vigil_request_phase_seconds", "A completed choice's time in a phase", labels=["phase"]
        )
        for phase, histogram in self._request_stats.phase_s.items():
            phases.add_metric([phase], histogram.buckets(), histogram.sum)
        yield phases

    def _gauge(self, name: str, meaning: str, value: float, more: Mapping[str, str] = {}) -> Metric:
        labels = {**self._labels, **more}
        family = GaugeMetricFamily(f"vllm:{name}", meaning, labels=list(labels))
        family.add_metric(list(labels.values()), value)
        return family

    def _counter(self, name: str, meaning: str, value: int) -> Metric:
        family = CounterMetricFamily(f"vllm:{name}", meaning, labels=list(self._labels))
        family.add_metric(list(self._labels.values()), value)
        return family

    def _histogram(self, name: str, meaning: str, histogram: Histogram) -> Metric:
        family = HistogramMetricFamily(f"vllm:{name}", meaning, labels=list(self._labels))
        family.add_metric(list(self._labels.values()), histogram.buckets(), histogram.sum)
        return family
