"""What /metrics shows. A label's values come from the config, the key file or a fixed set."""

import contextlib
import os
from bisect import bisect_left
from collections import Counter as Tally
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate

import psutil
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from appliance.front.call import HttpCall
from appliance.wire import Ready, Stats

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_GAP_BOUNDS = (0.002, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 10)
_WAIT_BOUNDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_TOTAL_BOUNDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 60, 120, 300, 600, 1800)
_TIERS = ("device", "host")
# The engine's totals: (name, help, field of Stats or, with a `tier` label, of TierStats).
_ENGINE_TOTALS = (
    ("preemptions", "Sequences put back in the queue for lack of cache.", "preemptions_total"),
    ("drafted_tokens", "Tokens guessed by speculation.", "drafted_tokens_total"),
    ("accepted_tokens", "Guessed tokens that were right.", "accepted_tokens_total"),
)
_TIER_TOTALS = (
    ("cached_tokens", "Prompt tokens found in this tier.", "hit_tokens_total"),
    ("kv_evictions", "Cached blocks dropped from this tier.", "evictions_total"),
    ("kv_received_bytes", "Bytes copied into this tier from the other.", "received_bytes_total"),
)


class Latency:
    """A histogram for one thread. The library's takes two locks, too much for every token."""

    def __init__(self, name: str, help_text: str, bounds: tuple[float, ...]) -> None:
        self._name = f"appliance_{name}_seconds"
        self._help_text = help_text
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, seconds: float, times: int = 1) -> None:
        self._counts[bisect_left(self._bounds, seconds)] += times
        self._sum += seconds * times

    def family(self) -> Metric:
        edges = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        buckets = list(zip(edges, accumulate(self._counts), strict=True))
        return HistogramMetricFamily(self._name, self._help_text, buckets, self._sum)


class Metrics(Collector):
    """The engine's figures are kept as they arrive, and only turned into samples for a scrape."""

    def __init__(self, version: str, model_name: str, helper_causes: Iterable[str] = ()) -> None:
        self._version = version
        self._model_name = model_name
        self.ready: Ready | None = None
        self.stats = Stats()
        self.engine_pid: int | None = None
        self.reload_failed = False
        self.safe_mode = False
        self.is_healthy: Callable[[], bool] = lambda: False
        self.count_connections: Callable[[], int] = lambda: 0
        self._retired: Tally[tuple[str, str]] = Tally()  # the totals of the engines before
        self._first_token = Latency(
            "time_to_first_token", "From a request's arrival to its first token.", _WAIT_BOUNDS
        )
        self.inter_token = Latency("inter_token", "Between a sequence's tokens.", _GAP_BOUNDS)
        self._queue = Latency("queue", "A request's wait in the engine's queue.", _WAIT_BOUNDS)
        self._total = Latency("request", "From arrival to end, of generations.", _TOTAL_BOUNDS)
        self._key_first_token = Histogram(
            "appliance_key_time_to_first_token_seconds",
            "From a request's arrival to its first token.",
            ["key"],
            buckets=_WAIT_BOUNDS,
            registry=None,
        )
        self._registry = CollectorRegistry()
        self._counters: list[Counter] = []
        self.restarts = self._counter("engine_restarts", "Engines started after a failure.")
        self._requests = self._counter("requests", "Requests that have ended.", "route", "status")
        self._errors = self._counter("errors", "Requests that failed, also in mid-stream.", "code")
        self._key_errors = self._counter("key_errors", "Of those, each key's.", "key", "code")
        self._prompt = self._counter("prompt_tokens", "Prompt tokens of ended requests.", "key")
        self._cached = self._counter("cached_prompt_tokens", "Of those, the cached ones.", "key")
        self._completion = self._counter("completion_tokens", "Their generated tokens.", "key")
        self._ignored = self._counter("ignored_fields", "What leniency has dropped.", "key")
        text = "Tasks on which a helper process crashed or passed a limit."
        self._helper_failures = self._counter("helper_failures", text, "cause")
        for cause in helper_causes:  # from zero, so that `increase` sees the first one
            self._helper_failures.labels(cause)
        self._registry.register(self)

    def add(self, collector: Collector) -> None:
        """Shows another part's own metrics too."""
        self._registry.register(collector)

    def render(self, only_key: str | None = None) -> bytes:
        """Returns the page. With `only_key`, it leaves out the series of every other key."""
        if only_key is None:
            return generate_latest(self._registry)
        return generate_latest(_OneKeyView(self._registry, only_key))

    def count_request(self, route: str, call: HttpCall, seconds: float) -> None:
        self._requests.labels(route, call.http.status).inc()
        if call.http.error_code and route != "/health":
            self._errors.labels(call.http.error_code).inc()
            if call.tenant.name:
                self._key_errors.labels(call.tenant.name, call.http.error_code).inc()
        if call.planning.ignored:
            self._ignored.labels(call.tenant.name).inc(len(set(call.planning.ignored)))
        if call.engine.first_token_seconds is not None:
            self._total.observe(seconds)
            self._prompt.labels(call.tenant.name).inc(call.reply.prompt_tokens)
            self._cached.labels(call.tenant.name).inc(call.reply.cached_tokens)
            self._completion.labels(call.tenant.name).inc(call.reply.completion_tokens)

    def count_first_token(self, tenant: str, seconds: float, queue_seconds: float) -> None:
        self._first_token.observe(seconds)
        self._key_first_token.labels(tenant).observe(seconds)
        self._queue.observe(queue_seconds)

    def count_helper_failure(self, cause: str) -> None:
        """Any thread may call this."""
        self._helper_failures.labels(cause).inc()

    def retire_engine(self) -> None:
        """Counters go on from where a dead engine left them; its gauges fall to zero."""
        self._retired = self._engine_totals()
        self.stats, self.engine_pid = Stats(), None

    def collect(self) -> Iterator[Metric]:
        for metric in (*self._counters, self._key_first_token):
            for family in metric.collect():
                family.samples = [s for s in family.samples if not s.name.endswith("_created")]
                yield family
        for latency in (self._first_token, self.inter_token, self._queue, self._total):
            yield latency.family()
        yield from self._collect_front()
        yield from self._collect_engine()

    def _counter(self, name: str, help_text: str, *labels: str) -> Counter:
        self._counters.append(Counter(f"appliance_{name}", help_text, labels, registry=None))
        return self._counters[-1]

    def _engine_totals(self) -> Tally[tuple[str, str]]:
        totals = self._retired.copy()
        for name, _, field in _ENGINE_TOTALS:
            totals[name, ""] += getattr(self.stats, field)
        for name, _, field in _TIER_TOTALS:
            for tier in _TIERS:
                totals[name, tier] += getattr(getattr(self.stats, tier), field)
        return totals

    def _collect_front(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("appliance_healthy", "1 while /health is 200.", self.is_healthy())
        yield GaugeMetricFamily("appliance_connections", "Open ones.", self.count_connections())
        text = "1 if the last reload met a broken file."
        yield GaugeMetricFamily("appliance_reload_failed", text, self.reload_failed)
        text = "1 if the engine has restarted without candidate kernels or dependent launch."
        yield GaugeMetricFamily("appliance_safe_mode", text, self.safe_mode)
        memory = GaugeMetricFamily("appliance_memory_bytes", "Resident.", labels=["process"])
        cpu = CounterMetricFamily("appliance_cpu_seconds", "User and system.", labels=["process"])
        for name, pid in (("front", os.getpid()), ("engine", self.engine_pid)):
            if pid is not None:
                with contextlib.suppress(psutil.Error):
                    process = psutil.Process(pid)
                    memory.add_metric([name], process.memory_info().rss)
                    cpu.add_metric([name], sum(process.cpu_times()[:2]))
        yield from (memory, cpu)

    def _collect_engine(self) -> Iterator[Metric]:
        stats, ready = self.stats, self.ready
        if ready is not None:
            labels = ["version", "model", "device", "kernels"]
            info = GaugeMetricFamily("appliance_info", "What is being served.", labels=labels)
            info.add_metric([self._version, self._model_name, ready.device, ready.kernels], 1)
            yield info
            host_tokens = ready.host_tokens if stats.host_tokens is None else stats.host_tokens
            sizes = (ready.device_tokens, host_tokens)
            yield _by_tier("kv_capacity_tokens", "Tokens that the tier can hold.", *sizes)
        yield GaugeMetricFamily("appliance_requests_running", "Sequences that run.", stats.running)
        yield GaugeMetricFamily("appliance_requests_waiting", "Sequences queued.", stats.waiting)
        device, host = stats.device, stats.host
        held, filled = "Blocks that requests hold.", "Blocks that are held or cached."
        yield _by_tier("kv_usage_ratio", held, device.usage_ratio, host.usage_ratio)
        yield _by_tier("kv_filled_ratio", filled, device.filled_ratio, host.filled_ratio)
        totals = self._engine_totals()
        for name, help_text, _ in _ENGINE_TOTALS:
            yield CounterMetricFamily(f"appliance_{name}", help_text, totals[name, ""])
        for name, help_text, _ in _TIER_TOTALS:
            counter = CounterMetricFamily(f"appliance_{name}", help_text, labels=["tier"])
            for tier in _TIERS:
                counter.add_metric([tier], totals[name, tier])
            yield counter
        for name, value in (
            ("num_requests_running", stats.running),
            ("num_requests_waiting", stats.waiting),
            ("kv_cache_usage_perc", device.usage_ratio),  # from 0 to 1, despite the name
        ):
            gauge = GaugeMetricFamily(f"vllm:{name}", "For gateways.", labels=["model_name"])
            gauge.add_metric([self._model_name], value)
            yield gauge


class _OneKeyView(Collector):
    """The series that have no `key` label, and those of one key."""

    def __init__(self, registry: CollectorRegistry, tenant: str) -> None:
        self._registry = registry
        self._tenant = tenant

    def collect(self) -> Iterator[Metric]:
        own = self._tenant
        for family in self._registry.collect():
            family.samples = [s for s in family.samples if s.labels.get("key", own) == own]
            yield family


def _by_tier(name: str, help_text: str, device: float, host: float) -> Metric:
    gauge = GaugeMetricFamily(f"appliance_{name}", help_text, labels=["tier"])
    gauge.add_metric(["device"], device)
    gauge.add_metric(["host"], host)
    return gauge
