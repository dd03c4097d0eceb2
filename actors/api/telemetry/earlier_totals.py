"""Carries the counters and histograms of /metrics from one API to the next, across a reload."""

from collections.abc import Iterable, Iterator

import msgspec
from prometheus_client.metrics_core import Metric

# A sample's name and labels.
_Key = tuple[str, tuple[tuple[str, str], ...]]


def encode(families: Iterable[Metric]) -> bytes:
    totals = (family for family in families if family.type != "gauge")
    samples = (sample for family in totals for sample in family.samples)
    return msgspec.msgpack.encode([((s.name, tuple(s.labels.items())), s.value) for s in samples])


def added(encoded: bytes, families: Iterable[Metric]) -> Iterator[Metric]:
    """`families` with the earlier totals added. A model with a new name begins at zero."""
    earlier = dict(
        msgspec.msgpack.decode(encoded, type=list[tuple[_Key, float]]) if encoded else ()
    )
    for family in families:
        below = 0.0
        for index, sample in enumerate(family.samples):
            # A longer context has more buckets, and each includes those below it.
            is_bucket = "le" in sample.labels
            key = sample.name, tuple(sample.labels.items())
            value = earlier.pop(key, below if is_bucket else 0.0)
            below = value if is_bucket else 0.0
            family.samples[index] = sample._replace(value=sample.value + value)
        if family.type == "counter":  # such as an error code that this API has not yet given
            for (name, labels), value in earlier.items():
                if name == f"{family.name}_total" and "model_name" not in dict(labels):
                    family.add_sample(name, dict(labels), value)
        yield family
