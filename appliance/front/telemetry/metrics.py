"""Puts the page of /metrics together. No label's value comes from a client."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterable, Iterator

import psutil

from appliance.front.telemetry.engine_metrics import EngineMetrics
from appliance.front.telemetry.families import Page, Snapshot, by_label, counter, gauge
from appliance.front.telemetry.request_metrics import RequestMetrics
from appliance.front.telemetry.vllm_metrics import VllmMetrics

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Metrics:
    """Holds all of the server's metrics. Only the event loop's thread may use it."""

    def __init__(self, version: str, model_name: str) -> None:
        self._info = {"version": version, "model": model_name}
        self.requests = RequestMetrics()
        self.engine = EngineMetrics()
        self.vllm = VllmMetrics(model_name, self.engine)
        self.tenants: set[str] = set()  # these have series, and keep them after a revocation
        # Each collector is given the tenants whose series the scrape may see.
        self.collectors: list[Callable[[Collection[str]], Iterable[Snapshot]]] = [
            self.requests.collect_tenants,
            self.engine.collect_tenants,
        ]

    def scrape(self, only_tenant: str | None = None) -> Page:
        """Takes the totals, and the series of every tenant or of only one."""
        return Page(self._collect(sorted(self.tenants) if only_tenant is None else [only_tenant]))

    def _collect(self, tenants: Collection[str]) -> Iterator[Snapshot]:
        if ready := self.engine.ready:
            labels = self._info | {"device": ready.device, "kernels": ready.kernels}
            yield gauge("appliance_info", "What is being served.", [(labels, 1)])
        yield from self._collect_processes()
        for part in (self.requests, self.engine, self.vllm):
            yield from part.collect()
        for collector in self.collectors:
            yield from collector(tenants)

    def _collect_processes(self) -> Iterator[Snapshot]:
        memory_bytes, cpu_seconds = {}, {}
        for name, pid in (("front", os.getpid()), ("engine", self.engine.pid)):
            if pid is not None:
                with contextlib.suppress(psutil.Error):
                    process = psutil.Process(pid)
                    memory_bytes[name] = process.memory_info().rss
                    cpu_seconds[name] = sum(process.cpu_times()[:2])
        yield gauge("appliance_memory_bytes", "Resident memory.", by_label("process", memory_bytes))
        text = "User and system time."
        yield counter("appliance_cpu_seconds_total", text, by_label("process", cpu_seconds))
