"""Converts tensors and layers to the kernels' arguments, and checks every address on the way."""

import torch
from torch import Tensor

from appliance.ops import _cuda
from appliance.ops.interface import Attention, Batch, DeltaNet, LayerCache, Mamba, Norm
from appliance.ops.sampling import Draws

TYPES = {
    torch.bfloat16: _cuda.Type.bfloat16,
    torch.float16: _cuda.Type.float16,
    torch.float32: _cuda.Type.float32,
    torch.int32: _cuda.Type.int32,
}
_NO_MATRIX = _cuda.Matrix(0, _cuda.Type.float32, 0, 0, 0)
_NO_NORM = _cuda.Norm(0, 0)


def device_address(tensor: Tensor) -> int:
    if not tensor.is_cuda:
        raise ValueError("a CUDA kernel was given a tensor in host memory")
    return tensor.data_ptr()


def address(tensor: Tensor | None, dtype: torch.dtype = torch.int32) -> int:
    if tensor is None:
        return 0
    if tensor.dtype != dtype or not tensor.is_contiguous():
        raise ValueError(f"a CUDA kernel needs a contiguous {dtype} tensor, not {tensor.dtype}")
    return device_address(tensor)


def matrix(tensor: Tensor | None) -> _cuda.Matrix:
    if tensor is None:
        return _NO_MATRIX
    (rows, width), (stride, inner_stride) = tensor.shape, tensor.stride()
    if inner_stride != 1 and width > 1:
        raise ValueError("a CUDA kernel needs unit stride along a matrix's width")
    stride_bytes = stride * tensor.itemsize if rows > 1 else 0  # One row may have any stride.
    return _cuda.Matrix(device_address(tensor), TYPES[tensor.dtype], rows, width, stride_bytes)


def norm(layer: Norm | None) -> _cuda.Norm:
    if layer is None:
        return _NO_NORM
    weight = address(layer.weight, torch.float32)
    if weight % 16:
        raise ValueError("a norm's weight must be aligned to 16 bytes")
    return _cuda.Norm(weight, layer.eps)


def attention(layer: Attention) -> _cuda.Attention:
    sizes = layer.heads, layer.kv_heads, layer.head_size
    least_scales = layer.fp8_scales or (0.0, 0.0)
    is_fp8, sinks = layer.fp8_scales is not None, address(layer.sinks, torch.float32)
    return _cuda.Attention(*sizes, layer.scale, layer.window, is_fp8, *least_scales, sinks)


def delta_net(layer: DeltaNet) -> _cuda.DeltaNet:
    sizes = layer.key_heads, layer.value_heads, layer.key_size, layer.value_size
    decay, decay_bias = (address(x, torch.float32) for x in (layer.decay, layer.decay_bias))
    return _cuda.DeltaNet(*sizes, matrix(layer.taps), decay, decay_bias, norm(layer.norm))


def mamba(layer: Mamba) -> _cuda.Mamba:
    sizes = layer.heads, layer.groups, layer.head_size, layer.state_size
    vectors = layer.taps_bias, layer.decay, layer.step_bias, layer.skip
    bias, decay, step_bias, skip = (address(x, torch.float32) for x in vectors)
    return _cuda.Mamba(*sizes, matrix(layer.taps), bias, decay, step_bias, skip, norm(layer.norm))


def cache(layer: LayerCache) -> _cuda.Cache:
    return _cuda.Cache(device_address(layer.blocks), layer.blocks.stride(0), matrix(layer.table))


def batch(
    tokens: Batch, sequences: int | None = None, visible_ends: Tensor | None = None
) -> _cuda.Batch:
    """With `sequences`, the batch ends after so many. Without `visible_ends`, it is causal."""
    return _cuda.Batch(
        tokens.rows.numel() if sequences is None else sequences,
        address(tokens.rows),
        address(tokens.offsets),
        address(tokens.lengths),
        address(tokens.token_rows),
        address(tokens.positions),
        address(tokens.drafted),
        address(tokens.positions if tokens.rope_rows is None else tokens.rope_rows),
        address(visible_ends),
    )


def longest_chunk(tokens: Batch) -> int:
    """Returns the most tokens that a sequence has in the batch, or may have in a replay of it."""
    if tokens.spans:
        return tokens.spans[-1].count
    return 1 if tokens.decodes else tokens.positions.shape[0]


def draws(drawn: Draws) -> _cuda.Draws:
    indices = address(drawn.rows), address(drawn.positions), address(drawn.mask_rows)
    return _cuda.Draws(*indices, matrix(drawn.masks), matrix(drawn.results), matrix(drawn.scratch))
