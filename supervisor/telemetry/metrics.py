"""The supervision series, from a census. Both ports serve them, and a scrape asks no actor."""

from collections.abc import Callable, Iterator
from typing import get_args

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from supervisor.ipc.messages import Census, Reason
from supervisor.telemetry.counters import DETECTION_BOUNDS_S

STATES = ("starting", "ready", "draining", "restarting", "stopped", "failed")
_LABELS = ("stage", "actor")
# By the name of the counter in a Load. One that ends in _us is served in seconds.
_GAUGES = {
    "kv_blocks": ("kv_blocks", "Blocks in the KV cache"),
    "kv_blocks_used": ("kv_blocks_used", "Blocks of the KV cache that requests hold"),
    "capacity_bytes": ("store_capacity_bytes", "Size of the tensor store"),
    "leased_bytes": ("store_leased_bytes", "Room in the store that requests hold"),
    "cached_bytes": ("store_cached_bytes", "Room in the store that only caches embeddings"),
    "leases": ("store_leases", "Requests that hold a lease"),
}
_TOTALS = {
    "started": ("started", "Pieces of work begun: prompts, hand-overs or images"),
    "queue_us": ("queue_seconds", "Time that those waited at the actor before they began"),
    "steps": ("steps", "Steps of the model"),
    "busy_us": ("busy_seconds", "Time spent in steps; its rate is the busy fraction"),
    "preemptions": ("preemptions", "Requests that lost their KV blocks to earlier ones"),
    "transfers": ("transfers", "Moves of KV or embeddings through the store"),
    "transfer_us": ("transfer_seconds", "Time that those took"),
    "prefix_queries": ("prefix_cache_queries", "Prompt tokens looked up in the prefix cache"),
    "prefix_hits": ("prefix_cache_hits", "Prompt tokens found there"),
    "embedding_queries": ("embedding_cache_queries", "Images looked up in the store"),
    "embedding_hits": ("embedding_cache_hits", "Images found there"),
}


class SupervisionCollector(Collector):
    def __init__(self, census: Callable[[], Census]) -> None:
        self._census = census

    def collect(self) -> Iterator[Metric]:
        census = self._census()
        yield from _health(census)
        for key, (name, meaning) in _GAUGES.items():
            gauge = GaugeMetricFamily(f"vigil_{name}", meaning, labels=_LABELS)
            for row in census.actors:
                if key in row.counters:
                    gauge.add_metric((row.role, row.name), row.counters[key])
            yield gauge
        for key, (name, meaning) in _TOTALS.items():
            total = CounterMetricFamily(f"vigil_{name}", meaning, labels=_LABELS)
            unit = 1e6 if key.endswith("_us") else 1
            for row in census.actors:
                if row.leads and key in row.totals:
                    total.add_metric((row.role, row.name), row.totals[key] / unit)
            yield total


def _health(census: Census) -> Iterator[Metric]:
    state = GaugeMetricFamily(
        "vigil_actor_state", "1 for the state that the actor is in", labels=(*_LABELS, "state")
    )
    restarts = CounterMetricFamily(
        "vigil_restarts", "Restarts, by why the last life ended", labels=(*_LABELS, "reason")
    )
    in_flight = GaugeMetricFamily("vigil_in_flight", "Requests that it holds", labels=_LABELS)
    depth = GaugeMetricFamily("vigil_queue_depth", "Work that has not begun", labels=_LABELS)
    for row in census.actors:
        labels = row.role, row.name
        for each in STATES:
            state.add_metric((*labels, each), each == row.state)
        # From zero, or a rate would miss the first restart.
        for reason in get_args(Reason):
            restarts.add_metric((*labels, reason), row.restarts.get(reason, 0))
        if row.leads:
            in_flight.add_metric(labels, row.in_flight)
            depth.add_metric(labels, row.mailbox_depth)
    detection = HistogramMetricFamily(
        "vigil_time_to_detect_seconds",
        "From an actor's last heartbeat, or for a stall its last progress, to the verdict",
        labels=("stage", "reason"),
    )
    bounds = [*map(str, DETECTION_BOUNDS_S), "+Inf"]
    for role, reason, counts, sum_s in census.detections:
        detection.add_metric((role, reason), list(zip(bounds, counts, strict=True)), sum_s)
    yield from (state, restarts, in_flight, depth, detection)
