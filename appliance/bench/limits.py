"""Measures the rates at which a device reads memory, multiplies matrices and loads from the host.

None of the model's kernels takes part, so that a slow kernel cannot lower its own limit.
"""

import time
from functools import partial
from typing import TYPE_CHECKING, cast

import torch
from msgspec import Struct

from appliance.runner.devices.cpu import CpuDevice
from appliance.runner.devices.interface import Device
from appliance.system.resources import MIB

if TYPE_CHECKING:
    from appliance.runner.devices.cuda import CudaDevice

REPEATS = 5
GPU_COPY_BYTES = 1024 * MIB  # far more than the L2 cache holds
HOST_COPY_BYTES = 256 * MIB
MATMUL_SIZES = (256, 1024, 2048, 4096, 8192)
MATMUL_SECONDS = 0.005  # a product that takes this long keeps the whole GPU busy


class Limits(Struct, frozen=True):
    """Bandwidths are in bytes a second. Rates count a multiply-add as two operations."""

    memory_bandwidth: float
    host_bandwidth: float  # of copies from the host tier to the device
    matmul_rate: float  # with 16-bit weights
    narrow_matmul_rate: float  # in int8 on a CPU, and in FP8 on a GPU


def measure_limits(device: Device) -> Limits:
    """Call this before the cache takes the device's memory."""
    most_bytes = max(device.free_bytes() // (16 * MIB), 1) * MIB
    host_bandwidth = _host_bandwidth(device, min(HOST_COPY_BYTES, most_bytes))
    if isinstance(device, CpuDevice):
        bandwidth, rate, int8_rate = device.ops.measure_limits()
        return Limits(bandwidth, host_bandwidth, rate, int8_rate)
    gpu, size = cast("CudaDevice", device), min(GPU_COPY_BYTES, most_bytes)
    copy = partial(gpu.compute.copy, gpu.device_buffer(size), gpu.device_buffer(size))
    bandwidth = 2 * size / min(gpu.seconds(copy) for _ in range(REPEATS))  # it reads and writes
    rate = _gpu_matmul_rate(gpu)
    # Tensor cores that have FP8 run it at twice their 16-bit rate.
    return Limits(bandwidth, host_bandwidth, rate, 2 * rate if gpu.choices.has_fp8 else rate)


def _host_bandwidth(device: Device, size: int) -> float:
    target, source = device.device_buffer(size), device.host_buffer(size)
    seconds = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        device.from_host.copy(target, source)
        device.from_host.record().wait()
        seconds.append(time.perf_counter() - began)
    return size / min(seconds)


def _gpu_matmul_rate(gpu: "CudaDevice") -> float:
    """Returns cuBLAS's best rate on square matrices in bfloat16."""
    rate = 0.0
    for size in MATMUL_SIZES:
        square = torch.randn(size, size).to(gpu.ops.device, torch.bfloat16)
        out = torch.empty_like(square)

        def multiply(square: torch.Tensor = square, out: torch.Tensor = out) -> None:
            torch.mm(square, square, out=out)

        seconds = min(gpu.seconds(multiply) for _ in range(REPEATS))
        rate = max(rate, 2 * size**3 / seconds)
        if seconds >= MATMUL_SECONDS:
            break
    return rate
