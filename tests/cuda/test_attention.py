"""Tests both paged attention kernels at their edges, and the plan that divides their work."""

import itertools
from functools import partial
from unittest import mock

import pytest
import torch

from appliance.runner.devices.discovery import open_cuda
from csrc.triton import attention as source
from tests.cuda.build import emulated_kernels
from tests.cuda.cases import attention
from tests.ops.cases import IMAGE_CASES, check

pytestmark = pytest.mark.slow

KERNELS = ("paged", "chunked_attention")


def run(kernel, dtype, case, **options):
    device = open_cuda("cuda", dtype)
    with device.choices.forcing(kernel):
        check(device.ops, case, seed=0, **options)


@pytest.mark.parametrize(
    "gpu", [{"capability": (8, 0)}, {"capability": (8, 6)}, {"capability": (10, 0)}], indirect=True
)
@pytest.mark.parametrize(("head_size", "fp8"), [(64, True), (96, False), (256, False), (512, True)])
def test_the_tiles_of_other_generations_equal_the_reference(gpu, head_size, fp8):
    """Hopper's tiles are those of the other tests."""
    heads, chunks = (3, 1, head_size), [(37, 45)]
    case = partial(attention, chunks=chunks, heads=heads, window=50, fp8=fp8, sinks=True)
    run("chunked_attention", torch.bfloat16, case)
    assert not gpu or gpu.ran["attend_chunks"] == 1


@pytest.mark.parametrize("kernel", ["flash", "chunked_attention"])
@pytest.mark.parametrize("name", [name for name in IMAGE_CASES if name.startswith("attention")])
def test_image_tokens_equal_the_reference(gpu, kernel, name):
    run(kernel, torch.float16, name)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("fp8", [False, True])
def test_scores_far_apart_equal_the_reference(gpu, kernel, fp8):
    """The running maximum then rises many times, and by more than float32 can span."""
    case = partial(attention, chunks=[(700, 17)], heads=(2, 1, 64), sharpness=40, fp8=fp8)
    # The Triton kernel rounds FP8 keys to 16 bits, which such scores magnify.
    run(kernel, torch.float16, case, tolerance=0.1 if fp8 and kernel != "paged" else None)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("value_size", [1e-12, 2e4])
def test_the_fp8_cache_keeps_the_range_of_bfloat16_values(gpu, kernel, value_size):
    case = partial(
        attention, chunks=[(300, 17)], heads=(2, 1, 128), fp8=True, sinks=True, values=value_size
    )
    run(kernel, torch.bfloat16, case)


def test_a_gpu_without_cubins_is_warned_of_and_uses_the_default_kernels(emulator, caplog):
    case = partial(attention, chunks=[(5, 20)], heads=(2, 1, 64))
    with emulator() as gpu, mock.patch("appliance.ops.cuda.triton.read_cubins", return_value=[]):
        run("chunked_attention", torch.bfloat16, case)
    assert (gpu.ran["attend"], gpu.ran["attend_chunks"]) == (1, 0)
    [warning] = [record for record in caplog.records if record.msg == "triton_kernels_missing"]
    assert "CUDAARCHS=90" in warning.hint


def planned_items(chunks, heads, multiprocessors, target, window=0):
    """Runs only the plan, at real sizes. Returns the items' words, and the programs for each."""
    native = emulated_kernels()
    constants = source.tiles(target, "bf16", heads[2], FP8=False).constants
    tiles = native.ChunkTiles(16, *(constants[n] for n in ("ROWS", "KEYS", "SLICES", "RESIDENT")))
    counts = [count for _, count in chunks]
    fields = range(len(chunks)), [0, *itertools.accumulate(counts)], list(map(sum, chunks))
    fields = [torch.tensor(field, dtype=torch.int32) for field in fields]
    batch = native.Batch(len(chunks), *(field.data_ptr() for field in fields), *[0] * 5)
    workspace = torch.empty(64 << 20, dtype=torch.int32)
    context = native.Context(0, multiprocessors, workspace.data_ptr(), workspace.nbytes, 0)
    layer = native.Attention(*heads, 0.1, window, False, 0, 0, 0)
    cache = native.Cache(0, 0, native.Matrix(0, native.Type.int32, 0, 0, 0))
    plan = native.plan_chunks(context, layer, cache, batch, sum(counts), tiles)
    [launch] = native.take_launches()
    launch()
    items = workspace[(plan.items - workspace.data_ptr()) // 4 :]
    items = items[: plan.item_count * source.ITEM_WORDS.value].view(plan.item_count, -1)
    return items[items[:, source.ALL_ROWS.value] > 0], constants


@pytest.mark.parametrize(("multiprocessors", "target"), [(82, 86), (132, 90), (148, 100)])
@pytest.mark.parametrize("heads", [(32, 8, 128), (24, 4, 256), (64, 8, 64), (32, 4, 512)])
@pytest.mark.parametrize(
    "chunks",
    [
        [(32_000, 16)],
        [(32_000, 200)],
        [(30_000, 2000)],
        [(30_000, 2150)],
        [(1000, 1)] * 63 + [(8000, 449)],
        [(500, 40), (60_000, 300)],
        [(0, 4096)],
    ],
)
def test_the_chunks_items_keep_the_card_busy(emulator, multiprocessors, target, heads, chunks):
    """Hands each program, in order, to the multiprocessor that is free first."""
    items, constants = planned_items(chunks, heads, multiprocessors, target)
    keys = items[:, source.SPLIT_END.value] - items[:, source.SPLIT_BEGIN.value]
    busy = [0] * (multiprocessors * constants["RESIDENT"])
    for length in keys.repeat_interleave(heads[1] * constants["SLICES"]).tolist():
        busy[busy.index(min(busy))] += length
    assert sum(busy) / (len(busy) * max(busy)) > 0.78
