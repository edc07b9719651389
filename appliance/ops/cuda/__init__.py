"""Runs the operators on an NVIDIA GPU. Importing this fails in a CPU-only build."""

from appliance.ops.cuda.operators import CudaOps

__all__ = ["CudaOps"]
