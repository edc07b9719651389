"""Measures a GPU's limits, and starts engines with random weights on it, in this process."""

import gc
import itertools
import re
import time
from collections import Counter

import torch
from msgspec.structs import replace

from appliance.bench import workloads
from appliance.bench.engine_target import EngineTarget
from appliance.bench.limits import measure_limits
from appliance.bench.roofline import Roofline
from appliance.config import CacheConfig, ModelConfig
from appliance.engine.core import EngineCore
from appliance.runner.devices.discovery import open_cuda
from appliance.spec import load_spec
from appliance.spec.kv_cache import BLOCK_TOKENS
from appliance.wire import Launch, Sampling
from appliance.worker.boot import build_runner
from benchmarks.gpu.plans import H200_BYTES_PER_SECOND, folder_with
from benchmarks.random_weights import random_weights

DTYPE = torch.bfloat16
# Greedy streams on random prompts would all repeat one token, and so share their experts.
USUAL = Sampling(temperature=1, top_p=0.95)
SHOWN_KERNELS = 12


def show(name, value, goal=""):
    print(f"{name:76} {value:10,.2f}  {goal and f'goal: {goal}'}", flush=True)


class Rig:
    def __init__(self, plan, cuda):
        """`cuda` is torch's module of that name, or the emulator's stand-in for it."""
        self.plan, self.cuda = plan, cuda
        print(f"{cuda.get_device_properties(0).name}, torch {torch.__version__}")
        self.limits = measure_limits(open_cuda("cuda", DTYPE))
        show("memory bandwidth, GB/s", self.limits.memory_bandwidth / 1e9)
        show("bf16 matmul, TFLOP/s", self.limits.matmul_rate / 1e12)

    def scaled(self, tokens_a_second):
        """Returns a goal that was set for an H200, in proportion to this GPU's bandwidth."""
        return f"{tokens_a_second * self.limits.memory_bandwidth / H200_BYTES_PER_SECOND:,.0f}"

    def free(self):
        gc.collect()
        self.cuda.empty_cache()

    def prepare(self, config, quantization="none", cache=None, **engine):
        """Returns a new device, which has the default kernels, and a model's spec and launch."""
        self.free()
        plan, cache = self.plan, cache or CacheConfig(host_mib=0)
        with folder_with(config) as folder:
            spec = load_spec(folder).with_cache(cache.dtype)
        context = plan.cached_tokens + 2 * plan.long_prompt
        model = ModelConfig("random", max_context=context, quantization=quantization)
        launch = Launch("", model, replace(plan.engine, **engine), cache)
        return open_cuda("cuda", DTYPE), spec, launch

    def start(
        self, config, quantization="none", *, has_trials=True, before_loading=None, **options
    ):
        """Without trials, the model has the default kernels, as it has in safe mode."""
        began = time.perf_counter()
        device, spec, launch = self.prepare(config, quantization, **options)
        timings = run_trials(device, spec, launch).timings if has_trials else []
        seconds = time.perf_counter() - began
        if before_loading:
            before_loading(device, spec)
        weights = random_weights(spec, device.ops, DTYPE, quantization)
        model = RandomModel(self, device, spec, weights, launch)
        model.trial_timings, model.start_seconds = timings, model.start_seconds + seconds
        return model


def run_trials(device, spec, launch):
    from appliance.runner.kernel_trials.contest import choose_kernels  # It needs the CUDA module.

    return choose_kernels(device, spec, launch)


class RandomModel:
    """An engine with random weights, which runs the workloads of `appliance bench`."""

    def __init__(self, rig, device, spec, weights, launch, draft=None):
        self.rig, self.device, self.spec, self.weights, self.launch = (
            rig,
            device,
            spec,
            weights,
            launch,
        )
        began, quantization = time.perf_counter(), launch.model.quantization
        self.runner = build_runner(device, spec, weights, launch, draft)
        self.start_seconds = time.perf_counter() - began
        self.roofline = Roofline(spec, quantization)
        stored = spec.formats.declared[0].kind if spec.formats else "bf16"
        self.format = stored if quantization == "none" else quantization
        self._seeds = itertools.count()
        self.restart(speculate=draft is not None)

    def restart(self, sampling=USUAL, *, speculate=False):
        """Makes a new engine on the same runner, with nothing in its cache."""
        engine = EngineCore(self.runner, compile_grammar=None, speculate=speculate)
        self.target = EngineTarget(engine, self.spec.vocab_size, sampling)

    def run(self, workload):
        return workloads.run(self.target, workload, next(self._seeds))

    def first_token_seconds(self, workload):
        """Returns the best of a few runs. In the first, the scheduler learns the model's pace."""
        timings = [self.run(workload) for _ in range(self.rig.plan.runs)]
        cached = min(timing.streams[0].cached_tokens for timing in timings)
        if cached < workload.cached_tokens - BLOCK_TOKENS:
            raise SystemExit(f"only {cached} of {workload.cached_tokens} tokens were in the cache")
        return min(timing.first_token_seconds for timing in timings)

    def profile(self, work):
        """Returns each kernel's name and time, and the share of the time in which none ran.

        A kernel's time leaves out that in which an earlier one still ran. In a dry run, the host's
        operators take the place of kernels.
        """
        kind, cuda = "CPU" if self.rig.plan.dry else "CUDA", self.rig.cuda
        activities = [getattr(torch.profiler.ProfilerActivity, kind)]
        cuda.synchronize()
        with torch.profiler.profile(activities=activities, acc_events=True) as profile:
            work()
            cuda.synchronize()
        events = [event for event in profile.events() if event.device_type.name == kind]
        spans = sorted((each.time_range.start, each.time_range.end, each.name) for each in events)
        kernels, busy_until = [], 0
        for start, end, symbol in spans:
            ours = re.search(r"appliance::.*?(\w+_kernel)", symbol)
            seconds = max(0, end - max(start, busy_until)) / 1e6
            kernels.append((ours[1] if ours else symbol[:60], seconds))
            busy_until = max(busy_until, end)
        busy_seconds = sum(seconds for _, seconds in kernels)
        return kernels, 1 - 1e6 * busy_seconds / (busy_until - spans[0][0])

    def show_profile(self, title, workload):
        """Prints the time of a workload by kernel. Its history must be in the cache already."""
        kernels, _ = self.profile(lambda: workloads.measure(self.target, workload, title))
        seconds, launches = Counter(), Counter(name for name, _ in kernels)
        for name, own in kernels:
            seconds[name] += own
        print(f"\n{title}: {1000 * seconds.total():.3f} ms in kernels")
        for name, own in seconds.most_common(SHOWN_KERNELS):
            each = f"{launches[name]:5} x {1e6 * own / launches[name]:8.1f} us"
            print(f"{own / seconds.total():7.1%} {each}  {name}", flush=True)
