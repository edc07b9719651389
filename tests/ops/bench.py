"""Seeded inputs for an operator's test, with the worst strides and contents that `Ops` allows."""

import itertools
import math
import random

import torch

from appliance.ops.interface import Batch, LayerCache, Norm, Quantized, Span
from appliance.spec.kv_cache import blocks_for, kv_block_bytes

_MARGIN = 64  # bytes beside each strided row; it keeps rows as aligned as their width does
_UNTOUCHED = 0xFF  # NaN in every floating type


class Bench:
    """Two benches with one seed give the same values, each on the device of its `ops`."""

    def __init__(self, ops, seed, half):
        self.ops, self.half = ops, half
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self._margins = []

    def pick(self, *choices):
        return self.random.choice(choices)

    def normal(self, *shape):
        """Returns normal values in host memory."""
        return torch.randn(shape, generator=self.generator)

    def put(self, values, dtype=torch.int32):
        return torch.as_tensor(values).to(self.ops.device, dtype, copy=True)

    def output(self, rows, width, dtype=None):
        """Returns a tensor of NaN, with margins between its rows that must stay unchanged."""
        dtype = dtype or self.ops.dtype
        size = width * dtype.itemsize
        whole = self.bytes(rows, size + 2 * _MARGIN)
        self._margins += [whole[:, :_MARGIN], whole[:, _MARGIN + size :]]
        return whole[:, _MARGIN : _MARGIN + size].view(dtype)

    def input(self, rows, width, dtype=None, scale=1.0):
        return self.output(rows, width, dtype).copy_(self.normal(rows, width) * scale)

    def bytes(self, *shape):
        return torch.full(shape, _UNTOUCHED, dtype=torch.uint8, device=self.ops.device)

    def scratch(self, layer, tokens):
        size = self.ops.scratch_bytes(layer, tokens + self.pick(0, 7))
        whole = self.bytes(size + _MARGIN)
        self._margins.append(whole[size:])
        return whole[:size]

    def margins_are_intact(self):
        return all(bool((margin == _UNTOUCHED).all()) for margin in self._margins)

    def norm(self, width):
        return Norm(self.put(1 + 0.2 * self.normal(width), torch.float32), self.pick(1e-5, 1e-6))

    def matrices(self, count, outputs, inputs, form="half"):
        """Returns host matrices. `form` is half, int4_zeros or a low-bit format."""
        if form == "half":
            return [
                (self.normal(outputs, inputs) * inputs**-0.5).to(self.half) for _ in range(count)
            ]
        if form.endswith("fp4"):
            return [self.fp4(outputs, inputs, form) for _ in range(count)]
        group = self.pick(*(size for size in (32, 64, 128, inputs) if inputs % size == 0))
        return [self.quantized(outputs, inputs, inputs // group, form) for _ in range(count)]

    def quantized(self, outputs, inputs, groups, form):
        def integers(low, high, columns, dtype):
            return torch.randint(low, high + 1, (outputs, columns), generator=self.generator).to(
                dtype
            )

        if form == "fp8":
            codes = (self.normal(outputs, inputs) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
        elif form == "int8":
            codes = integers(-128, 127, inputs, torch.int8)
        else:
            codes = integers(0, 15, inputs, torch.uint8)
        zeros = integers(0, 15, groups, torch.uint8) if form == "int4_zeros" else None
        spread = {"fp8": 100, "int8": 73}.get(form, 5)
        scales = (1 + 0.2 * self.normal(outputs, groups)) * inputs**-0.5 / spread
        if form == "int4":  # `quantize` gives scales of either sign
            scales *= self.normal(outputs, groups).sign()
        return Quantized(form.removesuffix("_zeros"), codes, scales.half().float(), zeros)

    def fp4(self, outputs, inputs, form):
        codes = torch.randint(16, (outputs, inputs), generator=self.generator).byte()
        size = inputs**-0.5 / 4
        if form == "mxfp4":
            powers = (self.normal(outputs, inputs // 32) * 0.7 + math.log2(size)).round()
            return Quantized(form, codes, (powers + 127).byte().view(torch.float8_e8m0fnu))
        # Some rows have subnormal scales, and some the largest.
        levels = 2.0 ** torch.randint(-7, 9, (outputs, 1), generator=self.generator)
        scales = (levels * (self.normal(outputs, inputs // 16) / 2).exp()).clamp(max=448)
        by_output = (1 + 0.1 * self.normal(outputs)) * size / levels[:, 0]
        return Quantized(form, codes, scales.to(torch.float8_e4m3fn), output_scales=by_output)

    def batch(self, chunks, padding=0, drafted=None):
        """Each chunk is `(row, start, count)`. A padded batch has no spans, as under capture.

        `drafted` has the rows whose later tokens are drafts.
        """
        chunks = sorted(chunks, key=lambda chunk: chunk[2])
        offsets = [0, *itertools.accumulate(count for _, _, count in chunks)]
        spans = tuple(
            Span(row, offset, count, start + count)
            for (row, start, count), offset in zip(chunks, offsets, strict=False)
        )
        positions = [start + index for _, start, count in chunks for index in range(count)]
        rows = [row for row, _, count in chunks for _ in range(count)]
        return Batch(
            rows=self.put([span.row for span in spans] + [0] * padding),
            offsets=self.put(offsets + offsets[-1:] * padding),
            lengths=self.put([span.length for span in spans] + [0] * padding),
            token_rows=self.put(rows + [-1] * padding),
            positions=self.put(positions + [0] * padding),
            logit_tokens=self.put([offset - 1 for offset in offsets[1:]] + [0] * padding),
            spans=None if padding else spans,
            drafted=None
            if drafted is None
            else self.put([span.row in drafted for span in spans] + [0] * padding),
        )

    def chunks(self, counts, starts, most=4):
        """Returns up to `most` sequences in scattered rows below 8."""
        rows = self.random.sample(range(8), self.random.randint(min(2, most), most))
        return [(row, self.random.choice(starts), self.random.choice(counts)) for row in rows]

    def cache(self, block_bytes, entries):
        """`entries` has each row's number of blocks. Other entries name block 0, all NaN."""
        blocks = list(range(1, 1 + sum(entries.values())))
        self.random.shuffle(blocks)
        table = torch.zeros(8, max(entries.values()) + 1, dtype=torch.int32)
        pool = self.bytes(len(blocks) + 1, block_bytes + 512)
        for row, count in entries.items():
            table[row, :count] = torch.tensor([blocks.pop() for _ in range(count)])
        self._margins += [pool[:, :256], pool[:, -256:], pool[0]]
        return LayerCache(pool[:, 256:-256], self.put(table))

    def kv_cache(self, layer, chunks):
        entries = {row: blocks_for(start + count) for row, start, count in chunks}
        is_fp8 = layer.fp8_scales is not None
        return self.cache(kv_block_bytes(layer.kv_heads, layer.head_size, fp8=is_fp8), entries)
