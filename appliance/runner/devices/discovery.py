"""Finds the GPU, and says what to fix where there is one that cannot be used."""

import ctypes
import os
from importlib.util import find_spec
from pathlib import Path

import torch

from appliance.capacity.rules import OR_CPU
from appliance.errors import ConfigError
from appliance.runner.devices.interface import Device

_SYSTEM = Path("/")


def cuda_available() -> bool:
    """Says whether the machine has a GPU, even one that `open_cuda` will refuse."""
    return _count_gpus() > 0


def open_cuda(name: str, dtype: torch.dtype) -> Device:
    """`name` is "cuda" or "cuda:N". The calling thread is the one that may use the device."""
    index, count = int(name.partition(":")[2] or 0), _count_gpus()
    if index >= count:
        seen = f"only {count} GPU{'s are' if count > 1 else ' is'}" if count else "no GPU is"
        raise ConfigError(
            f'engine.device is "{name}", but {seen} visible to CUDA: check nvidia-smi and '
            f"CUDA_VISIBLE_DEVICES, {OR_CPU}"
        )
    if find_spec("appliance.ops._cuda") is None:
        raise ConfigError(
            "there is a GPU, but appliance was built without its CUDA kernels: use `make run`, "
            f"which fetches nvcc, or reinstall with nvcc on PATH, {OR_CPU}"
        )
    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        raise ConfigError(
            f"there is a GPU, but torch {torch.__version__} is a CPU-only build: install one "
            f"with CUDA (pip install --force-reinstall torch), {OR_CPU}"
        )
    if not torch.cuda.is_available():
        raise ConfigError(
            f"there is a GPU, but torch cannot use it: its CUDA {torch.version.cuda} may need a "
            f"newer NVIDIA driver (580 for CUDA 13), {OR_CPU}"
        )
    gpu = torch.cuda.get_device_properties(index)
    if gpu.major < 8:
        raise ConfigError(
            f"{gpu.name} has compute capability {gpu.major}.{gpu.minor}: use a GPU with 8.0 or "
            f"more (RTX 30, A100 or newer), {OR_CPU}"
        )
    from appliance.runner.devices.cuda import CudaDevice  # It imports the CUDA kernels.

    return CudaDevice(index, dtype)


def _count_gpus() -> int:
    """Asks the driver itself, since a CPU-only torch knows of no GPU."""
    has_node = any(_SYSTEM.glob("dev/nvidia[0-9]*"))
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        problem, is_there = "libcuda.so.1 is missing", has_node
    else:
        count = ctypes.c_int(0)
        status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
        if status == 0:
            return count.value
        problem, is_there = f"the driver fails with CUDA error {status}", has_node
        # The first program to use the GPU after a boot makes these files, but not in a sandbox.
        if not (has_node and (_SYSTEM / "dev/nvidia-uvm").exists()):
            problem = "/dev lacks its files (`nvidia-smi && nvidia-modprobe -u -c 0` makes them)"
            is_there = any(_SYSTEM.glob("proc/driver/nvidia/gpus/*"))
    if is_there and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        raise ConfigError(
            f"there is a GPU, but {problem}: check nvidia-smi, CUDA_VISIBLE_DEVICES, the "
            f"container's GPU access and engine.sandbox, {OR_CPU}"
        )
    return 0
