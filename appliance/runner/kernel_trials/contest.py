"""Gives each candidate kernel a trial, and the work at which it is right and clearly faster.

The front is told which candidate is on trial, and starts the engine again without one that faults
or hangs.
"""

import logging
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, get_args

import torch
from torch import Tensor

from appliance.capacity.memory import least_capacity
from appliance.config import CandidateKernel
from appliance.errors import ConfigError
from appliance.ops.choices import AttentionWork, Kernel, Work
from appliance.ops.reference import ReferenceOps
from appliance.runner.devices.cuda import CudaDevice
from appliance.runner.devices.interface import Device
from appliance.runner.graphs import MAX_GRAPH_TOKENS
from appliance.runner.kernel_checks.checks import checks_of
from appliance.runner.kernel_checks.compare import SelftestError, compare, largest_error
from appliance.runner.kernel_checks.inputs import Inputs
from appliance.runner.kernel_checks.usage import Usage, usage_of
from appliance.runner.kernel_trials.workloads import Run, Workload, workloads_of
from appliance.spec import ModelSpec
from appliance.spec.drafts.models import Models
from appliance.wire import Launch, Phase

CLEAR_GAIN = 1.03  # with this margin, noise seldom makes two starts choose differently
TIMINGS = 5  # the shortest of these counts
# Among millions of values, rounding alone takes a few further than the small checks allow.
MEAN_TOLERANCE, WORST_TOLERANCE = 0.02, 0.25

log = logging.getLogger(__name__)


class KernelTiming(NamedTuple):
    """Times a challenger beside the kernel that has had this work so far."""

    work: Work
    tokens: int
    holder: Kernel
    holder_seconds: float
    challenger: Kernel
    challenger_seconds: float

    @property
    def gain(self) -> float:
        return self.holder_seconds / self.challenger_seconds


class TrialResults(NamedTuple):
    timings: list[KernelTiming]
    rejections: dict[Kernel, str]  # the cause, for each kernel that failed its trial


def choose_kernels(
    device: Device,
    spec: ModelSpec,
    launch: Launch,
    announce: Callable[[Phase], None] = lambda _: None,
) -> TrialResults:
    """Fills `device.choices`. This comes before the weights load, as it decides their layout."""
    assert isinstance(device, CudaDevice)
    quantization = launch.model.quantization
    limits = least_capacity(spec, launch, device.properties)
    workloads = workloads_of(spec, quantization, limits, device.choices)
    trials = _Trials(device, usage_of(Models(spec), quantization), workloads, announce)
    skipped = set(launch.engine.disabled_kernels)
    # Widening is the default for large steps. Its trial finds out how small a step it should get.
    kernels: tuple[Kernel, ...] = "widened", *get_args(CandidateKernel)
    for kernel in kernels:
        if kernel == "fp8_matmul" and "streamed_matvec" in {*skipped, *trials.results.rejections}:
            continue  # it leaves its smallest steps to that kernel
        if kernel not in skipped and trials.workloads_for(kernel):
            trials.try_out(kernel)
    device.choices.longest_replayed_chunk = trials.longest_chunk_without_flash()
    return trials.results


class _Trials:
    def __init__(
        self,
        device: CudaDevice,
        usage: Usage,
        workloads: list[Workload],
        announce: Callable[[Phase], None],
    ) -> None:
        self._device, self._usage, self._workloads = device, usage, workloads
        self._announce = announce
        self._choices = device.choices
        self.results = TrialResults([], {})

    def workloads_for(self, kernel: Kernel) -> list[Workload]:
        if kernel == "fp8_matmul":
            return [load for load in self._workloads if load.in_fp8]
        return [load for load in self._workloads if self._open_sizes(load, kernel)]

    def try_out(self, kernel: Kernel) -> None:
        """Raises if the trial has left the GPU unusable, or has found a default kernel wrong."""
        began = time.monotonic()
        candidate = next((name for name in get_args(CandidateKernel) if name == kernel), None)
        phase = Phase(f"trying the kernel {kernel}", candidate)
        self._announce(phase)
        log.info("kernel_trial_began", extra={"kernel": kernel})
        try:
            for name, check in (checks_of(candidate, self._usage) if candidate else {}).items():
                compare(self._device, name, check, self._device.ops.dtype)
            timings: list[KernelTiming] = []
            for load in self.workloads_for(kernel):
                self._announce(phase)
                timings += self._time_workload(load, kernel)
        except (RuntimeError, ValueError) as error:
            self._device.synchronize()
            self.results.rejections[kernel] = str(error)
            problem = {"kernel": kernel, "error": str(error), "hint": "it is not used"}
            log.warning("kernel_trial_ended", extra=problem)
            return
        used_for, seconds = self._award(timings), round(time.monotonic() - began, 2)
        log.info(
            "kernel_trial_ended", extra={"kernel": kernel, "used_for": used_for, "seconds": seconds}
        )

    def longest_chunk_without_flash(self) -> int:
        works = [load.work for load in self._workloads if isinstance(load.work, AttentionWork)]
        for tokens in range(1, MAX_GRAPH_TOKENS + 1):
            if any(self._choices.kernel(work, tokens) == "flash" for work in works):
                return tokens - 1
        return MAX_GRAPH_TOKENS

    def _time_workload(self, load: Workload, kernel: Kernel) -> Iterator[KernelTiming]:
        holders = challengers = load.runs(self._inputs())
        sizes = self._open_sizes(load, kernel)
        if kernel == "fp8_matmul":  # it needs another layout, and so takes all sizes or none
            with self._choices.forcing(kernel):
                challengers, sizes = load.runs(self._inputs()), list(load.ladder)
        for tokens in sizes:
            holder, run = self._choices.kernel(load.work, tokens), holders(tokens)
            holder_seconds, held = self._time(run, holder), run.result.clone()
            if challengers is not holders:
                run = challengers(tokens)
            seconds = self._time(run, kernel)
            if _disagreement(run.result, held):
                self._blame(load, tokens, {holder: held, kernel: run.result})
            yield KernelTiming(load.work, tokens, holder, holder_seconds, kernel, seconds)

    def _blame(self, load: Workload, tokens: int, results: dict[Kernel, Tensor]) -> None:
        """Asks the reference which of two kernels is wrong, and raises an error that says so.

        `results` has the holder's result first. A default kernel that is wrong stops the start,
        since safe mode would use it too.
        """
        on_host = {kernel: result.cpu() for kernel, result in results.items()}
        self._announce(Phase("asking the reference about two kernels that disagree"))
        dtype = self._device.ops.dtype
        reference = load.runs(Inputs(ReferenceOps("cpu", dtype), None, dtype, seed=0))(tokens)
        reference.enqueue()
        *_, challenger = results
        defaults = {load.work.kernels(size)[0] for size in load.ladder}
        for kernel, result in on_host.items():
            if error := _disagreement(result, reference.result):
                finding = f"for {load.work} at {tokens} tokens it is {error}"
                if kernel == challenger and kernel not in defaults:
                    raise SelftestError(finding)
                raise ConfigError(
                    f"the kernel {kernel}, which this model needs, differs from the reference on "
                    f"{self._device.name}: {finding}; the kernel, the driver or the hardware is at "
                    "fault"
                )
        raise SelftestError(f"for {load.work} at {tokens} tokens it is too far from the holder")

    def _award(self, timings: list[KernelTiming]) -> dict[str, list[int]]:
        """Gives a sound challenger what it has won, and returns those sizes for each work."""
        self.results.timings.extend(timings)
        won = {}
        for load in self._workloads:
            own = [timing for timing in timings if timing.work is load.work]
            if own and load.in_fp8 and own[0].challenger == "fp8_matmul":
                # It rounds activations, so its time has no say: every replica must round alike.
                self._choices.lay_by_rows(load.in_fp8)
                won[str(load.work)] = list(load.ladder)
            elif wins := {each.tokens: each.challenger for each in own if each.gain > CLEAR_GAIN}:
                held = {tokens: self._choices.kernel(load.work, tokens) for tokens in load.ladder}
                self._choices.choose(load.work, held | wins)
                won[str(load.work)] = list(wins)
        return won

    def _inputs(self) -> Inputs:
        return Inputs(self._device.ops, self._device, self._device.ops.dtype, seed=0)

    def _open_sizes(self, load: Workload, kernel: Kernel) -> list[int]:
        return [tokens for tokens in load.ladder if kernel in load.work.kernels(tokens)[1:]]

    def _time(self, run: Run, kernel: Kernel) -> float:
        """Returns the seconds that one piece of the work takes, and leaves its result in `run`."""
        with self._choices.forcing(kernel):
            run.result.fill_(torch.nan)
            run.enqueue()  # libraries set themselves up at the first call
            work: Callable[[], None] = run.enqueue
            if run.capturable:
                work = self._device.capture(work)
            return min(self._device.seconds(work) for _ in range(TIMINGS)) / run.repeats


def _disagreement(result: Tensor, expected: Tensor) -> str | None:
    """Says how far two results are apart, if that is further than rounding explains."""
    expected = expected.float()
    mean = float((result - expected).norm() / expected.norm())
    worst = largest_error(result, expected)
    if mean <= MEAN_TOLERANCE and worst <= WORST_TOLERANCE:
        return None
    return f"off by {mean:.2g}, and at worst by {worst:.2g}"
