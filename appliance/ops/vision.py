"""The vision encoder's matrix products and attention, on torch's own operators.

An encoder runs once for each image, on thousands of patches, and its sizes fit none of our kernels.
Unlike those of `Ops`, these operators allocate their results and cannot be captured.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from appliance.ops.activations import activate
from appliance.spec.encoder import VisionActivation

# The math backend would hold all scores at once, and cuDNN compiles a kernel for each new shape.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
# oneDNN applies these activations while it stores a product. Each has a name and an algorithm.
_FUSED: dict[VisionActivation | None, tuple[str, str]] = {
    "silu": ("swish", ""),
    "gelu": ("gelu", "none"),
    "gelu_tanh": ("gelu", "tanh"),
}
_USUAL_ROWS = 1024  # oneDNN chooses a weight's layout for inputs of about this many rows
_SCORES_PER_THREAD = 1 << 20  # with fewer, starting the threads of each operator costs too much


class DenseWeight(NamedTuple):
    matrix: Tensor
    bias: Tensor | None


class VisionOps:
    """A GPU computes in the model's 16-bit type, and so does a CPU that has bfloat16 arithmetic.

    Any other CPU computes in float32, since it would only emulate 16-bit arithmetic.
    """

    def __init__(self, device: torch.device, half: torch.dtype) -> None:
        self.device, on_cpu = device, device.type == "cpu"
        is_native = half == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
        self.dtype = half if is_native or not on_cpu else torch.float32
        is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
        # torch's default for float32 is MKL, which is half as fast as oneDNN on AMD's processors.
        self._uses_onednn = on_cpu and is_x86 and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
        # Without AMX, torch's flash attention multiplies bfloat16 more slowly than float32.
        self._attends_in_blocks = on_cpu and is_native and not torch.cpu._is_amx_tile_supported()

    def pack(self, matrix: Tensor, bias: Tensor | None) -> DenseWeight:
        """Takes an `[outputs, inputs]` matrix and its bias from host memory."""
        matrix = matrix.contiguous().to(self.device, self.dtype)
        if self._uses_onednn:
            matrix = torch.ops.mkldnn._reorder_linear_weight(matrix, _USUAL_ROWS)
        return DenseWeight(matrix, None if bias is None else bias.to(self.device, self.dtype))

    def linear(
        self, x: Tensor, weight: DenseWeight, activation: VisionActivation | None = None
    ) -> Tensor:
        x = x.to(self.dtype)
        if not self._uses_onednn:
            return activate(functional.linear(x, *weight), activation)
        name, algorithm = _FUSED.get(activation, ("none", ""))
        y: Tensor = torch.ops.mkldnn._linear_pointwise(x, *weight, name, [], algorithm)
        return y if activation in _FUSED else activate(y, activation)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Attends with no mask. Each tensor is `[sequences, tokens, heads, head_size]`."""
        by_head = [x.transpose(1, 2) for x in (queries, keys, values)]
        if self._attends_in_blocks and len(queries) == 1:
            queries, keys, values = (x[0] for x in by_head)
            return _attend_in_blocks(queries, keys, values, scale).transpose(0, 1).unsqueeze(0)
        with sdpa_kernel(_ATTENTION_BACKENDS):
            queries, keys, values = by_head
            attended = functional.scaled_dot_product_attention(queries, keys, values, scale=scale)
        return attended.transpose(1, 2)


def _attend_in_blocks(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """Attends with plain bfloat16 products. Each tensor is `[heads, tokens, head_size]`.

    A score of 30 that is rounded to bfloat16 would be off by up to 6% of its weight. So the scores
    are computed twice. The second product subtracts each query's largest score before it rounds,
    which leaves the scores that matter close to zero, and therefore precise.
    """
    head_size, length = queries.shape[2], keys.shape[1]
    out = torch.empty(queries.shape, dtype=queries.dtype)
    heads, rows = torch.get_num_threads(), max(64, _SCORES_PER_THREAD // length)
    factor = scale * math.log2(math.e)
    for first in range(0, len(queries), heads):
        group = slice(first, first + heads)
        # A further element of one in each key adds that of the query to its scores. In each value,
        # it makes the last product give the sum of the weights too.
        padded_keys, padded_values = (
            functional.pad(x[group], (0, 2), value=1) for x in (keys, values)
        )
        padded_keys = padded_keys.mT.contiguous()
        for block, target in zip(
            functional.pad(queries[group], (0, 2)).split(rows, 1),  # type: ignore[no-untyped-call]
            out[group].split(rows, 1),  # type: ignore[no-untyped-call]
            strict=True,
        ):
            block[..., head_size] = -torch.bmm(block, padded_keys).amax(2)
            weights = torch.bmm(block, padded_keys).mul_(factor).exp2_()
            sums = torch.bmm(weights, padded_values)
            torch.div(sums[..., :head_size], sums[..., head_size, None], out=target)
    return out
