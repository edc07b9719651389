"""The metrics of HTTP requests, in total and for each tenant.

Prometheus computes an increase from two samples, so it would miss the first burst of a series that
appeared only with that burst. Every series therefore exists from the start, at zero.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import product

from appliance.front.call import HttpCall
from appliance.front.errors import ERROR_CODES, STATUSES
from appliance.front.telemetry.families import Histogram, Snapshot, by_label, counter, histogram

_GAP_BOUNDS = (0.002, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 10)
_WAIT_BOUNDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_TOTAL_BOUNDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 60, 120, 300, 600, 1800)
_TENANT_COUNTERS = {
    "prompt_tokens": "Prompt tokens, counted at a request's first output token.",
    "cached_prompt_tokens": "Prompt tokens that were found in the cache.",
    "completion_tokens": "Generated tokens, counted as they are made.",
    "ignored_fields": "Fields that were dropped from the requests of a lenient key.",
}


class _TenantTotals:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.errors = Counter(dict.fromkeys(ERROR_CODES, 0))
        self.first_token = Histogram(_WAIT_BOUNDS)


class RequestMetrics:
    def __init__(self) -> None:
        self.inter_token = Histogram(_GAP_BOUNDS)
        self._first_token = Histogram(_WAIT_BOUNDS)
        self._queue = Histogram(_WAIT_BOUNDS)
        self._total = Histogram(_TOTAL_BOUNDS)
        self._requests: Counter[tuple[str, int]] = Counter()
        self._errors = Counter(dict.fromkeys(ERROR_CODES, 0))
        self._tenants: defaultdict[str, _TenantTotals] = defaultdict(_TenantTotals)
        self._generating: set[HttpCall] = set()  # a scrape adds their usage so far to the totals

    def add_routes(self, routes: Iterable[str]) -> None:
        self._requests.update(dict.fromkeys(product(routes, STATUSES), 0))

    def count_first_token(self, call: HttpCall, seconds: float, queue_seconds: float) -> None:
        self._first_token.observe(seconds)
        self._tenants[call.tenant.name].first_token.observe(seconds)
        self._queue.observe(queue_seconds)
        self._generating.add(call)

    def count_request(self, route: str, call: HttpCall, seconds: float) -> None:
        """Counts a request that has ended."""
        tenant = self._tenants[call.tenant.name]
        self._requests[route, call.http.status] += 1
        if (code := call.http.error_code) and route != "/health":
            self._errors[code] += 1
            tenant.errors[code] += 1
        tenant.counts["ignored_fields"] += len(set(call.planning.ignored))
        if call in self._generating:
            self._generating.remove(call)
            self._total.observe(seconds)
            _add_usage(tenant.counts, call)

    def collect(self) -> Iterator[Snapshot]:
        requests = dict(self._requests).items()
        yield counter(
            "appliance_requests_total",
            "Requests that have ended.",
            (({"route": route, "status": str(status)}, n) for (route, status), n in requests),
        )
        text = "Requests that failed, also inside a stream."
        yield counter("appliance_errors_total", text, by_label("code", self._errors))
        for name, text, observed in (
            ("time_to_first_token", "The time to a request's first token.", self._first_token),
            ("inter_token", "The time between a sequence's outputs.", self.inter_token),
            ("queue", "A request's wait in the engine's queue.", self._queue),
            ("request", "The whole time of a request that generated.", self._total),
        ):
            yield histogram(f"appliance_{name}_seconds", text, observed)

    def collect_tenants(self, names: Collection[str]) -> Iterator[Snapshot]:
        tenants = {name: self._tenants[name] for name in names}
        counts = {name: tenant.counts.copy() for name, tenant in tenants.items()}
        for call in self._generating:
            if call.tenant.name in counts:
                _add_usage(counts[call.tenant.name], call)
        for kind, text in _TENANT_COUNTERS.items():
            values = [({"key": name}, own[kind]) for name, own in counts.items()]
            yield counter(f"appliance_{kind}_total", text, values)
        errors = {name: dict(tenant.errors) for name, tenant in tenants.items()}
        yield counter(
            "appliance_key_errors_total",
            "The key's requests that failed.",
            (
                ({"key": name, "code": code}, count)
                for name, own in errors.items()
                for code, count in own.items()
            ),
        )
        yield histogram(
            "appliance_key_time_to_first_token_seconds",
            "The time to the first token of the key's requests.",
            [({"key": name}, tenant.first_token) for name, tenant in tenants.items()],
        )


def _add_usage(counts: Counter[str], call: HttpCall) -> None:
    counts["prompt_tokens"] += call.reply.prompt_tokens
    counts["cached_prompt_tokens"] += call.reply.cached_tokens
    counts["completion_tokens"] += call.reply.completion_tokens
