"""The CPU kernels equal the reference, and their results depend on nothing but their inputs."""

import itertools
import re
import timeit
from dataclasses import replace

import psutil
import pytest
import torch

from appliance.ops.cpu import CpuOps, operators
from appliance.ops.cpu.arena import huge_pages, populate
from appliance.ops.cpu.native import runnable_builds
from appliance.ops.interface import Attention, Quantized
from appliance.ops.reference import ReferenceOps
from appliance.ops.reference.operators import dequantize
from tests.ops.bench import Bench
from tests.ops.builds import rounds_activations
from tests.ops.cases import CPU_CASES, DENSE_CASES, FORMS, FP4_CASES, FP4_FORMS, IMAGE_CASES, check

NAMES = [*DENSE_CASES, *FP4_CASES, *IMAGE_CASES, *(n for n in CPU_CASES if not n.endswith("any"))]


@pytest.fixture(scope="module", params=runnable_builds())
def build(request):
    return request.param


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_equals_the_reference(build, name):
    ops = CpuOps(3, build)
    for seed in range(4):
        rounds = rounds_activations(build, name, seed) and re.search("linear|logits|mix", name)
        check(ops, name, seed, tolerance=(0.06 if "mix" in name else 0.05) if rounds else None)


@pytest.mark.parametrize("form", ["int8", *FP4_FORMS])
def test_the_largest_products_are_summed_exactly(build, form):
    """No sum saturates or wraps, even if all inputs round to 127 or to -127."""
    b = Bench(CpuOps(1, build), 0, torch.bfloat16)
    [weight] = b.matrices(1, 256, 64, form)
    codes = torch.arange(256).byte() % 16 if form in FP4_FORMS else torch.arange(256).char()
    weight = replace(weight, codes=codes.unsqueeze(1).expand(-1, 64))
    x, out = torch.tensor([[1.0], [-3.0]]).repeat(1, 64), torch.empty(2, 256)
    b.ops.linear(out, x, b.ops.pack(weight))
    torch.testing.assert_close(out, x @ dequantize(weight).T)


def test_every_fp8_code_is_multiplied_and_read_back_exactly(build):
    codes = torch.arange(256).byte().view(torch.float8_e4m3fn)
    codes = codes.float().nan_to_num(0).to(codes.dtype).view(4, 64)
    weight = Quantized("fp8", codes, torch.tensor([[1.0, 4.0]]).repeat(4, 1))
    ops, out = CpuOps(1, build), torch.empty(64, 4)
    ops.linear(out, torch.eye(64), ops.pack(weight))
    assert torch.equal(out.T, dequantize(weight))
    assert torch.equal(read_back(ops, weight), dequantize(weight))


@pytest.mark.parametrize(("form", "bits"), [("nvfp4", 4.5), ("mxfp4", 4.25)])
def test_fp4_keeps_its_stored_width_and_refuses_other_scales(build, form, bits):
    b = Bench(CpuOps(1, build), 0, torch.bfloat16)
    [weight] = b.matrices(1, 64, 2880, form)
    assert b.ops.pack(weight).memory[0].numel() * 8 == bits * 64 * 2880
    with pytest.raises(ValueError, match="groups of inputs"):
        b.ops.pack(replace(weight, scales=weight.scales[:, ::2]))
    with pytest.raises(ValueError, match=f"the scales of {form}"):
        b.ops.pack(replace(weight, scales=weight.scales.float()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "half"),
    [("half", torch.float16), *((form, torch.bfloat16) for form in FORMS + FP4_FORMS)],
)
def test_a_matmul_does_not_depend_on_batch_or_threads(build, form, half):
    def run(threads, step):
        b = Bench(CpuOps(threads, build), 1, half)
        weight = b.ops.pack(*b.matrices(1, 330, 4096, form))  # so wide that rows come in blocks
        x, out = b.input(131, 4096), b.output(131, 330)
        for first in range(0, 131, step):
            b.ops.linear(out[first : first + step], x[first : first + step], weight)
        return out

    whole = run(1, 131)
    assert all(torch.equal(run(*way), whole) for way in [(2, 1), (2, 3), (3, 5), (2, 13), (4, 131)])


def read_back(ops, weight):
    packed = ops.pack(weight)
    rows = packed.outputs
    b, out = Bench(ops, 0, torch.bfloat16), torch.empty(rows, packed.inputs)
    history = torch.arange(rows, dtype=torch.int32).view(1, rows)
    ops.embed(out, packed, history, b.batch([(0, 0, rows)]), 1.0)
    return out


def test_every_finite_bfloat16_survives_its_packing(build):
    bits = torch.randperm(1 << 16, generator=torch.Generator().manual_seed(0)).to(torch.int16)
    weight = bits.view(torch.bfloat16).nan_to_num(0, 0, 0).view(64, 1024)
    assert torch.equal(read_back(CpuOps(2, build), weight), weight.float())


@pytest.mark.parametrize("rows", [1, 2, 5, 64])
@pytest.mark.parametrize("rare_share", [0, 0.002, 0.5])
def test_a_matmul_sees_weights_that_the_palette_lacks(build, rows, rare_share):
    b = Bench(CpuOps(2, build), 3, torch.bfloat16)
    rare = torch.rand(150, 64, generator=b.generator) < rare_share
    weight = (b.normal(150, 64) * 2 ** (rare * 15 * b.normal(150, 64)).round()).bfloat16()
    packed, picks, out = b.ops.pack(weight), torch.eye(64), torch.empty(64, 150)
    for first in range(0, 64, rows):
        b.ops.linear(out[first : first + rows], picks[first : first + rows], packed)
    assert torch.equal(out, weight.float().T)


def test_bfloat16_weights_take_twelve_bits(build):
    packed = CpuOps(1, build).pack(torch.randn(256, 1024).bfloat16())
    assert packed.memory[0].numel() * 8 / (256 * 1024) == pytest.approx(12, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(("window", "sinks"), [(0, None), (300, None), (0, torch.arange(6.0) * 2)])
def test_long_attention_is_right_and_does_not_depend_on_chunks_or_threads(build, window, sinks):
    length, layer = 900, Attention(6, 2, 64, 0.3, window, sinks=sinks)

    def run(ops, cuts):
        b = Bench(ops, 2, torch.float16)
        qkv, out = b.input(length, 640).half().float(), b.output(length, 384)
        cache = b.kv_cache(layer, [(3, 0, length)])
        for start, end in itertools.pairwise([0, *cuts, length]):
            batch = b.batch([(3, start, end - start)])
            ops.rope_store(qkv[start:end], layer, cache, batch)
            ops.attend(out[start:end], qkv[start:end], layer, cache, batch)
        return out

    whole = run(CpuOps(1, build), ())
    assert torch.equal(run(CpuOps(3, build), (1, 255, 257, 530, *range(880, length))), whole)
    torch.testing.assert_close(whole, run(ReferenceOps(), ()), rtol=0, atol=2e-2)


@pytest.mark.parametrize("window", [0, 100])
def test_attention_within_an_image_does_not_depend_on_chunks_or_threads(build, window):
    length, layer = 600, Attention(6, 2, 64, 0.3, window, bidirectional=True)
    ends = torch.arange(1, length + 1, dtype=torch.int32)
    ends[200:530] = 530  # the image crosses the ends of two segments

    def run(threads, cuts):
        b = Bench(CpuOps(threads, build), 2, torch.float16)
        qkv, out = b.input(length, 640), b.output(length, 384)
        cache = b.kv_cache(layer, [(3, 0, length)])
        for start, end in itertools.pairwise([0, *cuts, length]):
            batch = replace(b.batch([(3, start, end - start)]), visible_ends=ends[start:end])
            b.ops.rope_store(qkv[start:end], layer, cache, batch)
            b.ops.attend(out[start:end], qkv[start:end], layer, cache, batch)
        return out

    assert torch.equal(run(3, (1, 199, 531, 599)), run(1, ()))


@pytest.mark.parametrize("form", FORMS + FP4_FORMS)
def test_nan_reaches_its_own_row_and_no_other(build, form):
    b = Bench(CpuOps(1, build), 0, torch.bfloat16)
    x, out = b.input(3, 64), b.output(3, 32)
    x[1, 7] = torch.nan
    b.ops.linear(out, x, b.ops.pack(*b.matrices(1, 32, 64, form)))
    assert out.isnan().sum(1).tolist() == [0, 32, 0]


def test_a_capture_runs_only_when_replayed_and_on_the_contents_of_the_time():
    ops = CpuOps(2)
    x, out, index = torch.ones(2, 32), torch.zeros(1, 32), torch.zeros(1, dtype=torch.int32)
    replay = ops.capture(lambda: ops.take(out, x, index))
    assert not out.any()
    x[1], index[0] = 5, 1
    replay()
    assert (out == 5).all()


def test_wrong_shapes_never_reach_the_kernels():
    ops = CpuOps(1)
    weight = ops.pack(torch.zeros(64, 32, dtype=torch.bfloat16))
    with pytest.raises(ValueError, match="shapes differ"):
        ops.linear(torch.zeros(2, 63), torch.zeros(2, 32), weight)
    with pytest.raises(ValueError, match="float32"):
        ops.linear(torch.zeros(2, 64), torch.zeros(2, 32).half(), weight)
    with pytest.raises(ValueError, match="unit stride"):
        ops.linear(torch.zeros(2, 64), torch.zeros(32, 2).T, weight)


def test_populating_memory_makes_it_resident_and_keeps_its_contents():
    memory, process = huge_pages(65 << 20), psutil.Process()
    memory[5] = 7
    before = process.memory_info().rss
    populate(memory)
    assert process.memory_info().rss - before > 48 << 20
    assert memory.count_nonzero() == 1


def test_the_limits_count_all_the_work_that_they_time(build, monkeypatch):
    monkeypatch.setattr(operators, "PEAK_BYTES", 1 << 20)
    monkeypatch.setattr(timeit, "repeat", lambda work, **_: [work() or 1.0])
    read, bfloat16, int8 = CpuOps(2, build).measure_limits()
    assert read == pytest.approx(1 << 20, rel=0.05)
    assert int8 / bfloat16 == {"avx512_amx": 15 / 64, "avx512_bf16": 2}.get(build, 4)
