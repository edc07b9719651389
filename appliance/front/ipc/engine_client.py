"""The front's client of the engine: submits requests, and routes each one's outputs to it."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from appliance.config import Config
from appliance.front.backend import PixelSource
from appliance.front.call import HttpCall
from appliance.front.errors import ApiError, engine_error, unavailable
from appliance.front.ipc.generation import EngineGeneration
from appliance.front.ipc.pixel_sender import PixelSender
from appliance.front.telemetry.metrics import Metrics
from appliance.front.tenancy.admission import QueueLimits
from appliance.wire import Abort, Output, Ready, Report, Request, Start, ToEngine, bundle

# Waking a request and writing to its socket costs several times what a token does. So many streams
# are served in rounds: this far apart for each stream, but too often for a reader to notice.
ROUND_SECONDS_A_STREAM = 80e-6
MAX_ROUND_SECONDS = 0.02
MAX_RETRY_SECONDS = 60  # OpenAI's SDK ignores a longer Retry-After


class EngineClient:
    """The `Backend` of the routes. The supervisor attaches and detaches engines."""

    def __init__(self, config: Config, metrics: Metrics) -> None:
        self._limits = config.limits
        self._queue = QueueLimits(config)
        self._metrics = metrics
        self._engine: tuple[Ready, Callable[[ToEngine], None]] | None = None
        self._outage = ("The model is still loading.", "starting")
        self._outage_began = time.monotonic()
        self._load_seconds = 0.0  # how long the last engine took to become ready
        self._next_id = 0
        self._sequences: dict[int, _Sequence] = {}
        self.finished_sequences = 0
        self._pixels = PixelSender(self._send)
        self._unwoken: dict[EngineGeneration, None] = {}  # those with tokens for the next round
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
        generation = EngineGeneration(requests, call, self._limits.request_seconds, self._abort)
        first_id, numbered = self._next_id, []
        for request in requests:
            numbered.append(replace(request, id=self._next_id, share=call.tenant.share))
            for choice in range(request.choices):
                prompt_tokens = 0 if choice else len(request.prompt)
                sequence = _Sequence(generation, self._next_id - first_id, prompt_tokens)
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
        self.route(report.outputs)
        for wanted in report.wanted_pixels:
            self._pixels.answer(wanted)

    def route(self, outputs: list[Output]) -> None:
        """Runs for every token that the server makes. A first or last one never waits."""
        now = time.monotonic()
        sequences, unwoken = self._sequences, self._unwoken
        earlier_tokens_at = []
        for output in outputs:
            sequence = sequences.get(output.sequence)
            if sequence is None:
                continue  # aborted while this was on its way
            generation = sequence.generation
            if output.start is None and output.tokens:
                earlier_tokens_at.append(sequence.last_token_at)
                unwoken[generation] = None
            else:
                if output.start is not None:
                    self._note_start(sequence, output.start, now)
                generation.wake()
            sequence.last_token_at = now
            if output.finish is not None:
                self._forget(output.sequence)
                self.finished_sequences += 1
                generation.wake()
            generation.put(sequence.index, output)
        for moment, count in Counter(earlier_tokens_at).items():  # mostly all at the last report
            self._metrics.inter_token.observe(now - moment, count)
        if unwoken:
            self._plan_round(now)

    def _abort(self, ids: list[int]) -> None:
        for sequence_id in ids:
            self._forget(sequence_id)
        self._send(Abort(ids))

    def _outage_error(self) -> ApiError:
        """Its Retry-After is the time that is left if this load takes as long as the last one."""
        seconds = 1.0
        if self._outage[1] == "restarting":
            remaining = self._outage_began + self._load_seconds - time.monotonic()
            seconds = min(max(seconds, remaining), MAX_RETRY_SECONDS)
        return unavailable(*self._outage, math.ceil(seconds))

    def _plan_round(self, now: float) -> None:
        seconds = min(len(self._unwoken) * ROUND_SECONDS_A_STREAM, MAX_ROUND_SECONDS)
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

    def _note_start(self, sequence: "_Sequence", start: Start, now: float) -> None:
        call = sequence.generation.call
        if (charge := sequence.generation.charge) is not None:
            prompt_tokens = sequence.waiting_tokens  # only a prompt's first choice has any
            charge.add_prompt(prompt_tokens, min(start.cached_tokens, prompt_tokens))
        self._queue.waiting_tokens.release(call.tenant.name, sequence.waiting_tokens)
        sequence.waiting_tokens = 0
        if call.engine.first_token_seconds is None:
            call.engine.first_token_seconds = now - call.http.began
            call.engine.first_token_steps = start.steps
            call.engine.queue_seconds = start.queued_seconds
            self._metrics.count_first_token(
                call.tenant.name, now - call.http.began, start.queued_seconds
            )

    def _forget(self, sequence_id: int) -> None:
        sequence = self._sequences.pop(sequence_id)
        call = sequence.generation.call
        self._queue.sequences.release(call.tenant.name, 1)
        self._queue.waiting_tokens.release(call.tenant.name, sequence.waiting_tokens)
        del sequence.generation.open_ids[sequence.index]
        if not sequence.generation.open_ids:
            self._pixels.remove(sequence_id - sequence.index)

    def _send(self, message: ToEngine) -> None:
        if self._engine is not None:
            self._engine[1](message)


class _Sequence:
    __slots__ = ("generation", "index", "last_token_at", "waiting_tokens")

    def __init__(self, generation: EngineGeneration, index: int, waiting_tokens: int) -> None:
        self.generation = generation
        self.index = index
        self.waiting_tokens = waiting_tokens
        self.last_token_at = 0.0
