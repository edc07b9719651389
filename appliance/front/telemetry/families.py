"""Builds Prometheus metric families from plain numbers.

The front counts in plain numbers, and makes samples of them only for a scrape. The metric classes
of prometheus-client take a lock for each update, which is too slow to do for every token.
"""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from math import inf

from prometheus_client.metrics_core import Metric

Labels = dict[str, str]
# A family has either one value without labels, or a value for each of several sets of labels.
Values = float | Iterable[tuple[Labels, float]]


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.sum += value * times


def gauge(name: str, help_text: str, values: Values) -> Metric:
    return _with_samples(Metric(name, help_text, "gauge"), name, values)


def counter(name: str, help_text: str, values: Values) -> Metric:
    return _with_samples(Metric(name.removesuffix("_total"), help_text, "counter"), name, values)


def histogram(
    name: str,
    help_text: str,
    values: Histogram | Iterable[tuple[Labels, Histogram]],
    highest_bound: float = inf,
) -> Metric:
    family = Metric(name, help_text, "histogram")
    for labels, observed in [({}, values)] if isinstance(values, Histogram) else values:
        *counts, total = accumulate(observed.counts)
        for bound, count in zip(observed.bounds, counts, strict=True):
            if bound <= highest_bound:
                family.add_sample(f"{name}_bucket", {**labels, "le": str(float(bound))}, count)
        family.add_sample(f"{name}_bucket", {**labels, "le": "+Inf"}, total)
        family.add_sample(f"{name}_count", labels, total)
        family.add_sample(f"{name}_sum", labels, observed.sum)
    return family


def by_label(label: str, values: Mapping[str, float]) -> list[tuple[Labels, float]]:
    return [({label: name}, value) for name, value in values.items()]


def _with_samples(family: Metric, name: str, values: Values) -> Metric:
    for labels, value in values if isinstance(values, Iterable) else [({}, values)]:
        family.add_sample(name, labels, value)
    return family
