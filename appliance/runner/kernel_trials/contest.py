"""Gives each candidate kernel a trial, and then the work at which it is right and clearly faster.

The front is told which candidate is on trial. If that one faults or hangs, the front starts the
engine again without it.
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
from appliance.ops.choices import AttentionWork, ExpertsWork, Kernel, ProductWork, Work
from appliance.ops.reference import ReferenceOps
from appliance.runner.devices.cuda import CudaDevice
from appliance.runner.devices.interface import Device
from appliance.runner.graphs import MAX_GRAPH_TOKENS
from appliance.runner.kernel_checks.checks import checks_of
from appliance.runner.kernel_checks.compare import SelftestError, compare, largest_error
from appliance.runner.kernel_checks.usage import Usage, usage_of
from appliance.runner.kernel_trials.workloads import Run, TrialWorkload, workloads_of
from appliance.spec import ModelSpec
from appliance.spec.drafts.models import Models
from appliance.wire import Launch, Phase

CLEAR_GAIN = 1.03  # With this margin, noise seldom makes two starts choose differently.
TIMINGS = 5  # Each kernel is timed this often, and its shortest time counts.
# Among millions of values, rounding alone takes a few further than the small checks allow.
MEAN_TOLERANCE, WORST_TOLERANCE = 0.02, 0.25
# A trial's inputs lose nothing in FP8, but the results of an expert's first product lose 2.7%.
ROUNDED_EXPERTS_LENIENCE = 2.5

log = logging.getLogger(__name__)


class KernelTiming(NamedTuple):
    """The times of the default kernel and of a candidate, for one size of some work."""

    work: Work
    tokens: int
    default: Kernel
    default_seconds: float
    candidate: CandidateKernel
    candidate_seconds: float

    @property
    def gain(self) -> float:
        return self.default_seconds / self.candidate_seconds


class TrialResults(NamedTuple):
    timings: list[KernelTiming]
    rejections: dict[CandidateKernel, str]  # This has the cause of each failed trial.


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
    if "fp8_matmul" in skipped:  # Operators disable it to keep all activations at 16 bits.
        skipped.add("nvfp4_matmul")
    for kernel in get_args(CandidateKernel):
        if kernel == "fp8_matmul" and "streamed_matvec" in {*skipped, *trials.results.rejections}:
            continue  # Only that kernel can read FP8 arithmetic's layout for a few tokens.
        if kernel not in skipped:
            trials.try_out(kernel)
    device.choices.longest_replayed_chunk = trials.longest_chunk_without_flash()
    return trials.results


class _Trials:
    def __init__(
        self,
        device: CudaDevice,
        usage: Usage,
        workloads: list[TrialWorkload],
        announce: Callable[[Phase], None],
    ) -> None:
        self._device, self._usage, self._workloads = device, usage, workloads
        self._announce = announce
        self._choices = device.choices
        self.results = TrialResults([], {})

    def try_out(self, kernel: CandidateKernel) -> None:
        """Raises if the trial has left the GPU unusable, or has found a default kernel wrong."""
        workloads = [load for load in self._workloads if self._sizes(load, kernel)]
        if not workloads:
            return
        began, phase = time.monotonic(), Phase(f"trying the kernel {kernel}", kernel)
        self._announce(phase)
        log.info("kernel_trial_began", extra={"kernel": kernel})
        timings = []
        try:
            for name, check in checks_of(kernel, self._usage).items():
                compare(self._device, name, check, self._device.ops.dtype)
            for load in workloads:
                self._announce(phase)  # This renews the deadline.
                timings.append(list(self._time_workload(load, kernel)))
        except (RuntimeError, ValueError) as error:
            self._device.synchronize()
            self.results.rejections[kernel] = str(error)
            problem = {"kernel": kernel, "error": str(error), "hint": "it is not used"}
            log.warning("kernel_trial_ended", extra=problem)
            return
        used_for = {}
        for load, own in zip(workloads, timings, strict=True):
            self.results.timings.extend(own)
            if sizes := self._award(load, kernel, own):
                used_for[str(load.work)] = sizes
        outcome = {"used_for": used_for, "seconds": round(time.monotonic() - began, 2)}
        log.info("kernel_trial_ended", extra={"kernel": kernel, **outcome})

    def longest_chunk_without_flash(self) -> int:
        works = [load.work for load in self._workloads if isinstance(load.work, AttentionWork)]
        for tokens in range(1, MAX_GRAPH_TOKENS + 1):
            if any(self._choices.kernel(work, tokens) == "flash" for work in works):
                return tokens - 1
        return MAX_GRAPH_TOKENS

    def _sizes(self, load: TrialWorkload, kernel: CandidateKernel) -> list[int]:
        """Returns the token counts at which the candidate could change how the work is done."""
        work = load.work
        if isinstance(work, ProductWork) and kernel == load.rounding_kernel:
            rounded = work._replace(rounded=True)
            return [size for size in load.ladder if rounded.kernels(size) != work.kernels(size)]
        return [size for size in load.ladder if self._choices.candidate(work, size) == kernel]

    def _time_workload(
        self, load: TrialWorkload, kernel: CandidateKernel
    ) -> Iterator[KernelTiming]:
        default_runs = candidate_runs = load.runs(self._device.ops, self._device)
        if rounds := kernel == load.rounding_kernel:  # It needs weights that are packed for it.
            with self._choices.forcing(kernel):
                candidate_runs = load.runs(self._device.ops, self._device)
        lenience = ROUNDED_EXPERTS_LENIENCE if rounds and isinstance(load.work, ExpertsWork) else 1
        for tokens in self._sizes(load, kernel):
            default, run = load.work.kernels(tokens)[0], default_runs(tokens)
            default_seconds, expected = self._time(run, default), run.result.clone()
            run = candidate_runs(tokens) if rounds else run
            seconds = self._time(run, kernel)
            if error := _disagreement(run.result, expected, lenience):
                self._check_default(load, tokens, expected.cpu())
                raise SelftestError(f"for {load.work} at {tokens} tokens it is {error}")
            yield KernelTiming(load.work, tokens, default, default_seconds, kernel, seconds)

    def _check_default(self, load: TrialWorkload, tokens: int, result: Tensor) -> None:
        """Stops the start if the default kernel is the wrong one, since safe mode uses it too."""
        self._announce(Phase("asking the reference about two kernels that disagree"))
        reference = load.runs(ReferenceOps("cpu", self._device.ops.dtype), None)(tokens)
        reference.enqueue()
        if error := _disagreement(result, reference.result):
            raise ConfigError(
                f"the kernel {load.work.kernels(tokens)[0]}, which this model needs, differs from "
                f"the reference on {self._device.name}: for {load.work} at {tokens} tokens it is "
                f"{error}; the kernel, the driver or the hardware is at fault"
            )

    def _award(
        self, load: TrialWorkload, kernel: CandidateKernel, timings: list[KernelTiming]
    ) -> list[int]:
        """Gives a sound candidate the sizes that it has won, and returns them."""
        if kernel == load.rounding_kernel:
            # Its time has no say, because every replica must round activations alike.
            for matrix in load.roundable:
                self._choices.allow_rounding(matrix)
            return [timing.tokens for timing in timings]
        if wins := [timing.tokens for timing in timings if timing.gain > CLEAR_GAIN]:
            held = {tokens: self._choices.kernel(load.work, tokens) for tokens in load.ladder}
            self._choices.choose(load.work, held | dict.fromkeys(wins, kernel))
        return wins

    def _time(self, run: Run, kernel: Kernel) -> float:
        """Returns the seconds that one piece of the work takes, and leaves its result in `run`."""
        with self._choices.forcing(kernel):
            run.result.fill_(torch.nan)
            run.enqueue()  # Libraries set themselves up at the first call.
            work: Callable[[], None] = run.enqueue
            if run.capturable:
                work = self._device.capture(work)
            return min(self._device.seconds(work) for _ in range(TIMINGS)) / run.repeats


def _disagreement(result: Tensor, expected: Tensor, lenience: float = 1) -> str | None:
    """Says how far two results are apart, if that is further than rounding explains."""
    expected = expected.float()
    mean = float((result - expected).norm() / expected.norm())
    worst = largest_error(result, expected)
    if mean <= lenience * MEAN_TOLERANCE and worst <= lenience * WORST_TOLERANCE:
        return None
    return f"off by {mean:.2g}, and at worst by {worst:.2g}"
