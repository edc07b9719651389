"""Tests the GPU check's dry run, the choice of nvcc, and the real module without a GPU."""

import math
import os
import runpy
import shutil
import subprocess
import sys

import pytest

from csrc.triton.declaration import declarations
from tests.cuda import gpu_check
from tests.cuda.bare_machine import BareMachine
from tests.cuda.build import LACKS_NVCC, ROOT, emulated_kernels, in_python

pytestmark = pytest.mark.slow
takes_minutes = pytest.mark.skipif(
    not os.environ.get("EVERY_DRY_RUN"), reason="it runs only with EVERY_DRY_RUN=1"
)

GOALS = (
    *(f"{model}: attention, " for model in ("Qwen3.5-27B", "Gemma-4-31B")),
    "% of torch's best",
    *(f"{model}: experts, 24 tokens, % of" for model in ("Qwen3.5-35B-A3B", "gpt-oss-20b")),
    "times sooner than with the default kernels",
    "one stream, % of the bandwidth",
    "2 streams, % of the bandwidth",
    "Qwen3.5-27B: a step with 3 MTP drafts",
)
ANSWERS = ("sanity check of its", "SDK got", "over HTTP, from", "After an image", "vision encoder")


@pytest.mark.skipif(LACKS_NVCC, reason="needs nvcc")
@pytest.mark.parametrize(
    ("command", "rows"),
    [
        pytest.param("answers", [*ANSWERS, "trial is sound"], marks=takes_minutes),
        ("speed", GOALS),
        ("tests", ["tests-sanitizers passed"]),
    ],
    ids=gpu_check.COMMANDS,
)
def test_each_command_of_the_gpu_check_passes_a_dry_run(emulator, tmp_path, command, rows):
    output = in_python("-m", "tests.cuda.gpu_check", command, "--dry-run", "--logs", tmp_path)
    assert [row for row in rows if row not in output] == []
    assert output.endswith("Nothing ran on a GPU.\n")
    assert (tmp_path / f"{command}-build.log").read_text().startswith("$ cmake")


@pytest.mark.parametrize("command", gpu_check.COMMANDS.values())
def test_each_commands_steps_fit_into_nine_minutes(command):
    machine = BareMachine(None, dry_run=False)
    steps = [gpu_check.build(machine), *command(machine)]
    assert sum(step.seconds for step in steps) <= gpu_check.COMMAND_SECONDS < 9 * 60


def test_a_program_that_overruns_is_ended_and_the_next_one_still_runs(tmp_path):
    programs = [["sleep", "600"], ["echo", "the next"]]
    step, log = gpu_check.Step("step", 0, programs, program_seconds=1), tmp_path / "log"
    assert not gpu_check.run_step(BareMachine(None, dry_run=False), step, log, deadline=math.inf)
    text = " ".join(log.read_text().split())
    assert text == "$ sleep 600 It ran out of time. $ echo the next the next"


def test_the_sanitizers_are_told_of_every_triton_kernel():
    names = {declaration.function.__name__ for declaration in declarations()}
    assert set(gpu_check.triton_kernel_names()) == names


@takes_minutes
def test_the_other_benchmarks_pass_a_dry_run(emulator):
    parts = "dense", "saturated", "tiers", "counters"
    output = in_python("-m", "benchmarks.gpu", "--dry-run", *parts)
    rows = (
        "8B bf16: one stream, % of the bandwidth",
        "8B fp8: prefill, times bf16",
        "8B fp8 over HTTP",
        "8B, fp8 cache: % of returning tokens that hit",
        "times sooner than by flash",
        "8B nvfp4: 2 streams, times bf16",
        "% GPU idle, one stream with drafts",
        "The steps for ncu have run.",
    )
    assert [row for row in rows if row not in output] == []


@pytest.mark.parametrize(
    ("status", "gpu", "chosen"),
    [
        (0, True, "installed"),
        (1, True, "fetched"),
        (None, True, "fetched"),
        (0, False, "installed"),
        (None, False, ""),
    ],
)
def test_nvcc_is_fetched_only_for_a_gpu_that_lacks_one_that_works(
    monkeypatch, tmp_path, capsys, status, gpu, chosen
):
    nvcc = tmp_path / "installed"
    nvcc.write_text(f"#!/bin/sh\nexit {status}\n")
    nvcc.chmod(0o755)
    main = runpy.run_path(str(ROOT / "csrc/cuda/find_nvcc.py"))["main"]
    main.__globals__.update(has_gpu=lambda: gpu, fetch=lambda folder: "fetched")
    monkeypatch.setattr(shutil, "which", lambda name: None if status is None else str(nvcc))
    monkeypatch.setattr(sys, "argv", ["find_nvcc.py"])
    monkeypatch.delenv("CUDACXX", raising=False)
    main()
    assert capsys.readouterr().out.strip().rpartition("/")[2] == chosen


def test_the_real_module_imports_without_a_driver_and_fails_loudly(emulator):
    script = """
import importlib.util, sys
if importlib.util.find_spec("appliance.ops._cuda") is None:
    sys.exit(77)
from appliance.ops import _cuda
try:
    _cuda.use_device(999)
except RuntimeError as error:
    print(error)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=False
    )
    if done.returncode == 77:
        pytest.skip("this build is CPU-only")
    assert done.stdout.startswith("CUDA error in cudaSetDevice: cudaError"), done.stderr


def test_the_stub_has_every_function_as_it_is_bound(emulator):
    stub = "".join((ROOT / "appliance/ops/_cuda.pyi").read_text().split()).replace(",)", ")")
    kernels = emulated_kernels()
    bound = [value for value in vars(kernels).values() if type(value) is type(kernels.copy)]
    ours = [
        f for f in bound if f'm.def("{f.__name__}"' in (ROOT / "csrc/cuda/module.cpp").read_text()
    ]
    assert len(ours) > 20
    for function in ours:
        assert "".join(function.__doc__.replace("emulated._cuda.", "").split()) in stub
