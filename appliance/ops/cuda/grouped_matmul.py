"""Chooses tiles for the matrix product in csrc/triton/matmul.py, and launches it."""

import math
from collections.abc import Iterator
from typing import NamedTuple, get_args

import torch
from torch import Tensor

from appliance.ops import _cuda
from appliance.ops.choices import Form
from appliance.ops.cuda.arguments import device_address
from appliance.ops.cuda.triton import Argument, TritonKernel, TritonKernels
from appliance.ops.cuda.weights import STEP, DeviceMatrix, kernel_format

_SIZES = ("small", "medium", "large")
_MOST_SPLITS = 16
# A block's start and end take as long as this many inputs do in its loop.
_OVERHEAD_INPUTS = 256
# The launch that adds up splits takes as long as a multiprocessor needs to read this many weights.
_FINISHING_WEIGHTS = 1 << 17

# A gate computes g * sigmoid(slope * g + cubic * g^3) * (up + shift), with both inputs clamped.
_SILU = {"slope": 1.0, "cubic": 0.0, "limit": math.inf, "shift": 0.0}
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
_GATES = {
    _cuda.Activation.silu: _SILU,
    _cuda.Activation.gelu_tanh: _SILU | {"slope": _GELU_SLOPE, "cubic": 0.044715 * _GELU_SLOPE},
    _cuda.Activation.clamped_swiglu: _SILU | {"slope": 1.702, "limit": 7.0, "shift": 1.0},
}


class Operand(NamedTuple):
    """Activations as a product reads them: in 16 bits, or as FP8 codes with their scales."""

    values: Tensor  # [tokens, inputs]
    scales: Tensor | None = None  # [groups, tokens]


class ExpertTiles(NamedTuple):
    """These are the fields of `Tiling` in csrc/cuda/matmul.cuh, with device addresses."""

    tile_count: int
    tiles: int
    order: int
    fan_out: int


class GroupedMatmul:
    def __init__(self, triton: TritonKernels, multiprocessors: int) -> None:
        self._triton, self._multiprocessors = triton, multiprocessors
        # These say what the build has compiled for this GPU and this type of activations.
        self.forms = {form for form in get_args(Form) if self._find(kernel_format(form), "small")}
        self.has_fp8 = self._find("fp8 by rows", "small") is not None

    def kernel(self, weight: DeviceMatrix, size: str) -> TritonKernel:
        form = "fp8 by rows" if weight.by_rows else kernel_format(weight.work.form)
        if kernel := self._find(form, size):
            return kernel
        raise ValueError(f"there is no product of {form} weights and {self._triton.dtype} inputs")

    def size_for_experts(self, weight: DeviceMatrix, tokens_per_expert: float) -> str:
        """Routing is uneven, so on average an expert's last tile is half full."""

        def cost(size: str) -> float:
            tile = self.kernel(weight, size).constants
            tiles = max(1, tokens_per_expert / tile["TOKENS"] + 0.5)
            return tiles * (tile["TOKENS"] + tile["OVERHEAD_TOKENS"])

        return min(_SIZES, key=cost)

    def plan(self, weight: DeviceMatrix, out: Tensor, room_bytes: int) -> tuple[TritonKernel, int]:
        """Returns the tile and the number of splits with which a lone matrix is done soonest."""
        is_float32 = out.dtype == torch.float32
        most_splits = 1 if is_float32 else room_bytes // (4 * len(out) * weight.outputs)
        plans = self._plans(weight, len(out), most_splits, _SIZES[:2] if is_float32 else _SIZES)
        _, kernel, splits = min(plans, key=lambda plan: plan[0])
        return kernel, splits

    def linear(
        self,
        out: Tensor,
        x: Operand,
        weight: DeviceMatrix,
        activation: _cuda.Activation,
        room: Tensor,
    ) -> None:
        """`room` is bytes of any contents. It has at least as many as x has, unless that is FP8."""
        tokens = len(out)
        kernel, splits = self.plan(weight, out, len(room) - x.values.nbytes)
        if kernel.constants["PERMUTED"]:
            x = self.permute(x.values, room)
        tiles = ExpertTiles(-(-tokens // kernel.constants["TOKENS"]), 0, 0, 1)
        if splits == 1:
            self.launch(kernel, out, x, weight, activation, tiles)
            return
        sums = room[-4 * splits * tokens * weight.outputs :].view(torch.float32)
        sums = sums.view(splits * tokens, weight.outputs)
        self.launch(kernel, sums, x, weight, activation, tiles, splits)
        finish_sums(self._triton, out, sums, weight, activation)

    def permute(self, x: Tensor, room: Tensor) -> Operand:
        """Copies x to the start of `room`, in the order that a kernel with PERMUTED needs."""
        kernel, (tokens, inputs) = required(self._triton, "permute_inputs"), x.shape
        out = room[: x.nbytes].view(x.dtype).view(tokens, inputs)
        grid = -(-tokens // kernel.constants["TOKENS"]), -(-inputs // kernel.constants["INPUTS"])
        addresses = {"out": device_address(out), "x": device_address(x)}
        kernel.launch(grid, **addresses, x_stride=row_stride(x), tokens=tokens, inputs=inputs)
        return Operand(out)

    def launch(
        self,
        kernel: TritonKernel,
        out: Tensor,
        x: Operand,
        weight: DeviceMatrix,
        activation: _cuda.Activation,
        tiles: ExpertTiles,
        splits: int = 1,
    ) -> None:
        """With several splits, `out` gets each one's sums, still without scales and bias."""
        is_float32, finishes = out.dtype == torch.float32, splits == 1
        results = weight.outputs // 2 if finishes and activation in _GATES else weight.outputs
        if (x.values.shape[1], out.shape[1]) != (weight.inputs, results):
            raise ValueError("linear: the widths are not the matrix's")
        kernel.launch(
            (tiles.tile_count * -(-weight.outputs // kernel.constants["ROWS"]), splits),
            **_gate_arguments(activation),
            squares=activation is _cuda.Activation.relu2,
            out=None if is_float32 else out,
            out_stride=0 if is_float32 else row_stride(out),
            sums=out if is_float32 else None,
            sums_stride=row_stride(out) if is_float32 else 0,
            outputs=weight.outputs,
            output_scales=weight.output_scales if finishes else None,
            bias=weight.wide_bias if finishes else None,
            x=x.values,
            x_stride=row_stride(x.values),
            x_scales=x.scales,
            tokens=len(x.values),
            codes=device_address(weight.codes),
            scales=None if weight.scales is None else device_address(weight.scales),
            inputs=weight.inputs,
            groups=weight.groups,
            groups_per_step=-(-(1 << 30) // max(1, weight.inputs // STEP // weight.groups)),
            tiles=tiles.tiles,
            order=tiles.order,
            fan_out=tiles.fan_out,
        )

    def _find(self, form: str, size: str) -> TritonKernel | None:
        return self._triton.find("grouped_matmul", DTYPE=self._triton.dtype, FORMAT=form, SIZE=size)

    def _plans(
        self, weight: DeviceMatrix, tokens: int, most_splits: int, sizes: tuple[str, ...]
    ) -> Iterator[tuple[float, TritonKernel, int]]:
        """Yields each plan with its busiest multiprocessor's time, in multiplications."""
        for size in sizes:
            kernel = self.kernel(weight, size)
            tile = kernel.constants
            blocks = -(-tokens // tile["TOKENS"]) * -(-weight.outputs // tile["ROWS"])
            resident, overhead = tile["RESIDENT"], tile["OVERHEAD_TOKENS"]
            filling = -(-2 * resident * self._multiprocessors // blocks)
            limit = min(most_splits, filling, _MOST_SPLITS, weight.inputs // _OVERHEAD_INPUTS)
            for splits in range(1, 2 if size == "large" else max(limit, 1) + 1):
                rounds = max(resident, -(-blocks * splits // self._multiprocessors))
                inputs = weight.inputs / splits + _OVERHEAD_INPUTS
                cost = rounds * tile["ROWS"] * (tile["TOKENS"] + overhead) * inputs
                yield cost + _FINISHING_WEIGHTS * overhead * (splits > 1), kernel, splits


def finish_sums(
    triton: TritonKernels,
    out: Tensor,
    sums: Tensor,
    weight: DeviceMatrix,
    activation: _cuda.Activation,
    first_output: int = 0,
    token_scales: Tensor | None = None,
) -> None:
    """Adds up `sums`, [splits * tokens, outputs], and applies scales, bias and gate."""
    source = "fp32" if sums.dtype == torch.float32 else "bf16"
    kernel = required(triton, "finish_sums", DTYPE=triton.dtype, SUMS=source)
    tokens, outputs = len(out), sums.shape[1]
    vectors = weight.output_scales, weight.wide_bias
    scales, bias = (None if each is None else each[0, first_output:] for each in vectors)
    kernel.launch(
        (-(-tokens // kernel.constants["TOKENS"]), -(-outputs // kernel.constants["OUTPUTS"])),
        **_gate_arguments(activation),
        out=out,
        out_stride=row_stride(out),
        outputs=outputs,
        output_scales=scales,
        bias=bias,
        sums=sums,
        token_scales=token_scales,
        splits=len(sums) // tokens,
        tokens=tokens,
    )


def required(triton: TritonKernels, name: str, **variant: str) -> TritonKernel:
    """Returns a kernel that the build compiles wherever it compiles the kernels that need it."""
    kernel = triton.find(name, **variant)
    assert kernel is not None, name
    return kernel


def token_slices(out: Tensor, x: Tensor, most: int) -> Iterator[tuple[Tensor, Tensor]]:
    return zip(torch.split(out, most), torch.split(x, most), strict=True)


def row_stride(rows: Tensor) -> int:
    if rows.stride(1) != 1:
        raise ValueError("a CUDA kernel needs unit stride along a matrix's width")
    return rows.stride(0) if len(rows) > 1 else 0  # torch gives a lone row any stride.


def _gate_arguments(activation: _cuda.Activation) -> dict[str, Argument]:
    return {"gated": activation in _GATES, **_GATES.get(activation, _SILU)}
