"""Runs checks on a device and on the reference, and compares their results."""

import logging
import time

import torch

from appliance.errors import ConfigError
from appliance.ops.reference import ReferenceOps
from appliance.runner.devices.interface import Device
from appliance.runner.kernel_checks.checks import Check, checks_for
from appliance.runner.kernel_checks.inputs import Inputs
from appliance.runner.kernel_checks.usage import Usage

# An error is divided by the result's root mean square plus the value's own size. Rounding to 16 or
# 8 bits stays well below this limit, and a wrong kernel is off by about 1.
TOLERANCE = 0.05

log = logging.getLogger(__name__)


class SelftestError(RuntimeError):
    """The device does not compute what it should. The message names the kernel."""


def check_used_kernels(device: Device, usage: Usage) -> None:
    """Checks the default kernels that a model uses, one graph replay and a copy each way."""
    began, checks = time.monotonic(), checks_for(usage)
    for name, check in checks.items():
        compare(device, name, check, device.ops.dtype)
    seconds = round(time.monotonic() - began, 2)
    log.info("selftest_passed", extra={"checks": len(checks), "seconds": seconds})


def compare(device: Device, name: str, check: Check, half: torch.dtype, seed: int = 0) -> float:
    """Returns the largest error of one check. `half` is the type of 16-bit weights."""
    expected = check(Inputs(ReferenceOps("cpu", device.ops.dtype), None, half, seed))
    try:
        results = [result.cpu() for result in check(Inputs(device.ops, device, half, seed))]
    except ConfigError:
        raise
    except (RuntimeError, ValueError) as error:
        raise SelftestError(f"selftest: {name} fails on {device.name}: {error}") from error
    worst = max(map(largest_error, results, expected))
    if worst > TOLERANCE:
        raise SelftestError(
            f"selftest: {name} on {device.name} differs from the reference by {worst:.2g} "
            f"(allowed: {TOLERANCE}); the kernel, the driver or the hardware is at fault"
        )
    return worst


def largest_error(result: torch.Tensor, expected: torch.Tensor) -> float:
    if not expected.is_floating_point():
        return 0 if torch.equal(result, expected) else torch.inf
    result, expected = result.float(), expected.float()
    scale = expected.square().mean().sqrt() + expected.abs()
    return float(((result - expected).abs() / scale).nan_to_num(torch.inf, torch.inf).max())
