"""Turns the sums of a matrix product into its results: scales, biases and the activation."""

from csrc.triton.declaration import Tiles, combinations, kernel
from csrc.triton.dependent_launch import let_next_kernel_start, wait_for_earlier_kernels

import triton
import triton.language as tl

# Every kernel that stores a product's results has these parameters. A gated matrix alternates the
# gate's and the up projection's outputs, and so has half as many results.
EPILOGUE_PARAMETERS = {
    "out": "*{DTYPE}:16",
    "out_stride": "i32:8",
    "outputs": "i32:32",
    "output_scales": "*fp32:16",  # This and the bias may be null.
    "bias": "*fp32:16",
    "gated": "i32",
    **dict.fromkeys(("slope", "cubic", "limit", "shift"), "fp32"),
}


@triton.jit
def exists(pointer):
    return pointer.to(tl.int64) != 0


@triton.jit
def scale_and_add_bias(sums, output_scales, bias, index):
    scales = tl.load(output_scales + index, exists(output_scales), other=1.0)
    return sums * scales + tl.load(bias + index, exists(bias), other=0.0)


@triton.jit
def apply_gate(gate, up, slope, cubic, limit, shift):
    # These are comparisons, and not minima, so that a NaN stays a NaN.
    gate = tl.where(gate > limit, limit, gate)
    up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    return gate * (up + shift) / (1 + tl.exp(-gate * (slope + cubic * gate * gate)))


@triton.jit
def store_rows(rows, is_token, first_column, width, values):
    """Stores [tokens, columns], where `rows` points at the start of each token's row."""
    # Both numbers are multiples of 8 already. Rounding them lets the compiler store 16 bytes.
    column = first_column // 8 * 8 + tl.arange(0, values.shape[1])
    tl.store(rows[:, None] + column, values, is_token[:, None] & (column < width // 8 * 8))


def _finishing_tiles(target, DTYPE, SUMS):
    if SUMS == "bf16" and target < 100:  # Only NVFP4 arithmetic leaves such sums.
        return None
    return Tiles(4, 1, {"TOKENS": 4 if SUMS == "fp32" else 16, "OUTPUTS": 256})


@kernel(
    parameters={
        **EPILOGUE_PARAMETERS,
        "sums": "*{SUMS}:16",  # [splits, tokens, outputs]
        "token_scales": "*fp32",  # This may be null.
        "splits": "i32",
        "tokens": "i32",
    },
    variants=[
        *combinations(DTYPE=("bf16", "fp16"), SUMS=("fp32",)),
        {"DTYPE": "bf16", "SUMS": "bf16"},
    ],
    tiles=_finishing_tiles,
    operands=lambda target, **variant: None,
)
def finish_sums(
    out, out_stride, outputs, output_scales, bias, gated, slope, cubic, limit, shift,
    sums, token_scales, splits, tokens,
    SUMS: tl.constexpr, TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, TARGET: tl.constexpr,
):  # fmt: skip
    """Adds up the parts of a split product in a fixed order, and stores the results."""
    wait_for_earlier_kernels(TARGET)
    let_next_kernel_start(TARGET)
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    first_output = tl.program_id(1) * OUTPUTS
    output, is_token = first_output + tl.arange(0, OUTPUTS), token < tokens
    parts = sums + token[:, None] * outputs + output
    is_inside = is_token[:, None] & (output < outputs)
    total = tl.load(parts, is_inside).to(tl.float32)
    if SUMS == "fp32":  # The other sums come from cuBLAS, and are not split.
        for split in tl.range(1, splits, loop_unroll_factor=4):
            total += tl.load(parts + split * tokens * outputs, is_inside)
    total *= tl.load(token_scales + token, is_token & exists(token_scales), other=1.0)[:, None]
    values = scale_and_add_bias(total, output_scales, bias, (output % outputs)[None, :])
    rows = out + token.to(tl.int64) * out_stride
    if gated:
        gate, up = values.reshape(TOKENS, OUTPUTS // 2, 2).split()
        results = apply_gate(gate, up, slope, cubic, limit, shift)
        store_rows(rows, is_token, first_output // 2, outputs // 2, results)
    else:
        store_rows(rows, is_token, first_output, outputs, values)
