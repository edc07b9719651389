"""Implements streams, events, graphs and memory on one GPU."""

import contextlib
import dataclasses
import gc
import logging
from collections.abc import Callable, Iterator

import torch
from msgspec.structs import replace
from torch import Tensor

from appliance.capacity.devices import CUDA
from appliance.errors import ConfigError
from appliance.ops import _cuda
from appliance.ops.cuda import CudaOps
from appliance.ops.cuda.weights import DeviceMatrix
from appliance.ops.interface import Linear
from appliance.runner.devices.interface import Event
from appliance.runner.devices.pinned import PinnedMemory
from appliance.system.resources import free_ram_bytes

HEAD_START_CYCLES = 1_000_000  # This is about half a millisecond.

log = logging.getLogger(__name__)


class CudaEvent:
    """Both methods raise once any kernel has failed, which is how a CUDA error ends the engine."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.native = torch.cuda.Event()  # type: ignore[no-untyped-call]
        self.native.record(stream)

    def done(self) -> bool:
        return bool(self.native.query())  # type: ignore[no-untyped-call]

    def wait(self) -> None:
        self.native.synchronize()


class CudaStream:
    def __init__(self, device: torch.device, pinned: PinnedMemory, *, urgent: bool = False) -> None:
        """A copy engine serves all streams in turn, so a step's few indices could wait there behind
        gigabytes of offload. An `urgent` stream moves words to and from the host by a kernel.
        """
        self._urgent = urgent
        self.native = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self.handle: int = self.native.cuda_stream
        self._pinned = pinned

    def copy(self, target: Tensor, source: Tensor) -> None:
        size = target.nbytes
        if size != source.nbytes or not (target.is_contiguous() and source.is_contiguous()):
            raise ValueError("a copy needs contiguous tensors of one size")
        if size == 0:
            return
        to, start = target.data_ptr(), source.data_ptr()
        if target.is_cuda and source.is_cuda:
            _cuda.copy(self.handle, to, start, size)
            return
        upload, by_kernel = target.is_cuda, self._urgent and (to | start | size) % 4 == 0
        for offset, length, mapped in self._pinned.runs(start if upload else to, size):
            if not by_kernel:
                _cuda.copy(self.handle, to + offset, start + offset, length)
            elif upload:
                _cuda.copy_words(self.handle, to + offset, mapped, length)
            else:
                _cuda.copy_words(self.handle, mapped, start + offset, length)

    def record(self) -> CudaEvent:
        return CudaEvent(self.native)

    def wait(self, event: Event) -> None:
        assert isinstance(event, CudaEvent)
        event.native.wait(self.native)


class CudaDevice:
    """Implements `appliance.runner.devices.interface.Device`, for the thread that makes it.

    `compute` becomes torch's current stream there, so that what torch does to a device tensor, from
    filling it to reading it back, is in order with the operators.
    """

    def __init__(self, index: int, dtype: torch.dtype) -> None:
        self.name = f"cuda:{index}"
        self._device = torch.device(self.name)
        torch.cuda.set_device(index)
        _cuda.use_device(index)  # The kernels have a CUDA runtime of their own.
        # Otherwise cuBLAS may add up the parts of a split product in 16 bits.
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False

        self._pinned = PinnedMemory(index)
        self.compute = CudaStream(self._device, self._pinned, urgent=True)
        self.to_host = CudaStream(self._device, self._pinned)
        self.from_host = CudaStream(self._device, self._pinned)
        self._first_graph: torch.cuda.CUDAGraph | None = None
        torch.cuda.set_stream(self.compute.native)
        gpu = torch.cuda.get_device_properties(index)
        self.properties = replace(
            CUDA,
            product_name=gpu.name,
            memory_bytes=gpu.total_memory,
            shares_host_memory=bool(gpu.is_integrated),
        )
        multiprocessors, target = gpu.multi_processor_count, 10 * gpu.major + gpu.minor
        self.ops = CudaOps(self._device, dtype, self.compute.handle, multiprocessors, target)
        self.choices = self.ops.choices
        capability = f"{gpu.major}.{gpu.minor}"
        log.info("cuda_kernels", extra={"gpu": gpu.name, "capability": capability})
        if not self.ops.triton.available:
            hint = f"prefill is slower without them: build with CUDAARCHS={target}, or on this GPU"
            log.warning("triton_kernels_missing", extra={"capability": capability, "hint": hint})

    def device_buffer(self, size_bytes: int) -> Tensor:
        torch.cuda.empty_cache()  # A later capture could not free what torch has cached.
        try:
            return torch.empty(size_bytes, dtype=torch.uint8, device=self._device)
        except torch.OutOfMemoryError:
            raise ConfigError(
                f"{self.name} has no room for {size_bytes >> 20} MiB of cache: lower "
                "cache.device_mib, or end the other processes that use the GPU"
            ) from None

    def host_buffer(self, size_bytes: int) -> Tensor:
        with _pinning(size_bytes, "a step's inputs and results"):
            return self._pinned.allocate(size_bytes)

    def host_tier(self, size_bytes: int) -> Tensor:
        try:
            return self._pinned.allocate_in_background(size_bytes)
        except OSError as error:
            raise ConfigError(
                f"cannot map {size_bytes >> 20} MiB of host memory ({error}): lower cache.host_mib"
            ) from None

    def usable_bytes(self, tier: Tensor) -> tuple[int, bool]:
        return self._pinned.progress(tier)

    def keep_on_host(self, table: Linear) -> Linear:
        assert isinstance(table, DeviceMatrix)
        codes = table.codes.view(torch.uint8).flatten()
        with _pinning(codes.nbytes, "the input embeddings"):
            memory, address = self._pinned.allocate_mapped(codes.nbytes)
        memory.copy_(codes)
        return dataclasses.replace(table, codes=memory, mapped_codes=address)

    def free_bytes(self) -> int:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        # Where the GPU shares the host's memory, CUDA counts the reclaimable page cache as used.
        is_shared = self.properties.shares_host_memory
        free = free_ram_bytes() if is_shared else torch.cuda.mem_get_info(self._device)[0]
        # This counts twice, as torch may still hold a smaller block when a larger one is asked for.
        return free - 2 * self.ops.borrowed_bytes

    def synchronize(self) -> None:
        """Raises if a kernel has failed, after which nothing runs in this process any more."""
        torch.cuda.synchronize()

    def seconds(self, work: Callable[[], None]) -> float:
        """Returns how long the GPU takes for what `work` enqueues."""
        began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        # While the GPU sleeps, the host gets ahead of it, as in a real step.
        torch.cuda._sleep(HEAD_START_CYCLES)  # type: ignore[no-untyped-call]
        began.record()
        work()
        ended.record()
        torch.cuda.synchronize()
        return float(began.elapsed_time(ended)) / 1000

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """`work` must have run just before. The tensors that it names must outlive the replay.

        Drop old replays before capturing new ones, and not after. When any graph is destroyed,
        torch frees the cuBLAS workspace that all graphs of its stream point at.
        """
        graph = torch.cuda.CUDAGraph()
        # Graphs run one at a time and keep no results, so one pool serves whatever a library
        # allocates in them. The first graph is kept so that the pool stays.
        pool = self._first_graph.pool() if self._first_graph else None
        collecting = gc.isenabled()
        gc.disable()  # Destroying an old graph would invalidate the capture.
        try:
            # By default a capture forbids other threads' calls too, and one may be pinning memory.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                work()
            except BaseException:
                with contextlib.suppress(RuntimeError):  # Its error would only hide the cause.
                    graph.capture_end()
                raise
            graph.capture_end()
        finally:
            if collecting:
                gc.enable()
        self._first_graph = self._first_graph or graph
        return graph.replay


@contextlib.contextmanager
def _pinning(size_bytes: int, purpose: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        problem = f"cannot pin {size_bytes >> 20} MiB of host memory for {purpose} ({error})"
        raise ConfigError(f"{problem}: free some RAM") from None
