"""An NVIDIA GPU as a `Device`. This imports in a CPU-only build too."""

from appliance.worker.cuda_device.discovery import cuda_available, open_cuda, require_supported

__all__ = ["cuda_available", "open_cuda", "require_supported"]
