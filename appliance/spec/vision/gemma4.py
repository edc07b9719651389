"""The vision encoder of Gemma 4, and the projection that takes its place in the unified models."""

import math

from msgspec.structs import replace

from appliance.spec.blocks import VectorSpec
from appliance.spec.encoder import (
    AxialRopeSpec,
    DenseSpec,
    EncoderLayerSpec,
    EncoderSpec,
    GatedSpec,
    MergeSpec,
    PositionsSpec,
    Stages,
    StandardizeSpec,
    VisionNormSpec,
    VisionSpec,
    dense,
    layer_norm,
    rms_norm,
)
from appliance.spec.image_processors import GEMMA4_BUDGETS, Gemma4Processor
from appliance.spec.model import ModelSpec
from appliance.spec.vision.configs import BICUBIC, MAX_LAYERS, VisionConfigs, VisionFamily

_LIMITS = ("input_min", "input_max", "output_min", "output_max")
_LAYER_NORM_EPS = 1e-5


def processor(configs: VisionConfigs) -> Gemma4Processor:
    settings = configs.processor
    patch, merge = configs.vision.count("patch_size"), configs.vision.count("pooling_kernel_size")
    settings.require("patch_size", patch)
    settings.require("pooling_kernel_size", merge)
    settings.require("max_soft_tokens", *GEMMA4_BUDGETS)
    configs.require_room_for(GEMMA4_BUDGETS[0])
    most = configs.max_image_tokens or settings.count("max_soft_tokens", 280)
    token = configs.token("image_token_id")
    return Gemma4Processor(
        configs.token("boi_token_id"),
        configs.token("eoi_token_id"),
        image_token=token,
        placeholder_token=token,
        resample=configs.resample(BICUBIC),
        token_side=patch * merge,
        max_tokens=max(budget for budget in GEMMA4_BUDGETS if budget <= most),
    )


def gemma4(configs: VisionConfigs, decoder: ModelSpec) -> VisionSpec:
    vision, embedder = configs.vision, "vision_tower.patch_embedder"
    width, patch = vision.count("hidden_size"), vision.count("patch_size")
    heads, merge = vision.count("num_attention_heads"), vision.count("pooling_kernel_size")
    vision.require("num_key_value_heads", heads)
    shape = 2, _positions(configs, "position_embedding_size", merge), width
    pooling: Stages = (MergeSpec("mean", math.sqrt(width)),)
    if vision.flag("standardize"):
        bias, scale = (VectorSpec(f"vision_tower.std_{n}", (width,)) for n in ("bias", "scale"))
        pooling += (StandardizeSpec(bias, scale),)
    layers = range(vision.count("num_hidden_layers", most=MAX_LAYERS))
    scales, shifts = configs.pixel_affine()
    encoder = EncoderSpec(
        patch_size=patch,
        merge=merge,
        # The model itself maps the processor's values from [0, 1] to [-1, 1].
        pixel_scales=tuple(2 * scale for scale in scales),
        pixel_shifts=tuple(2 * shift - 1 for shift in shifts),
        stem=(
            dense(f"{embedder}.input_proj", inputs=3 * patch**2, outputs=width, bias=False),
            PositionsSpec(VectorSpec(f"{embedder}.position_embedding_table", shape), "axis_first"),
        ),
        width=width,
        layers=tuple(_layer(configs, f"vision_tower.encoder.layers.{n}") for n in layers),
        heads=heads,
        head_size=vision.count("head_dim", multiple_of=8),
        rope=AxialRopeSpec(configs.rope_theta(100.0), split=True),
        head=(*pooling, *_projection(configs, width, decoder)),
    )
    pad_token = configs.text.size("pad_token_id")
    return VisionSpec(processor(configs), encoder, layer_input_token=pad_token)


def gemma4_unified(configs: VisionConfigs, decoder: ModelSpec) -> VisionSpec:
    """This encoder has no transformer layers, and projects each token's pixels directly."""
    vision, module = configs.vision, "vision_embedder"
    width, side = vision.count("mm_embed_dim"), processor(configs).token_side
    vision.require("output_proj_dims", width)
    shape = _positions(configs, "mm_posemb_size", 1), 2, width
    scales, shifts = configs.pixel_affine()
    encoder = EncoderSpec(
        patch_size=side,
        merge=1,
        pixel_scales=scales,
        pixel_shifts=shifts,
        stem=(
            layer_norm(f"{module}.patch_ln1", 3 * side**2, _LAYER_NORM_EPS),
            dense(f"{module}.patch_dense", inputs=3 * side**2, outputs=width),
            layer_norm(f"{module}.patch_ln2", width, _LAYER_NORM_EPS),
            PositionsSpec(VectorSpec(f"{module}.pos_embedding", shape), "axis_second"),
        ),
        width=width,
        head=(
            layer_norm(f"{module}.pos_norm", width, _LAYER_NORM_EPS),
            *_projection(configs, width, decoder),
        ),
    )
    return VisionSpec(processor(configs), encoder)


def _layer(configs: VisionConfigs, module: str) -> EncoderLayerSpec:
    vision, activation = configs.vision, configs.activation("hidden_activation")
    width, inner = vision.count("hidden_size"), vision.count("intermediate_size")
    head_size, eps = vision.count("head_dim"), vision.number("rms_norm_eps")
    attended = vision.count("num_attention_heads") * head_size

    def norm(name: str) -> VisionNormSpec:
        return rms_norm(f"{module}.{name}_layernorm", width, eps)

    def linear(name: str, inputs: int, outputs: int) -> DenseSpec:
        plain = dense(f"{module}.{name}_proj.linear", inputs=inputs, outputs=outputs, bias=False)
        limits = tuple(VectorSpec(f"{module}.{name}_proj.{limit}", ()) for limit in _LIMITS)
        return replace(plain, limits=limits) if vision.flag("use_clipped_linears") else plain

    gate = replace(linear("mlp.gate", width, inner), activation=activation)
    return EncoderLayerSpec(
        norm=norm("input"),
        qkv=tuple(linear(f"self_attn.{part}", width, attended) for part in "qkv"),
        head_norms=(
            *(rms_norm(f"{module}.self_attn.{part}_norm", head_size, eps) for part in "qk"),
            VisionNormSpec(head_size, eps),
        ),
        output=(linear("self_attn.o", attended, width), norm("post_attention")),
        mlp=(
            norm("pre_feedforward"),
            GatedSpec(gate, linear("mlp.up", width, inner)),
            linear("mlp.down", inner, width),
            norm("post_feedforward"),
        ),
    )


def _positions(configs: VisionConfigs, key: str, patches_per_token: int) -> int:
    """Returns the length of the table of positions, which must cover the thinnest image."""
    needed = processor(configs).max_tokens * patches_per_token
    if configs.vision.count(key) < needed:
        configs.vision.refuse(key, f"a thin image can have {needed} patches in a row")
    return configs.vision.count(key)


def _projection(configs: VisionConfigs, width: int, decoder: ModelSpec) -> Stages:
    module = "embed_vision.embedding_projection"
    projection = dense(module, inputs=width, outputs=decoder.hidden_size, bias=False)
    return VisionNormSpec(width, configs.vision.number("rms_norm_eps")), projection


_TOKENS = {"boi_token_id": 255_999, "eoi_token_id": 258_882, "image_token_id": 258_880}
_COMMON: dict[str, object] = {"patch_size": 16, "pooling_kernel_size": 3, "rms_norm_eps": 1e-6}
_GEMMA4 = _COMMON | {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "head_dim": 64,
    "hidden_activation": "gelu_pytorch_tanh",
    "position_embedding_size": 10_240,
}
_UNIFIED = _COMMON | {"mm_embed_dim": 3840, "mm_posemb_size": 1120}
_PROCESSOR = {"do_normalize": False}
FAMILIES = {
    "gemma4": VisionFamily(processor, gemma4, _TOKENS, _GEMMA4, _PROCESSOR),
    "gemma4_unified": VisionFamily(processor, gemma4_unified, _TOKENS, _UNIFIED, _PROCESSOR),
}
