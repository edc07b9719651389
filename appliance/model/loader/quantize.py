"""Rounds a 16-bit matrix to low-bit codes at load, with no calibration data."""

from typing import Literal

import torch
from torch import Tensor

from appliance.ops.interface import Quantized

INT8_GROUPS = (128, 64, 32)  # the first size that divides the inputs is used
INT4_GROUP = 32
# These are the levels that a group's largest weight may be scaled to. Past 8 it is clipped, which
# leaves finer steps for the other weights.
INT4_EXTREMES = (7.0, 7.5, 8.0, 8.5, 9.0)
LARGEST_FP8 = torch.finfo(torch.float8_e4m3fn).max
SLICE_WEIGHTS = 1 << 18  # with this many at a time, the temporaries stay in the CPU's cache


def quantize(weight: Tensor, kind: Literal["int8", "int4", "fp8"]) -> Quantized:
    outputs, inputs = weight.shape
    if kind == "int8":
        group = next(size for size in INT8_GROUPS if inputs % size == 0)
        rounding, dtype = _round_int8, torch.int8
    elif kind == "fp8":  # every GPU with FP8 arithmetic supports one scale for each output
        group, rounding, dtype = inputs, _round_fp8, torch.float8_e4m3fn
    else:
        group, rounding, dtype = INT4_GROUP, _round_int4, torch.uint8
    groups = weight.reshape(-1, group)
    codes = torch.empty(groups.shape, dtype=dtype)
    scales = torch.empty(len(groups), 1)
    step = max(1, SLICE_WEIGHTS // group)
    for first in range(0, len(groups), step):
        part = slice(first, first + step)
        codes[part], scales[part] = rounding(groups[part].float())
    return Quantized(kind, codes.view(outputs, inputs), scales.view(outputs, -1))


def _round_int8(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = groups.abs().amax(1, keepdim=True) / 127
    return (groups * _inverse(scales)).round_(), scales


def _round_fp8(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = groups.abs().amax(1, keepdim=True) / LARGEST_FP8
    return groups * _inverse(scales), scales  # the conversion to codes rounds


def _round_int4(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Tries a few step sizes, and gives each its least-squares scale."""
    low, high = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
    # Levels run from -8 to 7, so the scale's sign puts the largest weight on the longer side.
    unit = groups * -_inverse(torch.where(high > -low, high, low))
    fits = []
    for extreme in INT4_EXTREMES:
        levels = (unit * extreme).round_().clamp_(-8, 7)
        overlap = (levels * groups).sum(1)
        scale = overlap * _inverse(levels.square_().sum(1))
        fits.append((scale, scale * overlap))  # the second is the reduction in squared error
    scales, gains = (torch.stack(column, 1) for column in zip(*fits, strict=True))
    best = gains.argmax(1, keepdim=True)
    levels = (unit * torch.tensor(INT4_EXTREMES)[best]).round_().clamp_(-8, 7)
    return levels.add_(8), scales.gather(1, best)


def _inverse(values: Tensor) -> Tensor:
    return values.reciprocal().nan_to_num_(posinf=0, neginf=0)
