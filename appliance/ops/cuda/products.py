"""Multiplies by one matrix, or by a layer's experts, with the kernel that was chosen for that."""

import torch
from torch import Tensor

from appliance.ops import _cuda
from appliance.ops.choices import FP8_GROUP_INPUTS, ExpertsWork, Kernel, KernelChoices
from appliance.ops.cuda import arguments, fp8
from appliance.ops.cuda.arguments import address, matrix
from appliance.ops.cuda.grouped_matmul import ExpertTiles, GroupedMatmul, Operand, token_slices
from appliance.ops.cuda.nvfp4 import Nvfp4Matmul
from appliance.ops.cuda.triton import TritonKernel, TritonKernels
from appliance.ops.cuda.weights import STRIP, DeviceMatrix, device_matrix
from appliance.ops.interface import Batch, Experts

_HAND_WRITTEN: dict[Kernel, _cuda.Product] = {
    "tiled": _cuda.Product.tiled,
    "streamed_matvec": _cuda.Product.streamed,
}
_NOT_ROUNDED = _cuda.Rounded(0, 0, 0)
_PLAIN = _cuda.Activation.none


class Products:
    def __init__(
        self,
        context: _cuda.Context,
        workspace: Tensor,
        choices: KernelChoices,
        triton: TritonKernels,
        multiprocessors: int,
    ) -> None:
        """`workspace` is flat, and has the activations' type."""
        self._context, self._workspace, self._choices = context, workspace, choices
        self._workspace_bytes = workspace.view(torch.uint8)
        self.grouped = GroupedMatmul(triton, multiprocessors)
        self._nvfp4 = Nvfp4Matmul(triton, self._workspace_bytes)
        choices.has_triton, choices.pipelined_forms = triton.available, self.grouped.forms
        choices.has_fp8_groups, choices.has_nvfp4 = self.grouped.has_fp8, self._nvfp4.available
        # This is the matrix whose input an earlier operator has left in the workspace, as FP8.
        self._rounded_for: DeviceMatrix | None = None

    def linear(
        self, out: Tensor, x: Tensor, weight: DeviceMatrix, activation: _cuda.Activation = _PLAIN
    ) -> None:
        """Only `gated_linear` passes an activation, as it knows which kernels can apply one."""
        kernel = self._choices.kernel(weight.work, len(x))
        if kernel == "cublas":
            _multiply(out, x, weight.codes, weight.bias)
        elif kernel == "widened":
            self._multiply_widened(out, x, weight)
        elif kernel == "fp8_matmul":
            self._multiply_in_fp8(out, x, weight, activation)
        elif kernel == "nvfp4_matmul":
            self._nvfp4.linear(out, x, weight, activation)
        elif kernel == "pipelined_matmul":
            most = len(self._workspace) // weight.inputs  # The kernel may need a copy of x.
            for own_out, own_x in token_slices(out, x, most):
                room = self._workspace_bytes
                self.grouped.linear(own_out, Operand(own_x), weight, activation, room)
        else:
            product = _HAND_WRITTEN[kernel]
            _cuda.linear(self._context, matrix(out), matrix(x), weight.native, activation, product)

    def gated_linear(
        self,
        out: Tensor,
        x: Tensor,
        weight: DeviceMatrix,
        activation: _cuda.Activation,
        scratch: Tensor,
        reader: DeviceMatrix | None,
    ) -> None:
        kernel = self._choices.kernel(weight.work, len(x))
        if kernel not in ("cublas", "widened") and (kernel != "fp8_matmul" or weight.groups > 1):
            self.linear(out, x, weight, activation)
            return
        self.linear(scratch, x, weight)  # cuBLAS cannot apply the gate.
        if (rounded := self.rounding_for(reader, len(x))) is _NOT_ROUNDED:
            _cuda.gate_interleaved(self._context, matrix(out), matrix(scratch), activation)
        else:
            _cuda.round_to_fp8(self._context, rounded, matrix(scratch), activation)

    def rounding_for(self, reader: DeviceMatrix | None, tokens: int) -> _cuda.Rounded:
        """Returns where the caller must leave its result as FP8, if `reader` will need it so."""
        if reader is None or self._choices.kernel(reader.work, tokens) != "fp8_matmul":
            return _NOT_ROUNDED
        groups = _input_groups(reader)
        if tokens * fp8.fp8_token_bytes(reader.inputs, groups) > len(self._workspace_bytes) // 2:
            return _NOT_ROUNDED
        self._rounded_for = reader
        operand = fp8.fp8_operand(self._workspace_bytes, tokens, reader.inputs, groups)
        return fp8.rounding_target(operand)

    def mix_experts(
        self,
        out: Tensor,
        x: Tensor,
        scores: Tensor,
        layer: Experts,
        shared: Tensor | None,
        batch: Batch,
        scratch: Tensor,
    ) -> None:
        gate_up, down = device_matrix(layer.gate_up), device_matrix(layer.down)
        sizes = layer.count, layer.chosen, down.outputs, down.inputs
        forms, rounded = (gate_up.work.form, down.work.form), gate_up.by_rows or down.by_rows
        kernel = self._choices.kernel(ExpertsWork(forms, *sizes, rounded), len(x))
        context, ranks, experts = self._context, matrix(scores), native_experts(layer)
        start = address(scratch, torch.uint8)
        rest = arguments.batch(batch), start, scratch.nbytes
        if kernel in _HAND_WRITTEN:
            tensors = matrix(out), matrix(x), ranks, experts, matrix(shared)
            _cuda.mix_experts(context, *tensors, *rest, _HAND_WRITTEN[kernel])
            return

        visits = len(x) * layer.chosen
        size = self.grouped.size_for_experts(down, visits / layer.count)
        first, second = self.grouped.kernel(gate_up, size), self.grouped.kernel(down, size)
        at = _cuda.route_experts(context, ranks, experts, *rest, first.constants["TOKENS"])
        tiles = ExpertTiles(at.tile_count, start + at.tiles, start + at.order, layer.chosen)

        def by_visit(room: Tensor, width: int) -> Tensor:
            return room[: 2 * visits * width].view(x.dtype).view(visits, width)

        # The results must end in the first of the scratch's two areas. Each step reads one area
        # and writes the other, so the steps that prepare operands decide where to begin.
        result_room, inner_room = scratch[: at.inner], scratch[at.inner : at.tiles]
        x_room, raw_room = result_room, inner_room
        if down.by_rows or second.constants["PERMUTED"]:
            x_room, raw_room = inner_room, result_room
        inner, activation = by_visit(raw_room, down.inputs), _cuda.Activation[layer.activation]
        operand = self._expert_operand(x, gate_up, first, x_room)
        self.grouped.launch(first, inner, operand, gate_up, activation, tiles)
        operand = self._expert_operand(inner, down, second, inner_room)
        results = by_visit(result_room, down.outputs)
        self.grouped.launch(second, results, operand, down, _PLAIN, tiles._replace(fan_out=1))
        _cuda.sum_experts(context, matrix(out), ranks, experts, matrix(shared), *rest)

    def _expert_operand(
        self, x: Tensor, weight: DeviceMatrix, kernel: TritonKernel, room: Tensor
    ) -> Operand:
        if weight.by_rows:
            return fp8.round_to_fp8(self._context, x, weight.inputs // FP8_GROUP_INPUTS, room)
        return self.grouped.permute(x, room) if kernel.constants["PERMUTED"] else Operand(x)

    def _multiply_widened(self, out: Tensor, x: Tensor, weight: DeviceMatrix) -> None:
        at_once = self._workspace.numel() // weight.inputs // STRIP * STRIP
        for first in range(0, weight.outputs, at_once):
            outputs = slice(first, min(first + at_once, weight.outputs))
            rows = self._workspace[: (outputs.stop - first) * weight.inputs].view(-1, weight.inputs)
            _cuda.dequantize(self._context, matrix(rows), weight.native, first)
            bias = None if weight.bias is None else weight.bias[outputs]
            _multiply(out[:, outputs], x, rows, bias)

    def _multiply_in_fp8(
        self, out: Tensor, x: Tensor, weight: DeviceMatrix, activation: _cuda.Activation
    ) -> None:
        """The workspace's first half holds the rounded input, and its second half any sums."""
        is_rounded, self._rounded_for = self._rounded_for is weight, None
        (x_room, sums_room), groups = self._workspace_bytes.chunk(2), _input_groups(weight)
        most = len(x_room) // fp8.fp8_token_bytes(weight.inputs, groups)
        for own_out, own_x in token_slices(out, x, most):
            if is_rounded:
                operand = fp8.fp8_operand(x_room, len(x), weight.inputs, groups)
            else:
                operand = fp8.round_to_fp8(self._context, own_x, groups, x_room)
            if weight.groups > 1:
                self.grouped.linear(own_out, operand, weight, activation, sums_room)
            else:
                fp8.multiply_with_cublas(own_out, operand, weight, sums_room.view(x.dtype))


def native_experts(layer: Experts) -> _cuda.Experts:
    return _cuda.Experts(
        device_matrix(layer.gate_up).native,
        device_matrix(layer.down).native,
        layer.count,
        layer.chosen,
        _cuda.Activation[layer.activation],
        layer.normalize,
        address(layer.scales, torch.float32),
        address(layer.choice_bias, torch.float32),
    )


def _input_groups(weight: DeviceMatrix) -> int:
    """Returns how many scales each token has when it is rounded to FP8 for a lone matrix."""
    return 1 if weight.groups == 1 else weight.inputs // FP8_GROUP_INPUTS


def _multiply(out: Tensor, x: Tensor, rows: Tensor, bias: Tensor | None) -> None:
    """Multiplies with cuBLAS, straight into `out`, whatever the stride between its rows."""
    if out.shape[0] == 0:
        return
    if out.dtype != x.dtype:
        torch.ops.aten.mm.dtype_out(x, rows.T, out.dtype, out=out)
        if bias is not None:
            out.add_(bias)
    elif bias is None:
        torch.mm(x, rows.T, out=out)
    else:
        torch.addmm(bias, x, rows.T, out=out)
