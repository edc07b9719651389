"""The engine core's loop: schedule, enqueue the forward pass, commit the previous step, sample.

To commit a step is to wait for its tokens and add them to their sequences. Until then the step is
in flight. On a GPU the next step is scheduled and enqueued while one is in flight, as in vLLM's
asynchronous scheduling. On a CPU every step is committed at once.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future

from appliance.engine.drafting.draft_model import DraftModelProposer
from appliance.engine.drafting.ngram import NgramProposer
from appliance.engine.drafting.proposer import Proposer
from appliance.engine.kv_cache.manager import KVCacheManager
from appliance.engine.outputs import OutputProcessor
from appliance.engine.prefill_budget import PrefillBudget
from appliance.engine.reports import Reporter
from appliance.engine.requests import OpenRequests
from appliance.engine.scheduled_step import ScheduledStep
from appliance.engine.scheduler.scheduler import Scheduler
from appliance.engine.step import Constraint, Runner
from appliance.engine.step_masks import StepMasks
from appliance.engine.structured_output.compile_queue import CompileQueue
from appliance.engine.structured_output.masks import MaskBuilder
from appliance.engine.tenants import Tenants
from appliance.wire import Abort, Bundle, Grammar, Pixels, Report, ToEngine


class EngineCore:
    """Call `step` for as long as the engine is `busy`, and `receive` between steps."""

    def __init__(
        self,
        runner: Runner,
        *,
        compile_grammar: Callable[[Grammar], Future[Constraint]],
        speculate: bool,
        mask_threads: int = 1,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.runner = runner
        self.device = runner.properties
        self._clock = clock
        self._tenants = tenants = Tenants()
        self._cache = cache = KVCacheManager(runner, tenants)
        self._offload = cache.offload
        capacity, budget = runner.capacity, PrefillBudget(self.device.prefill_costs)
        proposer = _proposer_for(runner, cache, budget) if speculate else None
        self._scheduler = Scheduler(cache, tenants, capacity, budget, proposer, clock)
        self._mask_builder = masks = MaskBuilder(capacity.vocab_size, mask_threads)
        self._requests = OpenRequests(
            self._scheduler, cache, tenants, capacity, CompileQueue(compile_grammar), masks
        )
        self._masks = StepMasks(masks, runner, self._scheduler.admission, self._requests)
        self._outputs = OutputProcessor(self._requests, cache, masks)
        self._reporter = Reporter(self._requests, self._scheduler, cache, proposer)
        self._in_flight: ScheduledStep | None = None
        self._step_began = 0.0
        self._unreported = False  # A message has arrived since the last report.

    @property
    def busy(self) -> bool:
        """Says whether the engine has work to do, or a report to give."""
        return bool(
            self._requests.sequences or self._in_flight or self._unreported or self._offload.busy
        )

    @property
    def is_computing(self) -> bool:
        """Says whether a step is in flight."""
        return self._in_flight is not None

    @property
    def awaits_compiler(self) -> bool:
        return self._requests.awaits_compiler

    @property
    def awaits_pixels(self) -> bool:
        """Says whether the engine is waiting for pixels that it has asked the front for."""
        encoder = self._scheduler.encoder
        return encoder is not None and encoder.pixels.is_waiting

    def receive(self, message: ToEngine) -> None:
        self._unreported = True
        if isinstance(message, Abort):
            self._requests.abort(message.sequences)
        elif isinstance(message, Pixels):
            self._requests.receive_pixels(message)
        else:
            self._tenants.tick(self._clock())
            requests = message.requests() if isinstance(message, Bundle) else [message]
            self._requests.open(requests, self._outputs.committed_steps)

    def offload_cache(self) -> None:
        """Starts to move every cached block that no request holds to the host tier."""
        self._offload.store_all()
        self._offload.send()

    def step(self) -> Report:
        """Runs one step. It blocks only to wait for the device, or for the step's masks."""
        scheduler = self._scheduler
        progressed = self._in_flight is not None
        if self._offload.busy and self._offload.poll():
            scheduler.running.finish_loads()
            progressed = True
        self._requests.take_compiled_grammars()
        paused = self._mask_builder.begin_step()
        if not scheduler.admit(may_preempt=self._in_flight is None):
            self._commit()
            scheduler.admit(may_preempt=True)

        batch = scheduler.schedule(paused, self._in_flight)
        self._offload.send()  # Loads from the host tier need not wait for this step.
        if batch is None:
            self._commit()
            return self._report(progressed)
        if self._in_flight is None:
            self._step_began = self._clock()
        # Masks are made during the forward pass. Where that blocks, they have to begin before it.
        masks_first = not (self.device.overlaps or (batch.drafted and self.runner.draft_model))
        if masks_first:
            self._masks.start(batch)
        self.runner.forward(batch.step)
        self._commit()
        if not masks_first:
            self._masks.start(batch)
        self.runner.sample(*self._masks.finish(batch))
        self._in_flight = batch
        if not self.device.overlaps or batch.blocks_next_step:
            self._commit()
        return self._report(progressed=True)

    def _commit(self) -> None:
        batch, self._in_flight = self._in_flight, None
        if batch is not None:
            result = self.runner.collect()
            began, self._step_began = self._step_began, self._clock()
            self._tenants.tick(self._step_began)
            self._outputs.commit(batch, result, self._step_began)
            self._scheduler.end_step(batch, self._step_began - began)
            self._reporter.note_step(batch, self._step_began - began)

    def _report(self, progressed: bool) -> Report:
        if not self._requests.sequences:
            self._offload.send()  # Offload now, so that the next request finds free blocks.
        self._unreported = False
        is_idle = not self.busy
        progressed = progressed or is_idle or bool(self._requests.outputs)
        # Compiling and decoding an image have time limits of their own, so neither is a stall.
        progressed = progressed or self.awaits_compiler or self.awaits_pixels
        return self._reporter.report(self._tenants.now, progressed=progressed, is_idle=is_idle)


def _proposer_for(runner: Runner, cache: KVCacheManager, budget: PrefillBudget) -> Proposer:
    if not runner.capacity.speculates:
        raise ValueError("the runner has no room for drafts")
    if runner.draft_model:
        return DraftModelProposer(runner.draft_model, runner.capacity, cache, budget)
    return NgramProposer(runner.capacity, cache)
