"""Makes the memory plan of a start without a device, from estimates of what would be free."""

from appliance.capacity.devices import DeviceProperties
from appliance.capacity.memory import (
    check_weights_fit,
    device_weight_bytes,
    divide_memory,
    estimated_gpu_bytes,
    host_table_bytes,
    least_capacity,
    plan_capacity,
)
from appliance.capacity.pools import Capacity
from appliance.capacity.rules import check_draft, check_rules
from appliance.spec.drafts.models import Models
from appliance.wire import Launch


def estimate(launch: Launch, models: Models, device: DeviceProperties, ram_bytes: int) -> Capacity:
    """`ram_bytes` is the free RAM before the start. Raises ConfigError where a start would."""
    spec, gpu_bytes = models.target, 0
    check_rules(spec, launch, device)
    check_draft(models, launch, device)
    weight_bytes = device_weight_bytes(models, launch.model, device)
    if device.memory_bytes is None:
        check_weights_fit(weight_bytes, ram_bytes, "this machine's RAM")
        ram_bytes -= weight_bytes
    else:
        check_weights_fit(weight_bytes, device.memory_bytes, "the GPU")
        gpu_bytes = estimated_gpu_bytes(models, launch.model, device)
        ram_bytes -= host_table_bytes(spec, launch.model, device)
    least = least_capacity(spec, launch, device)
    tiers = divide_memory(least, launch.cache, device, ram_bytes=ram_bytes, gpu_bytes=gpu_bytes)
    return plan_capacity(least, launch, tiers)
