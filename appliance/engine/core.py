"""The engine core's loop: schedule, enqueue the forward pass, commit the previous step, sample."""

import time
from collections.abc import Callable
from concurrent.futures import Future

from appliance.engine.kv_cache.manager import KVCacheManager
from appliance.engine.outputs import OutputProcessor
from appliance.engine.scheduler.scheduled_step import ScheduledStep
from appliance.engine.scheduler.scheduler import Scheduler
from appliance.engine.step import Constraint, Runner
from appliance.engine.structured_output.compile_queue import CompileQueue
from appliance.engine.structured_output.masks import MaskBuilder
from appliance.engine.tenants import Tenants
from appliance.wire import Abort, Bundle, Grammar, Pixels, Report, Stats, ToEngine


class EngineCore:
    """Call `step` for as long as it is `busy`, and `receive` between steps."""

    def __init__(
        self,
        runner: Runner,
        *,
        compile_grammar: Callable[[Grammar], Future[Constraint]],
        speculate: bool,
        mask_threads: int = 1,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.runner = self._runner = runner
        self.device = runner.properties
        self._clock = clock
        self._tenants = Tenants()
        self._cache = KVCacheManager(runner, self._tenants)
        if speculate and not runner.capacity.speculates:
            raise ValueError("the runner has no room for drafts")
        self._offload = self._cache.offload
        self._scheduler = Scheduler(
            self._cache, self._tenants, runner, clock, self._commit, speculate=speculate
        )
        grammars = CompileQueue(compile_grammar)
        self._masks = masks = MaskBuilder(runner.capacity.vocab_size, mask_threads)
        self._outputs = OutputProcessor(
            self._scheduler, self._cache, self._tenants, runner.capacity, grammars, masks
        )
        self._in_flight: ScheduledStep | None = None  # sampled, and not yet committed
        self._step_began = 0.0
        self._unreported = False  # a message has come since the last report

    @property
    def busy(self) -> bool:
        """Whether there is work to do, or a report to give."""
        return bool(
            self._outputs.sequences or self._in_flight or self._unreported or self._offload.busy
        )

    @property
    def awaits_compiler(self) -> bool:
        return self._outputs.awaits_compiler

    def receive(self, message: ToEngine) -> None:
        self._unreported = True
        if isinstance(message, Abort):
            self._outputs.abort(message.sequences)
        elif not isinstance(message, Pixels):
            now = self._clock()
            self._tenants.tick(now)
            self._outputs.open(
                message.requests() if isinstance(message, Bundle) else [message], now
            )

    def offload_cache(self) -> None:
        """Starts moving every cached block that no request holds to the host tier."""
        self._cache.offload_all()
        self._offload.send()

    def step(self) -> Report:
        """Runs one step. It blocks only to wait for the device to finish one."""
        scheduler, processor = self._scheduler, self._outputs
        progressed = self._in_flight is not None
        if self._offload.busy and (finished := self._offload.poll()):
            scheduler.resume(finished)
            progressed = True
        processor.take_grammars()

        batch = scheduler.schedule(self._masks.begin_step())
        self._offload.send()  # loads need not wait for this step
        if batch is None:
            self._commit()
            return self._report(progressed)
        if self._in_flight is None:
            self._step_began = self._clock()
        self.runner.forward(batch.step)
        self._commit()
        self.runner.sample(*processor.masks(batch, self.runner.drafts))
        self._in_flight = batch
        scheduler.launched(batch)
        awaited = batch.drafted and scheduler.proposer and not scheduler.proposer.runs_ahead
        if awaited or not self.device.overlaps:
            self._commit()
        return self._report(progressed=True)

    def _commit(self) -> None:
        batch, self._in_flight = self._in_flight, None
        if batch is not None:
            result = self.runner.collect()
            began, self._step_began = self._step_began, self._clock()
            self._tenants.tick(self._step_began)
            self._scheduler.observe(batch, self._step_began - began)
            self._outputs.commit(batch, result)

    def _report(self, progressed: bool) -> Report:
        processor = self._outputs
        if not processor.sequences:
            self._offload.send()  # offload now, so that the next request finds free blocks
        outputs, processor.outputs = processor.outputs, []
        self._unreported = False
        running = self._scheduler.admission.running
        stats = Stats(
            running,
            len(processor.sequences) - running,
            self._scheduler.preemptions,
            processor.drafted_tokens,
            processor.accepted_tokens,
            *self._cache.stats(),
            self._offload.host_tokens,
        )
        # Compilations have a time limit of their own, so waiting for one is no stall.
        progressed = progressed or bool(outputs) or not self.busy or self.awaits_compiler
        return Report(outputs, stats, progressed)
