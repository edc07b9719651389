"""Compiles the Triton kernels for each generation of GPU, and reads their machine code."""

import functools
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from csrc.cuda.find_triton import PINS, ROOT
from csrc.triton.build import compile_all, compile_kernel, launch_problem, write_archive
from csrc.triton.declaration import specializations
from tests.cuda import sass

pytestmark = pytest.mark.slow

# These are the tensor instructions of each target, by the width of the operands in bits.
INSTRUCTIONS = {
    80: {16: "HMMA"},
    86: {16: "HMMA"},
    89: {16: "HMMA", 8: "QMMA"},
    90: {16: "HGMMA", 8: "QGMMA"},
    100: {16: "UTCHMMA", 8: "UTCQMMA"},
    120: {16: "HMMA", 8: "QMMA"},
}
# The most shared memory that a block can have, from the CUDA programming guide.
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


@functools.cache
def compiled(target):
    """Returns each kernel's specialization, cubin and machine code.

    To save time, this leaves out the variants for float16, which have the tiles of those for
    bfloat16. At 8.0 and 8.9 it also leaves out the kernels that are the same at 8.6.
    """
    kernels = [k for k in specializations(target) if k.variant.get("DTYPE") != "fp16"]
    if target in (80, 89):
        checked = [(kernel.label, kernel.tiles) for kernel in specializations(86)]
        kernels = [kernel for kernel in kernels if (kernel.label, kernel.tiles) not in checked]
    cubins = compile_all(kernels)
    with ThreadPoolExecutor(2) as pool:
        codes = pool.map(sass.read_triton_kernel, kernels, [cubin.image for cubin in cubins])
    return list(zip(kernels, cubins, codes, strict=True))


@pytest.mark.parametrize("target", INSTRUCTIONS)
def test_each_kernel_multiplies_with_the_targets_own_instruction(emulator, target):
    for kernel, _, code in compiled(target):
        bits = kernel.declaration.operands(target, **kernel.variant)
        expected = {INSTRUCTIONS[target][bits]} if bits else set()
        is_small = kernel.variant.get("SIZE") == "small"
        if is_small and kernel.variant["FORMAT"] not in ("dense", "fp8 by rows"):
            expected = {"HMMA"}  # Sixteen tokens wait for memory, so these decode into `mma`.
        assert code.opcodes & sass.TENSOR_OPCODES == expected, kernel.label


@pytest.mark.parametrize("target", INSTRUCTIONS)
def test_no_kernel_spills(emulator, target):
    assert [kernel.label for kernel, _, code in compiled(target) if code.stack_bytes] == []


@pytest.mark.parametrize("target", INSTRUCTIONS)
def test_as_many_programs_fit_a_multiprocessor_as_the_tiles_say(emulator, target):
    """Each block also takes 1 KiB of shared memory for the system."""
    for kernel, cubin, code in compiled(target):
        resident = kernel.constants.get("RESIDENT", 1)
        assert resident * (cubin.shared_bytes + 1024) <= (SHARED_KIB[target] + 1) << 10, (
            kernel.label
        )
        assert resident * cubin.warps * 32 * code.registers <= 65_536, kernel.label


def test_hoppers_products_are_not_serialized(emulator):
    """If ptxas cannot prove overlap safe, it puts two WARPGROUP instructions around each one."""
    for kernel, _, code in compiled(90):
        if products := code.loop["HGMMA"] + code.loop["QGMMA"]:
            assert code.loop["WARPGROUP"] < 2 * products, kernel.label


@pytest.mark.parametrize("target", INSTRUCTIONS)
def test_attentions_loop_pipelines_its_pages_and_masks_nothing(emulator, target):
    """The loop is counted without its branch for the edges."""
    for kernel, _, code in compiled(target):
        if kernel.name != "attend_chunks" or kernel.constants["FP8"]:
            continue
        rows, keys, width, slices = map(kernel.constants.get, ("ROWS", "KEYS", "WIDTH", "SLICES"))
        threads = 32 * kernel.tiles.warps
        scores, outputs = rows * keys // threads, rows * width // slices // threads
        assert code.loop["LDGSTS"] * threads * 16 == 2 * keys * (width + width // slices), (
            kernel.label
        )
        assert code.loop["MUFU"] <= scores + 4, kernel.label  # Each score takes one exponential.
        assert code.loop["FSEL"] <= 4, kernel.label
        others = code.loop.total() - code.loop["HMMA"] - code.loop["LDSM"]
        addressing = 340 if target == 100 else 290
        assert others <= 6 * scores + outputs + addressing, kernel.label


def test_the_build_refuses_more_tensor_memory_than_a_b200_has(emulator):
    kernel = next(specializations(100))
    result = compile_kernel(kernel)
    result.metadata = result.metadata._replace(tmem_size=1024)
    assert launch_problem(kernel, result) == "it needs 1024 columns of tensor memory"


def test_the_server_reads_what_the_build_writes(emulator, tmp_path):
    with emulator():
        from appliance.ops.cuda import triton  # It needs the emulated native module.
    kernels = [(kernel, cubin) for kernel, cubin, _ in compiled(86)]
    (tmp_path / "cubins").mkdir()
    write_archive(tmp_path / "cubins" / "sm_86.zip", kernels)
    with mock.patch.object(triton._cuda, "__file__", str(tmp_path / "_cuda.so")):
        read, for_another_gpu = triton.read_cubins(86), triton.read_cubins(89)
    assert [(entry.variant, entry.shared_bytes, image) for entry, image in read] == [
        (kernel.variant, cubin.shared_bytes, cubin.image) for kernel, cubin in kernels
    ]
    assert for_another_gpu == []


def test_a_cuda_build_installs_cubins_beside_its_module(emulator):
    module = sass.built_module() or pytest.skip("this build is CPU-only")
    assert list(Path(module).with_name("cubins").glob("sm_*.zip"))


def test_an_isolated_build_has_the_pinned_triton():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert PINS.read_text().split()[-1] in project["build-system"]["requires"]
