"""Tests the launcher of Triton's cubins, and the interpreter that stands in for them."""

import json
import sys
from unittest import mock

import pytest
import torch

from appliance.runner.devices.discovery import open_cuda
from csrc.cuda.find_triton import find_triton
from csrc.triton.build import compile_kernel
from tests.cuda import cubins
from tests.cuda.build import FOLDER, ROOT, build, emulated_kernels, run_tool
from tests.cuda.interpreter import KernelError
from tests.cuda.triton_probe import ARGUMENTS, GRID, SIDE, STREAM, probe

SHARED_BYTES = 64 << 10  # This is more than a kernel gets without asking.


def loaded(context, kernel):
    from appliance.ops.cuda.triton import TritonKernel  # It needs the emulated native module.

    return TritonKernel(context, *cubins.emulated_cubin(kernel, SHARED_BYTES))


@pytest.fixture
def square(emulator, request):
    """Yields the emulated device, the probe kernel on it, and the arguments for two matrices."""
    kernel = probe(getattr(request, "param", "none"))
    with emulator() as gpu, mock.patch.dict(cubins.kernels_by_label(90), {kernel.label: kernel}):
        device = open_cuda("cuda", torch.bfloat16)
        x = torch.randn(2 * SIDE, SIDE).to("cuda", torch.bfloat16)
        arguments = {"out": torch.empty_like(x), "x": x, "rows": SIDE, "stride": SIDE, "scale": 0.5}
        device.gpu = gpu
        yield device, loaded(device.ops._context, kernel), arguments


@pytest.mark.slow
@pytest.mark.parametrize("dependent", [True, False])
def test_the_driver_gets_the_same_launch_from_us_as_from_triton(emulator, dependent):
    native = emulated_kernels()
    with emulator(), mock.patch.object(cubins, "enqueue") as enqueue:
        native.controls().dependent_launch = dependent
        loaded(native.Context(STREAM, 1, 0, 0, 0), probe()).launch(GRID, **ARGUMENTS)
    build("driver")
    driver, image = FOLDER / "driver-only", cubins.emulated_cubin(probe())[1].decode()
    theirs = run_tool(
        *("env", "-C", ROOT, f"LD_LIBRARY_PATH={driver}", f"PYTHONPATH={find_triton()}"),
        *(sys.executable, "-m", "tests.cuda.triton_probe", driver, image),
        *(str(SHARED_BYTES), str(dependent)),
    )
    assert enqueue.call_args.args[1] == json.loads(theirs)
    assert len(json.loads(theirs)["attributes"]) == dependent


def test_a_kernel_runs_in_stream_order_and_in_replays(square):
    device, kernel, arguments = square
    out, x = arguments["out"], arguments["x"]
    kernel.launch((2,), **arguments)
    assert device.gpu.ran["square"] == 0
    replay = device.capture(lambda: kernel.launch((2,), **arguments))
    x.mul_(2)
    replay()
    matrices = x.cpu().double().view(2, SIDE, SIDE)
    expected = (matrices @ matrices / 2).flatten(0, 1).bfloat16()
    assert (out.cpu() != expected).float().mean() < 0.001  # Only the order of the sums differs.
    assert device.gpu.ran["square"] == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"x": a["x"].flatten()[1:]}, "needs x to be a multiple of 16"),
        (lambda a: {"stride": SIDE + 8}, "needs stride to be a multiple of 16"),
        (lambda a: {"x": a["x"].view(torch.float16)}, r"needs \*bf16 as x"),
        (lambda a: {"x": a["x"].cpu()}, "host memory"),
        (lambda a: {"rows": 1 << 31}, "does not fit"),
        (lambda a: {"columns": 1}, "takes out, x, rows, stride, scale"),
    ],
)
def test_a_launch_that_breaks_a_promise_is_refused(square, change, message):
    device, kernel, arguments = square
    with pytest.raises((ValueError, TypeError), match=message):
        kernel.launch((2,), **arguments | change(arguments))
    assert device.gpu.counts["square"] == 0


def test_an_empty_grid_launches_nothing_and_the_drivers_error_names_the_kernel(square):
    device, kernel, arguments = square
    kernel.launch((2, 0), **arguments)
    with pytest.raises(RuntimeError, match="CUDA error in square"):
        kernel.launch((1, 1 << 16), **arguments)
    assert device.gpu.counts["square"] == 0


@pytest.mark.parametrize(
    ("square", "programs", "message"),
    [
        ("no wait", 1, "before the earlier kernels"),
        ("false hint", 1, "multiple_of"),
        ("none", 3, "outside its allocation"),
    ],
    indirect=["square"],
)
def test_the_interpreter_finds_what_a_gpu_might_let_pass(square, programs, message):
    device, kernel, arguments = square
    kernel.launch((programs,), **arguments)
    with pytest.raises(KernelError, match=message):
        device.synchronize()


@pytest.mark.parametrize(
    ("square", "spoiled"), [("no other", True), ("none", False)], indirect=["square"]
)
def test_a_masked_load_without_a_default_gives_nan(square, spoiled):
    _, kernel, arguments = square
    kernel.launch((2,), **arguments | {"rows": 100})
    assert arguments["out"].cpu().isnan().any() == spoiled


@pytest.mark.slow
def test_the_build_refuses_a_kernel_that_does_not_wait():
    with pytest.raises(ValueError, match="does not call wait_for_earlier_kernels"):
        compile_kernel(probe("no wait"))
