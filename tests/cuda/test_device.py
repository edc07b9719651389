"""Tests the discovery of the GPU, pinned memory, graphs and the selftest."""

import itertools
import threading
import types

import pytest
import torch

from appliance.capacity.pages import PageLayout
from appliance.capacity.pools import Capacity
from appliance.config import CacheConfig, EngineConfig, ModelConfig
from appliance.engine.step import Transfer
from appliance.errors import ConfigError
from appliance.runner.devices import discovery
from appliance.runner.devices.discovery import cuda_available, open_cuda
from appliance.runner.transfers import KVStorage
from appliance.spec.kv_cache import FullAttention
from appliance.wire import Launch
from appliance.worker import selftest
from tests.cuda.memory import CudaError

pytestmark = pytest.mark.slow


@pytest.fixture
def emulated(emulator):
    with emulator() as gpu:
        yield gpu


@pytest.mark.parametrize(
    ("broken", "value", "advice"),
    [
        (f"{discovery.__name__}.find_spec", None, "built without its CUDA kernels.*make run"),
        ("torch.backends.cuda.is_built", False, "CPU-only build.*pip install"),
        (f"{discovery.__name__}.torch.cuda.is_available", False, "newer NVIDIA driver"),
        (f"{discovery.__name__}._count_gpus", 0, "no GPU is visible"),
        (
            f"{discovery.__name__}.torch.cuda.get_device_properties",
            types.SimpleNamespace(name="T4", major=7, minor=5),
            "T4 has compute capability 7.5",
        ),
    ],
)
def test_a_gpu_that_cannot_be_used_says_how_to_mend_it(emulated, broken, value, advice):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ConfigError, match=advice):  # noqa: PT012
        patch.setattr(broken, lambda *_: value)
        open_cuda("cuda", torch.bfloat16)


def test_a_second_gpu_must_exist(emulated):
    with pytest.raises(ConfigError, match='"cuda:1", but only 1 GPU is visible'):
        open_cuda("cuda:1", torch.bfloat16)


LISTED = ["proc/driver/nvidia/gpus/0"]
WORKING = [*LISTED, "dev/nvidia0", "dev/nvidia-uvm"]


@pytest.mark.parametrize(
    ("status", "files", "visible", "outcome"),
    [
        (0, WORKING, "0", True),
        (100, WORKING, "", False),
        (100, [], "0", False),
        (None, LISTED, "0", False),  # This container was given no GPU.
        (None, WORKING, "0", "libcuda.so.1 is missing"),
        (304, WORKING, "0", "error 304.*engine.sandbox"),
        (100, LISTED, "0", "nvidia-modprobe"),
    ],
)
def test_auto_never_overlooks_a_gpu(monkeypatch, tmp_path, status, files, visible, outcome):
    def count(pointer):
        pointer._obj.value = 1
        return 0

    def load(name):
        if status is None:
            raise OSError(name)
        return types.SimpleNamespace(cuInit=lambda flags: status, cuDeviceGetCount=count)

    for name in files:
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.setattr(discovery, "_SYSTEM", tmp_path)
    monkeypatch.setattr(discovery.ctypes, "CDLL", load)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    if isinstance(outcome, bool):
        assert cuda_available() is outcome
    else:
        with pytest.raises(ConfigError, match=outcome):
            cuda_available()


@pytest.mark.parametrize("role", ["compute", "to_host"])
def test_copies_span_pieces(gpu, device, monkeypatch, role):
    monkeypatch.setattr("appliance.runner.devices.pinned.PIECE_BYTES", 1 << 16)
    size, part = 20 * 2**16 + 12_288, slice(300_000, 500_000)
    host = device.host_buffer(size)
    values = torch.randint(256, (200_000,), dtype=torch.uint8)
    there, back = values.to(device.ops.device), device.device_buffer(200_000)
    stream = getattr(device, role)
    stream.copy(host[part], there)
    stream.copy(back, host[part])
    stream.record().wait()
    assert torch.equal(host[part], values)
    assert torch.equal(back.cpu(), values)
    if gpu:
        assert sum(gpu.pinned.values()) == size
        assert gpu.counts["copy"] == (0 if role == "compute" else 8), "steps use no copy engine"


@pytest.mark.parametrize("pieces", [0, 3])
def test_a_host_tier_keeps_to_what_could_be_pinned_and_warns(emulated, monkeypatch, caplog, pieces):
    from appliance.runner.devices import pinned

    device, pin, calls = open_cuda("cuda", torch.bfloat16), pinned._cuda.pin, itertools.count()

    def pin_some(start, size_bytes):
        if next(calls) >= pieces:
            raise RuntimeError("CUDA error in cudaHostRegister: cudaErrorMemoryAllocation")
        return pin(start, size_bytes)

    monkeypatch.setattr(pinned, "PIECE_BYTES", 1 << 16)
    monkeypatch.setattr(pinned._cuda, "pin", pin_some)
    tiers = storage(device, 5000, 4, 100)
    for thread in threading.enumerate():
        if thread.name == "pinner":
            thread.join()
    assert tiers.host_pages() == (pieces * 2**16 // 5000, False)
    (warning,) = (line for line in caplog.records if line.msg == "host_pinning_failed")
    assert (warning.levelname, "cudaHostRegister" in warning.error) == ("WARNING", True)


def test_a_transfer_of_many_blocks_never_fills_its_streams_queue(gpu, device):
    tiers, count = storage(device, 16, 2500, 2500), 2500
    (pool,) = tiers.on_device
    values = torch.randint(256, pool.shape, dtype=torch.uint8)
    pool.copy_(values)
    device.ops.put(
        *torch.zeros(3, 1, dtype=torch.int32, device=pool.device)
    )  # A step is in flight.
    for number, to_host in enumerate((True, False)):
        pages = [(n, count - 1 - n if to_host else n * 7 % count) for n in range(count)]
        tiers.start(Transfer(number, to_host, pages))
        while not (finished := tiers.finished()):
            pass
        assert finished == [number]
    assert torch.equal(pool.cpu(), values.flip(0)[torch.arange(count) * 7 % count])
    assert gpu is None or gpu.counts["full queues"] == 0


def test_refuses_a_copy_from_memory_that_is_not_pinned(device):
    with pytest.raises(ValueError, match="not in pinned memory"):
        device.compute.copy(device.device_buffer(64), torch.zeros(64, dtype=torch.uint8))


def test_a_pool_that_does_not_fit_is_the_operators_error(device):
    with pytest.raises(ConfigError, match=r"lower cache\.device_mib"):
        device.device_buffer(device.free_bytes() + (1 << 30))


def test_the_double_refuses_what_a_gpu_would(emulated):
    device = open_cuda("cuda", torch.bfloat16)
    x = torch.zeros(4, device=device.ops.device)
    with pytest.raises(CudaError, match="mixes host and device"):
        x.add_(torch.ones(4))
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()
    with pytest.raises(CudaError, match="waits for the device during a capture"):
        device.capture(x.tolist)
    with pytest.raises(CudaError, match="allocated during a capture"):
        device.capture(lambda: torch.empty(1, device=x.device))


def test_a_graph_runs_only_when_replayed(device):
    x = torch.ones(1, 8, device=device.ops.device)
    device.ops.clear(x)
    replay = device.capture(lambda: device.ops.clear(x))
    x.fill_(3)
    assert x.tolist() == [[3] * 8]
    replay()
    assert x.tolist() == [[0] * 8]


def full_selftest(folder, device):
    engine = EngineConfig(device, max_running=2, max_batch_tokens=32, threads=1)
    model = ModelConfig(str(folder), max_context=64)
    return selftest.main(Launch(str(folder), model, engine, CacheConfig(2, 1)), passages=())


def test_the_full_selftest_passes_on_the_gpu(gpu, tiny_model, capsys):
    assert full_selftest(tiny_model, "cuda") == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("cuda:0 with cuda kernels")
    assert lines[-1].startswith("ok      loading the model and generating")


def test_the_full_selftest_passes_on_the_cpu_and_reports_each_failure(
    emulator, tiny_model, capsys, monkeypatch
):
    assert full_selftest(tiny_model, "cpu") == 0
    monkeypatch.setattr("appliance.ops.cpu.CpuOps.soft_cap", lambda *_: None)
    assert full_selftest(tiny_model, "cpu") == 1
    assert "FAILED  selftest: soft_cap on cpu differs" in capsys.readouterr().out


def storage(device, page_bytes, device_pages, host_pages):
    layout = PageLayout.of([FullAttention(page_bytes)])
    return KVStorage(device, Capacity(layout, device_pages, host_pages, 1, 16, 1, 16, 1))
