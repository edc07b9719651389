"""Turns the modules of quantized checkpoints into `Quantized`, with no change to their values."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from appliance.errors import ConfigError
from appliance.model.loader.reader import read
from appliance.ops.interface import Quantized
from appliance.spec.formats import Format
from appliance.spec.safetensors import Stored

# These nibbles of an AWQ word hold its eight outputs, in order.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
# Each FP4 format has a type for its scales, and a first byte value that is NaN or negative.
_FP4_SCALES = {"nvfp4": (torch.float8_e4m3fn, 0x7F), "mxfp4": (torch.float8_e8m0fnu, 0xFF)}


class Unpacked(NamedTuple):
    weight: Quantized
    order: Tensor | None  # column i takes input order[i], or input i if this is None


def unpack(module: Mapping[str, Stored], form: Format, outputs: int, inputs: int) -> Unpacked:
    if form.kind in _FP4_SCALES:
        return Unpacked(_fp4(module, form, outputs), None)
    zeros = None
    match form.packing:
        case "rows":
            codes, scales = _row_codes(module, form), read(module["weight_scale"], torch.float32)
            if form.group:
                scales = scales.view(math.ceil(outputs / form.group_rows), -1)
                scales = scales.repeat_interleave(form.group_rows, 0)[:outputs]
            else:
                scales = scales.view(-1, 1).expand(outputs, 1)
            if form.zeros:
                zeros = _nibbles(read(module["weight_zero_point"]).T)[:, :outputs].T
        case "gptq" | "gptq_v2":
            codes = _packed_codes(read(module["qweight"]).T, form)
            scales = read(module["scales"], torch.float32).T
            if form.zeros:
                # GPTQ v1 stores each zero minus one, subtracted from whole words with borrow.
                ones = 0x1111_1111 if form.packing == "gptq" else 0
                zeros = _nibbles(read(module["qzeros"]) + ones)[:, :outputs].T
        case "awq":
            codes, zeros = (
                _awq_nibbles(read(module[part]))[:, :outputs].T for part in ("qweight", "qzeros")
            )
            scales = read(module["scales"], torch.float32).T

    group, order = form.group or inputs, None
    if group_of := module.get("g_idx") or module.get("weight_g_idx"):
        groups, order = read(group_of).sort(stable=True)
        if not torch.equal(groups, torch.arange(inputs, dtype=torch.int32) // group):
            raise ConfigError(f"{group_of.path}: {group_of.name} does not make groups of {group}")
        if torch.equal(order, torch.arange(inputs)):
            order = None
        else:
            codes, order = codes[:, order], order.int()

    def even(by_group: Tensor) -> Tensor:
        length = form.loaded_group(inputs)
        return by_group.repeat_interleave(group // length, 1)[:, : inputs // length].contiguous()

    zeros = None if zeros is None else even(zeros)
    weight = Quantized(form.kind, codes.contiguous(), even(scales), zeros, form.rounds_inputs)
    return Unpacked(weight, order)


def _row_codes(module: Mapping[str, Stored], form: Format) -> Tensor:
    if "weight" in module:
        return read(module["weight"])
    return _packed_codes(read(module["weight_packed"]), form)


def _packed_codes(words: Tensor, form: Format) -> Tensor:
    """Splits rows of words into codes, each of which is stored plus half its range."""
    if form.kind == "int4":
        return _nibbles(words)
    return (words.contiguous().view(torch.uint8) ^ 128).view(torch.int8)


def _fp4(module: Mapping[str, Stored], form: Format, outputs: int) -> Quantized:
    codes = _nibbles(read(module.get("weight_packed") or module["weight"]))
    stored, (dtype, first_invalid) = module["weight_scale"], _FP4_SCALES[form.kind]
    scales = read(stored).view(torch.uint8)
    if int(scales.max()) >= first_invalid:
        raise ConfigError(f"{stored.path}: {stored.name} has a scale that is NaN or negative")
    if form.kind == "mxfp4":
        return Quantized("mxfp4", codes, scales.view(dtype))
    # compressed-tensors divides by its overall scale, and ModelOpt multiplies.
    stored = module.get("weight_global_scale") or module["weight_scale_2"]
    overall = read(stored, torch.float32).flatten()
    overall = overall.reciprocal() if "weight_global_scale" in module else overall
    if not overall.isfinite().all():
        raise ConfigError(f"{stored.path}: {stored.name} makes weights that are not finite")
    by_output = overall.repeat_interleave(outputs // len(overall))
    return Quantized("nvfp4", codes, scales.view(dtype), None, form.rounds_inputs, by_output)


def _nibbles(words: Tensor) -> Tensor:
    """Splits rows of integers into rows of 4-bit values in uint8, from the lowest bits up."""
    octets = words.flatten().view(torch.uint8).view(len(words), -1)
    # Spreading each byte over an int16 is several times as fast as interleaving two tensors.
    pairs = octets.to(torch.int16)
    return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)


def _awq_nibbles(words: Tensor) -> Tensor:
    return _nibbles(words).view(*words.shape, 8)[:, :, _AWQ_NIBBLES].flatten(1)
