from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
)

from actors.api.telemetry.earlier_totals import added, encode


def page(model, failures, buckets):
    tokens = CounterMetricFamily("tokens", "", labels=["model_name"])
    tokens.add_metric([model], 10)
    failed = CounterMetricFamily("failed", "", labels=["code"])
    for code in failures:
        failed.add_metric([code], 1)
    lengths = HistogramMetricFamily("length", "", buckets=list(buckets.items()), sum_value=5)
    return [tokens, failed, lengths, GaugeMetricFamily("rate", "", value=0.5)]


def test_totals_are_added_even_where_the_new_api_has_other_series():
    earlier = encode(page("old", ["a", "b"], {"1": 1, "2": 3, "+Inf": 4}))
    families = added(earlier, page("new", ["a"], {"1": 0, "2": 0, "5": 1, "+Inf": 1}))
    assert {(s.name, *s.labels.values()): s.value for f in families for s in f.samples} == {
        ("tokens_total", "new"): 10,
        ("failed_total", "a"): 2,
        ("failed_total", "b"): 1,
        **{("length_bucket", le): n for le, n in {"1": 1, "2": 3, "5": 4, "+Inf": 5}.items()},
        ("length_count",): 5,
        ("length_sum",): 10,
        ("rate",): 0.5,
    }
