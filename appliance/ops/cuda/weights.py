"""Moves matrices to the GPU and puts them into the layouts of csrc/cuda/weights.cuh."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn import functional

from appliance.ops import _cuda
from appliance.ops.choices import Form, KernelChoices, MatrixWork
from appliance.ops.cuda.arguments import address
from appliance.ops.interface import Linear, Quantized

STRIP = 32  # A strip has this many outputs.
STEP = 32  # A step has this many inputs.
_PIECE_VALUES = 1 << 24  # This many are packed at a time, which bounds the temporary tensors.
_FP4 = ("nvfp4", "mxfp4")
_BITS = {"dense": 16, "int8": 8, "fp8": 8, "int4": 4, "nvfp4": 4, "mxfp4": 4}
# These are the positions of each FP4 pair's sign and magnitude in both halves of a word.
_FP4_BITS = ((15, 6), (12, 3), (14, 9), (13, 0))
_TOP_EXPONENT = 30  # This is the largest exponent in an FP4 scale's byte, and stands for 2.
_TOP_E4M3_EXPONENT = 127 + 8  # This is the exponent field of 448 in float32.


@dataclass(frozen=True, slots=True, eq=False)
class DeviceMatrix:
    """One matrix, or a stack of them. All tensors but 16-bit rows begin with the stack's axis."""

    work: MatrixWork
    groups: int
    by_rows: bool
    codes: Tensor  # These are rows for cuBLAS and for FP8 arithmetic, or else bytes in strips.
    scales: Tensor | None = None
    output_scales: Tensor | None = None  # These are float32, and padded to whole strips.
    wide_bias: Tensor | None = None  # So is this.
    bias: Tensor | None = None  # cuBLAS takes a lone matrix's bias in the activations' type.
    mapped_codes: int = 0  # If `codes` is in host memory, kernels know it by this address.
    native: _cuda.Weights = field(init=False)

    def __post_init__(self) -> None:
        form = kernel_format(self.work.form)
        native = _cuda.Weights(
            _cuda.Format[form],
            self.by_rows,
            self.outputs,
            self.inputs,
            self.groups,
            self.mapped_codes or address(self.codes, self.codes.dtype),
            address(self.scales, torch.uint8 if form == "fp4" else torch.float32),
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


def device_matrix(weight: Linear) -> DeviceMatrix:
    assert isinstance(weight, DeviceMatrix)
    return weight


def kernel_format(form: Form) -> str:
    """Returns the kernels' name for a form. To them, NVFP4 and MXFP4 are one format."""
    return "fp4" if form in _FP4 else form


def pack_matrix(
    weight: Tensor | Quantized,
    bias: Tensor | None,
    gated: bool,
    device: torch.device,
    dtype: torch.dtype,
    choices: KernelChoices,
) -> DeviceMatrix:
    biases = None if bias is None else [bias]
    return pack_experts([weight], biases, gated, device, dtype, choices, is_lone=True)


def pack_experts(
    weights: Sequence[Tensor | Quantized],
    biases: Sequence[Tensor] | None,
    gated: bool,
    device: torch.device,
    dtype: torch.dtype,
    choices: KernelChoices,
    *,
    is_lone: bool = False,
) -> DeviceMatrix:
    """Packs matrices of one shape and format. A lone matrix is a stack of one, with no routing."""
    first = weights[0]
    if isinstance(first, Quantized):
        (outputs, inputs), groups = first.codes.shape, first.scales.shape[1]
        work = MatrixWork(first.format, outputs, inputs, gated)
        fits = first.rounds_inputs and choices.can_round(work, groups, in_experts=not is_lone)
        work = work._replace(rounded=fits and choices.may_round(work))
    else:
        work, groups = MatrixWork("dense", len(first), first.shape[1], gated), 1
    if is_lone and isinstance(first, Tensor):
        rows = _interleave(first.to(device, dtype), gated).contiguous()
        packed = DeviceMatrix(work, groups, True, rows)
    elif work.rounded and work.form == "fp8":
        packed = _pack_fp8_rows(weights, work, groups, device)
    else:
        packed = _pack_strips(weights, work, groups, device, dtype)
    if not biases:
        return packed
    wide_bias = _by_output(biases, gated, device)
    return replace(packed, wide_bias=wide_bias, bias=wide_bias[0, : work.outputs].to(dtype))


def _pack_fp8_rows(
    weights: Sequence[Tensor | Quantized], work: MatrixWork, groups: int, device: torch.device
) -> DeviceMatrix:
    codes = torch.empty(len(weights), work.outputs, work.inputs, dtype=torch.uint8, device=device)
    scales = torch.empty(len(weights), groups, work.outputs, dtype=torch.float32, device=device)
    for index, weight in enumerate(weights):
        assert isinstance(weight, Quantized)
        codes[index] = _interleave(weight.codes.view(torch.uint8).to(device), work.gated)
        scales[index] = _interleave(weight.scales.to(device, torch.float32), work.gated).T
    return DeviceMatrix(work, groups, True, codes.view(torch.float8_e4m3fn), scales)


def _pack_strips(
    weights: Sequence[Tensor | Quantized],
    work: MatrixWork,
    groups: int,
    device: torch.device,
    dtype: torch.dtype,
) -> DeviceMatrix:
    form, outputs, inputs, gated, _ = work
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

    row_scales = _by_output(output_scales, gated, device) if output_scales else None
    return DeviceMatrix(work, groups, False, codes, scales, row_scales)


def _by_output(vectors: Sequence[Tensor], gated: bool, device: torch.device) -> Tensor:
    """Returns float32 values of the shape [matrices, outputs], padded to whole strips."""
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
    """Returns FP4's codes, a byte for each group's scale, and the outputs' float32 scales.

    The bytes of MXFP4 count from the row's largest scale. Those of NVFP4 count from 448, so that
    NVFP4 arithmetic can get the checkpoint's own scales back. A byte cannot hold 0, nor less than
    2^-29 of the top, so such a group gets codes of 0.
    """
    bits = weight.scales.to(codes.device, torch.float32).view(torch.int32) >> 20
    top = bits.amax(1, keepdim=True) >> 3
    if weight.format == "nvfp4":
        top.fill_(_TOP_E4M3_EXPONENT)
    scales = bits - 8 * (top - _TOP_EXPONENT)
    counts = torch.minimum(bits, scales) >= 8
    rest = (top << 23).view(torch.float32).flatten() / 2
    if weight.output_scales is not None:
        rest *= weight.output_scales.to(codes.device)
    codes = torch.unflatten(codes, 1, (scales.shape[1], -1)) * counts.unsqueeze(2)
    return codes.flatten(1), (scales * counts).to(torch.uint8), rest


def _in_lane_order(rows: Tensor, form: Form) -> Tensor:
    """Turns rows of bytes, in which a 4-bit code has a whole byte, into [strips, bytes]."""
    bits = _BITS[form]
    if form == "int4":
        eights = rows.view(len(rows), -1, 2, 2, 2).permute(0, 1, 4, 2, 3)  # Even inputs come first.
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
