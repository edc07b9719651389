"""Submits requests to the engine, and routes the engine's outputs back to them."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from appliance.config import Config
from appliance.front.backend import PixelSource
from appliance.front.call import HttpCall
from appliance.front.errors import STARTING, ApiError, engine_error, unavailable
from appliance.front.ipc.generation import EngineGeneration
from appliance.front.ipc.pixel_sender import PixelSender
from appliance.front.telemetry.metrics import Metrics
from appliance.front.telemetry.timeline import SequenceProgress, Timeline
from appliance.front.tenancy.admission import QueueLimits
from appliance.wire import Abort, Output, Ready, Report, Request, Start, ToEngine, bundle

# Waking a request and writing to its socket costs several times as much as a token does. Streams
# are therefore woken in rounds, which are further apart the more streams there are.
ROUND_SECONDS_PER_STREAM = 80e-6
MAX_ROUND_SECONDS = 0.02


@dataclass(slots=True)
class _OpenSequence:
    generation: EngineGeneration
    index: int  # among the sequences of its generation
    progress: SequenceProgress
    waiting_tokens: int  # a prompt counts for its first choice, until its first token


class EngineClient:
    """Implements the routes' `Backend`. The supervisor attaches and detaches engines."""

    def __init__(self, config: Config, metrics: Metrics) -> None:
        self._limits = config.limits
        self._queue = QueueLimits(config, self._retry_seconds)
        self._metrics = metrics
        self._engine: tuple[Ready, Callable[[ToEngine], None]] | None = None
        self._outage = STARTING
        self._outage_began = time.monotonic()
        self._load_seconds = 0.0  # how long the last engine took to become ready
        self._next_id = 0
        self._sequences: dict[int, _OpenSequence] = {}
        self._unstarted: dict[Timeline, None] = {}  # requests with no token yet, oldest first
        self.finished_sequences = 0
        self._pixels = PixelSender(self._send)
        self._unwoken: dict[EngineGeneration, None] = {}  # these have tokens for the next round
        self._round_began = 0.0
        self._next_round: asyncio.TimerHandle | None = None

    def ready(self) -> Ready:
        if self._engine is None:
            raise self._outage_error()
        return self._engine[0]

    def check_room(self, call: HttpCall) -> None:
        self._queue.check_room(call.tenant, call.http.body_bytes)

    def submit(
        self, requests: Sequence[Request], call: HttpCall, pixels: PixelSource | None = None
    ) -> EngineGeneration:
        self.ready()
        self._queue.admit(requests, call.tenant, call.http.body_bytes)
        timeline = Timeline(requests, call, self._metrics, time.monotonic())
        self._unstarted[timeline] = None
        seconds = self._limits.request_seconds
        generation = EngineGeneration(requests, call, timeline, seconds, self._abort)
        first_id, numbered = self._next_id, []
        for request, choices in zip(requests, timeline.prompts, strict=True):
            numbered.append(replace(request, id=self._next_id, share=call.tenant.share))
            for choice, progress in enumerate(choices):
                waiting_tokens = 0 if choice else len(request.prompt)
                sequence = _OpenSequence(
                    generation, self._next_id - first_id, progress, waiting_tokens
                )
                self._sequences[self._next_id] = sequence
                generation.open_ids[sequence.index] = self._next_id
                self._next_id += 1
        if pixels is not None:
            self._pixels.add(first_id, generation, pixels)
        try:
            self._send(bundle(numbered))
        except BaseException:
            generation.close()
            raise
        return generation

    def attach(self, ready: Ready, send: Callable[[ToEngine], None]) -> None:
        self._engine = (ready, send)
        self._load_seconds = time.monotonic() - self._outage_began

    def detach(self, message: str, code: str) -> None:
        """Fails every open request with a 503, and refuses new ones with the same error."""
        if self._engine is not None:
            self._outage_began = time.monotonic()
        self._engine = None
        self._outage = (message, code)
        for generation in {sequence.generation for sequence in self._sequences.values()}:
            generation.fail(self._outage_error())

    def lose_engine(self, first_unread_id: int) -> None:
        """Fails every open request, because the engine has died or hung. None is replayed.

        Any request that the engine had read may be what ended it, and would then end the next
        engine or another replica too. Its error therefore tells clients not to send it again.
        """
        read = {
            sequence.generation
            for sequence_id, sequence in self._sequences.items()
            if sequence_id - sequence.index < first_unread_id
        }
        for generation in read:
            generation.fail(
                engine_error("The engine failed while it had this request, and is being restarted.")
            )
        self.detach("The engine failed and is being restarted.", "restarting")

    def receive(self, report: Report) -> None:
        self._metrics.engine.update(report)
        step_tokens = self._metrics.vllm.histograms["iteration_tokens_total"]
        for step in report.steps:
            step_tokens.observe(step.prefill_tokens + step.decode_tokens)
        for admitted in report.admitted:
            self._metrics.vllm.count_lookup(admitted)
            if sequence := self._sequences.get(admitted.sequence):
                sequence.generation.timeline.note_admission(admitted)
        for sequence_id in report.preempted:
            if sequence := self._sequences.get(sequence_id):
                sequence.generation.timeline.note_preemption()
        self.route(report.outputs)
        for wanted in report.wanted_pixels:
            self._pixels.answer(wanted)

    def route(self, outputs: list[Output]) -> None:
        """Passes each output to its request. A first or last token never waits for a round."""
        now = time.monotonic()
        sequences, unwoken = self._sequences, self._unwoken
        gaps, new_tokens = [], 0
        for output in outputs:
            sequence = sequences.get(output.sequence)
            if sequence is None:
                continue  # it was aborted while this output was on its way
            generation, progress = sequence.generation, sequence.progress
            tokens = len(output.tokens)
            if output.start is None and tokens:
                gaps.append(gap := now - progress.last_token_at)
                if gap > progress.longest_gap_seconds:
                    progress.longest_gap_seconds = gap
                unwoken[generation] = None
            else:
                if output.start is not None:
                    self._note_start(sequence, output.start, now)
                generation.wake()
            progress.last_token_at = now
            progress.output_tokens += tokens
            new_tokens += tokens
            if finish := output.finish:
                self._forget(output.sequence, "error" if finish == "rejected" else finish, now)
                self.finished_sequences += 1
                generation.wake()
            generation.put(sequence.index, output)
        vllm = self._metrics.vllm
        vllm.counts["generation_tokens"] += new_tokens
        for gap, count in Counter(gaps).items():  # most sequences have the same gap
            self._metrics.requests.inter_token.observe(gap, count)
            vllm.histograms["inter_token_latency_seconds"].observe(gap, count)
        if unwoken:
            self._plan_round(now)

    def _abort(self, ids: list[int], reason: str) -> None:
        now = time.monotonic()
        for sequence_id in ids:
            self._forget(sequence_id, reason, now)
        self._send(Abort(ids))

    def _retry_seconds(self) -> float:
        """Returns half the time that the oldest request has waited for its first token.

        The queue is about that wait long. After half of it there is room, and work is still queued.
        """
        oldest = next(iter(self._unstarted), None)
        return (time.monotonic() - oldest.submitted_at) / 2 if oldest else 0

    def _outage_error(self) -> ApiError:
        """Returns the 503. Its Retry-After expects this load to take as long as the last one."""
        if self._outage[1] != "restarting":
            return unavailable(*self._outage)
        elapsed_seconds = time.monotonic() - self._outage_began
        return unavailable(*self._outage, self._load_seconds - elapsed_seconds)

    def _plan_round(self, now: float) -> None:
        seconds = min(len(self._unwoken) * ROUND_SECONDS_PER_STREAM, MAX_ROUND_SECONDS)
        if now >= self._round_began + seconds:
            self._run_round()
        elif self._next_round is None:
            remaining = self._round_began + seconds - now
            self._next_round = asyncio.get_running_loop().call_later(remaining, self._run_round)

    def _run_round(self) -> None:
        if self._next_round is not None:
            self._next_round.cancel()
        self._next_round, self._round_began = None, time.monotonic()
        for generation in self._unwoken:
            generation.wake()
        self._unwoken.clear()

    def _note_start(self, sequence: _OpenSequence, start: Start, now: float) -> None:
        generation, prompt_tokens = sequence.generation, sequence.waiting_tokens
        if generation.charge is not None:
            generation.charge.add_prompt(prompt_tokens, min(start.cached_tokens, prompt_tokens))
        self._queue.waiting_tokens.release(generation.call.tenant.name, prompt_tokens)
        sequence.waiting_tokens = 0
        self._unstarted.pop(generation.timeline, None)
        generation.timeline.note_first_token(sequence.progress, start, now)

    def _forget(self, sequence_id: int, reason: str, now: float) -> None:
        sequence = self._sequences.pop(sequence_id)
        generation = sequence.generation
        self._queue.sequences.release(generation.call.tenant.name, 1)
        self._queue.waiting_tokens.release(generation.call.tenant.name, sequence.waiting_tokens)
        generation.timeline.note_sequence_end(sequence.progress, reason)
        del generation.open_ids[sequence.index]
        if not generation.open_ids:
            self._pixels.remove(sequence_id - sequence.index)
            self._unstarted.pop(generation.timeline, None)
            generation.timeline.note_end(now)

    def _send(self, message: ToEngine) -> None:
        if self._engine is not None:
            self._engine[1](message)
