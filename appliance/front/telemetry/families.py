"""Builds Prometheus metric families from plain numbers.

The front counts in plain numbers, because the metric classes of prometheus-client take a lock for
each update, which is too slow for every token. A scrape copies the numbers on the event loop. It
makes samples of the copies on another thread, since a thousand keys have some 60,000 series.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from math import inf
from typing import NamedTuple

from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

Labels = dict[str, str]
# A family has one value without labels, or a value for each of several sets of labels. An iterator
# is read on the other thread, so it must run over copies.
Values = float | Iterable[tuple[Labels, float]]


class Snapshot(NamedTuple):
    """One metric family, as it was when the scrape began."""

    name: str
    help_text: str
    kind: str
    samples: Iterator[Sample]


class Page(Collector):
    """The families of one scrape. It can be rendered once, on any thread."""

    def __init__(self, families: Iterable[Snapshot]) -> None:
        self._families = list(families)

    def collect(self) -> Iterator[Metric]:
        for family in self._families:
            metric = Metric(family.name, family.help_text, family.kind)
            metric.samples.extend(family.samples)
            yield metric

    def render(self) -> bytes:
        return generate_latest(self)


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.sum += value * times


def gauge(name: str, help_text: str, values: Values) -> Snapshot:
    return Snapshot(name, help_text, "gauge", _samples(name, values))


def counter(name: str, help_text: str, values: Values) -> Snapshot:
    return Snapshot(name.removesuffix("_total"), help_text, "counter", _samples(name, values))


def histogram(
    name: str,
    help_text: str,
    values: Histogram | Iterable[tuple[Labels, Histogram]],
    highest_bound: float = inf,
) -> Snapshot:
    labelled = [({}, values)] if isinstance(values, Histogram) else values
    copies = [(labels, each.bounds, each.counts.copy(), each.sum) for labels, each in labelled]

    def samples() -> Iterator[Sample]:
        for labels, bounds, counts, total in copies:
            for bound, count in zip(bounds, accumulate(counts), strict=False):
                if bound <= highest_bound:
                    yield Sample(f"{name}_bucket", {**labels, "le": str(float(bound))}, count)
            yield Sample(f"{name}_bucket", {**labels, "le": "+Inf"}, sum(counts))
            yield Sample(f"{name}_count", labels, sum(counts))
            yield Sample(f"{name}_sum", labels, total)

    return Snapshot(name, help_text, "histogram", samples())


def by_label(label: str, values: Mapping[str, float]) -> list[tuple[Labels, float]]:
    return [({label: name}, value) for name, value in values.items()]


def _samples(name: str, values: Values) -> Iterator[Sample]:
    for labels, value in values if isinstance(values, Iterable) else [({}, values)]:
        yield Sample(name, labels, value)
