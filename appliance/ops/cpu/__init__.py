"""Implements the operators with the native CPU kernels in csrc/cpu."""

from appliance.ops.cpu.operators import CpuOps

__all__ = ["CpuOps"]
