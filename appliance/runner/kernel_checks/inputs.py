"""Makes the inputs of a check. The same seed gives the same values on every device."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Literal

import torch
from torch import Tensor

from appliance.ops.interface import Batch, LayerCache, Norm, Ops, Quantized, Span
from appliance.runner.devices.interface import Device
from appliance.spec.formats import Kind

WeightKind = Literal["16-bit", Kind]
Chunk = tuple[int, int]  # This is a sequence's first position and its number of tokens.


class Inputs:
    def __init__(self, ops: Ops, device: Device | None, half: torch.dtype, seed: int) -> None:
        """The reference has no `device`."""
        self.ops, self.device, self._half = ops, device, half
        self._generator = torch.Generator().manual_seed(seed)

    def reseed(self, seed: int) -> None:
        self._generator.manual_seed(seed)

    def normal(self, *shape: int) -> Tensor:
        """Returns a tensor on the host, as `below` does."""
        return torch.randn(shape, generator=self._generator)

    def below(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self._generator, dtype=torch.int32)

    def floats(self, *shape: int) -> Tensor:
        return self.normal(*shape).to(self.ops.device)

    def integers(self, values: Tensor | Sequence[int]) -> Tensor:
        return torch.as_tensor(values).to(self.ops.device, torch.int32, copy=True)

    def activations(self, tokens: int, width: int) -> Tensor:
        return self.normal(tokens, width).to(self.ops.device, self.ops.dtype)

    def fp8_activations(self, tokens: int, width: int) -> Tensor:
        """Returns host values that FP8 holds exactly, as each run of 32 has the same maximum."""
        codes = (self.normal(tokens, width) * 128).clamp(-448, 448).to(torch.float8_e4m3fn).float()
        codes[:, ::64], codes[:, 32::64] = 448, -448
        return codes * 2.0 ** (self.below(2, tokens, 1) - 8)

    def blank(self, tokens: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.ops.dtype
        return torch.full((tokens, width), torch.nan, dtype=dtype, device=self.ops.device)

    def garbage(self, *shape: int) -> Tensor:
        """Returns bytes that are NaN in every float type."""
        return torch.full(shape, 0xFF, dtype=torch.uint8, device=self.ops.device)

    def norm(self, width: int) -> Norm:
        return Norm((1 + self.normal(width) / 5).to(self.ops.device), 1e-6)

    def matrix(self, outputs: int, inputs: int, form: WeightKind) -> Tensor | Quantized:
        if form == "16-bit":
            return self.normal(outputs, inputs).mul(inputs**-0.5).to(self._half)
        return self.quantized(outputs, inputs, form, inputs // (16 if form == "nvfp4" else 32))

    def quantized(self, outputs: int, inputs: int, form: Kind, groups: int) -> Quantized:
        if form in ("nvfp4", "mxfp4"):
            return self._fp4(outputs, inputs, form, groups)
        values = self.normal(outputs, inputs)
        scales = ((1 + self.normal(outputs, groups) / 5) * inputs**-0.5).half().float()
        if form == "int4":
            codes, zeros = self.below(16, outputs, inputs), self.below(16, *scales.shape)
            return Quantized(form, codes.to(torch.uint8), scales / 8, zeros.to(torch.uint8))
        dtype = torch.int8 if form == "int8" else torch.float8_e4m3fn
        values[::7, ::61] = -4  # This is int8's lowest code, which some tools never write.
        return Quantized(form, (values * 32).clamp(-128, 127).to(dtype), scales / 32)

    def _fp4(self, outputs: int, inputs: int, form: Kind, groups: int) -> Quantized:
        codes = self.below(16, outputs, inputs).byte()
        scales, size = 2 ** (self.normal(outputs, groups) / 2), inputs**-0.5 / 3
        if form == "mxfp4":
            return Quantized(form, codes, (scales * size).to(torch.float8_e8m0fnu))
        by_output = (1 + self.normal(outputs) / 5) * size
        return Quantized(form, codes, scales.to(torch.float8_e4m3fn), output_scales=by_output)

    def batch(self, chunks: Sequence[Chunk], padding: int = 0) -> Batch:
        """Puts chunk i in row i. Counts must not fall. A padded batch has no spans."""
        offsets = [0, *accumulate(count for _, count in chunks)]
        spans = tuple(
            Span(row, offsets[row], count, start + count)
            for row, (start, count) in enumerate(chunks)
        )
        nothing, token_rows = [0] * padding, [s.row for s in spans for _ in range(s.count)]
        return Batch(
            rows=self.integers([span.row for span in spans] + nothing),
            offsets=self.integers(offsets + offsets[-1:] * padding),
            lengths=self.integers([span.length for span in spans] + nothing),
            token_rows=self.integers(token_rows + [-1] * padding),
            positions=self.integers([p for at, n in chunks for p in range(at, at + n)] + nothing),
            logit_tokens=self.integers([0]),
            spans=None if padding else spans,
        )

    def cache(self, rows: int, entries: int, block_bytes: int) -> LayerCache:
        blocks = torch.randperm(rows * entries, generator=self._generator)
        table = self.integers(blocks.view(rows, entries))
        return LayerCache(self.garbage(rows * entries, block_bytes), table)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        work()
        return self.device.capture(work) if self.device else work
