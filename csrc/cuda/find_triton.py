"""Prints the folder from which the pinned release of Triton can be imported.

A CUDA build of torch brings a Triton of its own choice. If the environment has another release
than ours, or none, ours is installed under build/ and the environment is left as it is.
"""

import subprocess
import sys
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PINS = ROOT / "requirements" / "triton.txt"
FOLDER = ROOT / "build" / "triton"


def find_triton() -> Path:
    version = PINS.read_text().rpartition("==")[2].strip()
    for found in metadata.distributions(name="triton", path=[*sys.path, str(FOLDER)]):
        if found.version.partition("+")[0] == version:
            return Path(str(found.locate_file("")))
    print(f"Fetching Triton {version} into {FOLDER}.", file=sys.stderr)
    pip = [sys.executable, "-m", "pip", "install", "--disable-pip-version-check", "--quiet"]
    options = ["--no-deps", "--only-binary=:all:", "--upgrade", f"--target={FOLDER}"]
    if subprocess.run([*pip, *options, f"--requirement={PINS}"], stdout=sys.stderr).returncode:
        sys.exit(f"The CUDA build needs Triton {version}: install it there or in the environment.")
    return FOLDER


if __name__ == "__main__":
    print(find_triton())
