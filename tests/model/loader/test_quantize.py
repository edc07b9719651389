"""`model.quantization` rounds 16-bit weights to low-bit codes as they load."""

import pytest
import torch

from appliance.model.loader.quantize import quantize
from appliance.ops.reference import dequantize


def weights(outputs, inputs):
    generator = torch.Generator().manual_seed(0)
    sizes = torch.logspace(-3, 1, outputs)[:, None]
    return (torch.randn(outputs, inputs, generator=generator) * sizes).bfloat16()


@pytest.mark.parametrize("inputs", [96, 576, 4096])
def test_int8_is_within_half_a_step(inputs):
    weight = weights(70, inputs)
    rounded = quantize(weight, "int8")
    steps = rounded.scales.repeat_interleave(inputs // rounded.scales.shape[1], 1)
    assert ((dequantize(rounded) - weight).abs() <= 0.501 * steps).all()
    assert rounded.codes.abs().max() == 127


def test_int4_beats_rounding_to_the_largest_weight_in_every_group():
    weight = weights(70, 4096)
    groups = weight.float().view(-1, 32)
    step = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    plain = ((groups / step).round().clamp(-8, 7) * step - groups).square().sum(1)
    rounded = quantize(weight, "int4")
    searched = (dequantize(rounded).view(-1, 32) - groups).square().sum(1)
    assert rounded.codes.max() == 15
    assert (searched / plain).mean() < 0.93
    assert (searched / plain).quantile(0.99) < 1.001


@pytest.mark.parametrize("inputs", [96, 4096, 1 << 19])
def test_fp8_keeps_four_bits_of_each_weight_with_a_scale_for_each_output(inputs):
    weight = weights(5, inputs)
    rounded = quantize(weight, "fp8")
    assert rounded.scales.shape == (5, 1)
    assert (rounded.codes.float().abs().amax(1) == 448).all()
    allowed = 1.001 * torch.maximum(weight.float().abs() / 16, rounded.scales / 1024)
    assert ((dequantize(rounded) - weight).abs() <= allowed).all()


@pytest.mark.parametrize("kind", ["int8", "int4", "fp8"])
def test_zeros_stay_zeros(kind):
    assert not dequantize(quantize(torch.zeros(3, 64).half(), kind)).any()
