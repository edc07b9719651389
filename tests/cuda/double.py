"""Emulates a GPU: inside `with EmulatedGpu()`, "cuda:0" exists for torch and for appliance.

It replaces the native module, and the streams, events and graphs of `torch.cuda`. Work that is
enqueued on them runs as early or as late as CUDA would allow.
"""

import contextlib
import functools
import importlib.machinery
import inspect
import json
import os
import random
import sys
import types
from collections import Counter, deque
from pathlib import Path
from unittest import mock

import torch

import appliance.ops
from tests.cuda import cubins
from tests.cuda.build import emulated_kernels
from tests.cuda.memory import CudaError, DeviceMemory

ON_REAL_GPU = os.environ.get("APPLIANCE_TEST_GPU") == "1"
ROLES = ("compute", "to_host", "from_host")  # A device makes its streams in this order.
POLLS_UNTIL_DONE = 4
QUEUE_LENGTH = 1000
# The emulated clock counts a millisecond for each kernel, but for these. So the candidates win.
MILLISECONDS = dict.fromkeys(
    ("mm", "addmm", "multiply", "attend", "_flash_attention_forward", "delta_net_recur"), 10
) | {
    "grouped_matmul": 50,  # It alone loses, as the interpreter would take long over whole models.
    "attend_chunks": -5,  # These two are negative, as they save the kernel beside them work.
    "delta_net_walk": -5,
}
# These settings shorten the trials at start.
SHORT_TRIALS = {
    "contest.TIMINGS": 1,
    "workloads.MOST_COPIES": 1,
    "workloads.PRODUCT_TOKENS": (8, 24),
    "workloads.CHUNK_TOKENS": (64,),
    "workloads.CACHED_TOKENS": 16,
    "workloads.MOST_HEAD_OUTPUTS": 256,
}


class Stream:
    """A "fast" stream runs its work at once, and a "slow" one only when the host waits for it."""

    def __init__(self, gpu, role, pace):
        self.role, self.pace, self.cuda_stream = role, pace, len(gpu.streams)
        self.queue = deque()  # It holds functions to run, and (stream, count) to wait for.
        self.finished = 0
        self.captured = None
        gpu.streams.append(self)

    def mark(self):
        return self, self.finished + len(self.queue)

    def run_until(self, count):
        while self.finished < count:
            work = self.queue.popleft()
            self.finished += 1
            if isinstance(work, tuple):
                work[0].run_until(work[1])
            else:
                work()

    def is_ready(self):
        return self.queue and not (
            isinstance(work := self.queue[0], tuple) and work[0].finished < work[1]
        )


class Event:
    def __init__(self, gpu, enable_timing=False):
        self._gpu, self._mark, self._polls, self._timed = gpu, None, 0, enable_timing

    def record(self, stream=None):
        stream = stream or self._gpu.current
        if self._timed:
            self._gpu.enqueue(stream, lambda: setattr(self, "reached", self._gpu.clock))
        self._mark = stream.mark()

    def elapsed_time(self, later):
        return later.reached - self.reached

    def wait(self, stream):
        if self._gpu.reach_wait(stream.role):
            self._gpu.enqueue(stream, self._mark)

    def synchronize(self):
        if self._gpu.reach_wait("host"):
            self._gpu.run_until(*self._mark)

    def query(self):
        stream, count = self._mark
        if not self._gpu.reach_wait(stream.role):
            return True
        self._polls += 1
        if self._polls >= POLLS_UNTIL_DONE:
            self._gpu.run_until(stream, count)
        return stream.finished >= count


class Graph:
    """Replays the launches as they were captured, with the addresses and sizes of that time."""

    def __init__(self, gpu):
        self._gpu, self._work = gpu, None

    def pool(self):
        return 0, id(self)

    def capture_begin(self, pool, capture_error_mode):
        if self._gpu.current.role == "default":
            raise CudaError("the default stream cannot be captured")
        assert capture_error_mode in ("global", "thread_local", "relaxed")
        self._gpu.current.captured = []

    def capture_end(self):
        self._work, self._gpu.current.captured = self._gpu.current.captured, None
        self._destroyed_before = self._gpu.destroyed_graphs

    def __del__(self):
        self._gpu.destroyed_graphs += self._work is not None

    def replay(self):
        # Destroying any graph makes torch free the cuBLAS workspace that the others point at.
        self._gpu.counts["stale replays"] += self._gpu.destroyed_graphs > self._destroyed_before
        self._gpu.counts["replays"] += 1
        for work in self._work:
            self._gpu.enqueue(self._gpu.current, work)


class EmulatedGpu(contextlib.ExitStack):
    def __init__(
        self,
        paces=("slow", "fast", "fast"),
        *,
        seed=2,
        multiprocessors=4,
        memory_bytes=1 << 30,
        workspace_bytes=2 << 20,
        skipped_wait=None,
        capability=(9, 0),
        milliseconds=MILLISECONDS,
        is_integrated=False,
    ):
        """`paces` has "slow", "fast" or "random" for each of ROLES. `seed` orders the threads."""
        super().__init__()
        self.streams = []
        self.current = Stream(self, "default", "slow")
        self.counts = Counter()  # It counts launches by name, "replays" and host "stalls".
        self.ran = Counter()  # It counts the launches that have run, in replays too.
        self.launch_shapes = set()  # (name, threads, shared bytes)
        self.clock, self._milliseconds = 0, milliseconds
        self.capability = major, minor = capability
        self.waits = set()  # (file, line, who waits)
        self.pinned = {}
        self.destroyed_graphs = 0
        self.memory = DeviceMemory(self, memory_bytes)
        self.controls = emulated_kernels().controls()
        properties = types.SimpleNamespace(
            name="Emulated GPU",
            major=major,
            minor=minor,
            multi_processor_count=multiprocessors,
            total_memory=memory_bytes,
            is_integrated=is_integrated,
        )
        self.cuda = (
            types.SimpleNamespace(  # all of torch.cuda that appliance and its benchmarks use
                Stream=self._new_stream,
                Event=functools.partial(Event, self),
                CUDAGraph=functools.partial(Graph, self),
                set_stream=functools.partial(setattr, self, "current"),
                profiler=types.SimpleNamespace(start=lambda: None, stop=lambda: None),
                _sleep=lambda cycles: None,
                set_device=lambda index: None,
                is_available=lambda: True,
                get_device_properties=lambda index: properties,
                synchronize=self.synchronize,
                empty_cache=self.memory.free_unused,
                mem_get_info=lambda device: self.memory.free_and_total(),
            )
        )
        self._paces, self._seed, self._random = paces, seed, random.Random(seed)
        self._workspace_bytes, self._skipped_wait = workspace_bytes, skipped_wait

    def __enter__(self):
        super().__enter__()
        self.controls.order, self.controls.skipped_wait = self._seed, ""
        self.controls.dependent_launch = True
        self.enter_context(mock.patch.object(_native_module(), "gpu", self))
        # Only these modules see the double, so that transformers, say, is not misled.
        seen = types.ModuleType("torch")
        seen.cuda, seen.__getattr__ = self.cuda, functools.partial(getattr, torch)
        for name, value in {
            "appliance.runner.devices.cuda.torch": seen,
            "appliance.runner.devices.discovery.torch": seen,
            "appliance.runner.devices.pinned.torch": seen,
            "torch.version.cuda": "13.0",
            "torch.backends.cuda.is_built": lambda: True,
            "torch.backends.cuda.is_flash_attention_available": lambda: True,
            "appliance.runner.devices.discovery._count_gpus": lambda: 1,
            "appliance.ops.cuda.triton.read_cubins": cubins.read_cubins,
            "appliance.ops.cuda.operators.WORKSPACE_BYTES": self._workspace_bytes,
            **{
                f"appliance.runner.kernel_trials.{name}": value
                for name, value in SHORT_TRIALS.items()
            },
        }.items():
            self.enter_context(mock.patch(name, value))
        self.enter_context(self.memory.installed())
        return self

    @property
    def dependent_launch(self):
        return self.controls.dependent_launch

    def launch(self, stream, name, kernel):
        def work():
            self.clock += self._milliseconds.get(name, 1)
            self.ran[name] += 1
            kernel()

        self.counts[name] += 1
        self.enqueue(stream, work)

    def enqueue(self, stream, work):
        if stream.captured is not None:
            stream.captured.append(work)
            return
        if len(stream.queue) >= QUEUE_LENGTH:  # The driver then blocks the caller.
            self.counts["full queues"] += 1
            self.run_until(stream, stream.finished + 1)
        stream.queue.append(work)
        self._let_time_pass()

    def run_until(self, stream, count):
        if any(other.captured is not None for other in self.streams):
            raise CudaError("the host waits for the device during a capture")
        with self.memory.unobserved():
            stream.run_until(count)
        self._let_time_pass()

    def stall(self):
        """Waits for the current stream, as torch does before the host reads a device tensor."""
        self.counts["stalls"] += 1
        self.run_until(*self.current.mark())

    def synchronize(self):
        self.counts["stalls"] += 1
        for stream in self.streams:
            self.run_until(*stream.mark())

    def reach_wait(self, who):
        """Records which line of the runner waits, and returns False if that wait is skipped."""
        frame = inspect.currentframe()
        while frame.f_globals["__name__"] in (__name__, "appliance.runner.devices.cuda"):
            frame = frame.f_back
        site = Path(frame.f_code.co_filename).name, frame.f_lineno, who
        self.waits.add(site)
        return site != self._skipped_wait

    def check_copy(self, stream, target, source, size_bytes):
        for start in (target, source):
            pinned = any(
                piece <= start and start + size_bytes <= piece + size
                for piece, size in list(self.pinned.items())
            )
            if not pinned and not self.memory.holds(start, size_bytes):
                raise CudaError("a copy is neither within one pinned range nor on the device")

    def _new_stream(self, device):
        index = (len(self.streams) - 1) % len(ROLES)
        return Stream(self, ROLES[index], self._paces[index])

    def _let_time_pass(self):
        def runs(stream):
            chance = {"fast": 1, "slow": 0, "random": 0.4}[stream.pace]
            return stream.is_ready() and self._random.random() < chance

        while running := [stream for stream in self.streams if runs(stream)]:
            stream = self._random.choice(running)
            with self.memory.unobserved():
                stream.run_until(stream.finished + 1)


@functools.cache
def _native_module():
    """Replaces appliance.ops._cuda for good, and hands its launches to the open emulated GPU."""
    kernels, name = emulated_kernels(), "appliance.ops._cuda"
    assert "appliance.ops.cuda" not in sys.modules, "the real kernels are in use already"
    module = types.ModuleType(name)

    def enqueuing(function):
        def call(*arguments):
            if function in (kernels.copy, kernels.copy_words):
                module.gpu.check_copy(*arguments)
            try:
                return function(*arguments)
            finally:
                for launch in kernels.take_launches():
                    module.gpu.launch_shapes.add((launch.name, launch.threads, launch.shared_bytes))
                    module.gpu.launch(module.gpu.streams[launch.stream], launch.name, launch)
                if described := kernels.take_cubin_launch():
                    cubins.enqueue(module.gpu, json.loads(described))

        return call

    def pin(start, size_bytes):
        if start % 4096 or start in module.gpu.pinned:
            raise CudaError("this range cannot be pinned")
        module.gpu.pinned[start] = size_bytes
        return start

    for key, value in vars(kernels).items():
        setattr(module, key, enqueuing(value) if type(value) is type(kernels.copy) else value)
    module.use_device, module.pin = kernels.use_device, pin
    module.unpin = lambda start: module.gpu and module.gpu.pinned.pop(start, None)
    module.gpu, module.__spec__ = None, importlib.machinery.ModuleSpec(name, None)
    sys.modules[name] = appliance.ops._cuda = module
    return module
