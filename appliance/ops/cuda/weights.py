"""Moves matrices to the GPU and puts them into the layouts of csrc/cuda/weights.cuh."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn import functional

from appliance.ops import _cuda
from appliance.ops.choices import Form, KernelChoices, MatrixWork
from appliance.ops.cuda.arguments import address
from appliance.ops.interface import Quantized

STRIP = 32  # outputs
STEP = 32  # inputs
_PIECE_VALUES = 1 << 24  # packed at a time, which bounds the temporaries
_FP4 = ("nvfp4", "mxfp4")
_BITS = {"dense": 16, "int8": 8, "fp8": 8, "int4": 4, "nvfp4": 4, "mxfp4": 4}
_FP4_BITS = ((15, 6), (12, 3), (14, 9), (13, 0))  # of each code's sign and size: see `decode_fp4`
_TOP_EXPONENT = 30  # of the largest scale in an FP4 row, where it stands for 2


@dataclass(frozen=True, slots=True, eq=False)
class DeviceMatrix:
    work: MatrixWork
    groups: int
    by_rows: bool
    codes: Tensor  # [outputs, inputs] for cuBLAS, or bytes in strips
    scales: Tensor | None = None
    output_scales: Tensor | None = None  # float32, padded to whole strips
    wide_bias: Tensor | None = None  # the same
    bias: Tensor | None = None  # a lone matrix's, as activations, for cuBLAS
    mapped_codes: int = 0  # the address by which kernels know `codes`, if those are on the host
    native: _cuda.Weights = field(init=False)

    def __post_init__(self) -> None:
        form = self.work.form.removesuffix(" by rows")
        native = _cuda.Weights(
            _cuda.Format["fp4" if form in _FP4 else form],
            self.by_rows,
            self.outputs,
            self.inputs,
            self.groups,
            self.mapped_codes or address(self.codes, self.codes.dtype),
            address(self.scales, torch.uint8 if form in _FP4 else torch.float32),
            address(self.output_scales, torch.float32),
            address(self.wide_bias, torch.float32),
        )
        object.__setattr__(self, "native", native)

    @property
    def outputs(self) -> int:
        return self.work.outputs

    @property
    def inputs(self) -> int:
        return self.work.inputs


def pack_matrix(
    weight: Tensor | Quantized,
    bias: Tensor | None,
    gated: bool,
    device: torch.device,
    dtype: torch.dtype,
    choices: KernelChoices,
) -> DeviceMatrix:
    packed = _pack_unbiased(weight, gated, device, dtype, choices)
    if bias is None:
        return packed
    wide_bias = _by_output([bias], gated, device)
    return replace(packed, wide_bias=wide_bias, bias=wide_bias[0, : len(bias)].to(dtype))


def _pack_unbiased(
    weight: Tensor | Quantized,
    gated: bool,
    device: torch.device,
    dtype: torch.dtype,
    choices: KernelChoices,
) -> DeviceMatrix:
    if isinstance(weight, Tensor):
        rows = _interleave(weight.to(device, dtype), gated).contiguous()
        return DeviceMatrix(MatrixWork("dense", len(rows), rows.shape[1], gated), 1, True, rows)
    (outputs, inputs), groups = weight.codes.shape, weight.scales.shape[1]
    work = MatrixWork("fp8 by rows", outputs, inputs, gated)
    rounds = weight.format == "fp8" and weight.rounds_inputs
    fits = rounds and choices.can_multiply_in_fp8(outputs, inputs, groups)
    if not (fits and choices.lies_by_rows(work)):
        return pack_strips([weight], None, gated, device, dtype)
    rows = _interleave(weight.codes.view(torch.uint8).to(device), gated).contiguous()
    scales = _interleave(weight.scales.to(device, torch.float32), gated).T.flatten()
    return DeviceMatrix(work, groups, True, rows.view(torch.float8_e4m3fn), scales.view(groups, -1))


def pack_strips(
    weights: Sequence[Tensor | Quantized],
    biases: Sequence[Tensor] | None,
    gated: bool,
    device: torch.device,
    dtype: torch.dtype,
) -> DeviceMatrix:
    """Matrices of one shape and format, one after another."""
    first = weights[0]
    form: Form = first.format if isinstance(first, Quantized) else "dense"
    outputs, inputs = (first.codes if isinstance(first, Quantized) else first).shape
    groups = first.scales.shape[1] if isinstance(first, Quantized) else 1
    if inputs % STEP or inputs % (groups * (16 if form == "nvfp4" else STEP)):
        raise ValueError(f"{inputs} inputs in {groups} groups do not fit {form}")
    strips = -(-outputs // STRIP)
    strip_bytes = STRIP * inputs * _BITS[form] // 8
    codes = torch.empty(len(weights), strips, strip_bytes, dtype=torch.uint8, device=device)
    scales, output_scales = None, []
    if form != "dense":
        scale_type = torch.uint8 if form in _FP4 else torch.float32
        scales = torch.empty(len(weights), strips, groups, STRIP, dtype=scale_type, device=device)

    piece = max(1, _PIECE_VALUES // (STRIP * inputs))
    for index, weight in enumerate(weights):
        if isinstance(weight, Quantized):
            assert scales is not None
            rows = weight.codes.view(torch.uint8).to(device)
            if form in _FP4:
                rows, own_scales, rest = _with_byte_scales(rows, weight)
                output_scales.append(rest)
            else:
                own_scales = _scales_with_zeros(weight, device)
            by_output = _whole_strips(_interleave(own_scales, gated))
            scales[index] = by_output.view(strips, STRIP, groups).transpose(1, 2)
        else:
            rows = weight.to(device, dtype).contiguous().view(torch.uint8)
        rows = _interleave(rows, gated)
        for strip in range(0, strips, piece):
            part = _whole_strips(rows[strip * STRIP : (strip + piece) * STRIP])
            codes[index, strip : strip + piece] = _in_lane_order(part, form)

    return DeviceMatrix(
        MatrixWork(form, outputs, inputs, gated),
        groups,
        False,
        codes,
        scales,
        _by_output(output_scales, gated, device) if output_scales else None,
        _by_output(biases, gated, device) if biases else None,
    )


def _by_output(vectors: Sequence[Tensor], gated: bool, device: torch.device) -> Tensor:
    """[matrices, outputs in whole strips] float32"""
    columns = torch.stack(list(vectors), dim=1).to(device, torch.float32)
    return _whole_strips(_interleave(columns, gated)).T.contiguous()


def _interleave(rows: Tensor, gated: bool) -> Tensor:
    return torch.stack(rows.chunk(2), dim=1).flatten(0, 1) if gated else rows


def _whole_strips(rows: Tensor) -> Tensor:
    missing = -len(rows) % STRIP
    return (functional.pad(rows, (0, 0, 0, missing)) if missing else rows).contiguous()


def _scales_with_zeros(weight: Quantized, device: torch.device) -> Tensor:
    scales = weight.scales.to(device, torch.float32)
    if weight.format != "int4":
        return scales
    zeros = 8 if weight.zeros is None else weight.zeros.to(device)
    return (scales.view(torch.int32) & ~0xF | zeros).view(torch.float32)


def _with_byte_scales(codes: Tensor, weight: Quantized) -> tuple[Tensor, Tensor, Tensor]:
    """FP4's codes, scales and output scales, with each row's scales counted from its largest.

    A byte cannot say 0, nor less than 2^-29 of the largest. Such a group gets codes of 0.
    """
    bits = weight.scales.to(codes.device, torch.float32).view(torch.int32) >> 20
    top = bits.amax(1, keepdim=True) >> 3
    scales = bits - 8 * (top - _TOP_EXPONENT)
    counts = torch.minimum(bits, scales) >= 8
    rest = (top << 23).view(torch.float32).flatten() / 2
    if weight.output_scales is not None:
        rest *= weight.output_scales.to(codes.device)
    codes = torch.unflatten(codes, 1, (scales.shape[1], -1)) * counts.unsqueeze(2)
    return codes.flatten(1), (scales * counts).to(torch.uint8), rest


def _in_lane_order(rows: Tensor, form: Form) -> Tensor:
    """From whole strips of bytes, with a code to a byte at 4 bits, to [strips, bytes]."""
    bits = _BITS[form]
    if form == "int4":
        eights = rows.view(len(rows), -1, 2, 2, 2).permute(0, 1, 4, 2, 3)  # evens, then odds
        rows = (eights[..., 0] | eights[..., 1] << 4).reshape(len(rows), -1)
    elif form in _FP4:
        pairs = rows.view(len(rows), -1, 4, 2).short().unbind(2)
        halves = torch.zeros_like(pairs[0], memory_format=torch.contiguous_format)
        for pair, (sign_bit, size_bit) in zip(pairs, _FP4_BITS, strict=True):
            halves |= (pair >> 3) << sign_bit | (pair & 7) << size_bit
        rows = halves.flatten(1).view(torch.uint8)
    strips, parts, chunk_bytes = len(rows) // STRIP, bits // 4, bits
    # [strip, g, part, output in the part, step, t, byte] to [strip, step, part, g, t, output, byte]
    chunks = rows.view(strips, 8, parts, 4 // parts, -1, 4, chunk_bytes)
    return chunks.permute(0, 4, 2, 1, 5, 3, 6).reshape(strips, -1)
