"""Flash attention for chunks of prompts, straight from the paged cache.

csrc/cuda/attention_plan.cu has divided the batch into items. An item is a tile of queries and a
range of keys, and each KV head has a program for it. The rows of a tile are (token, query head)
pairs that share the KV head, so grouped heads read each key once. Where several items share a
tile, each writes a partial result, and `merge_splits` in csrc/cuda/attention.cu joins them.

A program keeps at most 256 columns of output. With heads of 512, two programs compute the same
scores, and each takes half of the values.
"""

import math
from typing import NamedTuple

from csrc.triton.declaration import Tiles, combinations, kernel
from csrc.triton.dependent_launch import wait_for_earlier_kernels
from csrc.triton.paged_cache import PAGE_TOKENS, dequantize, load_cells, load_scales, page_bytes

import triton
import triton.language as tl

REGISTERS = 65_536  # A multiprocessor has so many.
LOG2_E = tl.constexpr(math.log2(math.e))
NO_SCORE = tl.constexpr(-1e30)  # The maximum of no scores. It is finite, so that no NaN arises.

# These are the words of an item, which is a `WorkItem` of csrc/cuda/attention_plan.cuh.
(
    FIRST_ROW,
    ALL_ROWS,
    FIRST_TOKEN,
    FIRST_POSITION,
    TILE_BEGIN,
    TILE_END,
    COMMON_BEGIN,
    COMMON_END,
    SPLIT_BEGIN,
    SPLIT_END,
    TABLE_ROW,
    SLOT,
    ITEM_WORDS,
) = map(tl.constexpr, range(13))


class Shape(NamedTuple):
    rows: int
    keys: int  # A round of the loop takes so many.
    part: int  # One product computes so many columns of the output.
    warps: int
    stages: int
    resident: int = 1  # So many programs fit a multiprocessor at once.


# The shapes go by head size, and a key that adds "fp8" overrides them for an FP8 cache. They are
# the largest that leave no spill and fit the shared memory, and have not been tuned on a GPU. Where
# the products come from registers, each warp gets whole rows only if `part` is at most `rows`.
SMALL_SHARED_MEMORY = {
    64: Shape(128, 64, 64, warps=4, stages=3, resident=2),
    128: Shape(128, 64, 128, warps=8, stages=3),
    256: Shape(128, 16, 128, warps=8, stages=3),
    512: Shape(64, 16, 64, warps=4, stages=2),
    (512, "fp8"): Shape(64, 16, 64, warps=4, stages=1),
}
A100 = SMALL_SHARED_MEMORY | {
    256: Shape(128, 32, 128, warps=8, stages=3),
    (256, "fp8"): Shape(128, 16, 128, warps=8, stages=4),
    512: Shape(64, 16, 64, warps=4, stages=4),
}
HOPPER = {
    64: Shape(128, 64, 64, warps=8, stages=3, resident=2),
    128: Shape(128, 128, 128, warps=8, stages=3),
    256: Shape(128, 64, 256, warps=8, stages=2),
    (256, "fp8"): Shape(128, 64, 256, warps=8, stages=3),
    512: Shape(128, 32, 256, warps=8, stages=2),
}
B200 = HOPPER | {
    64: Shape(128, 64, 64, warps=4, stages=3, resident=2),
    (256, "fp8"): Shape(128, 64, 256, warps=8, stages=2),
    (512, "fp8"): Shape(128, 32, 128, warps=8, stages=2),
}
SHAPES = {80: A100, 90: HOPPER, 100: B200, 103: B200}


def tiles(target, DTYPE, WIDTH, FP8):
    shapes = SHAPES.get(target, SMALL_SHARED_MEMORY)
    shape = shapes.get((WIDTH, "fp8"), shapes[WIDTH]) if FP8 else shapes[WIDTH]
    constants = {"ROWS": shape.rows, "KEYS": shape.keys, "PART": shape.part}
    constants |= {"SLICES": max(1, WIDTH // 256), "RESIDENT": shape.resident}
    registers = REGISTERS // (shape.resident * shape.warps * 32)
    return Tiles(shape.warps, shape.stages, constants, registers if registers < 256 else None)


@triton.jit
def _rows_of(item, kv_head, group, ROWS: tl.constexpr):
    """Returns each row's token among those of its sequence, and its head.

    Spare rows repeat the last. Calling this again costs less than keeping the result in registers.
    """
    rows = tl.minimum(tl.load(item + FIRST_ROW) + tl.arange(0, ROWS), tl.load(item + ALL_ROWS) - 1)
    return rows // group, kv_head * group + rows % group


@triton.jit
def _cells_of(matrix, stride, item, tokens, heads, head_size):
    """Returns pointers to each row's head, in a matrix that has a row for each of the tokens."""
    tokens += tl.load(item + FIRST_TOKEN)
    return (matrix + tokens.to(tl.int64) * stride + heads * head_size)[:, None]


@triton.jit
def _columns(count: tl.constexpr, head_size, WIDTH: tl.constexpr):
    """A head of 96 runs as one of 128, whose last columns repeat the first and are not used."""
    columns = tl.arange(0, count)
    if WIDTH == 128:
        columns = tl.max_contiguous(tl.multiple_of(columns % head_size, 32), 32)
    return columns


@triton.jit
def _masked(scores, start, row_begins, row_spans):
    # A thread's columns differ by multiples of 8. Written so, they need no register each.
    columns = tl.arange(0, scores.shape[1])[None, :]
    distances = (start - row_begins[:, None] + (columns & 7)) + (columns & -8)
    return tl.where(distances.to(tl.uint32) < row_spans[:, None], scores, -float("inf"))


@kernel(
    parameters={
        "out": "*{DTYPE}:16",
        "out_stride": "i32:8",
        "queries": "*{DTYPE}:16",
        "query_stride": "i32:8",
        "blocks": "*u8:16",
        "block_stride": "i32:16",
        "table": "*i32",
        "table_stride": "i64",
        "items": "*i32:16",
        "partial_outputs": "*fp32:16",
        "partial_log_sums": "*fp32",
        "visible_ends": "*i32",
        "sinks": "*fp32",
        "kv_heads": "i32",
        "group": "i32",
        "head_size": "i32:32",
        "window": "i32",
        "scale": "fp32",
    },
    variants=combinations(DTYPE=("bf16", "fp16"), WIDTH=(64, 128, 256, 512), FP8=(False, True)),
    tiles=tiles,
)
def attend_chunks(
    out,
    out_stride,
    queries,
    query_stride,
    blocks,
    block_stride,
    table,
    table_stride,
    items,
    partial_outputs,
    partial_log_sums,
    visible_ends,
    sinks,
    kv_heads,
    group,
    head_size,
    window,
    scale,
    FP8: tl.constexpr,
    WIDTH: tl.constexpr,
    SLICES: tl.constexpr,
    PART: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    TARGET: tl.constexpr,
):
    """The grid is [KV head and slice][item]. `visible_ends` and `sinks` may be null."""
    wait_for_earlier_kernels(TARGET)
    dtype: tl.constexpr = out.dtype.element_ty
    cell_type: tl.constexpr = tl.uint8 if FP8 else dtype
    # Hopper and the B200 multiply straight from shared memory, and the others from registers.
    FROM_SHARED: tl.constexpr = TARGET >= 90 and TARGET < 120
    PARTS: tl.constexpr = WIDTH // SLICES // PART
    item = items + tl.program_id(1) * ITEM_WORDS
    if tl.load(item + ALL_ROWS) == 0:  # The grid is an upper bound.
        return
    if WIDTH != 128:
        head_size = WIDTH
    kv_head, first_column = tl.program_id(0) // SLICES, tl.program_id(0) % SLICES * PARTS * PART

    tokens, heads = _rows_of(item, kv_head, group, ROWS)
    columns = tl.arange(0, WIDTH)[None, :]
    query_cells = _cells_of(queries, query_stride, item, tokens, heads, head_size)
    q = tl.load(query_cells + columns, columns < head_size, 0.0)
    # Each row sees `row_spans` keys from `row_begins` on.
    row_ends = tl.load(item + FIRST_POSITION) + tokens + 1
    row_begins = tl.where(window > 0, tl.maximum(row_ends - window, 0), 0)
    visible = visible_ends + tl.load(item + FIRST_TOKEN) + tokens
    row_ends = tl.maximum(row_ends, tl.load(visible, visible_ends.to(tl.int64) != 0, 0))
    row_spans = (row_ends - row_begins).to(tl.uint32)

    tile_begin, tile_end = tl.load(item + TILE_BEGIN), tl.load(item + TILE_END)
    common_begin, common_end = tl.load(item + COMMON_BEGIN), tl.load(item + COMMON_END)
    split_begin, split_end = tl.load(item + SPLIT_BEGIN), tl.load(item + SPLIT_END)
    key_pages = blocks + kv_head * page_bytes(head_size, FP8)
    value_pages = key_pages + kv_heads * page_bytes(head_size, FP8)
    key_columns = _columns(WIDTH, head_size, WIDTH)
    value_columns = first_column + _columns(PART, head_size, WIDTH)
    # Each round looks up the blocks of the next. Triton's pipeline then sees no load that depends
    # on another, and spends all of its stages on the keys and values.
    table += tl.load(item + TABLE_ROW) * table_stride
    keys = tl.arange(0, KEYS)[:, None]
    entry, last_entry = split_begin // PAGE_TOKENS, (tile_end - 1) // PAGE_TOKENS
    block_ids = tl.load(table + tl.minimum(entry + keys // PAGE_TOKENS, last_entry))

    factor = scale * LOG2_E  # It turns a product into a score in base 2.
    highest = tl.full([ROWS], NO_SCORE, tl.float32)
    sums = tl.zeros([ROWS], tl.float32)
    outputs = ()
    for _ in tl.static_range(PARTS):
        outputs += (tl.zeros([ROWS, PART], tl.float32),)
    tl.assume(split_end > split_begin)  # Without this, ptxas serializes Hopper's products.
    for start in tl.range(split_begin, split_end, KEYS):
        offsets = block_ids.to(tl.uint32).to(tl.int64) * block_stride.to(tl.uint32).to(tl.int64)
        k = load_cells(key_pages + offsets, head_size, key_columns, None, cell_type)
        if FP8:  # Triton would repeat a pure conversion in each warp that loads the result.
            k = dequantize(k, load_scales(key_pages + offsets, head_size, None), dtype, FROM_SHARED)
        entry += KEYS // PAGE_TOKENS
        block_ids = tl.load(table + tl.minimum(entry + keys // PAGE_TOKENS, last_entry))

        products = tl.dot(q, tl.trans(k))
        scores = products
        if (start < common_begin) | (start + KEYS > common_end):
            scores = _masked(products, start, row_begins, row_spans)
        if not FROM_SHARED:
            # Triton gives each warp whole rows only if it sees that one product feeds the other,
            # and it does not look into the branch. This empty statement connects the two.
            tl.inline_asm_elementwise("", "=r,r,r", [products, scores], tl.float32, False, 1)
        higher = tl.maximum(highest, tl.max(scores, 1) * factor)
        weights = tl.exp2(scores * factor - higher[:, None])
        shrink = tl.exp2(highest - higher)
        highest = higher
        sums = sums * shrink + tl.sum(weights, 1)

        # A slot that the tile does not see may hold NaN, which a weight of 0 would not cancel.
        is_seen = (start - tile_begin + keys).to(tl.uint32) < (tile_end - tile_begin).to(tl.uint32)
        if FP8:
            value_scales = load_scales(value_pages + offsets, head_size, is_seen)
        updated = ()
        for i in tl.static_range(PARTS):
            part = value_columns + i * PART
            v = load_cells(value_pages + offsets, head_size, part, is_seen, cell_type)
            if FP8:
                v = dequantize(v, value_scales, dtype, FROM_SHARED)
            updated += (tl.dot(weights.to(dtype), v, outputs[i] * shrink[:, None]),)
        outputs = updated

    # A sink is one more score, with no value. The first split of a tile counts it.
    tokens, heads = _rows_of(item, kv_head, group, ROWS)
    has_sinks = (sinks.to(tl.int64) != 0) & (split_begin <= tile_begin)
    sink_scores = tl.load(sinks + heads, has_sinks, -float("inf")) * LOG2_E
    higher = tl.maximum(highest, sink_scores)
    shrink = tl.exp2(highest - higher)
    sums = sums * shrink + tl.exp2(sink_scores - higher)
    inverse = tl.where(sums == 0, 0.0, shrink / sums)[:, None]

    slot = tl.load(item + SLOT)
    is_row = tl.load(item + FIRST_ROW) + tl.arange(0, ROWS) < tl.load(item + ALL_ROWS)
    partial_rows = (slot * kv_heads + kv_head) * ROWS + tl.arange(0, ROWS)
    tl.store(partial_log_sums + partial_rows, higher + tl.log2(sums), is_row & (slot >= 0))
    for i in tl.static_range(PARTS):
        result = outputs[i] * inverse
        out_columns = first_column + i * PART + tl.arange(0, PART)[None, :]
        is_cell = is_row[:, None] & (out_columns < head_size)
        if slot < 0:
            cells = _cells_of(out, out_stride, item, tokens, heads, head_size)
            tl.store(cells + out_columns, result.to(dtype), is_cell)
        else:
            partial_cells = partial_outputs + partial_rows[:, None] * head_size
            tl.store(partial_cells + out_columns, result, is_cell)
