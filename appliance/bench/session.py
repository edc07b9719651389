"""Measures a device's limits, starts an engine on it, and runs the suite."""

import gc
import platform
import re
import time
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path

import torch
from msgspec.structs import replace

from appliance.bench import suite
from appliance.bench.engine_target import EngineTarget
from appliance.bench.limits import measure_limits
from appliance.bench.report import TITLES, BenchReport, MachineSummary, ModelSummary
from appliance.bench.roofline import Roofline
from appliance.capacity.devices import DeviceProperties
from appliance.capacity.memory import cpu_dtype, planned_weight_bytes
from appliance.capacity.pages import PageLayout
from appliance.capacity.rules import launched_models, served_dtype
from appliance.runner.devices.cpu import CpuDevice
from appliance.runner.devices.interface import Device
from appliance.spec import ModelSpec
from appliance.system.resources import MIB, free_ram_bytes
from appliance.wire import Launch, Passage, Sampling
from appliance.worker.boot import boot, model_dtype, open_device

_SPARE_HOST_BLOCKS = 16  # of each kind, for what the warm-up and the repeated turns leave


def run_bench(
    launch: Launch, passages: Sequence[Passage], announce: Callable[[str], None]
) -> BenchReport:
    """`passages` are the texts for the sanity check, and `announce` is told how the work goes."""
    spec = launched_models(launch).target
    device = open_device(launch.engine, model_dtype(spec, launch))
    announce("Measuring the device's bandwidth and matmul rate")
    limits, machine, properties = measure_limits(device), _machine(device), device.properties
    del device
    gc.collect()

    announce("Starting the engine")
    launch = _with_small_host_tier(launch, spec, properties)
    engine, _ = boot(launch, passages=(lambda: passages) if launch.model.sanity_check else None)
    while engine.runner.host_pages()[1]:  # pinning in the background would disturb the timings
        time.sleep(0.01)
    gc.freeze()  # as in the engine process

    announce("Timing five workloads, which takes up to a minute")
    capacity, settings = engine.runner.capacity, launch.model
    # Greedy streams on random prompts would all repeat one token, and so share their experts.
    target = EngineTarget(engine, spec.vocab_size, Sampling(temperature=1))
    roofline = Roofline(spec, settings.quantization, cpu_dtype(spec, settings, properties))
    batch = suite.BATCH_ON_GPU if properties.has_own_memory else suite.BATCH_ON_CPU
    results = []
    for result in suite.Suite(target, capacity, roofline, limits).run(batch):
        results.append(result)
        announce(f"  {len(results)} of {len(TITLES)} done")
    model = ModelSummary(
        spec.family,
        spec.layers,
        spec.hidden_size,
        _weight_formats(spec, launch),
        planned_weight_bytes(spec, settings, properties),
        "FP8" if launch.cache.dtype == "fp8" else "16-bit",
        capacity.max_context,
        capacity.max_step_tokens,
    )
    return BenchReport(machine, model, limits, results)


def _with_small_host_tier(launch: Launch, spec: ModelSpec, device: DeviceProperties) -> Launch:
    """The suite offloads one conversation, and pinning a full-sized tier could take minutes."""
    if device.shares_host_memory or launch.cache.host_mib == 0:
        return launch
    layout = PageLayout.of(spec.cache_kinds())
    pages = layout.cached_pages(suite.NEXT_TURN.cached_tokens) * 3 // 2
    pages += _SPARE_HOST_BLOCKS * sum(layout.block_pages)
    needed_mib = min(pages * layout.page_bytes, free_ram_bytes() // 8) // MIB + 1
    host_mib = min(needed_mib, launch.cache.host_mib or needed_mib)
    return replace(launch, cache=replace(launch.cache, host_mib=host_mib))


def _machine(device: Device) -> MachineSummary:
    versions = {"appliance": version("appliance"), "torch": str(torch.__version__)}
    if isinstance(device, CpuDevice):
        # Arm's kernels give no model name.
        found = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        name = found[1] if found else platform.machine()
        return MachineSummary(name, device.ops.build, torch.get_num_threads(), versions)
    name = device.properties.product_name
    return MachineSummary(name, "CUDA", None, versions | {"CUDA": str(torch.version.cuda)})


def _weight_formats(spec: ModelSpec, launch: Launch) -> str:
    if spec.formats:
        return " and ".join(sorted({form.kind for form in spec.formats.declared}))
    quantization = launch.model.quantization
    return served_dtype(spec, launch.model) if quantization == "none" else quantization
