"""The activation functions on torch's operators, for the reference and the vision encoder."""

from torch import Tensor
from torch.nn import functional

from appliance.ops.interface import Gate
from appliance.spec.encoder import VisionActivation


def activate(x: Tensor, activation: Gate | VisionActivation | None) -> Tensor:
    match activation:
        case "silu":
            return functional.silu(x)
        case "gelu" | "gelu_tanh":
            return functional.gelu(x, approximate="none" if activation == "gelu" else "tanh")
        case "quick_gelu":
            return x * (1.702 * x).sigmoid()
        case "sigmoid":
            return x.sigmoid()
    return x.relu() if activation == "relu" else x
