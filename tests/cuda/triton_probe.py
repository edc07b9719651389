"""A small Triton kernel with every kind of parameter, on which the machinery itself is tested.

    python -m tests.cuda.triton_probe DRIVER_FOLDER IMAGE SHARED_BYTES DEPENDENT

launches it through the launcher that Triton generates, and prints what the emulated driver saw.
"""

import ctypes
import sys

import triton
import triton.language as tl
from triton.backends.nvidia.driver import CudaLauncher

from csrc.triton.build import compile_kernel, source_of
from csrc.triton.declaration import Specialization, Tiles, kernel
from csrc.triton.dependent_launch import wait_for_earlier_kernels

SIDE = 128
GRID, STREAM = (3, 2, 5), 7
ARGUMENTS = {"out": 1 << 40, "x": 4096, "rows": -3, "stride": 48 << 32, "scale": 0.3}


@kernel(
    parameters={
        "out": "*{DTYPE}:16",
        "x": "*{DTYPE}:16",
        "rows": "i32",
        "stride": "i64:16",
        "scale": "fp32",
    },
    variants=[],
    tiles=None,
)
def square(out, x, rows, FAULT: tl.constexpr, stride, scale, TARGET: tl.constexpr):  # noqa: N803
    """Squares a matrix for each program, of which only the first `rows` rows count."""
    if FAULT != "no wait":
        wait_for_earlier_kernels(TARGET)
    side = tl.arange(0, 128)
    cells = (tl.program_id(0) * 128 + side[:, None]) * stride + side[None, :]
    if FAULT == "false hint":
        cells = tl.multiple_of(cells + 1, [1, 16])
    if FAULT == "no other":
        matrix = tl.load(x + cells, side[:, None] < rows)
    else:
        matrix = tl.load(x + cells, side[:, None] < rows, 0.0)
    tl.store(out + cells, (tl.dot(matrix, matrix) * scale).to(out.dtype.element_ty))


def probe(fault="none", target=90):
    return Specialization(square, {"DTYPE": "bf16", "FAULT": fault}, target, Tiles(8, 2))


def launch_as_triton_does(driver_folder, image, shared_bytes, dependent):
    triton.knobs.nvidia.libcuda_path = driver_folder
    driver, function = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    driver.cuModuleLoadData(ctypes.byref(function), image.encode())
    driver.cuFuncSetAttribute(function, 8, int(shared_bytes))  # The most dynamic shared memory.
    metadata = compile_kernel(probe()).metadata._replace(launch_pdl=dependent == "True")
    packed = metadata.num_warps, metadata.num_ctas, int(shared_bytes)
    values = ARGUMENTS | probe().constexprs
    arguments = [values[name] for name in square.function.arg_names]
    launcher = CudaLauncher(source_of(probe()), metadata)
    launcher(*GRID, STREAM, function.value, packed, None, None, None, *arguments)
    driver.take_cubin_launch.restype = ctypes.c_char_p
    print(driver.take_cubin_launch().decode())


if __name__ == "__main__":
    launch_as_triton_does(*sys.argv[1:])
