"""The supervision series, from a census. Both ports serve them, and a scrape asks no actor."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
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


@dataclass(frozen=True)
class Series:
    """The name and the meaning of each metric, by the name of its counter in a Load.

    A total whose counter ends in _us is served in seconds.
    """

    gauges: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    totals: Mapping[str, tuple[str, str]] = field(default_factory=dict)


class SupervisionCollector(Collector):
    def __init__(self, census: Callable[[], Census], series: Series) -> None:
        self._series = series
        self._census = census

    def collect(self) -> Iterator[Metric]:
        census = self._census()
        yield from _health(census)
        for key, (name, meaning) in self._series.gauges.items():
            gauge = GaugeMetricFamily(f"vigil_{name}", meaning, labels=_LABELS)
            for row in census.actors:
                if key in row.counters:
                    gauge.add_metric((row.role, row.name), row.counters[key])
            yield gauge
        for key, (name, meaning) in self._series.totals.items():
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
        "vigil_restarts", "Restarts, by why the last incarnation ended", labels=(*_LABELS, "reason")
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
