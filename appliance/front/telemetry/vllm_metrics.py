"""vLLM's metrics, with its names, labels, buckets and meanings, for the tools that read those.

What vLLM calls a request is a sequence here: each choice of each prompt counts as one.
"""

from collections import Counter
from collections.abc import Iterator
from math import inf

from appliance.front.telemetry.engine_metrics import EngineMetrics
from appliance.front.telemetry.families import Histogram, Snapshot, counter, gauge, histogram
from appliance.spec.kv_cache import BLOCK_TOKENS
from appliance.wire import Admitted

_PHASE = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960)
_PHASE_BOUNDS = (*_PHASE, 1920, 7680)
_LONG_WAITS = (0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_FIRST_BOUNDS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, *_LONG_WAITS, 160, 640)
_GAP_BOUNDS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, *_LONG_WAITS)
_STEP_BOUNDS = (1, *(2**power for power in range(3, 15)))
# A scrape shows these only up to the length of the context, once that is known.
_TOKEN_BOUNDS = tuple(digit * 10**power for power in range(7) for digit in (1, 2, 5))
_HISTOGRAMS = {
    "time_to_first_token_seconds": ((*_FIRST_BOUNDS, 2560), "From arrival to the first token."),
    "inter_token_latency_seconds": (_GAP_BOUNDS, "The time between a sequence's outputs."),
    "request_time_per_output_token_seconds": (_GAP_BOUNDS, "A sequence's mean time for a token."),
    "e2e_request_latency_seconds": (_PHASE_BOUNDS, "From arrival to the last token."),
    "request_queue_time_seconds": (_PHASE_BOUNDS, "The wait for the first admission."),
    "request_prefill_time_seconds": (_PHASE_BOUNDS, "From admission to the first token."),
    "request_decode_time_seconds": (_PHASE_BOUNDS, "From the first token to the last."),
    "request_inference_time_seconds": (_PHASE_BOUNDS, "From admission to the last token."),
    "request_prompt_tokens": (_TOKEN_BOUNDS, "The length of a sequence's prompt."),
    "request_generation_tokens": (_TOKEN_BOUNDS, "The length of a sequence's output."),
    "request_max_num_generation_tokens": (_TOKEN_BOUNDS, "The longest output of a prompt."),
    "request_params_max_tokens": (_TOKEN_BOUNDS, "A sequence's limit on its output."),
    "request_params_n": ((1, 2, 5, 10, 20), "The number of choices of a prompt."),
    "iteration_tokens_total": (_STEP_BOUNDS, "The tokens in a step."),
}
_COUNTERS = {
    "prompt_tokens": "Prompt tokens, cached or not, counted at a sequence's first token.",
    "generation_tokens": "Generated tokens, counted as they are made.",
    "prefix_cache_queries": "Prompt tokens that were looked up in the device's cache.",
    "prefix_cache_hits": "Prompt tokens that were found in the device's cache.",
    "external_prefix_cache_queries": "Prompt tokens that were then looked up in the host tier.",
    "external_prefix_cache_hits": "Prompt tokens that were found in the host tier.",
}
# Each of these counters is a field of `Stats`.
_ENGINE_COUNTERS = {
    "num_preemptions": "preemptions_total",
    "spec_decode_num_drafts": "drafts_total",
    "spec_decode_num_draft_tokens": "drafted_tokens_total",
    "spec_decode_num_accepted_tokens": "accepted_tokens_total",
}
# vLLM has renamed these, but llm-d's autoscaler and production-stack's router read the old names.
_OLD_NAMES = {
    "inter_token_latency_seconds": "time_per_output_token_seconds",
    "kv_cache_usage_perc": "gpu_cache_usage_perc",
    "prefix_cache_queries": "gpu_prefix_cache_queries",
    "prefix_cache_hits": "gpu_prefix_cache_hits",
}


class VllmMetrics:
    def __init__(self, model_name: str, engine: EngineMetrics) -> None:
        self.histograms = {name: Histogram(bounds) for name, (bounds, _) in _HISTOGRAMS.items()}
        self.counts = dict.fromkeys(_COUNTERS, 0)
        self.finished = Counter(stop=0, length=0, abort=0, error=0)
        self._labels = {"engine": "0", "model_name": model_name}
        self._engine = engine

    def count_lookup(self, admitted: Admitted) -> None:
        device_tokens = admitted.cached_tokens - admitted.host_tokens
        self.counts["prefix_cache_queries"] += admitted.prompt_tokens
        self.counts["prefix_cache_hits"] += device_tokens
        self.counts["external_prefix_cache_queries"] += admitted.prompt_tokens - device_tokens
        self.counts["external_prefix_cache_hits"] += admitted.host_tokens

    def collect(self) -> Iterator[Snapshot]:
        labels, stats, ready = self._labels, self._engine.stats, self._engine.ready
        for name, text, value in (
            ("num_requests_running", "Sequences in the batch.", stats.running),
            ("num_requests_waiting", "Sequences in the queue.", stats.waiting),
            ("kv_cache_usage_perc", "The cache in use, from 0 to 1.", stats.device.usage_ratio),
        ):
            yield from (gauge(each, text, [(labels, value)]) for each in _names(name))
        for name, text in _COUNTERS.items():
            for each in _names(name):
                yield counter(f"{each}_total", text, [(labels, self.counts[name])])
        for name, field in _ENGINE_COUNTERS.items():
            values = [(labels, self._engine.total(field))]
            yield counter(f"vllm:{name}_total", f"The same as appliance_{field}.", values)
        values = [({**labels, "finished_reason": why}, n) for why, n in self.finished.items()]
        yield counter("vllm:request_success_total", "Sequences that have ended.", values)
        for name, (bounds, text) in _HISTOGRAMS.items():
            highest = ready.max_context if ready and bounds is _TOKEN_BOUNDS else inf
            for each in _names(name):
                yield histogram(each, text, [(labels, self.histograms[name])], highest)
        if ready is not None:
            cache = {
                "block_size": str(BLOCK_TOKENS),
                "num_gpu_blocks": str(ready.device_tokens // BLOCK_TOKENS),
                "num_cpu_blocks": str(ready.host_tokens // BLOCK_TOKENS),
                "enable_prefix_caching": "True",
            }
            yield gauge("vllm:cache_config_info", "The size of the cache.", [(labels | cache, 1)])


def _names(name: str) -> list[str]:
    return [f"vllm:{each}" for each in (name, _OLD_NAMES.get(name)) if each]
