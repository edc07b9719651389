"""Runs a step's masks on other threads, and stops waiting for any that passes its budget."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from queue import Empty, SimpleQueue

from appliance.engine.step import ConstraintError, Mask
from appliance.engine.structured_output import budgets
from appliance.engine.structured_output.budgets import RequestGrammar
from appliance.engine.structured_output.threads import LargeStackPool, ThreadMeter

WAKE_SECONDS = 0.0003  # Masks that take less than this are done before another thread could wake.
POLL_SECONDS = 0.02  # how often the running masks' time is compared with their budgets
_MAX_THREADS = 1024  # Only overruns keep more than the configured number of threads busy.

# A job has no outcome if its tenant had no time left in this step.
Outcome = list[Mask | None] | ConstraintError | None


@dataclass(slots=True, eq=False)
class MaskJob:
    grammar: RequestGrammar
    work: Callable[[], list[Mask | None]]
    outcome: Outcome = None
    seconds: float = 0  # the processor time that has been charged for it
    meter: ThreadMeter | None = None  # set when it begins

    def charge(self) -> None:
        """Takes the time that it has used since the last call from its budgets."""
        assert self.meter is not None
        before, self.seconds = self.seconds, self.meter.seconds
        self.grammar.spend(self.seconds - before)
        if self.seconds > budgets.MASK_SECONDS:
            self.grammar.failure = self.grammar.failure or budgets.TOO_SLOW


class _Round:
    """The jobs of one step."""

    def __init__(self, jobs: list[MaskJob]) -> None:
        self.jobs = jobs
        self.waiting = deque(jobs)
        self.running: set[MaskJob] = set()
        self.ended: SimpleQueue[BaseException | None] = SimpleQueue()


class MaskThreads:
    """llguidance releases the GIL while it makes a mask, but nothing can interrupt it.

    Budgets count processor time, so that a busy machine fails no request.
    """

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._pool = LargeStackPool(_MAX_THREADS, "masks")
        self._lock = threading.Lock()  # It guards the rounds and the budgets.
        self._round = _Round([])
        self._last_seconds = 0.0

    def start(self, jobs: list[MaskJob]) -> None:
        """Begins the jobs in their order. Call `wait` before anything that they read changes."""
        self._round = _Round(jobs)
        for _ in range(min(self._threads, len(jobs), 1 + int(self._last_seconds / WAKE_SECONDS))):
            self._pool.submit(self._work, self._round)

    def wait(self) -> None:
        """Returns once every job has its outcome, or has been skipped."""
        current = self._round
        while current.jobs:
            try:
                if error := current.ended.get(timeout=POLL_SECONDS):
                    raise error
                break
            except Empty:
                for _ in range(self._abandon_overruns(current)):
                    self._pool.submit(self._work, current)
        self._last_seconds = sum(job.seconds for job in current.jobs)
        self._round = _Round([])

    def _work(self, current: _Round) -> None:
        while job := self._take(current):
            outcome: Outcome
            try:
                outcome = job.work()
            except ConstraintError as error:
                outcome = error
            except BaseException as error:
                current.ended.put(error)
                return
            with self._lock:
                if job not in current.running:
                    _end_overrun(job.grammar)
                    return  # Another thread has taken this one's place.
                job.charge()
                job.outcome = outcome
                current.running.remove(job)

    def _take(self, current: _Round) -> MaskJob | None:
        """Begins the next job that has budget left. After the last, wakes the engine's thread."""
        with self._lock:
            while current.waiting:
                job = current.waiting.popleft()
                try:
                    job.grammar.check()
                except ConstraintError as error:
                    job.outcome = error
                    continue
                if job.grammar.tenant_budget.seconds > 0:
                    job.meter = ThreadMeter()
                    current.running.add(job)
                    return job
            if not current.running:
                current.ended.put(None)
        return None

    def _abandon_overruns(self, current: _Round) -> int:
        """Fails the running jobs that have no budget left, and returns their number."""
        with self._lock:
            running = list(current.running)
            for job in running:
                job.charge()
            for job in running:
                grammar = job.grammar
                try:
                    grammar.check()
                except ConstraintError as error:
                    job.outcome = error
                    current.running.remove(job)
                    grammar.overrunning_masks += 1
                    grammar.tenant_budget.overruns.add(grammar)
            return len(running) - len(current.running)


def _end_overrun(grammar: RequestGrammar) -> None:
    grammar.overrunning_masks -= 1
    if not grammar.overrunning_masks:
        grammar.tenant_budget.overruns.remove(grammar)
