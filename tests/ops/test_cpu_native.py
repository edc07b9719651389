"""Runs the CPU kernels without Python: AVX2 under ASan, and the builds that cannot run here."""

import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from appliance.ops.cpu.native import runnable_builds

KERNELS = Path(__file__).parents[2] / "csrc/cpu"
# The sources form one translation unit, so that the headers are compiled once.
SOURCES = [
    *(f"-include{file}" for file in sorted(KERNELS.glob("*.cpp")) if file.name != "module.cpp"),
    Path(__file__).with_name("cpu_tour.cpp"),
]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="it compares with AVX2"),
]


def tour(folder, compiler, *flags, runner=()):
    for tool in (compiler, *runner):
        if not shutil.which(tool):
            pytest.skip(f"{tool} is not installed")
    common = ["-std=c++20", "-O1", "-ffp-contract=off", "-pthread", f"-I{KERNELS}"]
    subprocess.run([compiler, *common, *flags, *SOURCES, "-o", folder / "tour"], check=True)
    printed = subprocess.check_output([*runner, folder / "tour"], text=True, timeout=600)
    lines = map(str.split, printed.splitlines())
    return [(name, np.array(values, float)) for name, *values in lines]


@pytest.fixture(scope="module")
def avx2(tmp_path_factory):
    """Returns the results of the AVX2 build, which test_cpu.py compares with the reference."""
    # With calls in place of inline checks, the unrolled kernels compile several times faster.
    sanitize = ("-fsanitize=address", "--param=asan-instrumentation-with-call-threshold=0")
    return tour(tmp_path_factory.mktemp("avx2"), "g++", "-mavx2", "-mfma", "-mf16c", *sanitize)


def test_no_kernel_touches_memory_that_is_not_its_own(avx2):
    assert avx2[-1][0] == "logprobs"
    assert all(np.isfinite(values).all() and values.std() > 0 for _, values in avx2)


def assert_equal(avx2, other, rounded=None):
    """`rounded` has a tolerance for each result whose activations the other build rounds."""
    for (name, expected), (_, actual) in zip(avx2, other, strict=True):
        # Only sums across lanes depend on the vector's width, and a matmul has none.
        exact = name.startswith(("linear", "gated", "embed", "tokens"))
        tolerance = (rounded or {}).get(name, 0 if exact else 1e-3)
        np.testing.assert_allclose(actual, expected, 0, tolerance, err_msg=name)


def test_neon_equals_avx2(avx2, tmp_path):
    flags = ("-march=armv8.2-a+dotprod", "-static")
    assert_equal(avx2, tour(tmp_path, "aarch64-linux-gnu-g++", *flags, runner=["qemu-aarch64"]))


# By build: the flags that select it, and a tolerance for each format that meets bfloat16 inputs.
PORTABLE_BUILDS = {
    "avx512": ([], {}),
    "avx512_bf16": (["-D__AVX512BF16__"], {0: 5e-3, 2: 5e-2}),
    "avx512_amx": (
        ["-D__AVX512BF16__", "-D__AMX_BF16__", "-include", "amx_emulation.h"],
        {0: 5e-3},
    ),
}


@pytest.mark.parametrize("build", PORTABLE_BUILDS)
def test_avx512_in_plain_cpp_equals_avx2(avx2, tmp_path, build):
    if build in runnable_builds():
        pytest.skip("this processor runs the build itself")
    if not Path("/usr/include/simde").is_dir():
        pytest.skip("SIMDe is not installed")
    folder = Path(__file__).with_name("portable_avx512")
    flags, formats = PORTABLE_BUILDS[build]
    other = tour(
        tmp_path, "g++", "-O0", "-w", "-Wno-psabi", f"-I{folder}", "-include", "immintrin.h", *flags
    )
    rounded = {f"{kind}_format{n}": formats[n] for kind in ("linear", "gated") for n in formats}
    assert_equal(avx2, other, rounded)
