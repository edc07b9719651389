"""Generates a model's weights in any format, so that a benchmark needs no checkpoint."""

from dataclasses import replace
from functools import cache, lru_cache

import torch

from appliance.model.loader.matrices import HostMatrix
from appliance.model.loader.weights import assemble_weights
from appliance.ops.interface import Quantized
from appliance.ops.reference import dequantize

ROWS = 512  # a random matrix repeats its rows after this many, which no router exceeds


def random_weights(spec, ops, dtype, quantization):
    origin = RandomOrigin(spec, dtype, quantization)
    return assemble_weights(spec, spec.head or spec.embedding, ops, origin)


class RandomOrigin:
    """Implements `appliance.model.loader.weights.Origin`."""

    def __init__(self, spec, dtype, quantization):
        self._spec, self.dtype, self._quantization = spec, dtype, quantization
        self._generator = generator = torch.Generator().manual_seed(0)

        @cache
        def pattern(inputs, form):
            return random_matrix(ROWS, inputs, form, dtype, generator)

        @lru_cache(maxsize=1)  # the experts of a stack are then one matrix in host memory
        def weight(outputs, inputs, form):
            rows, few = torch.arange(outputs) % ROWS, pattern(inputs, form)
            return few[rows] if torch.is_tensor(few) else few.take(rows)

        self._weight = weight

    def formats(self, wanted):
        return self._spec.source_formats(wanted, self._quantization)

    def experts(self, wanted):
        return [next(wanted.experts())] * wanted.count

    def matrix(self, wanted):
        form = self._spec.format_of(wanted, self._quantization)
        bias = torch.zeros(wanted.outputs) if wanted.bias else None
        return HostMatrix(self._weight(wanted.outputs, wanted.inputs, form), bias)

    def vector(self, wanted):
        return 0.5 + 0.5 * torch.rand(wanted.shape, generator=self._generator)


def random_matrix(outputs, inputs, form, dtype, generator):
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
