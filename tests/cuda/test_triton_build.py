"""Compiles the Triton kernels for each generation of GPU, and reads their machine code."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest

from csrc.triton.build import compile_all
from csrc.triton.declaration import specializations
from tests.cuda import sass

pytestmark = pytest.mark.slow

# These are the tensor instructions of each target, by the width of the operands in bits.
INSTRUCTIONS = {
    86: {16: "HMMA"},
    89: {16: "HMMA", 8: "QMMA"},
    90: {16: "HGMMA", 8: "QGMMA"},
    100: {16: "UTCHMMA", 8: "UTCQMMA"},
    120: {16: "HMMA", 8: "QMMA"},
}
# The most shared memory that a block can have, from the CUDA programming guide.
SHARED_KIB = {86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


@functools.cache
def compiled(target):
    """Returns each kernel's specialization, cubin and machine code.

    The variants for float16 have the tiles of those for bfloat16, and are left out to save time.
    """
    kernels = [k for k in specializations(target) if k.variant.get("DTYPE") != "fp16"]
    cubins = compile_all(kernels)
    with ThreadPoolExecutor(2) as pool:
        codes = pool.map(sass.read_triton_kernel, kernels, [cubin.image for cubin in cubins])
    return list(zip(kernels, cubins, codes, strict=True))


@pytest.mark.parametrize("target", INSTRUCTIONS)
def test_each_kernel_multiplies_with_the_targets_own_instruction(emulator, target):
    for kernel, _, code in compiled(target):
        bits = kernel.declaration.operands(target, **kernel.variant)
        expected = {INSTRUCTIONS[target][bits]} if bits else set()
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
