"""The part of `appliance check` that describes the memory plan and the conversations that fit."""

import os
import shutil
import subprocess
from collections.abc import Iterator

from msgspec.structs import replace

from appliance.capacity.advice import CONVERSATION_TOKENS, advise
from appliance.capacity.cards import CARD_MIB, Card
from appliance.capacity.devices import CPU, CUDA, DeviceProperties
from appliance.capacity.estimate import estimate
from appliance.capacity.memory import host_table_bytes, planned_draft_bytes, planned_weight_bytes
from appliance.capacity.pools import Capacity
from appliance.capacity.rules import check_rules
from appliance.errors import ConfigError
from appliance.spec import ModelSpec
from appliance.spec.drafts.models import Models
from appliance.spec.kv_cache import BLOCK_TOKENS
from appliance.system.progress import format_size
from appliance.system.resources import MIB, free_ram_bytes
from appliance.wire import Launch

ASSUMED_RAM_BYTES = 128 << 30  # of the machine around a GPU that is not here
COMMON_CARDS = ("RTX 4090", "L40S", "H100", "H200")

Finding = tuple[str, str]  # a subject, and what there is to say about it


def describe_plan(launch: Launch, models: Models, card: Card | None) -> Iterator[Finding]:
    """Plans for this machine, or for `card`. Raises ConfigError where a start would."""
    spec, model = models.target, launch.model
    if card is None:
        ram_bytes = free_ram_bytes()
        try:
            device = _find_device(launch.engine.device, ram_bytes)
        except ConfigError:  # there is no GPU here, so show what the common ones would give
            yield from _describe_model(launch, models, CUDA)
            check_rules(spec, launch, CUDA)
            for name in COMMON_CARDS:
                context = f"{_context_on(name, launch, models):,} of {spec.max_context:,} tokens"
                yield "context that fits", f"{context} on one {name}"
            raise
    else:
        ram_bytes = _assumed_ram_bytes(launch)
        device = replace(CUDA, memory_bytes=card.memory_bytes)
    yield from _describe_model(launch, models, device)
    yield "device", _describe_device(device, card, ram_bytes)
    try:
        capacity = estimate(launch, models, device, ram_bytes)
    except ConfigError:
        yield from _describe_advice(launch, None, device, ram_bytes)
        yield from _describe_smallest_card(launch, models)
        raise

    if table_bytes := host_table_bytes(spec, model, device):
        yield "input embeddings", f"{format_size(table_bytes)} of the weights stay in host memory"
    if spec.vision and capacity.images:
        encoder_bytes = spec.vision.weight_bytes(on_cpu=not device.has_own_memory)
        yield "images", f"the encoder takes {format_size(encoder_bytes)} of the weights"
        yield (
            "images",
            f"its buffers take {format_size(capacity.images.buffer_bytes)} for images of up to "
            f"{spec.vision.processor.max_tokens:,} tokens (model.max_image_tokens)",
        )
    yield "step", f"up to {capacity.max_rows:,} sequences and {capacity.max_step_tokens:,} tokens"
    yield "context that fits", f"{capacity.max_context:,} of {spec.max_context:,} tokens"
    yield "device cache", _describe_tier(capacity, capacity.device_pages)
    host = _describe_tier(capacity, capacity.host_pages)
    if card and launch.cache.host_mib is None:
        host += f", if the machine has {ASSUMED_RAM_BYTES >> 30} GiB of RAM (cache.host_mib)"
    yield "host tier", host
    lengths = [length for length in CONVERSATION_TOKENS if length <= capacity.max_context]
    for length in CONVERSATION_TOKENS if lengths else (capacity.max_context, *CONVERSATION_TOKENS):
        yield "conversations", f"of {length:>7,} tokens: {_count(launch, spec, capacity, length)}"
    yield from _describe_advice(launch, capacity, device, ram_bytes)


def _describe_model(launch: Launch, models: Models, device: DeviceProperties) -> Iterator[Finding]:
    yield "weights", format_size(planned_weight_bytes(models.target, launch.model, device))
    if draft_bytes := planned_draft_bytes(models, launch.model, device):
        yield "draft's weights", format_size(draft_bytes)
    kinds = models.target.cache_kinds()
    parts = [
        format_size(kind.block_bytes // BLOCK_TOKENS)
        + (f" for the last {kind.window:,} only" if kind.window else "")
        for kind in kinds
        if kind.per_token
    ]
    yield "cache per token", ", plus ".join(parts) or "none"
    if state_bytes := sum(kind.block_bytes for kind in kinds if not kind.per_token):
        yield "recurrent state", f"{format_size(state_bytes)} a sequence or checkpoint"


def _describe_device(device: DeviceProperties, card: Card | None, ram_bytes: int) -> str:
    if device.memory_bytes is None:
        return f"the CPU, with {format_size(ram_bytes)} of RAM free; --gpu CARD plans for a GPU"
    size = format_size(device.memory_bytes)
    if card:
        caveat = "" if card.name else "; a real card has up to a tenth less than its nominal size"
        return f"{card.name or 'a GPU'} with {size} usable{caveat}"
    if device.shares_host_memory:
        return f"a GPU that shares the {size} of RAM free"
    return f"a GPU of {size}; a start measures what is left exactly"


def _describe_tier(capacity: Capacity, pages: int) -> str:
    size = format_size(pages * capacity.layout.page_bytes)
    return f"up to {size}, {capacity.layout.tokens_in(pages):,} tokens" if pages else "off"


def _count(launch: Launch, spec: ModelSpec, capacity: Capacity, length: int) -> str:
    if length > spec.max_context:
        return f"none, since the model's own context is {spec.max_context:,}"
    if length > capacity.max_context:
        limit = "model.max_context" if launch.model.max_context else "the context that fits"
        return f"none, since {limit} is {capacity.max_context:,}"
    running = capacity.running_sequences(length)
    text = f"{running:,} {'runs' if running == 1 else 'run'} at once"
    if running < (fitting := capacity.fitting_sequences(length)):
        text += f" (engine.max_running; the device cache holds {fitting:,})"
    if capacity.host_pages:
        text += f", and the host tier keeps {capacity.offloaded_conversations(length):,} more"
    return text


def _describe_advice(
    launch: Launch, capacity: Capacity | None, device: DeviceProperties, ram_bytes: int
) -> Iterator[Finding]:
    for advice in advise(launch, capacity, device, ram_bytes):
        yield "would help most", f"{advice.setting} {advice.effect}; it {advice.cost}"


def _describe_smallest_card(launch: Launch, models: Models) -> Iterator[Finding]:
    for name in CARD_MIB:
        if context := _context_on(name, launch, models):
            yield "smallest card", f"it fits one {name} as it is, with a context of {context:,}"
            return


def _context_on(card_name: str, launch: Launch, models: Models) -> int:
    """Returns the context that a start would serve on that card, or 0 if it would fail."""
    device = replace(CUDA, memory_bytes=CARD_MIB[card_name] * MIB)
    try:
        return estimate(launch, models, device, _assumed_ram_bytes(launch)).max_context
    except ConfigError:
        return 0


def _assumed_ram_bytes(launch: Launch) -> int:
    """An operator who sets cache.host_mib knows that the other machine has room for it."""
    return max(ASSUMED_RAM_BYTES, 2 * (launch.cache.host_mib or 0) * MIB)


def _find_device(name: str, ram_bytes: int) -> DeviceProperties:
    """Returns the device that `engine.device` means on this machine."""
    total, _, reserved = ("" if name == "cpu" else _query_gpu_memory(name)).partition(", ")
    if total.isdigit():  # CUDA cannot use what the driver has reserved
        mib = int(total) - (int(reserved) if reserved.isdigit() else 0)
        return replace(CUDA, memory_bytes=mib * MIB)
    if total in ("[N/A]", "[Not Supported]"):  # the GPU has no memory of its own
        return replace(CUDA, memory_bytes=ram_bytes, shares_host_memory=True)
    if not name.startswith("cuda"):
        return CPU

    # A container may have a GPU and no nvidia-smi, so the start's own code has the last word.
    import torch

    from appliance.runner.devices.discovery import open_cuda

    try:
        return open_cuda(name, torch.bfloat16).properties
    except ConfigError as error:
        raise ConfigError(f"{error}; --gpu CARD plans for a GPU that is not here") from None


def _query_gpu_memory(device: str) -> str:
    """Returns nvidia-smi's "TOTAL, RESERVED" in MiB, or "" if it shows no such GPU.

    Unlike CUDA, the tool takes no memory on a GPU that a running server has filled.
    """
    tool = shutil.which("nvidia-smi")
    gpu = device.partition(":")[2] or "0"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        gpu = dict(enumerate(visible.split(","))).get(int(gpu), "").strip()
    if tool is None or not gpu:
        return ""
    fields = "--query-gpu=memory.total,memory.reserved"
    try:
        query = [tool, f"--id={gpu}", fields, "--format=csv,noheader,nounits"]
        output = subprocess.check_output(query, stderr=subprocess.DEVNULL, text=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return ""
    return output.strip()
