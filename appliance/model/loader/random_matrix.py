"""Generates random matrices of any format, for benchmarks."""

from dataclasses import replace

import torch
from torch import Tensor

from appliance.ops.interface import Quantized
from appliance.ops.reference import dequantize
from appliance.spec.formats import Format


def random_matrix(
    outputs: int, inputs: int, form: Format | None, dtype: torch.dtype, generator: torch.Generator
) -> Tensor | Quantized:
    """The matrix is scaled so that an input of unit variance gives an output of about the same."""
    noise = torch.randn(outputs, inputs, generator=generator)
    if form is None:
        return noise.mul_(inputs**-0.5).to(dtype)
    if form.kind == "fp8":
        codes = (noise * 64).to(torch.float8_e4m3fn)
    elif form.kind == "int8":
        codes = (noise * 32).round().clamp(-127, 127).to(torch.int8)
    else:  # int4's lowest code is left out, because it would make the mean negative
        codes = torch.randint(1, 16, noise.shape, generator=generator, dtype=torch.uint8)
    scales = 1 + torch.rand(outputs, inputs // form.loaded_group(inputs), generator=generator)
    zeros = torch.full(scales.shape, 8, dtype=torch.uint8) if form.zeros else None
    weight = Quantized(form.kind, codes, scales, zeros, form.rounds_inputs)
    factor = inputs**-0.5 / float(dequantize(weight, slice(8)).std())
    if form.kind == "nvfp4":
        by_output = torch.full((outputs,), factor)
        return replace(weight, scales=scales.to(torch.float8_e4m3fn), output_scales=by_output)
    scale_type = torch.float8_e8m0fnu if form.kind == "mxfp4" else torch.float32
    return replace(weight, scales=(scales * factor).to(scale_type))
