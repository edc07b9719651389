"""Compares the vision encoder's operators on the device with plain float32 arithmetic.

The check uses seeded inputs and not the model's answers, because no question about an image has an
answer that every sound model gives.
"""

import torch
from torch import Tensor

from appliance.ops.activations import activate
from appliance.ops.vision import VisionOps
from appliance.runner.kernel_checks.compare import TOLERANCE, SelftestError, largest_error
from appliance.spec.encoder import EncoderSpec, VisionActivation

_ACTIVATIONS: tuple[VisionActivation | None, ...] = None, "silu", "gelu", "gelu_tanh"
_PATCHES, _OUTPUTS = 200, 136  # neither is a multiple of a kernel's tile


def check_encoder_operators(ops: VisionOps, spec: EncoderSpec) -> float:
    """Returns the largest error at this encoder's sizes, or raises SelftestError."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=generator) * scale).to(ops.dtype).float()

    errors: dict[str, float] = {}
    x, bias = normal(_PATCHES, spec.width), normal(_OUTPUTS)
    matrix = normal(_OUTPUTS, spec.width, scale=spec.width**-0.5)
    for activation in _ACTIVATIONS:
        result = ops.linear(x.to(ops.device), ops.pack(matrix, bias), activation)
        expected = activate(x @ matrix.T + bias, activation)
        errors[f"linear layer with activation {activation}"] = largest_error(result.cpu(), expected)

    for sequences in (1, 4) if spec.layers else ():  # several sequences are windows
        qkv, scale = normal(sequences, _PATCHES // sequences, 3, 2, spec.head_size), 0.15
        queries, keys, values = qkv.unbind(2)
        weights = (torch.einsum("sqhd,skhd->shqk", queries, keys) * scale).softmax(3)
        expected = torch.einsum("shqk,skhd->sqhd", weights, values)
        queries, keys, values = qkv.to(ops.device, ops.dtype).unbind(2)
        result = ops.attend(queries, keys, values, scale)
        errors[f"attention over {sequences} sequences"] = largest_error(result.cpu(), expected)

    name, worst = max(errors.items(), key=lambda item: item[1])
    if worst > TOLERANCE:
        raise SelftestError(
            f"selftest: the vision encoder's {name} on {ops.device} differs from the reference by "
            f"{worst:.2g} (allowed: {TOLERANCE}); torch, the driver or the hardware is at fault, "
            "and model.images = false serves text alone"
        )
    return worst
