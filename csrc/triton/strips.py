"""Decodes low-bit weights from the strips of csrc/cuda/weights.cuh to 16-bit floats.

The kernels for a few tokens read the same strips, so a model's weights are stored only once. The
arithmetic is that of weights.cuh too. It works on pairs: the 16-bit values of two neighbouring
inputs, in one 32-bit word.

In each step of a strip, lane (g, t) has the outputs 4g + j and the inputs 8t to 8t + 7. A tile
orders its rows and columns so that the tensor instruction gives a thread exactly one lane's
weights. The thread then reads 16 bytes from shared memory at once, and decodes them in registers.
"""

import triton
import triton.language as tl

STRIP_OUTPUTS = tl.constexpr(32)
STEP_INPUTS = tl.constexpr(32)
# In float16, scales are multiplied by this and sums divided, so that small scales stay normal.
FLOAT16_LIFT = tl.constexpr(64)
# These are the positions of each FP4 pair's sign and magnitude, in both halves of a word.
FP4_SIGN_BITS = tl.constexpr((15, 12, 14, 13))
FP4_MAGNITUDE_BITS = tl.constexpr((6, 3, 9, 0))


@triton.jit
def tile_outputs(ROWS: tl.constexpr):
    """Returns the output of each of a tile's rows, which are ordered (j // 2, strip, j % 2, g).

    A thread holds the rows g and g + 8, so it has a gate together with its up projection.
    """
    row = tl.arange(0, ROWS)
    strip, j = row % (ROWS // 2) // 16, row // (ROWS // 2) * 2 + row // 8 % 2
    return strip * STRIP_OUTPUTS + row % 8 * 4 + j


@triton.jit
def by_token(results, J: tl.constexpr):
    """Turns a tile's results into [tokens, columns], in the order of the outputs.

    J is the number of values of j % 2 that are left: 1 after a gate has joined them, or else 2.
    """
    TOKENS: tl.constexpr = results.shape[-1]
    parts = results.reshape(2, results.numel // (16 * J * TOKENS), J, 8, TOKENS)
    return parts.permute(4, 1, 3, 0, 2).reshape(TOKENS, results.numel // TOKENS)


@triton.jit
def in_operand_order(values, INSTRUCTION: tl.constexpr):
    """Permutes each step's columns, so that the instruction gives thread t the inputs 8t to 8t + 7.

    A product stays the same if both of its operands are permuted. With `mma` that costs nothing,
    as both pass through registers. `wgmma` reads the activations straight from shared memory, so
    an earlier kernel must permute them. `tcgen05` gives a thread a whole row, in any order.
    """
    ROWS: tl.constexpr = values.shape[0]
    COLUMNS: tl.constexpr = values.shape[1]
    parts = values.reshape(ROWS * COLUMNS // STEP_INPUTS, 4, 2, 2, 2)
    if INSTRUCTION == "mma":
        parts = parts.permute(0, 3, 1, 2, 4)
    elif INSTRUCTION == "wgmma":
        parts = parts.permute(0, 2, 3, 1, 4)
    return parts.reshape(ROWS, COLUMNS)


@triton.jit
def decode(words, scales, FORMAT: tl.constexpr, DTYPE: tl.constexpr):
    """Returns the scaled weights of some strips and steps, as [rows, inputs].

    `words` is [strips, words] as they lie in memory. `scales` has the bits of float32 values,
    [strips, steps, 32], or in FP4 four bytes to a word, [strips, steps, half of the step, 8].
    """
    STRIPS: tl.constexpr = scales.shape[0]
    STEPS: tl.constexpr = scales.shape[1]
    if FORMAT == "fp4":
        chunks = words.reshape(STRIPS, STEPS, 8, 2, 2, 4)
        by_lane = scales.permute(0, 1, 3, 2).reshape(STRIPS, STEPS, 8, 2, 1, 1)
        byte = by_lane >> (8 * tl.arange(0, 4)).to(tl.uint32) & 0xFF
        scale = byte * twice(16) + twice(0x7000) if DTYPE == "bf16" else byte * twice(128)
        first, second = _fp4_pair(chunks, scale, 0, DTYPE), _fp4_pair(chunks, scale, 1, DTYPE)
        third, fourth = _fp4_pair(chunks, scale, 2, DTYPE), _fp4_pair(chunks, scale, 3, DTYPE)
    else:
        bits = scales.reshape(STRIPS, STEPS, 8, 1, 4)
        scale = _scale_pair(bits.to(tl.float32, bitcast=True), DTYPE)
        if FORMAT == "int4":
            chunks = words.reshape(STRIPS, STEPS, 8, 4, 4)
            zeros = (bits & 0xF) * twice(1) + (_counting_offset(DTYPE) | twice(0x8000))
            first = _int4_pair(chunks, zeros, scale, DTYPE)
            second = _int4_pair(chunks >> 4, zeros, scale, DTYPE)
            third = _int4_pair(chunks >> 8, zeros, scale, DTYPE)
            fourth = _int4_pair(chunks >> 12, zeros, scale, DTYPE)
        else:
            chunks = words.reshape(STRIPS, STEPS, 2, 8, 4, 2, 2).permute(0, 1, 3, 4, 2, 5, 6)
            low, high = chunks.reshape(STRIPS, STEPS, 8, 4, 4, 2).split()
            first, second = _byte_pairs(low, scale, FORMAT, DTYPE)
            third, fourth = _byte_pairs(high, scale, FORMAT, DTYPE)
    pairs = tl.join(tl.join(first, third), tl.join(second, fourth))
    halves = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))
    values = halves.to(tl.bfloat16 if DTYPE == "bf16" else tl.float16, bitcast=True)
    # The axes are the strip, the step, g, t, j // 2, j % 2 and the lane's eight inputs.
    values = values.reshape(STRIPS, STEPS, 8, 4, 2, 2, 8).permute(4, 0, 5, 2, 1, 3, 6)
    return values.reshape(STRIPS * STRIP_OUTPUTS, STEPS * STEP_INPUTS)


@triton.jit
def twice(BITS: tl.constexpr):
    """Returns the pair that has these 16 bits in both halves."""
    return tl.full((), BITS * 0x10001, tl.uint32)


@triton.jit
def move_bits(words, SOURCE: tl.constexpr, TARGET: tl.constexpr):
    return words >> (SOURCE - TARGET) if SOURCE > TARGET else words << (TARGET - SOURCE)


@triton.jit
def _fp4_pair(chunks, scale, PAIR: tl.constexpr, DTYPE: tl.constexpr):
    """At the low end of a float's exponent, a code lacks only the bias, which the scale has."""
    LOWEST_BIT: tl.constexpr = 6 if DTYPE == "bf16" else 9
    signs = move_bits(chunks, FP4_SIGN_BITS[PAIR], 15) & twice(0x8000)
    magnitudes = move_bits(chunks, FP4_MAGNITUDE_BITS[PAIR], LOWEST_BIT) & twice(7 << LOWEST_BIT)
    return _fma(signs | magnitudes, scale, twice(0x8000), DTYPE)


@triton.jit
def _int4_pair(chunks, minus_zeros, scale, DTYPE: tl.constexpr):
    codes = _mask_and_set(chunks, twice(0xF), _counting_offset(DTYPE))
    return _fma(_add(codes, minus_zeros, DTYPE), scale, twice(0x8000), DTYPE)


@triton.jit
def _byte_pairs(words, scale, FORMAT: tl.constexpr, DTYPE: tl.constexpr):
    low = _byte_pair(_inline("prmt.b32 $0, $1, 0, 0x1100;", words), scale, FORMAT, DTYPE)
    return low, _byte_pair(_inline("prmt.b32 $0, $1, 0, 0x3322;", words), scale, FORMAT, DTYPE)


@triton.jit
def _byte_pair(doubled, scale, FORMAT: tl.constexpr, DTYPE: tl.constexpr):
    """Each half of `doubled` has one code in both of its bytes."""
    if FORMAT == "int8":  # A code is its low seven bits, less 128 if the eighth is set.
        low = _mask_and_set(doubled, twice(0x7F), _counting_offset(DTYPE))
        high = _mask_and_set(doubled, twice(0x80), _counting_offset(DTYPE) | twice(0x8000))
        codes = _add(low, high, DTYPE)
    else:  # In the wider fields, E4M3's bits lack a factor of 2^120, or in float16 of 2^8.
        magnitudes = (doubled & twice(0x7F)) << (4 if DTYPE == "bf16" else 7)
        bias = twice(0x7B80 if DTYPE == "bf16" else 0x5C00)
        codes = _fma(magnitudes | doubled & twice(0x8000), bias, twice(0x8000), DTYPE)
    return _fma(codes, scale, twice(0x8000), DTYPE)


@triton.jit
def _counting_offset(DTYPE: tl.constexpr):
    """Returns 128 in bfloat16, or 1024 in float16. From there on, the mantissa counts in ones."""
    return twice(0x4300 if DTYPE == "bf16" else 0x6400)


# Triton does not emit the following instructions by itself. tests/cuda/ptx.py has each.


@triton.jit
def _scale_pair(scales, DTYPE: tl.constexpr):
    if DTYPE == "bf16":
        pairs = _inline("cvt.rn.bf16x2.f32 $0, $1, $1;", scales)
    else:
        pairs = _inline("cvt.rn.f16x2.f32 $0, $1, $1;", scales * FLOAT16_LIFT)
    return pairs


@triton.jit
def _add(a, b, DTYPE: tl.constexpr):
    return _fma(a, twice(0x3F80 if DTYPE == "bf16" else 0x3C00), b, DTYPE)


@triton.jit
def _fma(a, b, c, DTYPE: tl.constexpr):
    if DTYPE == "bf16":
        pairs = _inline3("fma.rn.bf16x2 $0, $1, $2, $3;", a, b, c)
    else:
        pairs = _inline3("fma.rn.f16x2 $0, $1, $2, $3;", a, b, c)
    return pairs


@triton.jit
def _mask_and_set(words, mask, bits):
    return _inline3("lop3.b32 $0, $1, $2, $3, 0xea;", words, mask, bits)


@triton.jit
def _inline(PTX: tl.constexpr, a):
    return tl.inline_asm_elementwise(PTX, "=r,r", [a], tl.uint32, is_pure=True, pack=1)


@triton.jit
def _inline3(PTX: tl.constexpr, a, b, c):
    return tl.inline_asm_elementwise(PTX, "=r,r,r,r", [a, b, c], tl.uint32, is_pure=True, pack=1)
