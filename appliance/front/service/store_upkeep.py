"""The response store's metrics, and the periodic sweep of expired responses."""

import asyncio
from collections.abc import Iterator

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from appliance.front.api.store.store import ResponseStore

SWEEP_SECONDS = 10


class StoreCollector(Collector):
    def __init__(self, store: ResponseStore) -> None:
        self._store = store

    def collect(self) -> Iterator[Metric]:
        store = self._store
        text = "What stored responses may take."
        yield GaugeMetricFamily("appliance_store_capacity_bytes", text, store.capacity_bytes)
        held = GaugeMetricFamily("appliance_store_bytes", "What they take.", labels=["key"])
        text = "Responses dropped from a full store."
        evictions = CounterMetricFamily("appliance_store_evictions", text, labels=["key"])
        for owner, size_bytes in store.held_bytes.copy().items():
            held.add_metric([owner], size_bytes)
            evictions.add_metric([owner], store.evictions[owner])
        yield from (held, evictions)
        text = "Reads and writes of the store that failed."
        yield CounterMetricFamily("appliance_store_failures", text, store.failures)


async def sweep_regularly(store: ResponseStore) -> None:
    """Expired text must leave an idle server too."""
    while True:
        await asyncio.to_thread(store.sweep)
        await asyncio.sleep(SWEEP_SECONDS)
