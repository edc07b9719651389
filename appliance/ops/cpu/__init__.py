"""The operators on the native CPU kernels."""

from appliance.ops.cpu.operators import CpuOps

__all__ = ["CpuOps"]
