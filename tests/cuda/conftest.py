"""These tests run on the emulated GPU, or with APPLIANCE_TEST_GPU=1 on the real one."""

import contextlib
import gc

import pytest
import torch

from appliance.runner.devices.discovery import open_cuda
from tests.cuda.double import ON_REAL_GPU, EmulatedGpu


@pytest.fixture
def gpu(request):
    """Yields the emulated GPU, or None on a real one. An indirect parameter gives its options."""
    threads = torch.get_num_threads()
    options = getattr(request, "param", {})
    with contextlib.nullcontext() if ON_REAL_GPU else EmulatedGpu(**options) as emulated:
        yield emulated
    torch.set_num_threads(threads)
    if ON_REAL_GPU and torch.cuda.memory_allocated() > 1 << 30:
        gc.collect()  # An engine has reference cycles, and may hold all the GPU's memory.


@pytest.fixture
def emulator():
    """Returns the class of emulated GPUs, and skips the test on a real one."""
    if ON_REAL_GPU:
        pytest.skip("needs the emulated GPU")
    return EmulatedGpu


@pytest.fixture
def device(gpu):
    return open_cuda("cuda", torch.bfloat16)
