"""Strict stand-ins for the CUDA libraries that torch calls: cuBLAS and flash attention.

Each refuses what torch's CUDA source refuses, and also what would make it copy or allocate in
secret. It returns the operator's result and the work that fills it in.
"""

import itertools

import torch

aten = torch.ops.aten
HALVES = (torch.bfloat16, torch.float16)
E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


def _is_blas_matrix(matrix):
    (rows, columns), (row_stride, column_stride) = matrix.shape, matrix.stride()
    by_rows = column_stride == 1 and row_stride >= columns
    return by_rows or (row_stride == 1 and column_stride >= rows) or matrix.is_contiguous()


def _product(x, weight, out, bias=None):
    assert x.dtype == weight.dtype
    assert x.dtype in HALVES
    assert out.shape == (x.shape[0], weight.shape[1]), "torch would replace the tensor's memory"
    assert all(map(_is_blas_matrix, (x, weight, out))), "torch would make a contiguous copy"
    return out, lambda: out.copy_(x.float() @ weight.float() + (0 if bias is None else bias))


def mm(memory, x, weight, *, out):
    assert out.dtype == x.dtype
    return _product(x, weight, out)


def addmm(memory, bias, x, weight, *, out):
    assert out.dtype == x.dtype == bias.dtype
    return _product(x, weight, out, bias)


def mm_to_float32(memory, x, weight, out_dtype, *, out):
    assert out.dtype == out_dtype == torch.float32
    return _product(x, weight, out)


def scaled_mm(memory, x, weight, x_scales, scales, bias=None, scale=None, out_dtype=None, *, out):
    (tokens, row_bytes), outputs = x.shape, weight.shape[1]
    assert x.dtype == weight.dtype
    assert (x.stride(), weight.stride()) == ((row_bytes, 1), (1, row_bytes)), "rows by columns"
    assert row_bytes % 16 == outputs % 16 == 0
    assert scale is None
    assert out.dtype == out_dtype in HALVES
    assert out.shape == (tokens, outputs)
    assert bias is None or (bias.dtype, bias.shape) == (out.dtype, (outputs,))
    assert all(tensor.is_contiguous() for tensor in (x_scales, scales, out))
    assert all(tensor.data_ptr() % 16 == 0 for tensor in (x, weight, x_scales, scales, out))
    if x.dtype == torch.float4_e2m1fn_x2:
        assert memory.gpu.capability >= (10, 0)
        operands = _nvfp4_rows(x, x_scales), _nvfp4_rows(weight.T, scales)
    else:
        assert memory.gpu.capability >= (8, 9)
        assert (x.dtype, x_scales.dtype, scales.dtype) == (E4M3, torch.float32, torch.float32)
        assert (x_scales.shape, scales.shape) == ((tokens, 1), (1, outputs))
        operands = lambda: x.float() * x_scales, lambda: (weight.float() * scales).T

    def work():
        left, right = (values() for values in operands)
        out.copy_(left @ right.T + (0 if bias is None else bias))

    return out, work


def _nvfp4_rows(codes, scales):
    """Returns a function that decodes rows of FP4 codes, whose scales are in cuBLAS's layout.

    A byte has its first code in the low half. The scales are padded with zeros to blocks of 128
    rows and 4 groups. The blocks lie row by row, and each is [row % 32][row // 32][group].
    """
    rows, groups = len(codes), codes.shape[1] // 8
    down, across = -(-rows // 128), -(-groups // 4)
    assert (scales.dtype, scales.numel()) == (E4M3, down * across * 512)

    def decode():
        blocks = scales.float().view(down, across, 32, 4, 4)
        plain = blocks.permute(0, 3, 2, 1, 4).reshape(128 * down, 4 * across)
        assert (plain >= 0).all(), "cuBLAS ignores a scale's sign, and a NaN spoils the result"
        assert not plain[rows:].any()
        assert not plain[:, groups:].any()
        pairs = codes.view(torch.uint8).long()
        values = E2M1[torch.stack([pairs & 15, pairs >> 4], dim=2)].view(rows, groups, 16)
        return (values * plain[:rows, :groups, None]).flatten(1)

    return decode


def flash_attention(
    memory,
    q,
    k,
    v,
    query_offsets,
    key_offsets,
    most_queries,
    most_keys,
    dropout,
    causal,
    debug_mask,
    *,  # torch 2.11 has no block_table or num_splits
    scale,
    window_size_left=None,
    window_size_right=None,
):
    assert (dropout, causal, debug_mask, window_size_right) == (0, True, False, 0)
    assert q.dtype == k.dtype == v.dtype
    assert q.dtype in HALVES
    (_, heads, size), kv_heads = q.shape, k.shape[1]
    assert k.shape == v.shape == (len(k), kv_heads, size)
    assert size <= 256
    assert heads % kv_heads == 0
    for tensor in (q, k, v):  # its kernel copies 16 bytes at a time, and nothing checks for it
        assert tensor.stride(2) == 1
        assert tensor.data_ptr() % 16 == tensor.stride(0) % 8 == tensor.stride(1) % 8 == 0
    for offsets in (query_offsets, key_offsets):
        assert offsets.dtype == torch.int32
        assert offsets.is_contiguous()
        assert len(offsets) == len(query_offsets) > 1
    out = memory.adopt(torch.empty(q.shape, dtype=q.dtype), poison=True)
    log_sums = memory.adopt(torch.empty(heads, len(q)), poison=True)

    def work():
        assert query_offsets[[0, -1]].tolist() == [0, len(q)]
        assert key_offsets[[0, -1]].tolist() == [0, len(k)]
        for queries, keys in zip(_slices(query_offsets), _slices(key_offsets), strict=True):
            count, length = len(q[queries]), len(k[keys])
            assert count <= most_queries
            assert count <= length <= most_keys
            grouped = q[queries].float().unflatten(1, (kv_heads, -1))
            scores = torch.einsum("qhgd,khd->hgqk", grouped, k[keys].float()) * scale
            behind = torch.arange(length - count, length)[:, None] - torch.arange(length)
            reach = length if window_size_left in (None, -1) else window_size_left
            scores.masked_fill_((behind < 0) | (behind > reach), -torch.inf)
            mixed = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), v[keys].float())
            out[queries] = mixed.flatten(1, 2)
            log_sums[:, queries] = scores.logsumexp(-1).flatten(0, 1)

    return (out, log_sums, *(torch.empty(0) for _ in range(3))), work


def _slices(offsets):
    return [slice(*bounds) for bounds in itertools.pairwise(offsets.tolist())]


STAND_INS = {
    aten.mm.out: mm,
    aten.addmm.out: addmm,
    aten.mm.dtype_out: mm_to_float32,
    aten._scaled_mm.out: scaled_mm,
    aten._flash_attention_forward.default: flash_attention,
}
