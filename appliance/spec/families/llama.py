"""Llama, Mistral and SmolLM3: attention and an MLP in every layer."""

from msgspec.structs import replace

from appliance.spec.blocks import BlockSpec, QueryGrowthSpec
from appliance.spec.families.parts import FULL, WINDOW, Family, Parts
from appliance.spec.model import ModelSpec
from appliance.spec.settings import Settings


def llama(config: Settings) -> ModelSpec:
    parts = Parts(config)
    return _dense(parts, parts.layer_types((FULL,), lambda _: FULL))


def mistral(config: Settings) -> ModelSpec:
    parts, usual = Parts(config), WINDOW if "sliding_window" in config else FULL
    return _dense(parts, parts.layer_types((FULL, WINDOW), lambda _: usual))


def ministral3(config: Settings) -> ModelSpec:
    """Ministral 3 scales its queries up at each multiple of the original context."""
    parts = Parts(config)
    kind, rope = WINDOW if "sliding_window" in config else FULL, parts.rope()
    rate = rope.get("llama_4_scaling_beta", float, 0.0)
    growth = QueryGrowthSpec(rate, rope.count("original_max_position_embeddings")) if rate else None

    def blocks(layer: int) -> list[BlockSpec]:
        attention = replace(parts.attention(layer, kind, rope), query_growth=growth)
        return parts.pre_norm(layer, attention, parts.mlp(layer))

    return parts.model(map(blocks, range(parts.layers)), rope)


def smollm3(config: Settings) -> ModelSpec:
    """Every fourth layer has no RoPE."""
    parts = Parts(config)
    rotates, rope = _layers_with_rope(config, parts.layers), parts.rope()
    slides = config.flag("use_sliding_window") and "sliding_window" in config
    types = parts.layer_types(
        (FULL, WINDOW), lambda layer: WINDOW if slides and not rotates[layer] else FULL
    )

    def blocks(layer: int) -> list[BlockSpec]:
        attention = parts.attention(layer, types[layer], rope)
        attention = attention if rotates[layer] else replace(attention, rope=None)
        return parts.pre_norm(layer, attention, parts.mlp(layer))

    return parts.model(map(blocks, range(parts.layers)), rope)


def _dense(parts: Parts, types: list[str]) -> ModelSpec:
    rope = parts.rope()
    layers = [
        parts.pre_norm(layer, parts.attention(layer, kind, rope), parts.mlp(layer))
        for layer, kind in enumerate(types)
    ]
    return parts.model(layers, rope)


def _layers_with_rope(config: Settings, layers: int) -> list[int]:
    if "no_rope_layers" not in config:
        interval = config.count("no_rope_layer_interval", 4)
        return [(layer + 1) % interval != 0 for layer in range(layers)]
    uses_rope = config.get(
        "no_rope_layers", list[int]
    )  # despite the name, 1 marks a layer with RoPE
    if len(uses_rope) < layers:
        config.refuse("no_rope_layers", f"it must name {layers} layers")
    return uses_rope


_LLAMA = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4}
_MISTRAL = _LLAMA | {
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "sliding_window": 4096,
}
_MINISTRAL3 = {
    "head_dim": 128,
    "max_position_embeddings": 262_144,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16_384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
    "rope_theta": 1e4,
}
_SMOLLM3 = _LLAMA | {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 4,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}
FAMILIES = {
    "llama": Family(llama, _LLAMA),
    "mistral": Family(mistral, _MISTRAL),
    "ministral": Family(mistral, _MISTRAL),
    "ministral3": Family(ministral3, _MINISTRAL3),
    "smollm3": Family(smollm3, _SMOLLM3),
}
