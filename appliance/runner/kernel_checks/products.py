"""Checks matrix products at small sizes, alone and in a mixture of experts."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from appliance.ops.choices import NVFP4_FROM_TOKENS
from appliance.ops.interface import Experts, Linear, Quantized
from appliance.runner.kernel_checks.inputs import Inputs, WeightKind
from appliance.spec.blocks import MlpActivation

_DISTINCT_EXPERTS = 5


class Mixture(NamedTuple):
    experts: int
    activation: MlpActivation
    bias: bool = False
    choice_bias: bool = False

    def __str__(self) -> str:
        extras = ", biases" * self.bias + ", choice bias" * self.choice_bias
        return f"{self.experts}, {self.activation}{extras}"


def linear(given: Inputs, form: WeightKind) -> list[Tensor]:
    """The token counts reach the matvec, both tiles of the matmul, and widening for cuBLAS."""
    ops, results = given.ops, []
    plain = ops.pack(given.matrix(64, 512, form), given.normal(64))
    gated = ops.pack(given.matrix(64, 512, form), gated=True)
    head = ops.pack(given.matrix(37, 512, form))
    for tokens in (3, 11, 20, 260):
        x = given.activations(tokens, 512)
        out, inner = given.blank(tokens, 64), given.blank(tokens, 32)
        logits = given.blank(tokens, 37, torch.float32)
        ops.linear(out, x, plain)
        ops.gated_linear(inner, x, gated, "silu", given.blank(tokens, 64))
        ops.linear(logits, x, head)
        results += [out, inner, logits]
    return results


def fp8(given: Inputs, groups: int) -> list[Tensor]:
    """Rounds the input in each of three places: the product, the norm and the gate before it."""
    ops, results, width = given.ops, [], 256
    rounding = replace(given.quantized(64, width, "fp8", groups), rounds_inputs=True)
    weight = ops.pack(rounding, given.normal(64))
    # This matrix passes its input on. Its gates are all 64, where SiLU is the identity.
    ups = torch.cat([torch.zeros(width, width), torch.eye(width) / 64]).to(ops.dtype)
    passing = ops.pack(ups, torch.tensor([64.0, 0]).repeat_interleave(width), gated=True)
    for tokens in (3, 12, 14):
        x = given.fp8_activations(tokens, width).to(ops.device, ops.dtype)
        outs, between = [given.blank(tokens, 64) for _ in range(3)], given.blank(tokens, width)
        ops.linear(outs[0], x, weight)
        ops.add_norm(between, x.flip(0).float(), None, None, reader=weight)
        ops.linear(outs[1], between, weight)
        ops.gated_linear(between, -x, passing, "silu", given.blank(tokens, 2 * width), weight)
        ops.linear(outs[2], between, weight)
        results += outs
    return results


def fp8_experts(given: Inputs) -> list[Tensor]:
    """Each expert's first product only shifts its input, so neither rounding loses anything."""
    ops, count, width, results = given.ops, 3, 128, []

    def shifting(by: int) -> Quantized:  # Its gates are all 64, where SiLU is the identity.
        codes = torch.cat([torch.zeros(width, width), torch.eye(width).roll(by, 0)])
        scales = torch.full((2 * width, 1), 1 / 64)
        return Quantized("fp8", codes.to(torch.float8_e4m3fn), scales, rounds_inputs=True)

    biases = [torch.tensor([64.0, 0]).repeat_interleave(width)] * count
    gate_up = ops.pack_stack([shifting(by) for by in range(count)], biases, gated=True)
    downs = [given.quantized(width, width, "fp8", 1) for _ in range(count)]
    down = ops.pack_stack([replace(each, rounds_inputs=True) for each in downs])
    layer = Experts(gate_up, down, count, 2, "silu")
    for tokens in (3, 12):
        x = given.fp8_activations(tokens, width).to(ops.device, ops.dtype)
        out, batch = given.blank(tokens, width), given.batch([(0, tokens - 1)], padding=1)
        scratch = given.garbage(ops.scratch_bytes(layer, tokens))
        ops.mix_experts(out, x, given.floats(tokens, count), layer, None, batch, scratch)
        results.append(out)
    return results


def nvfp4(given: Inputs) -> list[Tensor]:
    """Multiplies the fewest tokens that get NVFP4 arithmetic, with a bias and a gate."""
    ops, tokens, width = given.ops, NVFP4_FROM_TOKENS, 128
    weight = replace(given.quantized(64, width, "nvfp4", width // 16), rounds_inputs=True)
    x, out = (
        fp4_activations(given, tokens, width).to(ops.device, ops.dtype),
        given.blank(tokens, 32),
    )
    packed = ops.pack(weight, given.normal(64), gated=True)
    ops.gated_linear(out, x, packed, "silu", given.blank(tokens, 64))
    return [out]


def fp4_activations(given: Inputs, tokens: int, width: int) -> Tensor:
    """Returns host values that rounding to NVFP4 keeps, since each 16 of them include a 6."""
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[given.below(8, tokens, width // 16, 16)]
    sizes[:, :, 0] = 6
    scales = 2.0 ** -(1 + given.below(3, tokens, width // 16, 1))
    return (sizes * scales).flatten(1) * given.normal(tokens, width).sign()


def experts(given: Inputs, mixture: Mixture, form: WeightKind) -> list[Tensor]:
    ops, count, results = given.ops, mixture.experts, []

    def stack(outputs: int, bias_size: float, *, gated: bool = False) -> Linear:
        few = [given.matrix(outputs, 64, form) for _ in range(_DISTINCT_EXPERTS)]
        biases = (given.normal(count, outputs) * bias_size).unbind() if mixture.bias else None
        return ops.pack_stack([few[n % len(few)] for n in range(count)], biases, gated=gated)

    gated = mixture.activation != "relu2"
    layer = Experts(
        stack(128 if gated else 64, 5, gated=gated),  # Some biases exceed the clamps.
        stack(64, 10),
        count,
        chosen=min(count, 8),
        activation=mixture.activation,
        choice_bias=given.floats(count) if mixture.choice_bias else None,
    )
    for share in (2, 6, 10):  # These tokens for each expert make thin, narrow and wide tiles.
        tokens = share * count // layer.chosen
        out, batch = given.blank(tokens, 64), given.batch([(0, tokens - 1)], padding=1)
        x, shared = given.activations(tokens, 64), given.activations(tokens, 64)
        scores = given.floats(tokens, count + (not mixture.choice_bias))
        scratch = given.garbage(ops.scratch_bytes(layer, tokens))
        ops.mix_experts(out, x, scores, layer, shared, batch, scratch)
        results.append(out)
    return results
