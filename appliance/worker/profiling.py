"""Memory profiling: runs the largest steps at start, to measure what is left for the KV cache."""

import gc
import logging
import math

from appliance.capacity.memory import divide_memory, plan_capacity
from appliance.capacity.pools import Capacity
from appliance.engine.step import NewSequence, Step, TileEncoding
from appliance.model.decoder import Decoder
from appliance.model.drafts.decoder import DraftDecoder
from appliance.runner.devices.interface import Device
from appliance.runner.graphs import MAX_GRAPH_TOKENS
from appliance.runner.model_runner import ModelRunner
from appliance.spec.vision.capacity import ImageCapacity
from appliance.system.resources import MIB, free_ram_bytes
from appliance.wire import MAX_TOP_LOGPROBS, ImageTile, Launch, Sampling

# The margin covers what a warm-up cannot measure: the allocator's rounding, and library kernels
# that load at the first use of a shape.
GPU_MARGIN_BYTES = 384 * MIB
SMALL_HOST_SHARE = 0.1

log = logging.getLogger(__name__)


def measure_capacity(
    device: Device, decoder: Decoder, draft: DraftDecoder | None, least: Capacity, launch: Launch
) -> Capacity:
    """Returns `least` with the largest cache that fits in the remaining memory."""
    ram_bytes, gpu_bytes = free_ram_bytes(), 0
    if device.properties.has_own_memory:
        gpu_bytes = _free_beside(ModelRunner(device, decoder, least, draft), device)
        gpu_bytes -= GPU_MARGIN_BYTES + (least.images.temporary_bytes if least.images else 0)
        for each in filter(None, (decoder, draft)):
            each.unbind()
        gc.collect()  # frees the trial runner's buffers and graphs
    tiers = divide_memory(
        least, launch.cache, device.properties, ram_bytes=ram_bytes, gpu_bytes=gpu_bytes
    )
    capacity = plan_capacity(least, launch, tiers)

    context, model_context = capacity.max_context, decoder.spec.max_context
    if launch.model.max_context is None and context < model_context:
        log.warning("context_cut", extra={"max_context": context, "model_context": model_context})
    log.info(
        "cache_planned",
        extra={
            "max_context": context,
            "device_mib": tiers.device // MIB,
            "device_tokens": capacity.device_tokens,
            "host_mib": tiers.host // MIB,
            "host_tokens": capacity.host_tokens,
            "max_running": capacity.max_rows,
            "max_batch_tokens": capacity.max_step_tokens,
        },
    )
    if device.properties.has_own_memory and 0 < tiers.host < tiers.device * SMALL_HOST_SHARE:
        hint = "the host tier adds under a tenth to the cache: raise cache.host_mib, or set 0"
        log.warning("host_tier_small", extra={"hint": hint})
    return capacity


def _free_beside(trial: ModelRunner, device: Device) -> int:
    warm_up(trial)
    # cuBLAS loads the kernels for a size at its first use, and they take device memory.
    capacity, tokens = trial.capacity, MAX_GRAPH_TOKENS * 5 // 4
    while tokens < min(capacity.max_step_tokens, capacity.max_context):
        _run_step(trial, 1, tokens, tokens)
        tokens *= 2
    return device.free_bytes()


def warm_up(runner: ModelRunner) -> None:
    """Runs the steps that need the most memory: the longest chunks, then the most rows."""
    capacity = runner.capacity
    context, tokens = capacity.max_context, capacity.max_step_tokens
    most_rows = min(capacity.max_rows, tokens)
    for rows, deep in ((min(-(-tokens // context), most_rows), True), (most_rows, False)):
        count = min(tokens // rows, context)
        # No operator's memory grows with the context, and a full one would take many seconds.
        _run_step(runner, rows, count, min(context, 2 * count) if deep else count)
    if capacity.images is not None:
        _run_image_step(runner, capacity.images)


def _run_image_step(runner: ModelRunner, images: ImageCapacity) -> None:
    """Encodes a tile that fills one of the encoder's chunks, since a larger one needs no more."""
    side = math.isqrt(min(images.max_tile_tokens, images.chunk_tokens))
    tile, length = ImageTile(0, side, side, bytes(32)), side * side
    count = min(length, runner.capacity.max_step_tokens)
    sequence = NewSequence(0, [0] * length, length, Sampling(), 0, None, (tile,))
    encoding = TileEncoding(0, side, side, bytes(length * images.token_bytes), until=1.0)
    reading = Step([0], [0], [count], [0], [sequence], encodings=[encoding], tile_reads=[(0, 0, 0)])
    for step in (reading, Step([], [], [], [], released_tiles=[0])):
        _run(runner, step)


def _run_step(runner: ModelRunner, rows: int, count: int, length: int) -> None:
    """The block tables are still all zero, so the step writes meaningless values to block 0."""
    sampling = Sampling(top_k=2, top_p=0.5, repetition_penalty=2)
    lags = runner.draft_model and runner.draft_model.lags
    _run(
        runner,
        Step(
            rows=list(range(rows)),
            starts=[length - count] * rows,
            counts=[count] * rows,
            logit_rows=[min(count, runner.capacity.max_logit_rows // rows)] * rows,
            new_sequences=[
                NewSequence(row, [0] * length, length, sampling, 0, MAX_TOP_LOGPROBS)
                for row in range(rows)
            ],
            catch_up=[(row, length - count, count) for row in range(rows) if lags],
        ),
    )


def _run(runner: ModelRunner, step: Step) -> None:
    runner.forward(step)
    runner.sample({})
    runner.collect()
