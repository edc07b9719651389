"""Reads keys and values from the paged cache, whose layout csrc/cuda/cache.cuh describes."""

import triton
import triton.language as tl

PAGE_TOKENS = tl.constexpr(16)

# This turns four E4M3 codes ($2) into two pairs of 16-bit floats ($0 and $1). It moves each code's
# bits to the low end of the wider exponent, and the addition carries the sign to the top. That
# gives the same number but for the exponent's bias. It then multiplies by the sum of a coarse
# factor ($3 and $4) and a fine one ($5 and $6), so that the scale is not rounded to 16 bits.
_WIDEN = """{{
.reg .b32 a, b, c, d, zero;
mov.b32 zero, 0x80008000;
prmt.b32 a, $2, 0, 0x4140;
prmt.b32 b, $2, 0, 0x4342;
mad.lo.u32 a, a, {shift}, {carry};
mad.lo.u32 b, b, {shift}, {carry};
and.b32 a, a, {mask};
and.b32 b, b, {mask};
fma.rn.{type}x2 c, a, $5, zero;
fma.rn.{type}x2 d, b, $6, zero;
fma.rn.{type}x2 $0, a, $3, c;
fma.rn.{type}x2 $1, b, $4, d;
}}"""
_TO_BF16 = tl.constexpr(_WIDEN.format(type="bf16", shift=16, carry=0x78007800, mask=0x87F087F0))
_TO_FP16 = tl.constexpr(_WIDEN.format(type="f16", shift=128, carry=0x40004000, mask=0xBF80BF80))


@triton.jit
def page_bytes(head_size, FP8: tl.constexpr):
    return PAGE_TOKENS * (head_size + 4 if FP8 else 2 * head_size)


@triton.jit
def _load(pointers, mask):
    return tl.load(pointers) if mask is None else tl.load(pointers, mask, 0)


# In the functions below, `pages` is [token][1] and points at each token's page. The tokens are
# consecutive and begin with a page. Those outside `mask` read as zeros.


@triton.jit
def _slots(pages):
    return tl.arange(0, pages.shape[0])[:, None] % PAGE_TOKENS


@triton.jit
def load_cells(pages, head_size, columns, mask, dtype: tl.constexpr):
    rows = pages.to(tl.pointer_type(dtype)) + _slots(pages) * head_size
    return _load(rows + columns[None, :], mask)


@triton.jit
def load_scales(pages, head_size, mask):
    scales = (pages + PAGE_TOKENS * head_size).to(tl.pointer_type(tl.float32))
    return _load(scales + _slots(pages), mask)


@triton.jit
def dequantize(codes, scales, dtype: tl.constexpr, is_pure: tl.constexpr):
    """Returns FP8 codes times their scales, which must be less than 256."""
    factors = scales * (2.0**120 if dtype.is_bf16() else 2.0**8)
    coarse = factors.to(dtype)
    fine = (factors - coarse.to(tl.float32)).to(dtype)
    ptx: tl.constexpr = _TO_BF16 if dtype.is_bf16() else _TO_FP16
    operands = [codes, coarse, fine]
    return tl.inline_asm_elementwise(ptx, "=r,=r,r,r,r,r,r", operands, coarse.dtype, is_pure, 4)
