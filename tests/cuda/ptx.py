"""Evaluates the inline PTX of the Triton kernels, which Triton's interpreter cannot run.

A register is an array of uint32, with an element for each use of the statement.
"""

import functools
import re

import numpy as np
import torch


def _halves(dtype, words):
    pairs = np.array(words, np.uint32)[..., None].view(np.int16)
    return torch.from_numpy(pairs).view(dtype).double()


def _words(dtype, halves):
    return halves.to(dtype).contiguous().view(torch.int32).numpy()[..., 0].view(np.uint32)


def _fma(dtype, a, b, c):
    return _words(dtype, _halves(dtype, a) * _halves(dtype, b) + _halves(dtype, c))


def _convert(dtype, high, low):
    return _words(dtype, torch.from_numpy(np.stack([low, high], -1).view(np.float32)))


def _permute(a, b, selectors):
    result = np.uint32(0)
    for i in range(4):
        selector = int(selectors) >> 4 * i & 15
        byte = (b if selector & 4 else a) >> 8 * (selector & 3) & 0xFF
        result = result | ((byte >> 7) * 0xFF if selector & 8 else byte) << 8 * i
    return result


def _look_up(a, b, c, table):
    terms = (
        (a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c)
        for i in range(8)
        if table >> i & 1
    )
    return functools.reduce(np.bitwise_or, terms)


INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "and.b32": np.bitwise_and,
    "mad.lo.u32": lambda a, b, c: a * b + c,
    "prmt.b32": _permute,
    "lop3.b32": _look_up,
    "fma.rn.bf16x2": functools.partial(_fma, torch.bfloat16),
    "fma.rn.f16x2": functools.partial(_fma, torch.float16),
    "cvt.rn.bf16x2.f32": functools.partial(_convert, torch.bfloat16),
    "cvt.rn.f16x2.f32": functools.partial(_convert, torch.float16),
}


def evaluate(text, operands, result_types, pack):
    """Returns an array for each result. Each use of `text` takes `pack` elements of each array.

    As in Triton, the results' registers are numbered first, and narrow elements share a register.
    """
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    uses = np.prod(shape) // pack
    counts = [pack * np.dtype(dtype).itemsize // 4 for dtype in result_types]
    values = [np.zeros(uses, np.uint32)] * sum(counts)
    for operand in operands:
        whole = np.ascontiguousarray(np.broadcast_to(operand, shape))
        values.extend(whole.reshape(uses, pack).view(np.uint32).T)
    registers = {f"${index}": value for index, value in enumerate(values)}

    for name, arguments in re.findall(r"([\w.]+) ([^;]+);", text):
        if name != ".reg":
            target, *sources = arguments.split(", ")
            inputs = (np.uint32(int(s, 0)) if s[0].isdigit() else registers[s] for s in sources)
            registers[target] = INSTRUCTIONS[name](*inputs)

    names = (f"${index}" for index in range(sum(counts)))
    return [
        np.stack([registers[next(names)] for _ in range(count)], -1).view(dtype).reshape(shape)
        for count, dtype in zip(counts, result_types, strict=True)
    ]
