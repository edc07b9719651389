"""Compiles the kernels ahead of time, into one archive for each target. It needs no GPU.

    python -m csrc.triton.build FOLDER 86 90

writes FOLDER/sm_86.zip and FOLDER/sm_90.zip. Each holds the cubins and a manifest. Triton keeps
its results under build/, so only the kernels that have changed are compiled again.
"""

import argparse
import functools
import json
import multiprocessing
import os
import re
import zipfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from csrc.cuda.find_triton import ROOT
from csrc.triton.declaration import Specialization, specializations

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime.cache import triton_key

# Triton appends two pointers to scratch memory, for which csrc/cuda/gpu/cubin.cpp passes null.
HIDDEN_PARAMETER_BITS = [64, 64]
TENSOR_MEMORY_COLUMNS = 512  # A multiprocessor of a B200 has this many.


class Cubin(NamedTuple):
    image: bytes
    warps: int
    shared_bytes: int


def source_of(kernel: Specialization) -> ASTSource:
    function, parameters = kernel.declaration.function, kernel.parameters
    types = {parameter.name: parameter.type for parameter in parameters}
    promises = {
        (function.arg_names.index(name),): [["tt.divisibility", multiple]]
        for name, _, multiple in parameters
        if multiple > 1
    }
    signature = {name: types.get(name, "constexpr") for name in function.arg_names}
    return ASTSource(function, signature, kernel.constexprs, promises)


def compile_kernel(kernel: Specialization) -> CompiledKernel:
    triton.knobs.cache.dir = str(ROOT / "build" / "triton-cache")
    triton.knobs.compilation.disable_line_info = True  # It would hold this machine's paths.
    tiles = kernel.tiles
    options = {"num_warps": tiles.warps, "num_stages": tiles.stages, "maxnreg": tiles.max_registers}
    compiled = triton.compile(source_of(kernel), GPUTarget("cuda", kernel.target, 32), options)
    if problem := launch_problem(kernel, compiled):
        raise ValueError(f"{kernel.label} cannot be launched on sm_{kernel.target}: {problem}")
    return compiled


def launch_problem(kernel: Specialization, compiled: CompiledKernel) -> str | None:
    """Says which of our launcher's assumptions the compiled kernel breaks, if any."""
    metadata, ptx = compiled.metadata, compiled.asm["ptx"]
    bits = [int(width) for width in re.findall(r"\.param \.[a-z](\d+) .*_param_\d+", ptx)]
    expected = [64 if p.type[0] == "*" else int(p.type[-2:]) for p in kernel.parameters]
    if bits != expected + HIDDEN_PARAMETER_BITS:
        return f"its parameters have {bits} bits"
    if metadata.global_scratch_size or metadata.profile_scratch_size:
        return "it needs scratch memory, as tensor descriptors do"
    if (metadata.tmem_size or 0) > TENSOR_MEMORY_COLUMNS:
        return f"it needs {metadata.tmem_size} columns of tensor memory"
    if kernel.target >= 90 and "griddepcontrol.wait" not in ptx:
        return "it does not call wait_for_earlier_kernels"
    return None


def compile_all(kernels: Sequence[Specialization]) -> list[Cubin]:
    """Compiles the kernels on all processors."""
    triton_key()  # This hashes the compiler itself, and the workers inherit the result.
    workers = max(1, min(len(kernels), len(os.sched_getaffinity(0))))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        return list(pool.map(_compile_by_label, [(k.target, k.label) for k in kernels]))


def _compile_by_label(key: tuple[int, str]) -> Cubin:
    """A kernel's function cannot be pickled, so a worker looks it up."""
    target, label = key
    compiled = compile_kernel(next(k for k in specializations(target) if k.label == label))
    return Cubin(compiled.asm["cubin"], compiled.metadata.num_warps, compiled.metadata.shared)


def write_archive(path: Path, kernels: list[tuple[Specialization, Cubin]]) -> None:
    manifest = [kernel.manifest_entry(cubin.warps, cubin.shared_bytes) for kernel, cubin in kernels]
    with zipfile.ZipFile(path, "w") as archive:
        # A ZipInfo has a fixed date, so the same kernels give the same file.
        write = functools.partial(archive.writestr, compress_type=zipfile.ZIP_DEFLATED)
        write(zipfile.ZipInfo("manifest.json"), json.dumps(manifest))
        for entry, (_, cubin) in zip(manifest, kernels, strict=True):
            write(zipfile.ZipInfo(entry["file"]), cubin.image)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("targets", type=int, nargs="+")
    options = parser.parse_args()
    kernels = [kernel for target in options.targets for kernel in specializations(target)]
    compiled = list(zip(kernels, compile_all(kernels), strict=True))
    options.folder.mkdir(parents=True, exist_ok=True)
    for target in options.targets:
        own = [(kernel, cubin) for kernel, cubin in compiled if kernel.target == target]
        write_archive(options.folder / f"sm_{target}.zip", own)


if __name__ == "__main__":
    main()
