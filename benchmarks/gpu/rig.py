"""A GPU with its measured limits, and engines of random weights on it, driven in this process."""

import gc
import time
from dataclasses import dataclass
from functools import partial

import torch
from msgspec.structs import replace

from appliance.config import CacheConfig, ModelConfig
from appliance.engine.core import EngineCore
from appliance.model.loader.weights import random_weights
from appliance.runner.devices.discovery import open_cuda
from appliance.runner.kernel_checks.compare import check_used_kernels
from appliance.runner.kernel_checks.usage import usage_of
from appliance.spec import load_spec
from appliance.spec.drafts.models import Models
from appliance.wire import Abort, Launch, Request, Sampling
from appliance.worker.boot import build_runner
from benchmarks.gpu.plans import H200_BYTES_PER_SECOND, folder_with

DTYPE = torch.bfloat16
GREEDY, USUAL = Sampling(temperature=0), Sampling(top_p=0.95)


def show(name, value, goal=""):
    print(f"{name:58} {value:12,.2f}  {goal and f'goal: {goal}'}", flush=True)


def best_seconds(work, times=3):
    spans = []
    for _ in range(times):
        began = time.perf_counter()
        work()
        spans.append(time.perf_counter() - began)
    return min(spans)


class Rig:
    def __init__(self, plan, cuda):
        """`cuda` is torch's module, or its double."""
        self.plan, self.cuda = plan, cuda
        print(f"{cuda.get_device_properties(0).name}, torch {torch.__version__}")
        device, size = open_cuda("cuda", DTYPE), plan.copy_mib << 20

        def copy(stream, target, source):
            stream.copy(target, source)
            stream.record().wait()

        a, b, host = (
            device.device_buffer(size),
            device.device_buffer(size),
            device.host_buffer(size),
        )
        # Bytes a second: read and written within the GPU, and from the host.
        self.bandwidth = 2 * size / best_seconds(lambda: copy(device.compute, a, b))
        self.link = size / best_seconds(lambda: copy(device.from_host, a, host))
        square = torch.randn(plan.matmul_size, plan.matmul_size).to(device.ops.device, DTYPE)
        multiply = partial(torch.mm, square, square, out=square.clone())
        seconds = min(device.seconds(multiply) for _ in range(5))
        show("memory bandwidth, GB/s", self.bandwidth / 1e9)
        show("link from the host, GB/s", self.link / 1e9)
        show("bf16 matmul, TFLOP/s", 2 * plan.matmul_size**3 / seconds / 1e12)

    def scaled(self, tokens_a_second):
        """A goal that was set for an H200, for this GPU."""
        return f"{tokens_a_second * self.bandwidth / H200_BYTES_PER_SECOND:,.0f}"

    def free(self):
        gc.collect()
        self.cuda.empty_cache()

    def contest(self, config, quantization="none", cache=None, **engine):
        """A new device whose kernels are chosen for a model; the spec, the launch and the duels."""
        from appliance.runner.kernel_trials.contest import choose_kernels  # once there is a GPU

        self.free()
        plan, device = self.plan, open_cuda("cuda", DTYPE)
        cache = cache or CacheConfig(host_mib=2 * plan.copy_mib)
        with folder_with(config) as folder:
            spec = load_spec(folder).with_cache(cache.dtype)
        context = plan.cached_tokens + 2 * plan.long_prompt
        model = ModelConfig("random", max_context=context, quantization=quantization)
        launch = Launch("", model, replace(plan.engine, **engine), cache)
        return device, spec, launch, choose_kernels(device, spec, launch)

    def start(self, config, quantization="none", **options):
        began = time.perf_counter()
        device, spec, launch, _ = self.contest(config, quantization, **options)
        check_used_kernels(device, usage_of(Models(spec), quantization))
        seconds = time.perf_counter() - began
        weights = random_weights(spec, device.ops, DTYPE, quantization)
        spare = device.device_buffer(self.plan.copy_mib << 18)
        began = time.perf_counter()
        runner = build_runner(device, spec, weights, launch)
        return Served(
            device, spec, quantization, runner, spare, seconds + time.perf_counter() - began
        )


@dataclass
class Timing:
    first_token_seconds: float  # until every stream has one
    tokens_a_second: float  # after that


class Served:
    def __init__(self, device, spec, quantization, runner, spare, start_seconds):
        self.device, self.spec, self.quantization, self.runner = device, spec, quantization, runner
        self.spare, self.start_seconds = spare, start_seconds
        stored = spec.formats.declared[0].kind if spec.formats else "bf16"
        self.name = stored if quantization == "none" else quantization
        self.restart()

    def restart(self, speculate=False):
        """A new engine on the same runner, with nothing in its cache."""
        self.engine = EngineCore(self.runner, compile_grammar=None, speculate=speculate)
        self._requests = 0

    def wait_until_pinned(self):
        while self.runner.host_pages()[1]:
            time.sleep(0.01)

    def step_bytes(self):
        """A step reads every weight but the embedding's, unless that is also the head."""
        spec = self.spec
        unread = replace(spec.embedding, borrowed=spec.head is not None)
        return replace(spec, embedding=unread).weight_bytes(self.quantization)

    def prompts(self, count, tokens):
        return torch.randint(self.spec.vocab_size, (count, tokens)).tolist()

    def submit(self, prompts, new_tokens, sampling):
        for prompt in prompts:
            self.engine.receive(Request(self._requests, prompt, new_tokens, sampling))
            self._requests += 1

    def begin(self, prompts, new_tokens, sampling):
        """Steps until each of these streams has a token."""
        self.submit(prompts, new_tokens, sampling)
        started = 0
        while started < len(prompts):
            started += sum(output.start is not None for output in self.step())

    def run(self, prompts, new_tokens, sampling):
        """The rate is that while all the streams run."""
        began = time.perf_counter()
        self.begin(prompts, new_tokens, sampling)
        first, tokens, ended = time.perf_counter(), 0, new_tokens == 1
        while not ended and self.engine.busy:
            outputs = self.step()
            tokens += sum(len(output.tokens) for output in outputs)
            ended = any(output.finish for output in outputs)
        timing = Timing(first - began, tokens / (time.perf_counter() - first))
        self.stop()
        return timing

    def stop(self):
        self.engine.receive(Abort(list(range(self._requests))))
        while self.engine.busy:
            self.step()

    def step(self):
        outputs = self.engine.step().outputs
        if errors := [output.error for output in outputs if output.error]:
            raise SystemExit(errors[0])
        return outputs


def profiled(rig, work):
    """The (name, start, end) of each kernel that `work` runs, in seconds and by start.

    A dry run has the host's operators in their place.
    """
    kind = "CPU" if rig.plan.dry else "CUDA"
    activities = [getattr(torch.profiler.ProfilerActivity, kind)]
    rig.cuda.synchronize()
    with torch.profiler.profile(activities=activities, acc_events=True) as profile:
        work()
        rig.cuda.synchronize()
    spans = [
        (event.name, event.time_range.start / 1e6, event.time_range.end / 1e6)
        for event in profile.events()
        if event.device_type.name == kind
    ]
    return sorted(spans, key=lambda span: span[1])


def idle_share(spans):
    """Of the time from the first kernel's start to the last one's end."""
    whole = max(end for _, _, end in spans) - spans[0][1]
    return 1 - sum(seconds for _, seconds in own_seconds(spans)) / whole


def own_seconds(spans):
    """Each kernel's name, and its time less that in which an earlier one still ran."""
    busy_until = 0
    for name, start, end in spans:
        yield name, max(0, end - max(start, busy_until))
        busy_until = max(busy_until, end)
