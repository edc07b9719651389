"""Starts an engine: opens the device, loads the model, plans the cache and checks the answers."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from msgspec.structs import replace

from appliance.capacity.memory import (
    check_weights_fit,
    device_weight_bytes,
    host_table_bytes,
    least_capacity,
)
from appliance.capacity.rules import check_draft, check_rules, launched_models, served_dtype
from appliance.config import EngineConfig
from appliance.engine.core import EngineCore
from appliance.engine.structured_output.compiler import GrammarCompiler
from appliance.errors import ConfigError
from appliance.model.drafts.build import Draft, build_decoders, load_draft
from appliance.model.loader.weights import Weights, load_weights
from appliance.ops.cpu import CpuOps
from appliance.ops.vision import VisionOps
from appliance.runner.devices.cpu import CpuDevice
from appliance.runner.devices.discovery import cuda_available, open_cuda
from appliance.runner.devices.interface import Device
from appliance.runner.kernel_checks.compare import check_used_kernels
from appliance.runner.kernel_checks.usage import usage_of
from appliance.runner.model_runner import ModelRunner
from appliance.spec import ModelSpec
from appliance.spec.blocks import count_weights
from appliance.spec.drafts.models import Models, check_checkpoints
from appliance.spec.kv_cache import FullAttention
from appliance.spec.suppressed_tokens import read_suppressed
from appliance.system.progress import REPORT_SECONDS
from appliance.system.resources import MIB, usable_cores
from appliance.wire import Launch, Passage, Phase, Ready
from appliance.worker.encoder_check import check_encoder_operators
from appliance.worker.profiling import measure_capacity, warm_up
from appliance.worker.sanity import check_answers, check_images, generate_once

MAX_MASK_THREADS = 8  # further threads would only wait for the GIL

Announce = Callable[[Phase], None]

log = logging.getLogger(__name__)


def boot(
    launch: Launch,
    announce: Announce = lambda _: None,
    passages: Callable[[], Sequence[Passage]] | None = None,
) -> tuple[EngineCore, Ready]:
    """Starts an engine, and calls `announce` before each phase of that work.

    `passages` gives the texts for the sanity check. Without it, the model only has to generate.
    """
    folder = Path(launch.folder)
    draft_folder = Path(launch.draft_folder) if launch.draft_folder else None
    announce(Phase("opening the model and the device"))
    models = launched_models(launch)
    check_checkpoints(folder, draft_folder, models)
    spec = models.target
    dtype = model_dtype(spec, launch)
    device = open_device(launch.engine, dtype)
    check_rules(spec, launch, device.properties)
    check_draft(models, launch, device.properties)
    has_safe_mode = device.choices is not None and not launch.safe_mode

    def enter(phase: Phase) -> None:
        announce(replace(phase, has_safe_mode=has_safe_mode))

    _prepare_kernels(device, models, launch, dtype, enter)
    try:
        weights, draft = _load(launch, models, device, dtype, enter)
        enter(Phase("measuring memory and warming up"))
        runner = build_runner(device, spec, weights, launch, draft)
    except torch.OutOfMemoryError:
        raise ConfigError(
            f"{device.name} ran out of memory for the weights and a step's buffers: set "
            "model.quantization, or lower engine.max_batch_tokens and engine.max_running"
        ) from None

    runner.suppress(read_suppressed(folder, spec.vocab_size).always)
    grammars = GrammarCompiler(folder, spec.vocab_size)
    new_engine = partial(
        EngineCore,
        runner,
        compile_grammar=grammars.compile,
        speculate=launch.engine.speculation != "off",
        mask_threads=min(launch.engine.threads or usable_cores(), MAX_MASK_THREADS),
    )
    ready = Ready(
        device.name,
        device.ops.name,
        runner.capacity.max_context,
        runner.capacity.device_tokens,
        runner.capacity.host_tokens,
        all(isinstance(kind, FullAttention) for kind in runner.capacity.kinds),
    )
    enter_check = partial(enter, Phase("checking its answers", checks_answers=True))
    enter_check()
    if passages is None:
        generate_once(new_engine())
    else:
        check_answers(new_engine(), ready, passages(), enter_check)
    if spec.vision is not None:
        check_images(new_engine(), is_trained=passages is not None)
    return new_engine(), ready


def _prepare_kernels(
    device: Device, models: Models, launch: Launch, dtype: torch.dtype, enter: Announce
) -> None:
    """Checks the kernels that the model will use, and on a GPU chooses among them."""
    if device.choices is not None and launch.safe_mode:
        from appliance.ops import _cuda  # a build for the CPU alone does not have it

        _cuda.forbid_dependent_launch()
    if device.properties.checked_at_start:
        enter(Phase("comparing its kernels with the reference"))
        check_used_kernels(device, usage_of(models, launch.model.quantization))
    if models.target.vision is not None:
        enter(Phase("comparing the vision encoder's operators with the reference"))
        check_encoder_operators(VisionOps(device.ops.device, dtype), models.target.vision.encoder)
    if device.choices is not None and not launch.safe_mode:
        from appliance.runner.kernel_trials.contest import choose_kernels  # needs the CUDA module

        choose_kernels(device, models.target, launch, enter)


def model_dtype(spec: ModelSpec, launch: Launch) -> torch.dtype:
    return torch.bfloat16 if served_dtype(spec, launch.model) == "bfloat16" else torch.float16


def open_device(engine: EngineConfig, dtype: torch.dtype) -> Device:
    threads = engine.threads or usable_cores()
    torch.set_num_threads(threads)
    if engine.device != "cpu" and (engine.device != "auto" or cuda_available()):
        return open_cuda("cuda" if engine.device == "auto" else engine.device, dtype)
    ops = CpuOps(threads)
    log.info("cpu_kernels", extra={"threads": threads, "build": ops.build})
    return CpuDevice(ops)


def build_runner(
    device: Device, spec: ModelSpec, weights: Weights, launch: Launch, draft: Draft | None = None
) -> ModelRunner:
    """With a draft, `spec` must be `Models.target`, which has room for the draft's KV."""
    least = least_capacity(spec, launch, device.properties)
    decoder, drafter = build_decoders(spec, weights, draft, device.ops, least)
    # Outside the vision encoder torch now only copies, and its idle threads would slow down ours.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    capacity = measure_capacity(device, decoder, drafter, least, launch)
    runner = ModelRunner(device, decoder, capacity, drafter, encoder_threads=threads)
    if device.properties.has_own_memory:
        warm_up(runner)
    return runner


def _load(
    launch: Launch, models: Models, device: Device, dtype: torch.dtype, enter: Announce
) -> tuple[Weights, Draft | None]:
    quantization = launch.model.quantization
    needed = device_weight_bytes(models, launch.model, device.properties)
    on_host = host_table_bytes(models.target, launch.model, device.properties)
    check_weights_fit(needed, device.free_bytes(), device.name)
    began = logged = time.monotonic()
    vision, total_mib = models.target.vision, (needed + on_host) // MIB
    done, total = 0, count_weights((models.target, models.draft, vision and vision.encoder))

    def report(share: float) -> None:
        fields = {"share": share, "total_mib": total_mib, "seconds": round(logged - began)}
        log.info("weights_loading", extra=fields)

    def progress(weights: int) -> None:
        nonlocal done, logged
        done += weights
        enter(Phase("loading the weights"))
        if time.monotonic() - logged >= REPORT_SECONDS:
            logged = time.monotonic()
            report(min(round(done / total, 3), 0.999))

    progress(0)
    folder, draft = Path(launch.folder), None
    place = device.keep_on_host if on_host else None
    weights = load_weights(folder, models.target, device.ops, dtype, quantization, progress, place)
    if models.draft is not None:
        own_folder = Path(launch.draft_folder or folder)
        draft = load_draft(own_folder, models, device.ops, dtype, quantization, progress, folder)
    report(1)
    seconds = round(time.monotonic() - began, 2)
    sizes = {"weights_mib": total_mib, "host_embeddings_mib": on_host // MIB}
    log.info("weights_loaded", extra={**sizes, "seconds": seconds})
    return weights, draft
