"""Follows one request through the engine, and records what its log line and the metrics need."""

from collections.abc import Sequence
from dataclasses import dataclass

from appliance.front.call import HttpCall
from appliance.front.telemetry.metrics import Metrics
from appliance.wire import Admitted, Request, Start


@dataclass(slots=True, eq=False)
class SequenceProgress:
    """The engine client updates the output's count and times for every token."""

    prompt_tokens: int
    max_tokens: int
    output_tokens: int = 0
    last_token_at: float = 0
    longest_gap_seconds: float = 0
    first_token_at: float = 0
    queue_seconds: float = 0
    prefill_seconds: float = 0
    is_complete: bool = False  # it has reached a stop or its length


class Timeline:
    """Records a request's times in `call.engine`. Every `now` is a monotonic time."""

    def __init__(
        self, requests: Sequence[Request], call: HttpCall, metrics: Metrics, now: float
    ) -> None:
        self.prompts = [
            [SequenceProgress(len(r.prompt), r.max_tokens) for _ in range(r.choices)]
            for r in requests
        ]
        self.submitted_at = now
        self._call = call
        self._metrics = metrics
        self._totals_before = self._step_totals()
        call.engine.prepare_seconds = now - call.http.began
        call.engine.sequences_ahead = metrics.engine.stats.waiting

    def note_admission(self, admitted: Admitted) -> None:
        record = self._call.engine
        if record.queue_seconds is None:
            record.queue_seconds = admitted.queued_seconds
        record.host_tokens += admitted.host_tokens

    def note_preemption(self) -> None:
        self._call.engine.preemptions += 1

    def note_first_token(self, sequence: SequenceProgress, start: Start, now: float) -> None:
        sequence.first_token_at = now
        sequence.queue_seconds = start.queued_seconds
        sequence.prefill_seconds = start.prefill_seconds
        record, seconds = self._call.engine, now - self._call.http.began
        self._metrics.vllm.counts["prompt_tokens"] += sequence.prompt_tokens
        self._metrics.vllm.histograms["time_to_first_token_seconds"].observe(seconds)
        if record.first_token_seconds is None:
            record.first_token_seconds, record.first_token_steps = seconds, start.steps
            record.queue_seconds = start.queued_seconds
            record.prefill_seconds = start.prefill_seconds
            engine_seconds = start.queued_seconds + start.prefill_seconds
            record.transit_seconds = max(now - self.submitted_at - engine_seconds, 0)
            record.host_wait_seconds = start.load_seconds
            self._metrics.requests.count_first_token(self._call, seconds, start.queued_seconds)

    def note_sequence_end(self, sequence: SequenceProgress, reason: str) -> None:
        """As in vLLM, a sequence that is aborted or fails is left out of the histograms."""
        vllm = self._metrics.vllm
        vllm.finished[reason] += 1
        sequence.is_complete = reason in ("stop", "length")
        if sequence.is_complete:
            decode_seconds = sequence.last_token_at - sequence.first_token_at
            gaps = max(sequence.output_tokens - 1, 1)
            for name, value in (
                ("e2e_request_latency_seconds", sequence.last_token_at - self._call.http.began),
                ("request_queue_time_seconds", sequence.queue_seconds),
                ("request_prefill_time_seconds", sequence.prefill_seconds),
                ("request_decode_time_seconds", decode_seconds),
                ("request_inference_time_seconds", sequence.prefill_seconds + decode_seconds),
                ("request_time_per_output_token_seconds", decode_seconds / gaps),
                ("request_prompt_tokens", sequence.prompt_tokens),
                ("request_generation_tokens", sequence.output_tokens),
                ("request_params_max_tokens", sequence.max_tokens),
            ):
                vllm.histograms[name].observe(value)

    def note_end(self, now: float) -> None:
        """Records the totals once the last sequence has ended."""
        record, histograms = self._call.engine, self._metrics.vllm.histograms
        for choices in self.prompts:
            if all(choice.is_complete for choice in choices):
                longest = max(choice.output_tokens for choice in choices)
                histograms["request_max_num_generation_tokens"].observe(longest)
                histograms["request_params_n"].observe(len(choices))
        engine_seconds = now - self.submitted_at
        if record.first_token_seconds is not None:
            record.decode_seconds = now - self._call.http.began - record.first_token_seconds
            gaps = (choice.longest_gap_seconds for choices in self.prompts for choice in choices)
            record.longest_gap_seconds = max(gaps)
        elif record.queue_seconds is not None:  # it ended during its prefill
            record.prefill_seconds = max(engine_seconds - record.queue_seconds, 0)
        else:
            record.queue_seconds = engine_seconds
        steps, sequences, prefill_tokens = (
            after - before
            for before, after in zip(self._totals_before, self._step_totals(), strict=True)
        )
        if steps:
            record.steps, record.batch_prefill_tokens = steps, prefill_tokens
            record.batch_sequences = round(sequences / steps, 1)

    def _step_totals(self) -> tuple[int, int, int]:
        engine = self._metrics.engine
        return engine.steps, int(engine.step_sequences.sum), engine.step_tokens["prefill"]
