"""Tests for the faults that results may not show: barriers, stray accesses and bank conflicts."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch

from appliance.runner.devices.discovery import open_cuda
from appliance.runner.kernel_checks.checks import all_checks
from appliance.spec import load_spec
from appliance.worker.selftest import compare
from tests.cuda.build import ROOT, build, emulated_kernels, in_python, run_tool
from tests.cuda.cases import only_varies_triton
from tests.cuda.double import ON_REAL_GPU, EmulatedGpu

pytestmark = pytest.mark.slow

SOURCES = sorted((ROOT / "csrc/cuda").glob("*.cu*"))
TEXT = {path.name: path.read_text() for path in SOURCES}


@pytest.fixture(scope="module")
def everything(tiny_model):
    """Returns the emulated GPU after a full selftest, in which it has counted bank conflicts."""
    if ON_REAL_GPU:
        pytest.skip("needs the emulated GPU")
    with EmulatedGpu() as gpu:
        device = open_cuda("cuda", torch.bfloat16)
        gpu.controls.finds_conflicts, gpu.controls.conflicts = True, set()
        for name, run in all_checks(load_spec(tiny_model)).items():
            if "window" not in name and not only_varies_triton(name):
                compare(device, name, run, torch.bfloat16)
        gpu.controls.finds_conflicts, gpu.conflicts = False, gpu.controls.conflicts
    return gpu


def test_the_selftest_runs_every_kernel(everything):
    launched = set(re.findall(r'launch\(\s*"(\w+)"', "".join(TEXT.values())))
    assert len(launched) > 20
    assert launched <= set(everything.counts)


def test_no_bank_conflicts(everything):
    assert everything.conflicts == set()


@pytest.mark.parametrize(("stride", "conflicts"), [(1, False), (2, True), (33, False), (0, False)])
def test_the_emulator_sees_bank_conflicts(emulator, stride, conflicts):
    assert emulated_kernels().strided_read_conflicts(stride) == conflicts


def test_taking_out_any_barrier_fails_a_case(emulator):
    build("plain")
    sites = {
        f"{name}:{number}"
        for name, text in TEXT.items()
        for number, line in enumerate(text.splitlines(), 1)
        if re.search(r"__syncthreads\(|wait_for_copies<", line)
    }
    noticed = json.loads(in_python("-m", "tests.cuda.mutants"))
    assert set(noticed) == sites
    assert [site for site, case in noticed.items() if case is None] == []


def test_every_kernel_runs_clean_under_the_sanitizers(emulator, tiny_model):
    build("sanitized")
    runtimes = (run_tool("c++", f"-print-file-name=lib{name}.so") for name in ("asan", "stdc++"))
    done = subprocess.run(
        [sys.executable, "-m", "tests.cuda.sanitized", tiny_model],
        cwd=ROOT,
        env=os.environ
        | {
            "LD_PRELOAD": " ".join(map(str.strip, runtimes)),
            "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=2",
        },
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.stdout == "clean\n", done.stderr
    assert re.search("SUMMARY: .*heap-buffer-overflow .* put_kernel", done.stderr), done.stderr
