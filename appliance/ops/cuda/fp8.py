"""Rounds activations to FP8, and multiplies them by a matrix that has one scale for each output."""

import torch
from torch import Tensor

from appliance.ops import _cuda
from appliance.ops.cuda.arguments import address, matrix
from appliance.ops.cuda.grouped_matmul import Operand
from appliance.ops.cuda.weights import DeviceMatrix


def fp8_token_bytes(inputs: int, groups: int) -> int:
    return inputs + 4 * groups


def fp8_operand(room: Tensor, tokens: int, inputs: int, groups: int) -> Operand:
    """Lays out the codes and the scales of rounded activations at the start of these bytes."""
    middle, end = tokens * inputs, tokens * fp8_token_bytes(inputs, groups)
    codes, scales = room[:middle].view(torch.float8_e4m3fn), room[middle:end].view(torch.float32)
    return Operand(codes.view(tokens, inputs), scales.view(groups, tokens))


def rounding_target(operand: Operand) -> _cuda.Rounded:
    codes, scales = operand
    assert scales is not None
    return _cuda.Rounded(address(codes, codes.dtype), address(scales, torch.float32), len(scales))


def round_to_fp8(context: _cuda.Context, x: Tensor, groups: int, room: Tensor) -> Operand:
    operand = fp8_operand(room, len(x), x.shape[1], groups)
    _cuda.round_to_fp8(context, rounding_target(operand), matrix(x), _cuda.Activation.none)
    return operand


def multiply_with_cublas(out: Tensor, x: Operand, weight: DeviceMatrix, room: Tensor) -> None:
    """cuBLAS gives only contiguous 16-bit results, so others pass through `room`, of that type."""
    assert x.scales is not None
    assert weight.scales is not None
    is_direct = out.is_contiguous() and out.dtype == room.dtype
    # With a multiple of four tokens, each slice's scales are aligned to 16 bytes.
    most = len(out) if is_direct else len(room) // weight.outputs // 4 * 4
    for first in range(0, len(out), most):
        tokens = slice(first, first + most)
        result = out if is_direct else room[: out[tokens].numel()].view(-1, weight.outputs)
        # torch recognizes a scale for each row by the shapes [tokens, 1] and [1, outputs].
        scales = x.scales[0, tokens].view(-1, 1), weight.scales[0]
        operands = x.values[tokens], weight.codes[0].T, *scales
        torch.ops.aten._scaled_mm.out(*operands, weight.bias, None, result.dtype, out=result)
        if not is_direct:
            out[tokens].copy_(result)
