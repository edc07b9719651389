"""`appliance check`: all that can be known about a start without loading a weight."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from appliance.capacity.devices import CPU, CUDA, DeviceProperties
from appliance.capacity.memory import (
    check_weights_fit,
    device_weight_bytes,
    divide_memory,
    estimated_gpu_bytes,
    host_table_bytes,
    least_capacity,
    longest_context,
    plan_capacity,
    planned_draft_bytes,
    planned_weight_bytes,
)
from appliance.capacity.rules import check_draft, check_rules, launched_models
from appliance.config import Config, ResponsesConfig
from appliance.front.api.store.file import check_file
from appliance.front.api.store.store import check_settings
from appliance.front.http.listener import load_tls
from appliance.front.ipc.launcher import launch_of
from appliance.front.service.configfile import load_config
from appliance.front.service.reload import unknown_names
from appliance.front.tenancy.keys import KeyRing
from appliance.hub import source
from appliance.spec import ModelSpec
from appliance.spec.drafts.models import Models, check_checkpoints
from appliance.spec.drafts.mtp import has_mtp_head
from appliance.spec.kv_cache import BLOCK_TOKENS
from appliance.system.resources import MIB, free_ram_bytes
from appliance.wire import Launch

GIB = 1 << 30
COMMON_GPU_GIB = (24, 48, 80)

Finding = tuple[str, str]


def run(config_file: Path) -> int:
    for subject, finding in check_all(load_config(config_file)):
        print(f"{subject:<18}{finding}", flush=True)
    return 0


def check_all(config: Config) -> Iterator[Finding]:
    """Yields what it finds, and raises ConfigError at the first fault.

    The plan comes first, so that a folder with only a config.json is enough to size a machine.
    """
    folder = source.find_model(config.model)
    draft_folder = source.find_draft(config.model, downloads=False)
    is_downloaded = folder and (draft_folder or not config.model.draft_source)
    folder = folder or source.download(config.model, weights=False)
    draft_folder = source.find_draft(config.model, downloads=True, weights=False)
    launch = launch_of(config, folder, draft_folder)
    models = launched_models(launch)
    spec = models.target
    yield "model", f"{config.model.names[0]}: {spec.family}, {spec.layers} layers, in {folder}"
    if draft := models.draft:
        yield "draft", f"{draft.family}, {draft.layers} layers, in {draft_folder or folder}"
    yield from _plan(launch, models)

    if is_downloaded:
        check_checkpoints(folder, draft_folder, models)
        yield "checkpoint", "every tensor is there, in its shape"
        if config.engine.speculation != "mtp" and has_mtp_head(folder, spec):
            yield "draft head", 'an MTP head is not in use; engine.speculation = "mtp" uses it'
    else:
        yield "checkpoint", "not checked: the first start downloads it"
    if config.model.verify:
        files = sum(map(source.verify, filter(None, (folder, draft_folder))))
        yield "checksums", f"{files} files match"

    from appliance.front.text.model import load_text  # a second's import, so after the quick checks

    text = load_text(folder, config.model, spec.vocab_size)
    yield "tokenizer", "loads, with its chat template"
    yield from text.describe_formats()
    keys = KeyRing(Path(config.auth.keys_file))
    yield "keys", f"{len(keys.keys)} in {keys.path}"
    for name in unknown_names(config.policy, keys):
        yield "warning", f"[policy.keys.{name}] names no key in that file, so it has no effect"
    tls = "mutual" if config.server.tls_client_ca else "on"
    yield "tls", tls if load_tls(config.server) else "off"
    yield "stored responses", _describe_store(config.responses)


def _describe_store(config: ResponsesConfig) -> str:
    check_settings(config)
    if config.store_path is None:
        return f"up to {config.store_mib} MiB, in memory only" if config.store_mib else "off"
    count = check_file(Path(config.store_path))
    state = (
        "which the first start makes" if count is None else f"which is sound and holds {count:,}"
    )
    return f"up to {config.store_mib} MiB in {config.store_path}, {state}"


def _describe_cache(spec: ModelSpec) -> Iterator[Finding]:
    kinds = spec.cache_kinds()
    parts = [
        _size(kind.block_bytes // BLOCK_TOKENS)
        + (f" for the last {kind.window:,} only" if kind.window else "")
        for kind in kinds
        if kind.per_token
    ]
    yield "cache per token", ", plus ".join(parts) or "none"
    if state_bytes := sum(kind.block_bytes for kind in kinds if not kind.per_token):
        yield "recurrent state", f"{_size(state_bytes)} a sequence or checkpoint"


def _plan(launch: Launch, models: Models) -> Iterator[Finding]:
    """Asks `appliance.capacity` what a start would, with estimates in place of measurements."""
    spec, model, ram_bytes = models.target, launch.model, free_ram_bytes()
    device = _find_device(launch.engine.device, ram_bytes)
    yield "weights", _size(planned_weight_bytes(spec, model, device))
    if draft_bytes := planned_draft_bytes(models, model, device):
        yield "draft's weights", _size(draft_bytes)
    yield from _describe_cache(spec)
    check_rules(spec, launch, device)
    check_draft(models, launch, device)
    least, gpu_bytes = least_capacity(spec, launch, device), 0
    weight_bytes = device_weight_bytes(models, model, device)

    def fitting(device_bytes: int, where: str = "") -> Finding:
        longest = min(longest_context(least, device_bytes), spec.max_context)
        return "context that fits", f"{longest:,} of {spec.max_context:,} tokens{where}"

    def elsewhere() -> Iterator[Finding]:
        """This is not the machine that will serve it, so these size some that might."""
        if launch.cache.device_mib:
            yield fitting(launch.cache.device_mib * MIB, " in cache.device_mib")
            return
        for gib in COMMON_GPU_GIB:
            card = replace(CUDA, memory_bytes=gib * GIB)
            yield fitting(estimated_gpu_bytes(models, model, card), f" on a GPU of {gib} GiB")

    if device.memory_bytes is not None:
        size = _size(device.memory_bytes)
        gpu = f"that shares the {size} of RAM free" if device.shares_host_memory else f"of {size}"
        yield "device", f"a GPU {gpu}; the start measures what is left exactly"
        check_weights_fit(weight_bytes, device.memory_bytes, "the GPU")
        gpu_bytes = estimated_gpu_bytes(models, model, device)
        if table_bytes := host_table_bytes(spec, model, device):
            yield "input embeddings", f"{_size(table_bytes)} of the weights stay in host memory"
            ram_bytes -= table_bytes
        yield "step", f"up to {least.max_rows:,} sequences and {least.max_step_tokens:,} tokens"
    elif device.has_own_memory:
        yield "device", "no GPU is visible here, so these are estimates"
        yield from elsewhere()
        return
    else:
        yield "device", f"the CPU, with {_size(ram_bytes)} of RAM free"
        yield from elsewhere() if weight_bytes > ram_bytes else ()
        check_weights_fit(weight_bytes, ram_bytes, "this machine's RAM")
        ram_bytes -= weight_bytes

    tiers = divide_memory(least, launch.cache, device, ram_bytes=ram_bytes, gpu_bytes=gpu_bytes)
    yield fitting(tiers.device)
    capacity = plan_capacity(least, launch, tiers)
    yield "device cache", f"up to {_size(tiers.device)}, {capacity.device_tokens:,} tokens"
    yield (
        "host cache",
        f"up to {_size(tiers.host)}, {capacity.host_tokens:,} tokens" if tiers.host else "off",
    )


def _find_device(name: str, ram_bytes: int) -> DeviceProperties:
    """The device that `engine.device` means here. A GPU that is not here has no known size."""
    total = "" if name == "cpu" else _gpu_memory(name)
    if total.isdigit():
        return replace(CUDA, memory_bytes=int(total) * MIB)
    if total in ("[N/A]", "[Not Supported]"):  # it has no memory of its own
        return replace(CUDA, memory_bytes=ram_bytes, shares_host_memory=True)
    return CUDA if name.startswith("cuda") else CPU


def _gpu_memory(device: str) -> str:
    """What the driver's own tool says of the GPU's memory, in MiB. Empty if there is no GPU."""
    tool = shutil.which("nvidia-smi")
    gpu = device.partition(":")[2] or "0"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        gpu = dict(enumerate(visible.split(","))).get(int(gpu), "").strip()
    if tool is None or not gpu:
        return ""
    query = [tool, f"--id={gpu}", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        return subprocess.check_output(
            query, stderr=subprocess.DEVNULL, text=True, timeout=30
        ).strip()
    except (OSError, subprocess.SubprocessError):
        return ""


def _size(size_bytes: int) -> str:
    for unit, name in ((GIB, "GiB"), (MIB, "MiB")):
        if size_bytes >= unit:
            return f"{size_bytes / unit:.1f} {name}"
    return f"{size_bytes / 1024:.1f} KiB"
