"""Phi-3 and Phi-4: Llama's layers with their projections stored fused, and often LongRoPE."""

import dataclasses

from msgspec.structs import replace

from appliance.spec.blocks import BlockSpec, Source
from appliance.spec.families.parts import FULL, WINDOW, Family, Parts
from appliance.spec.model import ModelSpec
from appliance.spec.settings import Settings


def phi3(config: Settings) -> ModelSpec:
    parts = Parts(config)
    kind, rope = WINDOW if "sliding_window" in config else FULL, _rope(parts)

    def blocks(layer: int) -> list[BlockSpec]:
        attention = parts.attention(layer, kind, rope)
        fused = Source(f"{attention.module}.qkv_proj", attention.qkv.outputs)
        attention = replace(attention, qkv=replace(attention.qkv, sources=(fused,)))
        mlp = parts.mlp(layer).fused(f"layers.{layer}.mlp.gate_up_proj")
        return parts.pre_norm(layer, attention, mlp)

    return parts.model(map(blocks, range(parts.layers)), rope)


def _rope(parts: Parts) -> Settings:
    """Phi states its original context outside RoPE's table, and once called LongRoPE "yarn"."""
    rope, key = parts.rope(partial=True), "original_max_position_embeddings"
    values = {**rope.values, key: parts.config.count(key, 4096)}
    if values.get("rope_type", values.get("type")) == "yarn":
        values["rope_type"] = "longrope"
    return dataclasses.replace(rope, values=values)


_DEFAULTS = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "rope_theta": 1e4}
FAMILIES = {"phi3": Family(phi3, _DEFAULTS)}
