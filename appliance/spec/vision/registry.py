"""Reads a checkpoint's vision encoder and image processor, by the family that it names."""

from pathlib import Path

from msgspec.structs import replace

from appliance.errors import ConfigError
from appliance.spec.image_processors import ImageProcessor
from appliance.spec.model import ModelSpec
from appliance.spec.settings import Settings
from appliance.spec.vision import gemma4, qwen, siglip
from appliance.spec.vision.configs import VisionConfigs, VisionFamily

FAMILIES = qwen.FAMILIES | gemma4.FAMILIES | siglip.FAMILIES  # by `model_type`
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def reads_images(folder: Path) -> bool:
    """Returns whether the checkpoint has a vision encoder of a supported family."""
    config = Settings.read(folder / "config.json")
    return config.get("model_type", str, "") in FAMILIES and "vision_config" in config


def load_processor(folder: Path, max_image_tokens: int | None) -> ImageProcessor:
    family, configs = _read(folder, max_image_tokens)
    return family.processor(configs)


def with_images(spec: ModelSpec, folder: Path, max_image_tokens: int | None) -> ModelSpec:
    """Returns the spec of the folder's decoder with its vision encoder added."""
    family, configs = _read(folder, max_image_tokens)
    return replace(spec, vision=family.describe(configs, spec))


def _read(folder: Path, max_image_tokens: int | None) -> tuple[VisionFamily, VisionConfigs]:
    outer = Settings.read(folder / "config.json")
    name = outer.get("model_type", str)
    if not reads_images(folder):
        reason = "has no vision encoder"
        if "vision_config" in outer:
            reason = f"has a vision encoder that is not supported (only {', '.join(FAMILIES)} are)"
        raise ConfigError(
            f'model.images is true, but the "{name}" model in {folder} {reason}: set it to false '
            "to serve text alone"
        )
    family = FAMILIES[name]
    processor = _processor_settings(folder).over(family.processor_defaults)
    processor.require("do_resize", True)
    return family, VisionConfigs(
        outer.over(family.outer_defaults),
        outer.section("text_config") if "text_config" in outer else outer,
        outer.section("vision_config").over(family.vision_defaults),
        processor,
        max_image_tokens,
    )


def _processor_settings(folder: Path) -> Settings:
    """transformers 5 nests these settings in the processor's file, and prefers them there."""
    own, nesting = (folder / name for name in PROCESSOR_FILES)
    if nesting.exists() and "image_processor" in (settings := Settings.read(nesting)):
        return settings.section("image_processor")
    if not own.exists():
        raise ConfigError(
            f"model.images is true, but {folder} has no {own.name}, which says how to resize an "
            "image: fetch the model again, or copy that file from its base model"
        )
    return Settings.read(own)
