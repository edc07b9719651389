"""Lays out both operands of an NVFP4 product as cuBLAS takes them on Blackwell.

Codes lie by rows, eight to a word. The even inputs are in a word's low half and the odd ones in its
high half, which is cheap to make from strips. That permutes both operands alike within a group of
16 inputs, so it changes no product. Each group has an E4M3 scale. The scales lie in blocks of 128
rows by 4 groups, padded with zeros, and a block is [row % 32][row // 32][group].
"""

from csrc.triton.declaration import Tiles, kernel
from csrc.triton.dependent_launch import wait_for_earlier_kernels
from csrc.triton.strips import FP4_MAGNITUDE_BITS, FP4_SIGN_BITS, move_bits, twice

import triton
import triton.language as tl

LARGEST_FP4 = tl.constexpr(6.0)
LARGEST_FP8 = tl.constexpr(448.0)
# appliance/ops/cuda/weights.py divides NVFP4's group scales by this, and multiplies the outputs'.
GROUP_SCALE_DIVISOR = tl.constexpr(128.0)

# Neither kernel lets the next one start early, because cuBLAS might read the scales at once.


def _on_blackwell(warps, inputs):
    return lambda target: Tiles(warps, 1, {"INPUTS": inputs}) if target >= 100 else None


@triton.jit
def _scale_offsets(row, group, inputs):
    block = row // 128 * (inputs // 64) + group // 4
    return block * 512 + row % 32 * 16 + row % 128 // 32 * 4 + group % 4


@kernel(
    parameters={
        "codes": "*u32:16",
        "scales": "*fp8e4nv:16",
        "token_scales": "*fp32",
        "x": "*bf16:16",
        "x_stride": "i32:8",
        "tokens": "i32",
        "inputs": "i32:64",
    },
    variants=[{}],
    tiles=_on_blackwell(warps=8, inputs=2048),
    operands=lambda target: None,
)
def round_to_nvfp4(
    codes, scales, token_scales, x, x_stride, tokens, inputs,
    INPUTS: tl.constexpr, TARGET: tl.constexpr,
):  # fmt: skip
    """A program takes the four tokens whose scales are neighbours, of a multiple of 128 tokens.

    A token's own scale takes its largest group scale to 448, so no other token has a say in it.
    """
    wait_for_earlier_kernels(TARGET)
    token = (tl.program_id(0) // 32 * 128 + tl.program_id(0) % 32 + 32 * tl.arange(0, 4))[:, None]
    is_token, rows = token < tokens, x + token.to(tl.int64) * x_stride
    largest = tl.full((4, 1), 1e-20, tl.float32)
    for first in range(0, inputs, INPUTS):
        column = first + tl.arange(0, INPUTS)
        values = tl.load(rows + column, is_token & (column < inputs), other=0.0).to(tl.float32)
        largest = tl.maximum(largest, tl.max(tl.abs(values), 1, keep_dims=True))
    token_scale = largest / (LARGEST_FP4 * LARGEST_FP8)
    tl.store(token_scales + token, token_scale / GROUP_SCALE_DIVISOR, is_token)

    for first in range(0, inputs, INPUTS):
        column = first + tl.arange(0, INPUTS)
        values = tl.load(rows + column, is_token & (column < inputs), other=0.0).to(tl.float32)
        values = (values * (1 / token_scale)).reshape(4, INPUTS // 16, 16)
        scale = (tl.max(tl.abs(values), 2) * (1 / LARGEST_FP4)).to(tl.float8e4nv)
        inverse = tl.where(scale.to(tl.float32) > 0, 1 / scale.to(tl.float32), 0)
        nibbles = _to_fp4(values * inverse[:, :, None]).reshape(4, INPUTS // 8, 8)
        place = tl.arange(0, 8) // 2 * 4 + tl.arange(0, 8) % 2 * 16
        word, group = (
            first // 8 + tl.arange(0, INPUTS // 8),
            first // 16 + tl.arange(0, INPUTS // 16),
        )
        words = tl.sum(nibbles << place.to(tl.uint32), 2)
        tl.store(codes + token * (inputs // 8) + word, words, is_token & (word < inputs // 8))
        tl.store(scales + _scale_offsets(token, group, inputs), scale, group < inputs // 16)


@triton.jit
def _to_fp4(values):
    """Rounds to E2M1, whose codes count in halves up to 2, in ones up to 4, and then in twos."""
    size = tl.abs(values)
    code = tl.minimum(tl.minimum(2 * size, size + 2), tl.minimum(size / 2 + 4, 7))
    # Adding 2^23 rounds to the nearest integer, or a tie to the even one, in the lowest bits.
    magnitudes = (code + 8388608.0).to(tl.uint32, bitcast=True) & 7
    return values.to(tl.uint32, bitcast=True) >> 28 & 8 | magnitudes


@kernel(
    parameters={
        "codes": "*u32:16",
        "scales": "*fp8e4nv:16",
        "strip_codes": "*u32:16",
        "strip_scales": "*u8:16",
        "outputs": "i32:32",
        "inputs": "i32:64",
    },
    variants=[{}],
    tiles=_on_blackwell(warps=8, inputs=256),
    operands=lambda target: None,
)
def unpack_nvfp4(
    codes, scales, strip_codes, strip_scales, outputs, inputs,
    INPUTS: tl.constexpr, TARGET: tl.constexpr,
):  # fmt: skip
    """Copies weights out of their strips, with no rounding. A program takes 128 outputs."""
    wait_for_earlier_kernels(TARGET)
    STEPS: tl.constexpr = INPUTS // 32
    strip = (4 * tl.program_id(0) + tl.arange(0, 4))[:, None]
    output = (128 * tl.program_id(0) + tl.arange(0, 128))[:, None]

    # A strip has four words for each input, and two bytes of scales.
    index = tl.program_id(1) * INPUTS * 4 + tl.arange(0, INPUTS * 4)
    is_inside = (32 * strip < outputs) & (index < 4 * inputs)
    chunks = tl.load(strip_codes + strip * 4 * inputs + index, is_inside)
    words = tl.zeros_like(chunks)
    for pair in tl.static_range(4):
        words |= move_bits(chunks, FP4_SIGN_BITS[pair], 4 * pair + 3) & twice(8 << 4 * pair)
        words |= move_bits(chunks, FP4_MAGNITUDE_BITS[pair], 4 * pair) & twice(7 << 4 * pair)
    words = words.reshape(4, STEPS, 8, 4, 4).permute(0, 2, 4, 1, 3).reshape(128, INPUTS // 8)
    word = tl.program_id(1) * (INPUTS // 8) + tl.arange(0, INPUTS // 8)
    tl.store(
        codes + output * (inputs // 8) + word, words, (output < outputs) & (word < inputs // 8)
    )

    index = tl.program_id(1) * INPUTS * 2 + tl.arange(0, INPUTS * 2)
    is_inside = (32 * strip < outputs) & (index < 2 * inputs)
    byte = tl.load(strip_scales + strip * 2 * inputs + index, is_inside, other=0)
    # As the top of a float16, a byte is 2^14 times the scale that it stands for.
    scale = (byte.to(tl.uint16) << 7).to(tl.float16, bitcast=True).to(tl.float32)
    scale = (scale * (GROUP_SCALE_DIVISOR / 16384)).to(tl.float8e4nv)
    scale = scale.reshape(4, INPUTS // 64, 4, 32).permute(1, 3, 0, 2).reshape(INPUTS * 8)
    offset = tl.program_id(1) * INPUTS * 8 + tl.arange(0, INPUTS * 8)
    tl.store(scales + tl.program_id(0) * inputs * 8 + offset, scale, offset < inputs * 8)
