"""The configs that describe a vision encoder, and the keys that its families name alike."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from appliance.errors import ConfigError
from appliance.spec.encoder import VisionActivation, VisionSpec
from appliance.spec.image_processors import ImageProcessor
from appliance.spec.model import ModelSpec
from appliance.spec.settings import Settings

BILINEAR, BICUBIC, LANCZOS = 2, 3, 1  # Pillow's numbers for its filters
MAX_LAYERS = 256

_ACTIVATIONS: dict[str, VisionActivation] = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}


class VisionConfigs(NamedTuple):
    """The configs of one checkpoint, with transformers' defaults for their absent keys."""

    outer: Settings  # all of config.json
    text: Settings
    vision: Settings
    processor: Settings
    max_image_tokens: int | None  # the operator's setting

    def token(self, key: str) -> int:
        return self.outer.get(key, int)

    def activation(self, key: str) -> VisionActivation:
        self.vision.require(key, *_ACTIVATIONS)
        return _ACTIVATIONS[self.vision.get(key, str)]

    def resample(self, default: int) -> int:
        self.processor.require("resample", *range(6))
        return self.processor.get("resample", int, default)

    def rope_theta(self, default: float) -> float:
        rope = self.vision.section("rope_parameters")
        rope.require("rope_type", "default", "axial")
        return rope.number("rope_theta", default)

    def head_size(self, width: int, heads_key: str) -> int:
        heads = self.vision.count(heads_key)
        if width % (8 * heads):
            self.vision.refuse(heads_key, "the size of a head must be a multiple of 8")
        return width // heads

    def pixel_affine(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Returns the scale and the shift that rescale and normalize each channel."""
        processor = self.processor
        factor = processor.number("rescale_factor", 1 / 255)
        factor = factor if processor.flag("do_rescale", True) else 1.0
        if not processor.flag("do_normalize", True):
            return (factor,) * 3, (0.0,) * 3
        means, deviations = (
            processor.get(key, tuple[float, float, float], (0.5, 0.5, 0.5))
            for key in ("image_mean", "image_std")
        )
        if min(deviations) <= 0:
            processor.refuse("image_std", "it must be positive")
        scales = tuple(factor / deviation for deviation in deviations)
        return scales, tuple(-mean / std for mean, std in zip(means, deviations, strict=True))

    def require_room_for(self, tokens: int) -> None:
        if (self.max_image_tokens or tokens) < tokens:
            raise ConfigError(
                f"model.max_image_tokens is {self.max_image_tokens}, but this model needs at least "
                f"{tokens} tokens for an image: raise it, or leave it out"
            )


class VisionFamily(NamedTuple):
    processor: Callable[[VisionConfigs], ImageProcessor]
    describe: Callable[[VisionConfigs, ModelSpec], VisionSpec]
    # These hold the values that transformers gives to absent keys.
    outer_defaults: Mapping[str, object]
    vision_defaults: Mapping[str, object]
    processor_defaults: Mapping[str, object] = {}
