"""Describes a model folder from its configs and its tensors' headers, without importing torch."""

from appliance.spec.checkpoint import check_checkpoint
from appliance.spec.families.registry import load_spec
from appliance.spec.model import ModelSpec

__all__ = ["ModelSpec", "check_checkpoint", "load_spec"]
