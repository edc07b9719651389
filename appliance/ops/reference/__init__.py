"""The operators in plain torch: what the native kernels are held against."""

from appliance.ops.reference.operators import ReferenceOps, dequantize

__all__ = ["ReferenceOps", "dequantize"]
