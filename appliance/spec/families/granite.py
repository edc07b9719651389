"""Granite 3 and 4: Llama's layers with four multipliers, and in some sizes experts or Mamba-2."""

import dataclasses
from collections.abc import Callable

from msgspec.structs import replace

from appliance.spec.blocks import BlockSpec, Body, ExpertsSpec, NormSpec, Source
from appliance.spec.families.mamba import MambaKeys, mamba
from appliance.spec.families.parts import FULL, RECURRENT, Family, Parts
from appliance.spec.model import ModelSpec
from appliance.spec.settings import Settings

_MAMBA = MambaKeys(
    heads="mamba_n_heads",
    head_size="mamba_d_head",
    groups="mamba_n_groups",
    state_size="mamba_d_state",
    taps="mamba_d_conv",
    taps_bias="mamba_conv_bias",
    bias="mamba_proj_bias",
)


def granite(config: Settings) -> ModelSpec:
    parts = Parts(config)
    return _model(parts, parts.layer_types((FULL,), lambda _: FULL), parts.rope(), Parts.mlp)


def granitemoe(config: Settings) -> ModelSpec:
    parts = Parts(config)
    return _model(parts, parts.layer_types((FULL,), lambda _: FULL), parts.rope(), _experts)


def granitemoehybrid(config: Settings) -> ModelSpec:
    config.require("position_embedding_type", "rope", "nope")
    config.require("normalization_function", "rmsnorm")
    config.require("hidden_act", "silu", "swish")
    if config.values["mamba_d_head"] == "auto":
        width = config.count("mamba_expand", 2) * config.count("hidden_size")
        size = width // config.count("mamba_n_heads")
        config = dataclasses.replace(config, values={**config.values, "mamba_d_head": size})
    parts = Parts(config)
    rope = parts.rope() if config.values.get("position_embedding_type") == "rope" else None
    types = parts.layer_types((FULL, RECURRENT), lambda _: RECURRENT)
    return _model(parts, types, rope, _shared_mlp_and_experts)


def _model(
    parts: Parts,
    types: list[str],
    rope: Settings | None,
    feed_forward: Callable[[Parts, int], Body],
) -> ModelSpec:
    """Granite multiplies each block's output before adding it to the residual.

    Dividing the embedding instead gives the same result, once each norm's epsilon is scaled too.
    """
    config = parts.config
    multiplier = config.number("residual_multiplier", 1.0)

    def of_residual(norm: NormSpec | None) -> NormSpec:
        assert norm is not None
        return replace(norm, eps=norm.eps / multiplier / multiplier)

    def mixer(layer: int) -> Body:
        if types[layer] == RECURRENT:
            return mamba(parts, f"layers.{layer}.mamba", _MAMBA)
        scale = config.number("attention_multiplier", 1.0)
        return replace(parts.attention(layer, FULL, rope), scale=scale)

    def blocks(layer: int) -> list[BlockSpec]:
        usual = parts.pre_norm(layer, mixer(layer), feed_forward(parts, layer))
        return [replace(block, norm=of_residual(block.norm)) for block in usual]

    model = parts.model(map(blocks, range(parts.layers)), *filter(None, [rope]))
    return replace(
        model,
        embedding_scale=config.number("embedding_multiplier", 1.0) / multiplier,
        norm=replace(of_residual(model.norm), factor=1 / config.number("logits_scaling", 1.0)),
    )


def _experts(parts: Parts, layer: int) -> ExpertsSpec:
    module = f"layers.{layer}.block_sparse_moe"
    return parts.experts(
        f"{module}.experts", f"{module}.router", "num_local_experts", width_key="intermediate_size"
    )


def _shared_mlp_and_experts(parts: Parts, layer: int) -> Body:
    module = f"layers.{layer}.shared_mlp"
    mlp = parts.mlp(layer, width_key="shared_intermediate_size").fused(f"{module}.input_linear")
    down = replace(mlp.down, sources=(Source(f"{module}.output_linear", parts.hidden),))
    mlp = replace(mlp, down=down)
    has_experts = parts.config.size("num_local_experts")
    return replace(_experts(parts, layer), shared=mlp) if has_experts else mlp


_DENSE = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4}
_MOE = _DENSE | {"num_local_experts": 8, "num_experts_per_tok": 2}
_HYBRID = _MOE | {
    "mamba_d_head": "auto",
    "mamba_d_state": 256,
    "mamba_n_groups": 1,
    "mamba_n_heads": 128,
    "shared_intermediate_size": 1024,
}
FAMILIES = {
    "granite": Family(granite, _DENSE),
    "granitemoe": Family(granitemoe, _MOE),
    "granitemoehybrid": Family(granitemoehybrid, _HYBRID),
}
