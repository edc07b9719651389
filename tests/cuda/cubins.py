"""The Triton kernels on the emulated GPU, where a cubin is only a label and its source is run."""

import functools

import msgspec

from csrc.triton.declaration import specializations
from tests.cuda import interpreter

HIDDEN_ARGUMENTS = [0, 0]  # Triton's two pointers to scratch memory.


@functools.cache
def kernels_by_label(target):
    return {kernel.label: kernel for kernel in specializations(target)}


def emulated_cubin(kernel, shared_bytes=0):
    """Returns the manifest's entry, and an image as tests/cuda/emulator/driver.cpp takes it."""
    from appliance.ops.cuda.triton import CubinEntry  # It needs the emulated native module.

    entry = msgspec.convert(kernel.manifest_entry(kernel.tiles.warps, shared_bytes), CubinEntry)
    sizes = ["4" if p.type in ("i32", "fp32") else "8" for p in kernel.parameters]
    return entry, f"{''.join(sizes)}{'8' * len(HIDDEN_ARGUMENTS)} {kernel.label}".encode()


@functools.cache
def read_cubins(target):
    return [emulated_cubin(kernel) for kernel in kernels_by_label(target).values()]


def enqueue(gpu, launch):
    """Takes a launch as the emulated driver has described it."""
    major, minor = gpu.capability
    kernel = kernels_by_label(10 * major + minor)[launch["label"]]
    arguments, hidden = launch["arguments"][:-2], launch["arguments"][-2:]
    assert hidden == HIDDEN_ARGUMENTS
    work = kernel, launch["grid"], arguments, gpu.memory.holds, gpu.controls.order
    gpu.launch(gpu.streams[launch["stream"]], kernel.name, lambda: interpreter.run(*work))
