"""Prints the nvcc to build with, or nothing for a CPU-only build.

    CUDACXX=$(python csrc/cuda/find_nvcc.py) pip install .

A machine that has a GPU and only its driver gets one from NVIDIA's wheels, under build/.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PINS = ROOT / "requirements" / "nvcc.txt"


def has_gpu() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*")) or Path("/usr/lib/wsl/lib/libcuda.so.1").exists()


def installed() -> str | None:
    """Returns an nvcc that works. One may be too old for a target, or for the system's headers."""
    for path in filter(None, map(shutil.which, ("nvcc", "/usr/local/cuda/bin/nvcc"))):
        with tempfile.TemporaryDirectory() as folder:
            trial = [path, "-arch=sm_120", "-x", "cu", "-c", os.devnull, "-o", f"{folder}/empty.o"]
            done = subprocess.run(trial, capture_output=True, text=True)
        if done.returncode == 0:
            return path
        print(f"{path} cannot build the kernels: {done.stderr.strip()[:300]}", file=sys.stderr)
    return None


def fetch(folder: Path) -> Path:
    """Installs nvcc into `folder`. In the environment it could replace torch's CUDA runtime."""
    stamp, toolkit = folder / PINS.name, folder / "nvidia" / "cu13"
    if not stamp.exists() or stamp.read_text() != PINS.read_text():
        print("Fetching nvcc from NVIDIA's wheels.", file=sys.stderr)
        pip = [sys.executable, "-m", "pip", "install", "--disable-pip-version-check", "--quiet"]
        options = ["--no-deps", "--only-binary=:all:", "--upgrade", f"--target={folder}"]
        subprocess.run([*pip, *options, f"--requirement={PINS}"], stdout=sys.stderr, check=True)
        # nvcc and CMake look for the libraries as a toolkit lays them out.
        (toolkit / "lib64").symlink_to("lib")
        (toolkit / "lib" / "libcudart.so").symlink_to("libcudart.so.13")
        shutil.copy(PINS, stamp)
    return toolkit / "bin" / "nvcc"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fetch", action="store_true", help="use the wheels, GPU or not")
    parser.add_argument("--if-gpu", action="store_true", help="print none if there is no GPU")
    parser.add_argument("--folder", type=Path, default=ROOT / "build" / "nvcc")
    options = parser.parse_args()
    if options.if_gpu and not has_gpu():
        return
    nvcc = None if options.fetch else os.environ.get("CUDACXX") or installed()
    print(nvcc or (fetch(options.folder.resolve()) if options.fetch or has_gpu() else ""))


if __name__ == "__main__":
    main()
