"""Keeps one engine running. When it dies or hangs, this starts another, more safely if it can."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from functools import partial

import psutil
import structlog

from appliance.config import EngineConfig
from appliance.errors import ConfigError
from appliance.front.ipc.engine_client import EngineClient
from appliance.front.ipc.launcher import EngineProcess, Launcher
from appliance.front.ipc.link import EngineLink
from appliance.front.telemetry.engine_metrics import EngineMetrics
from appliance.hub.fingerprint import PinnedModel
from appliance.wire import Failed, Passage, Phase, Ready, Report, ToFront

FIRST_BACKOFF_SECONDS = 0.25
MAX_BACKOFF_SECONDS = 8
STABLE_SECONDS = 30
# The server exits when this many engines in a row neither run stably nor finish a request.
MAX_FAILED_STARTS = 5
MIN_START_STALL_SECONDS = 10
# A phase of a start may take this many times `engine.stall_seconds`, and at least this long.
PHASE_STALLS, MIN_PHASE_SECONDS = 5, 120
_LAST_MESSAGE_SECONDS = 0.05

_log = structlog.get_logger()


class EngineError(ChildProcessError):
    """The engine cannot be kept running, so the server exits with status 1."""


class Supervisor:
    """`on_change` is called whenever an engine has become ready or has failed."""

    def __init__(
        self,
        config: EngineConfig,
        launcher: Launcher,
        engine_client: EngineClient,
        metrics: EngineMetrics,
        on_change: Callable[[], None],
    ) -> None:
        self._config = config
        self._launcher = launcher
        self._engine_client = engine_client
        self._metrics = metrics
        self._on_change = on_change
        self._passages: Sequence[Passage] | None = None
        # The following describe the current engine.
        self._link: EngineLink | None = None
        self._started_at = 0.0
        self._ready_at: float | None = None
        self._failure: Failed | None = None
        self._progressed = False

    def check_with(self, passages: Sequence[Passage]) -> None:
        """Gives every engine the texts for its sanity check. An engine waits until it has them."""
        self._passages = passages
        if self._link is not None:
            self._link.child.send(passages)

    async def run(self, model: PinnedModel) -> None:
        """Runs until it gives up, and then raises ConfigError, EngineError or another OSError."""
        failure = await self._run_engine(self._launcher.child or self._launcher.start(model), model)
        if self._ready_at is None:
            if failure.bad_config:
                raise ConfigError(failure.message)
            raise EngineError(
                f"the engine failed to start, while {self._phase.name}: {failure.message}"
                f"{self._hint()}"
            )
        backoff_seconds, failed_starts, finished = FIRST_BACKOFF_SECONDS, 0, 0
        while True:
            stable = self._ready_at and time.monotonic() - self._ready_at > STABLE_SECONDS
            if stable:
                backoff_seconds = FIRST_BACKOFF_SECONDS
            has_worked = stable or self._engine_client.finished_sequences > finished
            failed_starts = 0 if has_worked else failed_starts + 1
            finished = self._engine_client.finished_sequences
            if failed_starts >= MAX_FAILED_STARTS:
                raise EngineError(
                    f"the engine failed {failed_starts} times in a row: {failure.message}"
                )
            _log.error("engine_failed", error=failure.message, restart_seconds=backoff_seconds)
            await asyncio.sleep(backoff_seconds)
            backoff_seconds = min(2 * backoff_seconds, MAX_BACKOFF_SECONDS)
            self._metrics.restarts += 1
            model.check_unchanged()
            failure = await self._run_engine(self._launcher.start(model), model)

    async def _run_engine(self, child: EngineProcess, model: PinnedModel) -> Failed:
        """Serves with one engine for as long as it works, and returns what ended it.

        An engine that fails during its start does not count, if the next can start in a safer way.
        """
        while True:
            failure = await self._serve_with(child, model)
            if not self._make_safer(failure) or self._ready_at:
                return failure
            child = self._launcher.start(model)

    def _make_safer(self, failure: Failed) -> bool:
        """Turns off what may have caused a failure, for later engines. Returns whether it could."""
        phase = self._phase
        if failure.bad_config and not phase.checks_answers:
            return False
        if self._launcher.disable_kernel(phase.kernel):
            hint = "the engine starts again without it; engine.disabled_kernels skips its trial"
            _log.warning("kernel_disabled", kernel=phase.kernel, error=failure.message, hint=hint)
            return True
        if phase.has_safe_mode and not self._launcher.safe_mode:
            self._launcher.safe_mode = self._metrics.safe_mode = True
            hint = "until the server is restarted, it uses no candidate kernel or dependent launch"
            _log.warning("safe_mode", error=failure.message, hint=hint)
            return True
        return False

    @property
    def _phase(self) -> Phase:
        assert self._link is not None
        return self._link.child.phase

    async def _serve_with(self, child: EngineProcess, model: PinnedModel) -> Failed:
        self._started_at, self._ready_at, self._failure = time.monotonic(), None, None
        receive = partial(self._receive, model)
        self._link = link = EngineLink(child, self._launcher.folder_descriptor, receive)
        self._metrics.pid = child.process.pid
        if self._passages is not None:
            child.send(self._passages)
        try:
            await self._watch(link)
            self._detach()
            if link.exited.is_set():
                await asyncio.sleep(_LAST_MESSAGE_SECONDS)  # its error may still be in the socket
        finally:
            ending = await link.close()
            self._metrics.retire_engine()
        if self._ready_at is None:
            model.check_unchanged()  # changed files would be the real cause of the failure
        return self._failure or Failed(ending, bad_config=False)

    async def _watch(self, link: EngineLink) -> None:
        """Returns once the engine has exited, failed, stalled or overrun a phase of its start."""
        stall_seconds = self._config.stall_seconds
        tick_seconds = min(1, stall_seconds / 8)
        # This counts ticks, so that a pause of the front or the whole machine is not a stall.
        silent_seconds, phase_seconds, activity = 0.0, 0.0, None
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(link.exited.wait(), tick_seconds)
            if link.exited.is_set() or self._failure:
                return
            limit = stall_seconds
            if self._ready_at is None:
                # A starting engine sends no reports, so its use of resources counts as progress.
                before, activity = activity, _activity(link.child.process.pid)
                is_waiting = self._phase.checks_answers and self._passages is None
                self._progressed = activity != before or is_waiting
                limit = max(stall_seconds, MIN_START_STALL_SECONDS)
                # A hung kernel keeps the process busy, so each phase also has a deadline.
                has_moved_on = link.child.read_phase()
                phase_seconds = 0 if has_moved_on else phase_seconds + tick_seconds
                deadline = max(PHASE_STALLS * stall_seconds, MIN_PHASE_SECONDS)
                if phase_seconds >= (limit if self._phase.kernel else deadline):
                    self._note_stall(phase_seconds)
                    return
            silent_seconds = 0 if self._progressed else silent_seconds + tick_seconds
            self._progressed = False
            if silent_seconds >= limit:
                self._note_stall(limit)
                return

    def _note_stall(self, seconds: float) -> None:
        message = f"it made no progress for {seconds:g} seconds (engine.stall_seconds)"
        self._failure = Failed(message, bad_config=False)

    def _receive(self, model: PinnedModel, message: ToFront) -> None:
        if isinstance(message, Report):
            self._progressed |= message.progressed
            self._engine_client.receive(message)
        elif isinstance(message, Ready):
            self._attach(model, message)
        elif self._failure is None:
            self._failure = message
            self._detach()

    def _attach(self, model: PinnedModel, ready: Ready) -> None:
        link = self._link
        if link is None or link.exited.is_set() or self._ready_at or self._failure:
            return
        try:
            model.check_unchanged()  # both processes must have read the same files
            link.connect()
        except OSError as error:
            self._failure = Failed(str(error), bad_config=False)
            return
        self._ready_at, self._progressed = time.monotonic(), True
        self._engine_client.attach(ready, link.send)
        self._metrics.ready = ready
        _log.info(
            "engine_ready",
            pid=link.child.process.pid,
            device=ready.device,
            kernels=ready.kernels,
            max_context=ready.max_context,
            device_tokens=ready.device_tokens,
            host_tokens=ready.host_tokens,
            seconds=round(self._ready_at - self._started_at, 2),
        )
        self._on_change()

    def _detach(self) -> None:
        if self._link is not None and self._ready_at is not None:
            self._engine_client.lose_engine(self._link.child.first_unread_id())
            self._on_change()

    def _hint(self) -> str:
        if not self._config.sandbox or self._launcher.safe_mode:  # safe mode means it found its GPU
            return ""
        return "; it ran confined, and engine.sandbox = false would show whether that is the cause"


def _activity(pid: int) -> object:
    try:
        process = psutil.Process(pid)
        return process.cpu_times(), process.num_ctx_switches(), process.memory_info()
    except (psutil.Error, NotImplementedError):
        return object()  # without these figures, the engine counts as making progress
