"""The metrics that come from the engine's reports. Its counters go on across restarts."""

from collections import Counter
from collections.abc import Collection, Iterator
from operator import attrgetter

from appliance.front.telemetry.families import (
    Histogram,
    Snapshot,
    by_label,
    counter,
    gauge,
    histogram,
)
from appliance.wire import Ready, Report, Stats

_TIERS = ("device", "host")
_STEP_BOUNDS = (0.001, 0.002, 0.005, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 10)
_SEQUENCE_BOUNDS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
# These two tables are keyed by the fields of `Stats` and of `TierStats`.
_TOTALS = {
    "preemptions_total": "Sequences that were put back in the queue for lack of cache.",
    "drafted_tokens_total": "Tokens that speculation drafted.",
    "accepted_tokens_total": "Drafted tokens that were accepted.",
    "drafts_total": "Drafts that were verified.",
    "encoded_tiles_total": "Image tiles that the vision encoder has read.",
}
_TIER_TOTALS = {
    "hit_tokens_total": ("cached_tokens_total", "Prompt tokens that were found in the tier."),
    "evictions_total": ("kv_evictions_total", "Cached blocks that were evicted from the tier."),
    "received_bytes_total": ("kv_received_bytes_total", "Bytes copied in from the other tier."),
}
_TOTAL_FIELDS = (*_TOTALS, *(f"{tier}.{field}" for tier in _TIERS for field in _TIER_TOTALS))


class EngineMetrics:
    def __init__(self) -> None:
        self.ready: Ready | None = None
        self.pid: int | None = None
        self.restarts = 0
        self.safe_mode = False
        self.stats = Stats()
        self.steps = 0
        self.step_sequences = Histogram(_SEQUENCE_BOUNDS)
        self.step_tokens = {"prefill": 0, "decode": 0}
        self._step_seconds = Histogram(_STEP_BOUNDS)
        self._tenant_bytes: dict[str, tuple[int, int]] = {}
        self._earlier_totals: Counter[str] = Counter()  # what the engines before this one counted

    def update(self, report: Report) -> None:
        self.stats = report.stats
        if report.tenant_bytes is not None:
            self._tenant_bytes = report.tenant_bytes
        for step in report.steps:
            self.steps += 1
            self._step_seconds.observe(step.seconds)
            self.step_sequences.observe(step.sequences)
            self.step_tokens["prefill"] += step.prefill_tokens
            self.step_tokens["decode"] += step.decode_tokens

    def retire_engine(self) -> None:
        """Keeps the counters of an engine that has ended, and sets its gauges to zero."""
        self._earlier_totals = Counter({field: self.total(field) for field in _TOTAL_FIELDS})
        self.stats, self.pid, self._tenant_bytes = Stats(), None, {}

    def total(self, field: str) -> int:
        """Returns the sum of a field of `Stats` over all engines so far."""
        current: int = attrgetter(field)(self.stats)
        return self._earlier_totals[field] + current

    def collect(self) -> Iterator[Snapshot]:
        stats, ready = self.stats, self.ready
        text = "Engines that were started after a failure."
        yield counter("appliance_engine_restarts_total", text, self.restarts)
        text = "1 if the engine has restarted without candidate kernels or dependent launch."
        yield gauge("appliance_safe_mode", text, self.safe_mode)
        yield gauge("appliance_requests_running", "Sequences in the batch.", stats.running)
        yield gauge("appliance_requests_waiting", "Sequences in the queue.", stats.waiting)
        yield histogram("appliance_step_seconds", "The time of a step.", self._step_seconds)
        yield histogram("appliance_step_sequences", "The sequences in a step.", self.step_sequences)
        text = "Tokens that steps have computed."
        yield counter("appliance_step_tokens_total", text, by_label("phase", self.step_tokens))
        for field, text in _TOTALS.items():
            yield counter(f"appliance_{field}", text, self.total(field))
        for field, (name, text) in _TIER_TOTALS.items():
            totals = {tier: self.total(f"{tier}.{field}") for tier in _TIERS}
            yield counter(f"appliance_{name}", text, by_label("tier", totals))
        for field, text in (
            ("usage_ratio", "The share of the tier that requests hold."),
            ("filled_ratio", "The share of the tier that is held or cached."),
        ):
            ratios = {tier: attrgetter(f"{tier}.{field}")(stats) for tier in _TIERS}
            yield gauge(f"appliance_kv_{field}", text, by_label("tier", ratios))
        if ready is not None:
            host_tokens = ready.host_tokens if stats.host_tokens is None else stats.host_tokens
            sizes = by_label("tier", {"device": ready.device_tokens, "host": host_tokens})
            yield gauge("appliance_kv_capacity_tokens", "Tokens that the tier can hold.", sizes)

    def collect_tenants(self, names: Collection[str]) -> Iterator[Snapshot]:
        yield gauge(
            "appliance_key_kv_bytes",
            "The KV cache that the key holds or has cached.",
            [
                ({"key": name, "tier": tier}, size_bytes)
                for name in names
                for tier, size_bytes in zip(
                    _TIERS, self._tenant_bytes.get(name, (0, 0)), strict=True
                )
            ],
        )
