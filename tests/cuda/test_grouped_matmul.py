"""The Triton product of low-bit matrices and of experts equals the reference, with every tile."""

import itertools
from functools import partial
from unittest import mock

import pytest
import torch

from appliance.ops.interface import Quantized
from appliance.ops.reference import dequantize
from appliance.runner.devices.discovery import open_cuda
from tests.cuda.cases import linear, wide_experts
from tests.ops.bench import Bench
from tests.ops.cases import check

pytestmark = pytest.mark.slow

SIZES = ("small", "medium", "large")
# These have the three tensor instructions, each of which orders its operands differently.
GENERATIONS = ((8, 6), (9, 0), (10, 0))
LLAMA_8B = ((6144, 4096), (4096, 4096), (28_672, 4096), (4096, 14_336))


def on_each(*capabilities, **options):
    params = [options | {"capability": capability} for capability in capabilities]
    ids = [f"sm{major}{minor}" for major, minor in capabilities]
    return pytest.mark.parametrize("gpu", params, indirect=True, ids=ids)


def with_tile(size):
    return mock.patch("appliance.ops.cuda.grouped_matmul._SIZES", (size,))


def dtype_for(form):
    """The tolerance of float16 is the tighter, but only the integer formats are compiled for it."""
    return torch.float16 if form.startswith("int") else torch.bfloat16


def check_pipelined(gpu, dtype, case):
    device = open_cuda("cuda", dtype)
    with device.choices.forcing("pipelined_matmul"):
        check(device.ops, case, seed=1)
    if gpu:
        assert gpu.counts["grouped_matmul"] == 2
        assert not gpu.counts.keys() & {"mm", "addmm", "multiply", "matvec"}


@on_each(*GENERATIONS, multiprocessors=1)
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("form", ["int8", "int4_zeros", "fp8", "nvfp4", "mxfp4"])
def test_a_matrix_equals_the_reference(gpu, size, form):
    """The tokens and the outputs each end inside a second tile."""
    tokens, outputs = {"small": (19, 160), "medium": (67, 160), "large": (131, 288)}[size]
    shape = {"tokens": tokens, "outputs": outputs, "inputs": 128, "gated": "4" in form}
    with with_tile(size):
        check_pipelined(gpu, dtype_for(form), partial(linear, form=form, **shape))


@on_each((9, 0), multiprocessors=1)
@pytest.mark.parametrize(
    ("form", "shape", "is_split"),
    [
        ("int4", {"tokens": 12, "outputs": 64, "inputs": 1600, "gated": True}, True),
        ("nvfp4", {"tokens": 40, "outputs": 96, "inputs": 1600}, True),
        ("int8", {"tokens": 140, "outputs": 160, "inputs": 64, "dtype": torch.float32}, False),
    ],
)
def test_few_blocks_split_their_inputs_and_logits_stay_float32(gpu, form, shape, is_split):
    check_pipelined(gpu, dtype_for(form), partial(linear, form=form, **shape))
    assert not gpu or ("finish_sums" in gpu.counts) == is_split


@on_each((8, 6), multiprocessors=1)
def test_a_second_band_of_tiles_is_placed_rightly(gpu):
    with with_tile("small"):
        case = partial(linear, form="int8", tokens=150, outputs=160, inputs=64)
        check_pipelined(gpu, torch.bfloat16, case)


@on_each(*GENERATIONS)
@pytest.mark.parametrize(
    ("form", "activation", "size", "tokens"),
    [
        ("half", "silu", "small", 20),
        ("half", "gelu_tanh", "large", 40),
        ("int4_zeros", "silu", "medium", 40),
        ("fp8", "gelu_tanh", "medium", 40),
        ("mxfp4", "clamped_swiglu", "large", 210),
        ("nvfp4", "relu2", "medium", 40),
    ],
)
def test_experts_equal_the_reference(gpu, form, activation, size, tokens):
    case = partial(wide_experts, form=form, tokens=tokens, count=3, chosen=2, activation=activation)
    with with_tile(size):
        check_pipelined(gpu, dtype_for(form), case)


@pytest.mark.parametrize(
    ("form", "dtype"),
    [
        *itertools.product(["int8", "int4", "fp8", "nvfp4", "mxfp4"], [torch.bfloat16]),
        *itertools.product(["int8", "int4"], [torch.float16]),
    ],
)
def test_every_code_is_decoded_exactly(gpu, form, dtype):
    """The input is the identity, so each result is one weight."""
    codes = (torch.arange(256) + torch.arange(32).view(32, 1)).byte()
    powers = 2.0 ** -(torch.arange(32 * 16).view(32, 16) % 7)
    weight = {
        "int8": Quantized(form, codes.view(torch.int8), powers[:, :2]),
        "int4": Quantized(form, codes % 16, powers[:, :8], codes[:, :8] % 16),
        "fp8": Quantized(
            form, (codes - (codes % 128 == 127).byte()).view(torch.float8_e4m3fn), powers[:, :1]
        ),
        "nvfp4": Quantized(
            form,
            codes % 16,
            (codes[:, ::16] % 127).view(torch.float8_e4m3fn),
            output_scales=powers[:, 0],
        ),
        "mxfp4": Quantized(form, codes % 16, powers[:, :8].to(torch.float8_e8m0fnu)),
    }[form]
    device = open_cuda("cuda", dtype)
    bench = Bench(device.ops, 0, dtype)
    out = bench.output(256, 32, torch.float32)
    with device.choices.forcing("pipelined_matmul"):
        device.ops.linear(out, bench.put(torch.eye(256), dtype), device.ops.pack(weight))
    assert torch.equal(out.cpu().T, dequantize(weight))
    assert not gpu or gpu.counts["grouped_matmul"] == 1


def test_a_format_that_is_not_compiled_keeps_the_default_kernel(emulator):
    with emulator() as gpu:
        device = open_cuda("cuda", torch.float16)
        with device.choices.forcing("pipelined_matmul"):
            check(device.ops, partial(linear, form="nvfp4", tokens=9, outputs=32, inputs=64), 1)
    assert gpu.counts.keys() & {"multiply", "grouped_matmul"} == {"multiply"}


@pytest.mark.parametrize(("capability", "multiprocessors"), [((8, 6), 82), ((9, 0), 132)])
def test_an_8b_models_products_fill_the_card(emulator, capability, multiprocessors):
    """The fill is the mean multiprocessor's blocks over the busiest one's."""
    with emulator(capability=capability, multiprocessors=multiprocessors):
        ops, fills = open_cuda("cuda", torch.bfloat16).ops, {}
        for (outputs, inputs), tokens in itertools.product(LLAMA_8B, (16, 32, 64, 128, 256, 4096)):
            weight = mock.Mock(outputs=outputs, inputs=inputs, by_rows=False)
            weight.work.form = "int4"
            out = torch.empty(tokens, 0, dtype=torch.bfloat16)
            kernel, splits = ops._products.grouped.plan(weight, out, 128 << 20)
            tile_tokens, rows = kernel.constants["TOKENS"], kernel.constants["ROWS"]
            blocks = -(-tokens // tile_tokens) * -(-outputs // rows) * splits
            rounds = -(-blocks // multiprocessors)
            fills[outputs, inputs, tokens] = blocks / (rounds * multiprocessors)
    assert min(fills.values()) > 0.7, fills
