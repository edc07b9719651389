"""FP8 and NVFP4 arithmetic round activations as torch does, and only where they are meant to."""

import json
import shutil
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.nn import functional

from appliance.ops.choices import NVFP4_FROM_TOKENS
from appliance.ops.interface import Experts
from appliance.ops.reference import dequantize
from appliance.runner.devices.discovery import open_cuda
from tests.cuda.build import ROOT
from tests.cuda.libraries import E2M1, E4M3
from tests.model.driver import Driver
from tests.ops.bench import Bench

pytestmark = pytest.mark.slow

SMALLEST_WORKSPACE = {"multiprocessors": 1, "workspace_bytes": 0}


def in_fp8(x, groups):
    """Rounds with torch's own conversion."""
    by_group = x.float().unflatten(1, (groups, -1))
    scales = by_group.abs().amax(2, keepdim=True).clamp(min=1e-20) / 448
    return ((by_group * (1 / scales)).to(E4M3).float() * scales).flatten(1)


def in_nvfp4(x):
    """Searches for the nearest FP4 values, under a scale for each token and for each group."""
    token_scales = x.float().abs().amax(1, keepdim=True).clamp(min=1e-20) / (6 * 448)
    by_group = (x.float() / token_scales).unflatten(1, (-1, 16))
    scales = (by_group.abs().amax(2, keepdim=True) / 6).to(E4M3).float()
    values = E2M1[[0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15]]  # Ties go to even codes.
    nearest = ((by_group / scales).nan_to_num(0, 0, 0)[..., None] - values).abs().argmin(3)
    return (values[nearest] * scales).flatten(1) * token_scales


def uneven_inputs(bench, tokens, inputs):
    """The tokens differ widely in size. One is padding, and one has an outlier."""
    x = bench.normal(tokens, inputs) * 10.0 ** bench.normal(tokens, 1)
    x[1], x[2, 5] = 0, 3000
    return x.bfloat16()


def errors(result, expected):
    return (result.cpu() - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)


def gated(values):
    gate, up = values.chunk(2, dim=1)
    return functional.silu(gate) * up


def device_with(feature):
    device = open_cuda("cuda", torch.bfloat16)
    if not getattr(device.choices, feature):
        pytest.skip("this GPU lacks that arithmetic")
    return device, Bench(device.ops, 0, torch.bfloat16)


@pytest.mark.parametrize("gpu", [SMALLEST_WORKSPACE], indirect=True)
@pytest.mark.parametrize(
    ("tokens", "inputs", "groups", "slices"),
    [(9, 64, 1, 1), (20, 14_336, 1, 2), (13, 384, 3, 1), (139, 2048, 16, 2), (11, 512, 2, 1)],
)
def test_fp8_arithmetic_rounds_each_token_as_torch_does(gpu, tokens, inputs, groups, slices):
    device, b = device_with("has_fp8_groups")
    weight, bias = replace(b.quantized(64, inputs, groups, "fp8"), rounds_inputs=True), b.normal(64)
    x, out = uneven_inputs(b, tokens, inputs), b.put(torch.zeros(tokens, 64), torch.bfloat16)
    with device.choices.forcing("fp8_matmul"):
        device.ops.linear(out, b.put(x, x.dtype), device.ops.pack(weight, bias))

    seen = in_fp8(x, 1 if groups == 1 else inputs // 128)
    expected, unrounded = (values @ dequantize(weight).T + bias for values in (seen, x.float()))
    assert errors(out, expected).max() < 0.005
    assert errors(unrounded, expected).max() > 0.015
    assert not gpu or gpu.counts["_scaled_mm" if groups == 1 else "grouped_matmul"] == slices


@pytest.mark.parametrize("gpu", [SMALLEST_WORKSPACE], indirect=True)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_fp8_arithmetic_fills_a_result_that_cublas_cannot(gpu, dtype):
    """A piece of a matrix whose parts differ in format has such a result. It takes two slices."""
    device, b = device_with("has_fp8")
    weight = replace(b.quantized(2048, 64, 1, "fp8"), rounds_inputs=True)
    x, plain = b.input(70, 64), b.put(torch.zeros(70, 2048), torch.bfloat16)
    strided = b.output(70, 2048, dtype)
    with device.choices.forcing("fp8_matmul"):
        packed = device.ops.pack(weight)
        for out in (plain, strided):
            device.ops.linear(out, x, packed)
    assert torch.equal(strided.cpu().bfloat16(), plain.cpu())
    assert plain.cpu().float().std() > 0.5
    assert b.margins_are_intact()
    assert not gpu or gpu.counts["_scaled_mm"] == 3


@pytest.mark.parametrize(
    ("tokens", "size", "in_groups"),
    [(5, "small", True), (20, "small", True), (80, "medium", False), (140, "large", True)],
)
def test_fp8_experts_round_both_inputs_unless_each_has_few_tokens(gpu, tokens, size, in_groups):
    device, b = device_with("has_fp8_groups")
    count, hidden, width, ops = 3, 256, 384, device.ops

    def matrices(outputs, inputs):
        groups = inputs // 128 if in_groups else 1
        made = (b.quantized(outputs, inputs, groups, "fp8") for _ in range(count))
        return [replace(weight, rounds_inputs=True) for weight in made]

    gate_ups, downs = matrices(2 * width, hidden), matrices(hidden, width)
    x, scores, out = b.input(tokens, hidden), b.normal(tokens, count), b.output(tokens, hidden)
    tile = mock.patch("appliance.ops.cuda.grouped_matmul._SIZES", (size,))
    with device.choices.forcing("fp8_matmul"), tile:
        layer = Experts(ops.pack_stack(gate_ups, gated=True), ops.pack_stack(downs), 3, 2, "silu")
        rest = b.batch([(0, 0, tokens)]), b.scratch(layer, tokens)
        ops.mix_experts(out, x, b.put(scores, torch.float32), layer, None, *rest)

    def reference(rounds):
        def seen(values):
            return in_fp8(values, values.shape[1] // 128) if rounds else values.float()

        shares = scores.masked_fill(scores == scores.amin(1, keepdim=True), -torch.inf).softmax(1)
        inner = (gated(seen(x.cpu()) @ dequantize(first).T).bfloat16() for first in gate_ups)
        results = [seen(own) @ dequantize(down).T for own, down in zip(inner, downs, strict=True)]
        return torch.einsum("te,etw->tw", shares, torch.stack(results))

    assert errors(out, reference(rounds=tokens > 6)).mean() < 0.008
    assert errors(out, reference(rounds=tokens <= 6)).mean() > 0.03
    assert b.margins_are_intact()


@pytest.mark.parametrize("gpu", [SMALLEST_WORKSPACE | {"capability": (12, 0)}], indirect=True)
@pytest.mark.parametrize(
    ("outputs", "inputs", "is_gated", "products"), [(96, 64, False, 1), (448, 448, True, 3)]
)
def test_nvfp4_arithmetic_rounds_each_token_by_itself(gpu, outputs, inputs, is_gated, products):
    """The larger matrix takes two slices of tokens, and the first of them two slices of outputs."""
    device, b = device_with("has_nvfp4")
    weight, bias = replace(b.fp4(outputs, inputs, "nvfp4"), rounds_inputs=True), b.normal(outputs)
    tokens = NVFP4_FROM_TOKENS
    x, out = uneven_inputs(b, tokens, inputs), b.output(tokens, outputs // (1 + is_gated))
    with device.choices.forcing("nvfp4_matmul"):
        packed = device.ops.pack(weight, bias, gated=is_gated)
    if is_gated:
        device.ops.gated_linear(out, b.put(x, x.dtype), packed, "silu", b.output(tokens, outputs))
    else:
        device.ops.linear(out, b.put(x, x.dtype), packed)

    results = (values @ dequantize(weight).T + bias for values in (in_nvfp4(x), x.float()))
    expected, unrounded = map(gated, results) if is_gated else results
    # A value that lies on a tie may go either way, as the scales are applied in another order.
    assert errors(out, expected).median() < 0.005
    assert errors(out, expected).max() < 0.06
    assert errors(unrounded, expected).median() > 0.05
    assert b.margins_are_intact()
    assert not gpu or gpu.counts["_scaled_mm"] == products


@pytest.mark.parametrize(
    ("capability", "form", "groups", "tokens", "launch"),
    [
        ((8, 6), "fp8", 1, 12, "multiply"),
        ((8, 6), "fp8", 2, 12, "multiply"),
        ((8, 9), "fp8", 1, 12, "_scaled_mm"),
        ((8, 9), "fp8", 2, 12, "grouped_matmul"),
        ((8, 9), "fp8", 4, 12, "multiply"),
        ((12, 0), "fp8", 2, 12, "grouped_matmul"),
        ((9, 0), "nvfp4", 16, NVFP4_FROM_TOKENS, "mm"),
        ((10, 0), "nvfp4", 16, NVFP4_FROM_TOKENS - 1, "mm"),
        ((10, 0), "nvfp4", 16, NVFP4_FROM_TOKENS, "_scaled_mm"),
    ],
)
def test_activations_are_rounded_only_on_a_gpu_that_has_the_arithmetic(
    emulator, capability, form, groups, tokens, launch
):
    with emulator(capability=capability) as gpu:
        device = open_cuda("cuda", torch.bfloat16)
        b = Bench(device.ops, 0, torch.bfloat16)
        weight = b.fp4(32, 256, form) if form == "nvfp4" else b.quantized(32, 256, groups, form)
        out = b.put(torch.zeros(tokens, 32), torch.bfloat16)
        with device.choices.forcing(f"{form}_matmul"):
            packed = device.ops.pack(replace(weight, rounds_inputs=True))
            device.ops.linear(out, b.input(tokens, 256), packed)
    assert gpu.counts.keys() & {"multiply", "mm", "_scaled_mm", "grouped_matmul"} == {launch}


@pytest.mark.parametrize("declares_scales", [True, False])
@pytest.mark.parametrize("name", ["compressed-fp8-channel", "compressed-fp8-tensor"])
def test_a_checkpoint_gets_fp8_arithmetic_only_if_it_declares_activation_scales(
    emulator, tmp_path, name, declares_scales
):
    """Its expected logprobs come from the library that packed it, with 16-bit activations."""
    folder = shutil.copytree(ROOT / "tests/model/loader/packed" / name, tmp_path / name)
    config, expected = (
        json.loads((folder / f"{n}.json").read_text()) for n in ("config", "expected")
    )
    if not declares_scales:
        config["quantization_config"]["config_groups"]["group_0"]["input_activations"] = None
    (folder / "config.json").write_text(json.dumps(config))
    with emulator() as gpu:
        device = open_cuda("cuda", torch.float16)
        with device.choices.forcing("fp8_matmul"):
            got = Driver(folder, device.ops).logprobs(expected["tokens"] * 2)
    error = (got[: len(expected["tokens"])] - torch.tensor(expected["logprobs"])).abs().max()
    assert ("_scaled_mm" in gpu.counts) == declares_scales
    assert error < (0.4 if declares_scales else 0.02)
