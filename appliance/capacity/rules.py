"""Refuses the combinations of model, settings and device that cannot run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from appliance.capacity.devices import DeviceProperties
from appliance.config import ModelConfig
from appliance.errors import ConfigError
from appliance.spec import ModelSpec
from appliance.spec.blocks import AttentionSpec
from appliance.spec.drafts.models import Models, load_models
from appliance.spec.vision.registry import with_images
from appliance.wire import Launch

OR_CPU = 'or set engine.device = "cpu"'

Half = Literal["bfloat16", "float16"]


def served_dtype(spec: ModelSpec, model: ModelConfig) -> Half:
    return spec.dtype if model.dtype == "auto" else model.dtype


def check_rules(spec: ModelSpec, launch: Launch, device: DeviceProperties) -> None:
    """Raises ConfigError for the first rule that is broken."""
    for problem in _setting_problems(spec, launch):
        raise ConfigError(problem)
    spec.precision(spec.embedding, launch.model.quantization)  # refuses to quantize twice
    for problem in _kernel_problems(spec, served_dtype(spec, launch.model), device):
        raise ConfigError(problem)


def check_draft(models: Models, launch: Launch, device: DeviceProperties) -> None:
    if models.draft is not None:
        dtype = served_dtype(models.target, launch.model)
        for problem in _kernel_problems(models.draft, dtype, device):
            raise ConfigError(f"model.draft_source cannot be used here: {problem}")


def launched_models(launch: Launch) -> Models:
    draft_folder = Path(launch.draft_folder) if launch.draft_folder else None
    speculation, cache = launch.engine.speculation, launch.cache.dtype
    overrides = launch.model.config_overrides
    models = load_models(Path(launch.folder), draft_folder, speculation, cache, overrides)
    if not launch.model.images:
        return models
    target = with_images(models.target, Path(launch.folder), launch.model.max_image_tokens)
    return replace(models, target=target)


def _setting_problems(spec: ModelSpec, launch: Launch) -> Iterator[str]:
    context, engine = launch.model.max_context or spec.max_context, launch.engine
    if context > spec.max_context:
        yield f"model.max_context is {context}, but the model's own limit is {spec.max_context}"
    if engine.most_running * (context + 1) >= 2**31:
        yield "engine.max_running times model.max_context must stay under 2**31: lower one of them"


def _kernel_problems(spec: ModelSpec, dtype: Half, device: DeviceProperties) -> Iterator[str]:
    sizes, bodies = device.head_sizes, (block.body for block in spec.blocks)
    for size in sorted({body.head_size for body in bodies if isinstance(body, AttentionSpec)}):
        if sizes and size not in sizes:
            yield (
                f"this model's attention heads have size {size}, and the {device.kernels} kernels "
                f"take {', '.join(map(str, sizes))}: use another model, {OR_CPU}"
            )
    if device.max_hidden_size and spec.hidden_size > device.max_hidden_size:
        yield (
            f"this model's hidden size is {spec.hidden_size}, and the {device.kernels} kernels "
            f"take up to {device.max_hidden_size}: use another model, {OR_CPU}"
        )
    if dtype == "float16" and device.has_16_bit_activations and not spec.fits_float16:
        yield 'this model\'s activations overflow float16 on a GPU: set model.dtype = "bfloat16"'
