"""Builds the emulated kernels under build/, once, and loads them."""

import fcntl
import functools
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nanobind

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "build" / f"emulator-{sys.implementation.cache_tag}"
LACKS_NVCC = not shutil.which("nvcc")


def run_tool(*command):
    """Runs a program, preferring the environment's own, and without a sanitizer's preload."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "LD_PRELOAD": ""}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def in_python(*arguments):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(variant):
    """Builds the "plain" or the "sanitized" module, or the "driver". Returns a module's path."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (FOLDER / "build.ninja").exists():
            run_tool(
                *("cmake", "-G", "Ninja", "-S", ROOT / "tests/cuda/emulator", "-B", FOLDER),
                f"-DPython_EXECUTABLE={sys.executable}",
                f"-Dnanobind_ROOT={nanobind.cmake_dir()}",
            )
        run_tool("ninja", "-C", FOLDER, "-j", str(len(os.sched_getaffinity(0))), variant)
    return FOLDER / f"{variant}.so"


@functools.cache
def emulated_kernels():
    """Loads the module, which is the sanitized one if the sanitizer's runtime is preloaded."""
    variant = "sanitized" if "libasan" in os.environ.get("LD_PRELOAD", "") else "plain"
    spec = importlib.util.spec_from_file_location("emulated._cuda", build(variant))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
