"""Prepares a machine that has torch and nvcc, and no network, to run this checkout."""

import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PYTHON = sys.executable
WORK = ROOT / "build" / "gpu-check"
FETCHED_NVCC = ROOT / "build/nvcc/nvidia/cu13/bin/nvcc"  # csrc/cuda/find_nvcc.py puts it there.
MODULES = (
    *("torch", "transformers", "numpy", "msgspec", "psutil", "pytest", "nanobind", "regex"),
    *("hypercorn", "jsonschema_rs", "llguidance", "openai", "prometheus_client", "starlette"),
    *("structlog", "zmq", "PIL"),
)


class BareMachine:
    def __init__(self, wheels, *, dry_run):
        self.dry_run = dry_run
        WORK.mkdir(parents=True, exist_ok=True)
        self._search_path = [str(ROOT)]
        if wheels:
            self._search_path.append(_install(sorted(wheels.glob("*.whl"))))
        if not any(metadata.distributions(name="appliance")):
            self._search_path.append(_stand_in_metadata())
        self._search_path += filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        tools = [str(Path(PYTHON).parent), os.environ["PATH"], "/usr/local/cuda/bin"]
        self.environment = os.environ | {
            "PATH": os.pathsep.join(tools),
            "PYTHONPATH": os.pathsep.join(self._search_path),
            "PYTHONUNBUFFERED": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "TORCH_DISABLE_NATIVE_JIT": "1",
            "APPLIANCE_TEST_GPU": "0" if dry_run else "1",
        }
        if not self._has_tool("nvcc") and FETCHED_NVCC.exists():
            self.environment.setdefault("CUDACXX", str(FETCHED_NVCC))

    def missing(self, *, sanitizes):
        """Returns the modules and programs that the check needs and cannot find."""
        path = self._search_path + sys.path
        modules = [name for name in MODULES if PathFinder.find_spec(name, path) is None]
        pin = (ROOT / "requirements/triton.txt").read_text().split()[-1]
        found = metadata.distributions(name="triton", path=[*path, str(ROOT / "build/triton")])
        modules += [pin] * all(f"triton=={each.version.partition('+')[0]}" != pin for each in found)
        tools = ["cmake", "ninja", self.environment.get("CUDACXX") or "nvcc"]
        tools += ["compute-sanitizer"] * (sanitizes and not self.dry_run)
        return modules + [tool for tool in tools if not self._has_tool(tool)]

    def build_programs(self):
        """Returns the commands that build the kernels for the GPU at hand, into the checkout."""
        folder = WORK / "native"
        targets = os.environ.get("CUDAARCHS") or ("86" if self.dry_run else "native")
        configure = [
            *("cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release"),
            *("-DAPPLIANCE_CUDA=ON", "-DAPPLIANCE_CPU_MODULES=none"),
            f"-DCMAKE_CUDA_ARCHITECTURES={targets}",
            "-DCMAKE_CUDA_FLAGS=-lineinfo",
            f"-DCMAKE_INSTALL_PREFIX={ROOT}",
            f"-DPython_EXECUTABLE={PYTHON}",
        ]
        # A dry run only lists the commands, since CI compiles the same sources anyway.
        return [configure, ["ninja", "-C", folder, *["-t", "commands"] * self.dry_run, "install"]]

    def scratch_file(self):
        return tempfile.NamedTemporaryFile(dir=WORK)

    def _has_tool(self, tool):
        return shutil.which(tool, path=self.environment["PATH"]) is not None


def _install(wheels):
    site = WORK / "site"
    pip = [PYTHON, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--upgrade"]
    subprocess.run([*pip, "--no-compile", f"--target={site}", *wheels], check=True)
    return str(site)


def _stand_in_metadata():
    """The server reads its version from its installation, and a bare checkout has none."""
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    folder = WORK / "metadata" / f"appliance-{version}.dist-info"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "METADATA").write_text(f"Name: appliance\nVersion: {version}\n")
    return str(folder.parent)
