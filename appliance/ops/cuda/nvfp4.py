"""Multiplies NVFP4 weights by activations that are rounded to NVFP4, with cuBLAS on Blackwell.

The weights stay in their strips, which the kernels for fewer tokens read. Each product copies them
into the workspace in cuBLAS's layout, which csrc/triton/nvfp4.py describes. cuBLAS applies the
scales of groups. A last kernel applies those of tokens and outputs, the bias and the gate.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from appliance.ops import _cuda
from appliance.ops.cuda.arguments import device_address
from appliance.ops.cuda.grouped_matmul import finish_sums, required, row_stride, token_slices
from appliance.ops.cuda.triton import TritonKernels
from appliance.ops.cuda.weights import STRIP, DeviceMatrix

_GROUP_INPUTS = 16
_BLOCK_ROWS = 128  # cuBLAS reads the scales of this many rows together.
_BLOCK_PROGRAMS = 32  # This many programs round one such block of tokens.


class _Nvfp4Rows(NamedTuple):
    codes: Tensor  # [rows, inputs / 2]
    scales: Tensor  # This is flat, and has whole blocks of rows.


class Nvfp4Matmul:
    def __init__(self, triton: TritonKernels, workspace: Tensor) -> None:
        """`workspace` is bytes. Rounded tokens get a quarter, and weights and sums the rest."""
        self._triton = triton
        self._token_room, self._output_room = workspace.tensor_split([len(workspace) // 4])
        self.available = triton.dtype == "bf16" and triton.find("unpack_nvfp4") is not None

    def linear(
        self, out: Tensor, x: Tensor, weight: DeviceMatrix, activation: _cuda.Activation
    ) -> None:
        row_bytes = weight.inputs // 2 + weight.inputs // _GROUP_INPUTS
        # The second limit leaves room for the sums of a block of outputs.
        most_tokens = min(
            _whole_blocks(len(self._token_room) // (row_bytes + 4)),
            _whole_blocks((len(self._output_room) // _BLOCK_ROWS - row_bytes) // 2),
        )
        outputs_per_result = weight.outputs // out.shape[1]
        for own_out, own_x in token_slices(out, x, most_tokens):
            tokens, token_scales = self._round(own_x)
            most_outputs = _whole_blocks(len(self._output_room) // (row_bytes + 2 * len(own_x)))
            most_results = most_outputs // outputs_per_result
            for index, results in enumerate(torch.split(own_out, most_results, 1)):
                first, outputs = index * most_outputs, results.shape[1] * outputs_per_result
                sums = self._multiply(tokens, weight, first, outputs)
                finish_sums(self._triton, results, sums, weight, activation, first, token_scales)

    def _round(self, x: Tensor) -> tuple[_Nvfp4Rows, Tensor]:
        tokens, inputs = x.shape
        rows, rest = _lay_out(self._token_room, tokens, inputs)
        token_scales = rest[: 4 * tokens].view(torch.float32)
        required(self._triton, "round_to_nvfp4").launch(
            (-(-tokens // _BLOCK_ROWS) * _BLOCK_PROGRAMS,),
            codes=device_address(rows.codes),
            scales=rows.scales,
            token_scales=token_scales,
            x=x,
            x_stride=row_stride(x),
            tokens=tokens,
            inputs=inputs,
        )
        return rows, token_scales

    def _multiply(self, x: _Nvfp4Rows, weight: DeviceMatrix, first: int, outputs: int) -> Tensor:
        """Returns the sums of some outputs, in bfloat16."""
        assert weight.scales is not None
        rows, rest = _lay_out(self._output_room, outputs, weight.inputs)
        kernel = required(self._triton, "unpack_nvfp4")
        kernel.launch(
            (-(-outputs // _BLOCK_ROWS), -(-weight.inputs // kernel.constants["INPUTS"])),
            codes=device_address(rows.codes),
            scales=rows.scales,
            strip_codes=device_address(weight.codes[0, first // STRIP]),
            strip_scales=weight.scales[0, first // STRIP],
            outputs=outputs,
            inputs=weight.inputs,
        )
        sums = rest[: 2 * len(x.codes) * outputs].view(torch.bfloat16).view(-1, outputs)
        operands = x.codes, rows.codes.T, x.scales, rows.scales
        torch.ops.aten._scaled_mm.out(*operands, None, None, sums.dtype, out=sums)
        return sums


def _whole_blocks(rows: int) -> int:
    if rows < _BLOCK_ROWS:
        raise ValueError("the workspace is too small for NVFP4 arithmetic on so wide a matrix")
    return rows // _BLOCK_ROWS * _BLOCK_ROWS


def _lay_out(room: Tensor, rows: int, inputs: int) -> tuple[_Nvfp4Rows, Tensor]:
    """Places the rows at the start of these bytes, and returns the remaining bytes too."""
    middle = -(-rows // _BLOCK_ROWS) * _BLOCK_ROWS * inputs // _GROUP_INPUTS
    end = middle + rows * inputs // 2
    codes = room[middle:end].view(torch.float4_e2m1fn_x2).view(rows, -1)
    return _Nvfp4Rows(codes, room[:middle].view(torch.float8_e4m3fn)), room[end:]
