"""Multiplies tiles of tokens by one matrix, or each tile by its own expert's matrix.

The weights are the tensor instruction's left operand, and the tokens its right one. A few tokens
then waste little of the instruction, and low-bit weights can be decoded in registers.

The format "fp8 by rows" is FP8 arithmetic: both operands are E4M3 codes, and each 128 inputs have
a scale for each output and one for each token. All other formats lie in strips, and are multiplied
in 16 bits. Their scaled weights are rounded to 16 bits, which FP4 fits exactly.
"""

from csrc.triton.declaration import Tiles, combinations, kernel
from csrc.triton.dependent_launch import let_next_kernel_start, wait_for_earlier_kernels
from csrc.triton.epilogue import (
    EPILOGUE_PARAMETERS,
    apply_gate,
    exists,
    scale_and_add_bias,
    store_rows,
)
from csrc.triton.strips import (
    FLOAT16_LIFT,
    STEP_INPUTS,
    STRIP_OUTPUTS,
    by_token,
    decode,
    in_operand_order,
    tile_outputs,
)

import triton
import triton.language as tl

# Programs take this many tiles through all outputs at a time, so that L2 serves both operands.
TILES_IN_A_BAND = tl.constexpr(8)
SIZES = ("small", "medium", "large")


def _instruction(target, FORMAT, SIZE):
    """Small tiles of decoded weights wait for memory, and use `mma` on every target."""
    if target // 10 not in (9, 10) or (SIZE == "small" and FORMAT not in ("dense", "fp8 by rows")):
        return "mma"
    return "wgmma" if target // 10 == 9 else "tcgen05"


def _tiles(target, DTYPE, FORMAT, SIZE):
    in_fp8, is_dense = FORMAT == "fp8 by rows", FORMAT == "dense"
    if in_fp8 and target < 89:
        return None
    # Data centre cards have 227 KB of shared memory for a block, and the others 99 KB.
    is_roomy = target // 10 in (9, 10)
    instruction = _instruction(target, FORMAT, SIZE)
    tokens = {"small": 16, "medium": 64 if is_roomy else 32, "large": 128}[SIZE]
    rows, warps, resident = (256, 8, 1) if SIZE == "large" else (128, 4, 2)
    inputs, stages = 64, 4
    if in_fp8:  # The sums need twice the registers, as each 128 inputs are scaled by themselves.
        rows, inputs, stages = 128, 128, 4 if is_roomy and SIZE == "large" else 3
        if instruction == "tcgen05" and SIZE == "medium":
            warps, resident, stages = 8, 1, 5
    elif is_roomy and instruction == "mma":  # Triton uses `mma` for fewer warps than a warpgroup.
        warps = 2
    elif SIZE == "large" and not is_roomy:
        inputs, stages = (64, 3) if FORMAT == "fp4" else (32, 4)
    elif is_dense and SIZE != "large":
        stages = 3
    if SIZE == "small" and (is_roomy or FORMAT in ("int4", "fp4")):
        resident = 3 if in_fp8 else 4
    constants = {
        "TOKENS": tokens,
        "ROWS": rows,
        "INPUTS": inputs,
        "STAGES": stages,
        "RESIDENT": resident,  # A multiprocessor needs this many programs to keep loads in flight.
        # Reading and decoding a weight takes as long as multiplying it by this many tokens.
        "OVERHEAD_TOKENS": 32 if is_roomy or target == 80 else 8,
        "INSTRUCTION": instruction,
        "PERMUTED": instruction == "wgmma" and not (in_fp8 or is_dense),
        "X": "fp8e4nv" if in_fp8 else DTYPE,
        "CODES": "fp8e4nv" if in_fp8 else DTYPE if is_dense else "u32",
        "X_VECTOR": 16 if in_fp8 else 8,
    }
    return Tiles(warps, stages, constants)


def _operands(target, DTYPE, FORMAT, SIZE):
    return 8 if FORMAT == "fp8 by rows" else 16


@kernel(
    parameters={
        **EPILOGUE_PARAMETERS,
        "squares": "i32",  # whether the results are relu(x)^2
        "sums": "*fp32:16",  # If this is not null, it gets float32 results in place of `out`.
        "sums_stride": "i32:4",
        "x": "*{X}:16",
        "x_stride": "i32:{X_VECTOR}",
        "x_scales": "*fp32",  # [groups of 128 inputs, tokens], for FP8 arithmetic
        "tokens": "i32",  # the rows of x
        "codes": "*{CODES}:16",
        "scales": "*u32:16",
        "inputs": "i32:64",
        "groups": "i32",
        "groups_per_step": "i32",  # in units of 2^-30, rounded up
        "tiles": "*i32:16",  # These three are as in `Tiling` of csrc/cuda/matmul.cuh.
        "order": "*i32",
        "fan_out": "i32",
    },
    # Checkpoints in float16 are those of AWQ and GPTQ. The other formats come in bfloat16.
    variants=[
        *combinations(DTYPE=("bf16",), FORMAT=("dense", "fp8", "fp4"), SIZE=SIZES),
        *combinations(DTYPE=("bf16", "fp16"), FORMAT=("int8", "int4", "fp8 by rows"), SIZE=SIZES),
    ],
    tiles=_tiles,
    operands=_operands,
)
def grouped_matmul(
    out, out_stride, outputs, output_scales, bias, gated, squares, slope, cubic, limit, shift,
    sums, sums_stride, x, x_stride, x_scales, tokens, codes, scales, inputs, groups,
    groups_per_step, tiles, order, fan_out,
    DTYPE: tl.constexpr, FORMAT: tl.constexpr, SIZE: tl.constexpr, TARGET: tl.constexpr,
    INSTRUCTION: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, INPUTS: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """The grid is [tile and block of outputs][split]. Split s leaves its sums in `sums[s]`."""
    strips = outputs // STRIP_OUTPUTS
    tile, first_output = _place_of_program(tl.cdiv(outputs, ROWS), ROWS)
    wait_for_earlier_kernels(TARGET)
    if exists(tiles):
        fields = tiles + 4 * tile
        matrix, first_token, count = tl.load(fields), tl.load(fields + 1), tl.load(fields + 2)
    else:
        matrix, first_token, count = tl.full((), 0, tl.int32), tile * TOKENS, tokens - tile * TOKENS
    if count == 0:
        return
    # The sums of a tile's spare tokens and outputs may be anything, since they are not stored.
    token = tl.arange(0, TOKENS)
    is_token = token < count
    x_rows = _out_rows(order, first_token + token, is_token) // fan_out
    output = (first_output + tile_outputs(ROWS)) % outputs

    split, splits = tl.program_id(1), tl.num_programs(1)
    first_block = inputs // INPUTS * split // splits
    blocks = inputs // INPUTS * (split + 1) // splits - first_block
    tl.assume(blocks > 0)  # If the loop might not run, ptxas makes each wgmma wait for the last.
    x += x_rows.to(tl.int64)[:, None] * x_stride + first_block * INPUTS + tl.arange(0, INPUTS)
    if FORMAT == "fp8 by rows":
        codes += (matrix.to(tl.int64) * outputs + output)[:, None] * inputs
        scales += matrix.to(tl.int64) * groups * outputs + output
        total = _sum_in_fp8(
            codes, scales, outputs, groups_per_step, x, x_scales + x_rows, tokens, is_token,
            first_block, blocks, STAGES,
        )  # fmt: skip
    elif FORMAT == "dense":
        strip = matrix.to(tl.int64) * strips + output // STRIP_OUTPUTS
        row_in_step = output % 4 * 8 + output % STRIP_OUTPUTS // 4
        codes += (strip * STRIP_OUTPUTS * inputs + row_in_step * STEP_INPUTS)[:, None]
        total = _sum_dense(codes, x, is_token, first_block, blocks)
    else:
        own_strips = first_output // STRIP_OUTPUTS + tl.arange(0, ROWS // STRIP_OUTPUTS)
        strip = matrix.to(tl.int64) * strips + tl.minimum(own_strips, strips - 1)
        total = _sum_decoded(
            codes, scales, strip, inputs, groups, groups_per_step, x, is_token, first_block, blocks,
            FORMAT, DTYPE, INSTRUCTION,
        )  # fmt: skip
    let_next_kernel_start(TARGET)

    index = matrix * outputs + output
    # The rows are read again, because the loop has no registers to spare for them.
    place = first_token + token
    if SIZE != "large" and exists(sums):  # A large tile lacks the registers to store float32.
        values = scale_and_add_bias(total, output_scales, bias, index[:, None])
        own_sums = sums + (split * tokens + place).to(tl.int64) * sums_stride
        store_rows(own_sums, is_token, first_output, outputs, by_token(values, 2))
    elif gated:
        values = scale_and_add_bias(total, output_scales, bias, index[:, None])
        gate, up = values.reshape(ROWS // 16, 2, 8, TOKENS).permute(0, 2, 3, 1).split()
        half = apply_gate(gate, up, slope, cubic, limit, shift).to(out.dtype.element_ty)
        rows = out + _out_rows(order, place, is_token).to(tl.int64) * out_stride
        store_rows(rows, is_token, first_output // 2, outputs // 2, by_token(half, 1))
    else:
        values = scale_and_add_bias(total, output_scales, bias, index[:, None])
        factors = tl.where(squares != 0, tl.where(values < 0, 0, values), 1)
        whole = (values * factors).to(out.dtype.element_ty)
        rows = out + _out_rows(order, place, is_token).to(tl.int64) * out_stride
        store_rows(rows, is_token, first_output, outputs, by_token(whole, 2))


@triton.jit
def _place_of_program(output_blocks, ROWS: tl.constexpr):
    """Returns this program's tile and its first output."""
    band_programs = TILES_IN_A_BAND * output_blocks
    first_tile = tl.program_id(0) // band_programs * TILES_IN_A_BAND
    band_tiles = tl.minimum(tl.num_programs(0) // output_blocks - first_tile, TILES_IN_A_BAND)
    in_band = tl.program_id(0) % band_programs
    return first_tile + in_band % band_tiles, in_band // band_tiles * ROWS


@triton.jit
def _out_rows(order, place, is_token):
    return tl.load(order + place, is_token & exists(order), other=place)


@triton.jit
def _group_of(step, groups_per_step):
    """Divides by the steps of a group, with one multiplication."""
    return tl.umulhi(4 * step, groups_per_step)


@triton.jit
def _sum_in_fp8(
    rows, scales, outputs, groups_per_step, x, x_scales, tokens, is_token, first_block, blocks,
    STAGES: tl.constexpr,
):  # fmt: skip
    INPUTS: tl.constexpr = x.shape[1]
    codes = rows + first_block * INPUTS + tl.arange(0, INPUTS)
    # The tokens' scales are read several times over. If a load has fewer values than the program
    # has threads, Triton makes every thread copy all the values that it needs, and not just one.
    x_scales = x_scales[None, :] + tl.zeros((256 // x.shape[0], 1), tl.int32)
    total = tl.zeros((rows.shape[0], x.shape[0]), tl.float32)
    for index in tl.range(blocks, num_stages=STAGES):  # With this, the scales are prefetched too.
        block = first_block + index
        group = _group_of(block * (INPUTS // STEP_INPUTS), groups_per_step)
        by_output = tl.load(scales + group * outputs).to(tl.float32, bitcast=True)
        by_token = _first_row(tl.load(x_scales + block * tokens, is_token[None, :]))
        products = tl.dot(tl.load(codes), tl.load(x, is_token[:, None]).T)
        total += products * by_output[:, None] * by_token
        codes += INPUTS
        x += INPUTS
    return total


@triton.jit
def _first_row(rows):
    if rows.shape[0] > 1:
        first, _ = rows.reshape(2, rows.shape[0] // 2, rows.shape[1]).permute(1, 2, 0).split()
        rows = _first_row(first)
    return rows


@triton.jit
def _sum_dense(rows, x, is_token, first_block, blocks):
    INPUTS: tl.constexpr = x.shape[1]
    column = tl.arange(0, INPUTS)
    codes = rows + (first_block * INPUTS + column // STEP_INPUTS * STEP_INPUTS) * STRIP_OUTPUTS
    codes += column % STEP_INPUTS
    total = tl.zeros((rows.shape[0], x.shape[0]), tl.float32)
    for _ in range(blocks):
        total = tl.dot(tl.load(codes), tl.load(x, is_token[:, None]).T, total)
        codes += INPUTS * STRIP_OUTPUTS
        x += INPUTS
    return total


@triton.jit
def _sum_decoded(
    codes, scales, strip, inputs, groups, groups_per_step, x, is_token, first_block, blocks,
    FORMAT: tl.constexpr, DTYPE: tl.constexpr, INSTRUCTION: tl.constexpr,
):  # fmt: skip
    STEPS: tl.constexpr = x.shape[1] // STEP_INPUTS
    STEP_WORDS: tl.constexpr = 128 if FORMAT == "int4" or FORMAT == "fp4" else 256
    first_step = strip * (inputs // STEP_INPUTS) + first_block * STEPS
    codes += first_step[:, None] * STEP_WORDS + tl.arange(0, STEPS * STEP_WORDS)
    if FORMAT == "fp4":  # NVFP4 has a group for each half of a step, and MXFP4 one for both.
        step_groups = groups // (inputs // STEP_INPUTS)
        group = tl.arange(0, STEPS)[:, None] * step_groups + tl.arange(0, 2) * (step_groups - 1)
        scales += ((first_step * step_groups)[:, None, None] + group)[:, :, :, None] * 8
        scales += tl.arange(0, 8)
    else:
        scales += (strip * groups)[:, None, None] * STRIP_OUTPUTS + tl.arange(0, STRIP_OUTPUTS)

    total = tl.zeros((strip.shape[0] * STRIP_OUTPUTS, x.shape[0]), tl.float32)
    for index in range(blocks):
        if FORMAT == "fp4":
            own_scales = tl.load(scales + index * STEPS * step_groups * 8)
        else:
            step = (first_block + index) * STEPS + tl.arange(0, STEPS)
            own_scales = tl.load(scales + _group_of(step, groups_per_step)[:, None] * STRIP_OUTPUTS)
        weights = in_operand_order(decode(tl.load(codes), own_scales, FORMAT, DTYPE), INSTRUCTION)
        activations = tl.load(x, is_token[:, None])
        if INSTRUCTION == "mma":
            activations = in_operand_order(activations, INSTRUCTION)
        total = tl.dot(weights, activations.T, total)
        codes += STEPS * STEP_WORDS
        x += STEPS * STEP_INPUTS
    if DTYPE == "fp16" and FORMAT != "fp4":
        total *= 1 / FLOAT16_LIFT
    return total


@kernel(
    parameters={
        "out": "*i16:16",
        "x": "*i16:16",
        "x_stride": "i32:8",
        "tokens": "i32",
        "inputs": "i32:64",
    },
    variants=[{}],
    tiles=lambda target: Tiles(4, 1, {"TOKENS": 16, "INPUTS": 256}) if target // 10 == 9 else None,
    operands=lambda target: None,
)
def permute_inputs(
    out,
    x,
    x_stride,
    tokens,
    inputs,
    TOKENS: tl.constexpr,
    INPUTS: tl.constexpr,
    TARGET: tl.constexpr,
):
    """Copies activations into the order in which `wgmma` meets decoded weights."""
    wait_for_earlier_kernels(TARGET)
    let_next_kernel_start(TARGET)
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    column = tl.program_id(1) * INPUTS + tl.arange(0, INPUTS)
    is_inside = (token < tokens) & (column < inputs)
    values = in_operand_order(tl.load(x + token * x_stride + column, is_inside), "wgmma")
    tl.store(out + token * inputs + column, values, is_inside)
