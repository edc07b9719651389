"""The five workloads of `appliance bench`, each cut to a size that takes a few seconds."""

import time
from collections.abc import Callable, Iterator
from statistics import median_low
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from appliance.bench.engine_target import EngineTarget
from appliance.bench.limits import Limits
from appliance.bench.roofline import Bottleneck, Roofline, Work
from appliance.bench.workloads import Timing, Workload, cache_history, measure
from appliance.capacity.pools import Capacity

# These are the full sizes. A slow device or a short context halves them.
ONE_STREAM = Workload(new_tokens=128)
BATCH_ON_GPU = Workload(streams=64, new_tokens=128)
BATCH_ON_CPU = Workload(streams=16, new_tokens=64)
PREFILL = Workload(prompt_tokens=4096)
NEXT_TURN = Workload(cached_tokens=4096, prompt_tokens=32)

RUN_SECONDS = 4.0  # the longest that one run is expected to take
WORKLOAD_SECONDS = 9.0  # a workload is repeated only within this time
MAX_RUNS = 5
# No field of a workload is halved below these.
_LEAST = Workload(streams=2, cached_tokens=64, prompt_tokens=4, new_tokens=8)

Name = Literal["one_stream", "batch", "prefill", "next_turn", "host_return"]


class BenchResult(Struct, frozen=True, tag="measured", tag_field="status"):
    """The median run of a workload, beside the best that the measured limits allow."""

    name: Name
    workload: Workload
    runs: int
    unit: Literal["tokens/s", "ms"]  # "ms" is the time to the first token
    measured: float
    limit: float
    share_of_limit: float
    limited_by: Bottleneck


class Skipped(Struct, frozen=True, tag="skipped", tag_field="status"):
    name: Name
    reason: str


class Suite:
    def __init__(
        self, target: EngineTarget, capacity: Capacity, roofline: Roofline, limits: Limits
    ) -> None:
        self._target, self._capacity = target, capacity
        self._roofline, self._limits = roofline, limits
        self._slowness = 1.0  # how many times longer work takes than its limit

    def run(self, batch: Workload) -> Iterator[BenchResult | Skipped]:
        self._calibrate()
        # These two go first, so that no other workload's blocks compete for the host tier.
        yield from self._turns()
        yield self._decode("one_stream", self._fit(ONE_STREAM, "prompt_tokens", "new_tokens"))
        yield self._batch(batch)
        timing, runs = self._repeat(self._fit(PREFILL, "prompt_tokens"), _first_token_seconds)
        yield self._rate("prefill", timing, runs, self._roofline.prefill(timing.workload))

    def _calibrate(self) -> None:
        """Warms the engine up, and learns how far from its limits it runs."""
        for probe in (Workload(prompt_tokens=1, new_tokens=4), Workload(prompt_tokens=64)):
            probe = self._fit(probe, "prompt_tokens", seconds=RUN_SECONDS / 4)
            seconds = min(
                probe.new_tokens / measure(self._target, probe, seed).output_rate
                for seed in ("cold", "warm")
            )
            self._slowness = max(self._slowness, seconds / self._least_seconds(probe))

    def _turns(self) -> Iterator[BenchResult | Skipped]:
        target, turn = self._target, self._fit(NEXT_TURN, "cached_tokens", "prompt_tokens")
        if _length(turn) > self._capacity.max_context:
            reason = "model.max_context is too short for a conversation"
            yield from (Skipped("next_turn", reason), Skipped("host_return", reason))
            return
        cache_history(target, turn)
        yield self._latency("next_turn", *self._repeat(turn, _first_token_seconds))
        if not self._capacity.host_pages:
            yield Skipped("host_return", "there is no host tier")
            return
        hits_before = target.stats.host.hit_tokens_total
        timing, runs = self._repeat(turn, _first_token_seconds, prepare=target.offload_cache)
        hits = (target.stats.host.hit_tokens_total - hits_before) / runs
        if hits < turn.cached_tokens / 2:
            yield Skipped("host_return", "cache.host_mib is too small to keep the conversation")
        else:
            yield self._latency("host_return", timing, runs, self._roofline.cache_bytes(int(hits)))

    def _batch(self, batch: Workload) -> BenchResult | Skipped:
        capacity = self._capacity
        batch = self._fit(batch, "prompt_tokens", "new_tokens", "streams")
        streams = min(batch.streams, capacity.running_sequences(_length(batch)))
        if streams < 2:
            return Skipped("batch", "engine.max_running or the cache allows only one sequence")
        return self._decode("batch", replace(batch, streams=streams))

    def _decode(self, name: Name, workload: Workload) -> BenchResult:
        timing, runs = self._repeat(workload, lambda timing: timing.decode_rate)
        return self._rate(name, timing, runs, self._roofline.decode_step(workload))

    def _fit(self, workload: Workload, *fields: str, seconds: float = 0) -> Workload:
        """Halves those fields, in that order, until the workload fits the time and context."""
        for field in fields:
            while getattr(workload, field) > getattr(_LEAST, field) and (
                _length(workload) > self._capacity.max_context
                or self._slowness * self._least_seconds(workload) > (seconds or RUN_SECONDS)
            ):
                workload = replace(workload, **{field: getattr(workload, field) // 2})
        return workload

    def _least_seconds(self, workload: Workload) -> float:
        """Returns the least time for a whole run, if its history has yet to be computed too."""
        prompt_tokens = workload.cached_tokens + workload.prompt_tokens
        prefill = self._roofline.step(workload.streams, 0, prompt_tokens)
        step_seconds = self._roofline.decode_step(workload).least_seconds(self._limits)
        return prefill.least_seconds(self._limits) + (workload.new_tokens - 1) * step_seconds

    def _repeat(
        self,
        workload: Workload,
        figure: Callable[[Timing], float],
        prepare: Callable[[], None] = lambda: None,
    ) -> tuple[Timing, int]:
        """Returns the run with the median figure, and the number of runs."""
        timings: list[Timing] = []
        began = time.perf_counter()
        while len(timings) < MAX_RUNS:
            prepare()
            timings.append(measure(self._target, workload, (began, len(timings))))
            if (time.perf_counter() - began) * (1 + 1 / len(timings)) > WORKLOAD_SECONDS:
                break
        by_figure = {figure(timing): timing for timing in timings}
        return by_figure[median_low(by_figure)], len(timings)

    def _rate(self, name: Name, timing: Timing, runs: int, work: Work) -> BenchResult:
        workload, seconds = timing.workload, work.least_seconds(self._limits)
        if name == "prefill":
            rate, limit = timing.prefill_rate, workload.prompt_tokens / seconds
        else:
            rate, limit = timing.decode_rate, workload.streams / seconds
        resource = work.busiest_resource(self._limits)
        return BenchResult(name, workload, runs, "tokens/s", rate, limit, rate / limit, resource)

    def _latency(self, name: Name, timing: Timing, runs: int, loaded_bytes: int = 0) -> BenchResult:
        """The limit is for the whole history, so a miss in the cache shows as a low share."""
        work = replace(self._roofline.prefill(timing.workload), loaded_bytes=loaded_bytes)
        taken, least = 1000 * timing.first_token_seconds, 1000 * work.least_seconds(self._limits)
        resource = work.busiest_resource(self._limits)
        return BenchResult(name, timing.workload, runs, "ms", taken, least, least / taken, resource)


def _first_token_seconds(timing: Timing) -> float:
    return timing.first_token_seconds


def _length(workload: Workload) -> int:
    return workload.cached_tokens + workload.prompt_tokens + workload.new_tokens
