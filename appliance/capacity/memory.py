"""Divides the free memory between the cache's tiers. `check` estimates it, and `start` measures."""

from msgspec import Struct
from msgspec.structs import replace

from appliance.capacity.devices import DeviceProperties
from appliance.capacity.pages import PageLayout
from appliance.capacity.pools import Capacity
from appliance.capacity.rules import served_dtype
from appliance.capacity.steps import step_limits
from appliance.config import CacheConfig, ModelConfig
from appliance.errors import ConfigError
from appliance.spec import ModelSpec
from appliance.spec.drafts.models import Models
from appliance.spec.kv_cache import BLOCK_TOKENS
from appliance.spec.vision.capacity import image_capacity
from appliance.system.resources import MIB
from appliance.wire import Launch

# These are shares of the RAM that is left once the weights are loaded.
DEVICE_SHARE_ON_CPU = 0.25
HOST_SHARE_ON_CPU = 0.05  # both tiers are RAM there, and the device pool needs no copies
MAX_DEFAULT_HOST_BYTES_ON_CPU = 256 * MIB
HOST_SHARE_ON_GPU = 0.4
DEVICE_SHARE_OF_SHARED_MEMORY = 0.8  # the rest is for the system, since the cache cannot be swapped
RESERVE_BYTES = 256 * MIB  # for the requests themselves, in both processes
PINNED_BYTES_PER_GPU_BYTE = 512  # the GPU keeps 8 bytes of page table for each pinned 4 KiB
GPU_OVERHEAD_BYTES = 3 << 30  # an estimate of the CUDA context, activations and graphs
HOST_TABLE_SHARE = 1 / 8  # embeddings go to the host if that adds this much to the device's cache
LEAST_CHUNK_TOKENS = 128  # a prompt of the longest context is still read in chunks of this size


class TierBytes(Struct, frozen=True):
    device: int
    host: int


def least_capacity(spec: ModelSpec, launch: Launch, device: DeviceProperties) -> Capacity:
    """Returns the limits of a step with a cache of one block, from which a start measures memory.

    The context is cut to what the card could hold, since some buffers grow with the context.
    """
    layout = PageLayout.of(spec.cache_kinds())
    context, room_bytes = launch.model.max_context or spec.max_context, None
    if device.memory_bytes is not None:
        room_bytes = estimated_gpu_bytes(Models(spec, None), launch.model, device)
        most = layout.longest_context((room_bytes + GPU_OVERHEAD_BYTES) // layout.page_bytes, 1)
        context = launch.model.max_context or min(context, most or context)
    limits = step_limits(
        launch.engine, device, layout, hidden_size=spec.hidden_size, room_bytes=room_bytes
    )
    images = image_capacity(spec, context)
    # A bidirectional tile is prefilled in one step, beside a token of every running sequence.
    whole_tile = limits.rows + images.max_tile_tokens if images and images.bidirectional else 0
    return Capacity(
        layout,
        device_pages=max(layout.block_pages),
        host_pages=0,
        vocab_size=spec.vocab_size,
        max_context=context,
        max_rows=limits.rows,
        max_step_tokens=max(limits.tokens, whole_tile),
        max_logit_rows=max(limits.logit_rows, whole_tile),
        speculates=launch.engine.speculation != "off",
        images=images,
    )


def planned_weight_bytes(spec: ModelSpec, model: ModelConfig, device: DeviceProperties) -> int:
    return spec.weight_bytes(model.quantization, cpu_dtype(spec, model, device))


def planned_draft_bytes(models: Models, model: ModelConfig, device: DeviceProperties) -> int:
    return models.draft_weight_bytes(model.quantization, cpu_dtype(models.target, model, device))


def cpu_dtype(spec: ModelSpec, model: ModelConfig, device: DeviceProperties) -> str | None:
    return None if device.has_own_memory else served_dtype(spec, model)


def host_table_bytes(spec: ModelSpec, model: ModelConfig, device: DeviceProperties) -> int:
    """Returns the size of the input embeddings if they should stay in host memory, and otherwise 0.

    A step reads only a row of them for each token. Embeddings that are also the output head are
    read whole, and so always go to the device.
    """
    if device.memory_bytes is None or device.shares_host_memory:
        return 0
    tables = [spec.embedding] if spec.head else []
    tables += [spec.layer_embedding.table] if spec.layer_embedding else []
    size_bytes = 0.0
    for table in tables:
        form = spec.format_of(table, model.quantization)
        row_bytes = form.row_bytes(table.inputs, on_cpu=False) if form else 2 * table.inputs
        size_bytes += table.outputs * row_bytes
    room = device.memory_bytes - planned_weight_bytes(spec, model, device) - GPU_OVERHEAD_BYTES
    return round(size_bytes) if size_bytes > HOST_TABLE_SHARE * room else 0


def device_weight_bytes(models: Models, model: ModelConfig, device: DeviceProperties) -> int:
    """Returns what the model's and the draft's weights take of the device's own memory."""
    target = models.target
    kept = planned_weight_bytes(target, model, device) - host_table_bytes(target, model, device)
    return kept + planned_draft_bytes(models, model, device)


def estimated_gpu_bytes(models: Models, model: ModelConfig, device: DeviceProperties) -> int:
    """Estimates what a start would find free for the cache on a GPU that nothing else uses."""
    assert device.memory_bytes is not None
    images = image_capacity(models.target, model.max_context or models.target.max_context)
    used_bytes = device_weight_bytes(models, model, device) + (images.buffer_bytes if images else 0)
    return device.memory_bytes - used_bytes - GPU_OVERHEAD_BYTES


def check_weights_fit(weight_bytes: int, free_bytes: int, where: str) -> None:
    if weight_bytes > free_bytes:
        raise ConfigError(
            f"the weights do not fit: they take {weight_bytes // MIB} MiB, and {where} has "
            f"{max(free_bytes, 0) // MIB} MiB free; use a smaller model, or set model.quantization"
        )


def divide_memory(
    least: Capacity,
    cache: CacheConfig,
    device: DeviceProperties,
    *,
    ram_bytes: int,
    gpu_bytes: int = 0,
) -> TierBytes:
    """Sizes the tiers, given what is free beside the model in the RAM and on the GPU."""
    if not device.has_own_memory:
        # The logits and the rows' tokens have not been touched yet, and so still count as free.
        words = least.max_logit_rows * least.vocab_size + least.max_rows * least.max_context
        # The same goes for the vision encoder's buffers, which may be in float32 on a CPU.
        encoder_bytes = 2 * least.images.buffer_bytes if least.images else 0
        ram_bytes = max(ram_bytes - 4 * words - encoder_bytes - RESERVE_BYTES, 0)
        on_device = _choose("device_mib", cache.device_mib, ram_bytes, DEVICE_SHARE_ON_CPU)
        host = _choose("host_mib", cache.host_mib, ram_bytes - on_device, HOST_SHARE_ON_CPU)
        return TierBytes(
            on_device, host if cache.host_mib else min(host, MAX_DEFAULT_HOST_BYTES_ON_CPU)
        )
    if device.shares_host_memory:
        if cache.host_mib:
            raise ConfigError(
                "cache.host_mib is set, but this GPU shares the host's memory, so a host tier "
                "would only divide it: leave it out, and set cache.device_mib if need be"
            )
        free_bytes, share = max(gpu_bytes - RESERVE_BYTES, 0), DEVICE_SHARE_OF_SHARED_MEMORY
        return TierBytes(_choose("device_mib", cache.device_mib, free_bytes, share), 0)
    on_device = _choose("device_mib", cache.device_mib, max(gpu_bytes, 0), 1)
    host = _choose("host_mib", cache.host_mib, max(ram_bytes - RESERVE_BYTES, 0), HOST_SHARE_ON_GPU)
    return TierBytes(min(on_device, gpu_bytes - host // PINNED_BYTES_PER_GPU_BYTE), host)


def plan_capacity(least: Capacity, launch: Launch, tiers: TierBytes) -> Capacity:
    """Fills the tiers with pages. A context that is not set is cut to what fits.

    Raises ConfigError if a tier is too small.
    """
    layout, context = least.layout, least.max_context
    fitting = layout.longest_context(tiers.device // layout.page_bytes, _least_chunk(least))
    if launch.model.max_context is None and BLOCK_TOKENS <= fitting < context:
        context = fitting
    needed_bytes = layout.running_pages(context, _least_chunk(least)) * layout.page_bytes
    if needed_bytes > tiers.device:
        raise ConfigError(
            f"a context of {context} tokens needs {_mib(needed_bytes)} MiB of device cache and "
            f"there are {max(tiers.device, 0) // MIB}: lower model.max_context or raise "
            "cache.device_mib"
        )
    if 0 < tiers.host < (one_each := sum(layout.block_pages) * layout.page_bytes):
        raise ConfigError(
            f"cache.host_mib is too small for this model: give it at least {_mib(one_each)}, or 0 "
            "to turn the host tier off"
        )
    return replace(
        least,
        device_pages=tiers.device // layout.page_bytes,
        host_pages=tiers.host // layout.page_bytes,
        max_context=context,
    )


def _least_chunk(least: Capacity) -> int:
    chunk = min(least.max_step_tokens, LEAST_CHUNK_TOKENS)
    if least.images and least.images.bidirectional:  # a tile may start anywhere in a block
        return max(chunk, least.images.max_tile_tokens + BLOCK_TOKENS - 1)
    return chunk


def _choose(key: str, wanted_mib: int | None, free_bytes: int, share: float) -> int:
    if wanted_mib is None:
        return int(free_bytes * share)
    if wanted_mib * MIB > free_bytes:
        raise ConfigError(
            f"cache.{key} is {wanted_mib}, but only {free_bytes // MIB} MiB are free beside the "
            "model: lower it, or leave it out"
        )
    return wanted_mib * MIB


def _mib(size_bytes: int) -> int:
    return -(-size_bytes // MIB)
