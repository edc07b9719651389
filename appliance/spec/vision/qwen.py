"""The vision encoders of Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5."""

import math
from collections.abc import Callable

from msgspec.structs import replace

from appliance.spec.blocks import AttentionSpec, VectorSpec
from appliance.spec.encoder import (
    AxialRopeSpec,
    EncoderLayerSpec,
    EncoderSpec,
    GatedSpec,
    MergeSpec,
    PositionsSpec,
    Stages,
    VisionNormSpec,
    VisionSpec,
    convolution,
    dense,
    layer_norm,
    rms_norm,
)
from appliance.spec.image_processors import QwenProcessor
from appliance.spec.model import ModelSpec
from appliance.spec.vision.configs import BICUBIC, MAX_LAYERS, VisionConfigs, VisionFamily

_Sections = tuple[int, int, int]  # the pairs that M-RoPE gives to time, rows and columns

_EPS = 1e-6
_CONCATENATE = MergeSpec("concatenate")


def processor(configs: VisionConfigs) -> QwenProcessor:
    vision, settings = configs.vision, configs.processor
    patch, merge = vision.count("patch_size"), vision.count("spatial_merge_size")
    settings.require("patch_size", patch)
    settings.require("merge_size", merge)
    size, area = settings.section("size"), (patch * merge) ** 2
    least = settings.count("min_pixels", size.count("shortest_edge", 56 * 56))
    most = settings.get("max_pixels", int, size.get("longest_edge", int, 28 * 28 * 1280))
    most = area * configs.max_image_tokens if configs.max_image_tokens else max(most, area)
    token = configs.token("image_token_id")
    return QwenProcessor(
        least,
        most,
        image_token=token,
        placeholder_token=token,
        resample=configs.resample(BICUBIC),
        token_side=patch * merge,
        max_tokens=most // area,
    )


def qwen2_vl(configs: VisionConfigs, decoder: ModelSpec) -> VisionSpec:
    width = configs.vision.count("embed_dim")
    inner = int(width * configs.vision.number("mlp_ratio"))
    encoder = _encoder(
        configs, decoder, width, layer_norm, lambda name: _mlp(configs, f"{name}.fc", width, inner)
    )
    return VisionSpec(processor(configs), encoder, _sectioned_axes(configs, decoder))


def qwen2_5_vl(configs: VisionConfigs, decoder: ModelSpec) -> VisionSpec:
    """All but a few layers attend within windows."""
    vision, activation = configs.vision, configs.activation("hidden_act")
    width, inner = vision.count("hidden_size"), vision.count("intermediate_size")

    def mlp(name: str) -> Stages:
        gate = dense(f"{name}.gate_proj", inputs=width, outputs=inner, activation=activation)
        up = dense(f"{name}.up_proj", inputs=width, outputs=inner)
        return GatedSpec(gate, up), dense(f"{name}.down_proj", inputs=inner, outputs=width)

    encoder = _encoder(configs, decoder, width, rms_norm, mlp)
    full, side = vision.get("fullatt_block_indexes", list[int]), encoder.patch_size * encoder.merge
    layers = tuple(replace(each, windowed=n not in full) for n, each in enumerate(encoder.layers))
    window = vision.count("window_size", multiple_of=side) // side
    encoder = replace(encoder, layers=layers, window=window)
    return VisionSpec(processor(configs), encoder, _sectioned_axes(configs, decoder))


def qwen3_5(configs: VisionConfigs, decoder: ModelSpec) -> VisionSpec:
    encoder = _qwen3_encoder(configs, decoder, deepstack=[])
    return VisionSpec(
        processor(configs), encoder, _interleaved_axes(configs, decoder, (11, 11, 10))
    )


def qwen3_vl(configs: VisionConfigs, decoder: ModelSpec) -> VisionSpec:
    key = "deepstack_visual_indexes"
    deepstack = configs.vision.get(key, list[int], [8, 16, 24])
    if len(deepstack) > decoder.layers:
        configs.vision.refuse(key, "the decoder must have a layer for each entry")
    encoder = _qwen3_encoder(configs, decoder, deepstack)
    return VisionSpec(
        processor(configs), encoder, _interleaved_axes(configs, decoder, (24, 20, 20))
    )


def _qwen3_encoder(configs: VisionConfigs, decoder: ModelSpec, deepstack: list[int]) -> EncoderSpec:
    vision = configs.vision
    width, inner = vision.count("hidden_size"), vision.count("intermediate_size")
    encoder = _encoder(
        configs,
        decoder,
        width,
        layer_norm,
        lambda name: _mlp(configs, f"{name}.linear_fc", width, inner),
        patch_bias=True,
    )
    cells, merged = vision.count("num_position_embeddings"), width * encoder.merge**2
    if math.isqrt(cells) ** 2 != cells:
        vision.refuse("num_position_embeddings", "it must be a square")
    positions = PositionsSpec(VectorSpec("visual.pos_embed.weight", (cells, width)), "grid")

    def projection(module: str) -> Stages:
        return _projection(f"{module}.linear_fc1", f"{module}.linear_fc2", merged, decoder)

    def with_deepstack(number: int, layer: EncoderLayerSpec) -> EncoderLayerSpec:
        if number not in deepstack:
            return layer
        module = f"visual.deepstack_merger_list.{deepstack.index(number)}"
        norm = layer_norm(f"{module}.norm", merged, _EPS)
        return replace(layer, deepstack=(_CONCATENATE, norm, *projection(module)))

    norm = layer_norm("visual.merger.norm", width, _EPS)
    return replace(
        encoder,
        stem=(*encoder.stem, positions),
        layers=tuple(with_deepstack(*numbered) for numbered in enumerate(encoder.layers)),
        head=(norm, _CONCATENATE, *projection("visual.merger")),
    )


def _encoder(
    configs: VisionConfigs,
    decoder: ModelSpec,
    width: int,
    norm: Callable[[str, int, float], VisionNormSpec],
    mlp: Callable[[str], Stages],
    *,
    patch_bias: bool = False,
) -> EncoderSpec:
    """Describes what all of these encoders share, with the head of the two older ones."""
    vision = configs.vision
    patch, merge = vision.count("patch_size"), vision.count("spatial_merge_size")
    kernel = width, 3, vision.count("temporal_patch_size"), patch, patch
    head_size, (scales, shifts) = configs.head_size(width, "num_heads"), configs.pixel_affine()

    def layer(module: str) -> EncoderLayerSpec:
        return EncoderLayerSpec(
            norm=norm(f"{module}.norm1", width, _EPS),
            qkv=(dense(f"{module}.attn.qkv", inputs=width, outputs=3 * width),),
            output=(dense(f"{module}.attn.proj", inputs=width, outputs=width),),
            mlp=(norm(f"{module}.norm2", width, _EPS), *mlp(f"{module}.mlp")),
        )

    layers = range(vision.count("depth", most=MAX_LAYERS))
    merger = _projection("visual.merger.mlp.0", "visual.merger.mlp.2", width * merge**2, decoder)
    return EncoderSpec(
        patch_size=patch,
        merge=merge,
        pixel_scales=scales,
        pixel_shifts=shifts,
        stem=(convolution("visual.patch_embed.proj", kernel, bias=patch_bias),),
        width=width,
        layers=tuple(layer(f"visual.blocks.{number}") for number in layers),
        heads=width // head_size,
        head_size=head_size,
        attention_scale=head_size**-0.5,
        rope=AxialRopeSpec(configs.rope_theta(1e4)),
        head=(norm("visual.merger.ln_q", width, _EPS), _CONCATENATE, *merger),
    )


def _mlp(configs: VisionConfigs, prefix: str, width: int, inner: int) -> Stages:
    activation = configs.activation("hidden_act")
    up = dense(f"{prefix}1", inputs=width, outputs=inner, activation=activation)
    return up, dense(f"{prefix}2", inputs=inner, outputs=width)


def _projection(first: str, second: str, width: int, decoder: ModelSpec) -> Stages:
    up = dense(first, inputs=width, outputs=width, activation="gelu")
    return up, dense(second, inputs=width, outputs=decoder.hidden_size)


def _sectioned_axes(configs: VisionConfigs, decoder: ModelSpec) -> tuple[int, ...]:
    """Gives each axis one run of a head's pairs."""
    sections = _sections(configs, (16, 24, 24))
    if sum(sections) != (pairs := _pairs(decoder)):
        configs.text.refuse("mrope_section", f"it must add up to {pairs}", sections)
    return tuple(axis for axis, count in enumerate(sections) for _ in range(count))


def _interleaved_axes(
    configs: VisionConfigs, decoder: ModelSpec, default: _Sections
) -> tuple[int, ...]:
    """Gives a head's pairs to the axes in turn, and those that are left over to the first."""
    sections = _sections(configs, default)
    return tuple(n % 3 if n // 3 < sections[n % 3] else 0 for n in range(_pairs(decoder)))


def _sections(configs: VisionConfigs, default: _Sections) -> _Sections:
    sections = default
    for key in ("rope_parameters", "rope_scaling"):
        sections = configs.text.section(key).get("mrope_section", tuple[int, int, int], sections)
    return sections


def _pairs(decoder: ModelSpec) -> int:
    bodies = (block.body for block in decoder.blocks)
    ropes = [body.rope for body in bodies if isinstance(body, AttentionSpec) and body.rope]
    return len(ropes[0].frequencies) if ropes else 0


_PROCESSOR = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_COMMON: dict[str, object] = {"num_heads": 16, "spatial_merge_size": 2, "temporal_patch_size": 2}
_QWEN2 = _COMMON | {"depth": 32, "patch_size": 14}
_QWEN3 = _COMMON | {
    "depth": 27,
    "patch_size": 16,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "hidden_act": "gelu_pytorch_tanh",
    "num_position_embeddings": 2304,
}
_QWEN2_5 = _QWEN2 | {
    "intermediate_size": 3420,
    "hidden_act": "silu",
    "window_size": 112,
    "fullatt_block_indexes": [7, 15, 23, 31],
}
_QWEN2 |= {"embed_dim": 1280, "mlp_ratio": 4, "hidden_act": "quick_gelu"}
_TOKEN = {"image_token_id": 151_655}
_QWEN3_VL = VisionFamily(processor, qwen3_vl, _TOKEN, _QWEN3, _PROCESSOR)
_QWEN3_5 = VisionFamily(processor, qwen3_5, {"image_token_id": 248_056}, _QWEN3, _PROCESSOR)
FAMILIES = {
    "qwen2_vl": VisionFamily(processor, qwen2_vl, _TOKEN, _QWEN2, _PROCESSOR),
    "qwen2_5_vl": VisionFamily(processor, qwen2_5_vl, _TOKEN, _QWEN2_5, _PROCESSOR),
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": _QWEN3_VL,
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
}
