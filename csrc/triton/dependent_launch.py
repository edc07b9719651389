"""Programmatic dependent launch, by the same rules as in csrc/cuda/gpu/simt.h."""

import triton
import triton.language as tl


@triton.jit
def wait_for_earlier_kernels(target: tl.constexpr):
    """Every program must call this before it touches memory or returns."""
    if target >= 90:
        tl.extra.cuda.gdc_wait()


@triton.jit
def let_next_kernel_start(target: tl.constexpr):
    """A kernel that fills the GPU for long should call this only near its end, or not at all."""
    if target >= 90:
        tl.extra.cuda.gdc_launch_dependents()
