"""Picks the fastest build of the CPU kernels that this processor can run, and imports it."""

import functools
import importlib
import logging
from pathlib import Path
from types import ModuleType

from appliance.errors import ConfigError
from appliance.system import libc

_AVX2 = frozenset({"avx2", "fma", "f16c"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"}
CPU_INFO = Path("/proc/cpuinfo")
# The builds are listed fastest first, each with the flags of /proc/cpuinfo that it needs.
BUILDS = {
    "avx512_amx": _AVX512 | {"avx512_bf16", "amx_tile", "amx_bf16"},
    "avx512_bf16": _AVX512 | {"avx512_bf16", "avx512vbmi"},
    "avx512": _AVX512,
    "avx2": _AVX2,
    "neon": frozenset({"asimd", "asimddp"}),
}

_REQUEST_FEATURE, _TILE_DATA = 0x1023, 18  # ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA in Linux

log = logging.getLogger(__name__)


def runnable_builds() -> list[str]:
    flags = _cpu_info("flags", "Features")
    if "amx_tile" in flags and not _request_amx():
        flags.remove("amx_tile")
    return [build for build, needs in BUILDS.items() if needs <= flags]


def best_build() -> str:
    # On Intel's cores a bfloat16 dot product is slower than the two FMAs that it replaces.
    is_intel = "GenuineIntel" in _cpu_info("vendor_id")
    for build in runnable_builds():
        if not (is_intel and build == "avx512_bf16"):
            return build
    raise ConfigError(
        "engine.device: the CPU kernels need AVX2, or NEON with dot products, "
        "and this processor has neither"
    )


def load_build(build: str) -> ModuleType:
    if build not in runnable_builds():
        raise ValueError(f"this processor cannot run the {build} kernels")
    try:
        return importlib.import_module(f"appliance.ops._cpu_{build}")
    except ModuleNotFoundError:
        raise ConfigError(
            f"this processor needs the {build} kernels, and this installation was built without "
            "them; `make build` and `pip install .` build them all"
        ) from None


@functools.cache
def _request_amx() -> bool:
    """Linux kills a process that uses AMX without having asked. A sandbox may refuse it."""
    try:
        libc.call("arch_prctl", _REQUEST_FEATURE, _TILE_DATA)
    except OSError as error:
        log.warning("amx_unused", extra={"reason": f"the system refuses it: {error.strerror}"})
        return False
    return True


def _cpu_info(*names: str) -> set[str]:
    """Returns the words of the first line that has one of these names."""
    with CPU_INFO.open() as lines:
        return set(next((line for line in lines if line.startswith(names)), "").split())
