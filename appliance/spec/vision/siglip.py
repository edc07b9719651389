"""The vision encoders of Gemma 3 and Idefics3, which are SigLIP with different heads."""

import math

from msgspec.structs import replace

from appliance.spec.blocks import VectorSpec
from appliance.spec.encoder import (
    DenseSpec,
    EncoderLayerSpec,
    EncoderSpec,
    MergeSpec,
    PositionsSpec,
    Stages,
    VisionSpec,
    convolution,
    dense,
    layer_norm,
    rms_norm,
)
from appliance.spec.image_processors import Gemma3Processor, Idefics3Processor
from appliance.spec.model import ModelSpec
from appliance.spec.vision.configs import BILINEAR, LANCZOS, MAX_LAYERS, VisionConfigs, VisionFamily

_MAX_IDEFICS3_EDGE = 4096  # transformers shrinks a larger image once more


def gemma3_processor(configs: VisionConfigs) -> Gemma3Processor:
    tokens = configs.outer.count("mm_tokens_per_image")
    across = math.isqrt(tokens)
    if across**2 != tokens:
        configs.outer.refuse("mm_tokens_per_image", "it must be a square")
    side = _image_side(configs, across)
    configs.processor.require("size", {"height": side, "width": side})
    configs.processor.require("do_pan_and_scan", False)
    configs.require_room_for(tokens)
    return Gemma3Processor(
        configs.token("boi_token_index"),
        configs.token("eoi_token_index"),
        image_token=configs.token("image_token_index"),
        placeholder_token=configs.token("boi_token_index"),
        resample=configs.resample(BILINEAR),
        token_side=side // across,
        max_tokens=tokens,
    )


def gemma3(configs: VisionConfigs, decoder: ModelSpec) -> VisionSpec:
    processor, module = gemma3_processor(configs), "multi_modal_projector"
    width, eps = configs.vision.count("hidden_size"), configs.vision.number("layer_norm_eps")
    head = (
        MergeSpec("mean"),
        replace(rms_norm(f"{module}.mm_soft_emb_norm", width, eps), offset=1.0),
        DenseSpec(VectorSpec(f"{module}.mm_input_projection_weight", (width, decoder.hidden_size))),
    )
    encoder = _siglip(configs, "vision_tower", processor.token_side, head)
    return VisionSpec(processor, encoder)


def idefics3_processor(configs: VisionConfigs) -> Idefics3Processor:
    settings, merge = configs.processor, configs.outer.count("scale_factor")
    side, token_side = _image_side(configs, merge), merge * configs.vision.count("patch_size")
    settings.require("max_image_size", {"longest_edge": side})
    edge = settings.section("size").count("longest_edge", 4 * side, most=_MAX_IDEFICS3_EDGE)
    tile_tokens = (side // token_side) ** 2
    configs.require_room_for(tile_tokens)
    if configs.max_image_tokens:
        edge = min(edge, side * max(1, math.isqrt(configs.max_image_tokens // tile_tokens - 1)))
    splits = settings.flag("do_image_splitting", True)
    grid = math.ceil(edge / side) ** 2 if splits and edge > side else 0
    token = configs.token("image_token_id")
    return Idefics3Processor(
        side,
        edge,
        splits,
        image_token=token,
        placeholder_token=token,
        resample=configs.resample(LANCZOS),
        token_side=token_side,
        max_tokens=(grid + 1) * tile_tokens,
    )


def idefics3(configs: VisionConfigs, decoder: ModelSpec) -> VisionSpec:
    processor, module = idefics3_processor(configs), "connector.modality_projection.proj"
    merged = configs.vision.count("hidden_size") * configs.outer.count("scale_factor") ** 2
    projection = dense(module, inputs=merged, outputs=decoder.hidden_size, bias=False)
    head = MergeSpec("concatenate"), projection
    return VisionSpec(processor, _siglip(configs, "vision_model", processor.token_side, head))


def _image_side(configs: VisionConfigs, patches_multiple: int) -> int:
    multiple = configs.vision.count("patch_size") * patches_multiple
    return configs.vision.count("image_size", multiple_of=multiple)


def _siglip(configs: VisionConfigs, tower: str, token_side: int, head: Stages) -> EncoderSpec:
    vision, activation = configs.vision, configs.activation("hidden_act")
    width, inner = vision.count("hidden_size"), vision.count("intermediate_size")
    patch, eps = vision.count("patch_size"), vision.number("layer_norm_eps")
    head_size = configs.head_size(width, "num_attention_heads")

    def layer(module: str) -> EncoderLayerSpec:
        qkv = (f"{module}.self_attn.{part}_proj" for part in "qkv")
        return EncoderLayerSpec(
            norm=layer_norm(f"{module}.layer_norm1", width, eps),
            qkv=(dense(*qkv, inputs=width, outputs=width),),
            output=(dense(f"{module}.self_attn.out_proj", inputs=width, outputs=width),),
            mlp=(
                layer_norm(f"{module}.layer_norm2", width, eps),
                dense(f"{module}.mlp.fc1", inputs=width, outputs=inner, activation=activation),
                dense(f"{module}.mlp.fc2", inputs=inner, outputs=width),
            ),
        )

    cells, kernel = (vision.count("image_size") // patch) ** 2, (width, 3, patch, patch)
    table = VectorSpec(f"{tower}.embeddings.position_embedding.weight", (cells, width))
    layers = range(vision.count("num_hidden_layers", most=MAX_LAYERS))
    scales, shifts = configs.pixel_affine()
    return EncoderSpec(
        patch_size=patch,
        merge=token_side // patch,
        pixel_scales=scales,
        pixel_shifts=shifts,
        stem=(
            convolution(f"{tower}.embeddings.patch_embedding", kernel, bias=True),
            PositionsSpec(table, "grid"),
        ),
        width=width,
        layers=tuple(layer(f"{tower}.encoder.layers.{number}") for number in layers),
        heads=width // head_size,
        head_size=head_size,
        attention_scale=head_size**-0.5,
        head=(layer_norm(f"{tower}.post_layernorm", width, eps), *head),
    )


_SIGLIP = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
_GEMMA3 = {
    "mm_tokens_per_image": 256,
    "boi_token_index": 255_999,
    "eoi_token_index": 256_000,
    "image_token_index": 262_144,
}
FAMILIES = {
    "gemma3": VisionFamily(gemma3_processor, gemma3, _GEMMA3, _SIGLIP),
    "idefics3": VisionFamily(
        idefics3_processor,
        idefics3,
        {"image_token_id": 128_257, "scale_factor": 2},
        _SIGLIP | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32},
    ),
}
