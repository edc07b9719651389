"""The CPU kernels as a plain program: NEON under qemu-user, and this processor under ASan."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

KERNELS = Path(__file__).parents[2] / "csrc/cpu"
SOURCES = [
    Path(__file__).with_name("cpu_tour.cpp"),
    *(file for file in sorted(KERNELS.glob("*.cpp")) if file.name != "module.cpp"),
]

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="it compares with AVX2")


def tour(folder, compiler, *flags, runner=()):
    for tool in (compiler, *runner):
        if not shutil.which(tool) and not os.environ.get("CI"):
            pytest.skip(f"{tool} is not installed")
    common = ["-std=c++20", "-O1", "-ffp-contract=off", "-pthread", f"-I{KERNELS}"]
    subprocess.run([compiler, *common, *flags, *SOURCES, "-o", folder / "tour"], check=True)
    printed = subprocess.check_output([*runner, folder / "tour"], text=True, timeout=600)
    lines = map(str.split, printed.splitlines())
    return [(name, np.array(values, float)) for name, *values in lines]


@pytest.fixture(scope="module")
def avx2(tmp_path_factory):
    """The build that test_cpu.py holds against the reference."""
    # Calls in place of inline checks: the unrolled kernels then compile several times sooner.
    sanitize = ("-fsanitize=address", "--param=asan-instrumentation-with-call-threshold=0")
    return tour(tmp_path_factory.mktemp("avx2"), "g++", "-mavx2", "-mfma", "-mf16c", *sanitize)


def test_no_kernel_touches_memory_that_is_not_its_own(avx2):
    assert avx2[-1][0] == "logprobs"
    assert all(np.isfinite(values).all() and values.std() > 0 for _, values in avx2)


def test_neon_equals_avx2(avx2, tmp_path):
    flags = ("-march=armv8.2-a+dotprod", "-static")
    neon = tour(tmp_path, "aarch64-linux-gnu-g++", *flags, runner=["qemu-aarch64"])
    for (name, expected), (_, actual) in zip(avx2, neon, strict=True):
        # Only sums across lanes depend on the vector's width, and a matmul has none.
        exact = name.startswith(("linear", "gated", "embed", "tokens"))
        np.testing.assert_allclose(actual, expected, 0, 0 if exact else 1e-3, err_msg=name)
