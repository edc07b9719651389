"""Sweeps expired responses out of the store, and collects the store's metrics."""

import asyncio
from collections.abc import Collection, Iterator

from appliance.front.api.store.response_store import ResponseStore
from appliance.front.telemetry.families import Snapshot, counter, gauge

SWEEP_SECONDS = 10


def collect_store_metrics(store: ResponseStore, tenants: Collection[str]) -> Iterator[Snapshot]:
    text = "The room for stored responses."
    yield gauge("appliance_store_capacity_bytes", text, store.capacity_bytes)
    text = "Reads and writes of the store that failed."
    yield counter("appliance_store_failures_total", text, store.failures)
    held = [({"key": name}, store.held_bytes.get(name, 0)) for name in tenants]
    yield gauge("appliance_store_bytes", "The size of the key's stored responses.", held)
    evicted = [({"key": name}, store.evictions.get(name, 0)) for name in tenants]
    text = "The key's responses that were evicted from a full store."
    yield counter("appliance_store_evictions_total", text, evicted)


async def sweep_regularly(store: ResponseStore) -> None:
    """Deletes expired responses even while the server is idle."""
    while True:
        await asyncio.to_thread(store.sweep)
        await asyncio.sleep(SWEEP_SECONDS)
