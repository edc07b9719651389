"""Muse Glimmer: gated attention, three window layers to each full one, and no RoPE in full ones."""

from msgspec.structs import replace

from appliance.spec.blocks import AttentionSpec, BlockSpec, Body, NormSpec, Source
from appliance.spec.families.parts import FULL, WINDOW, Family, Parts
from appliance.spec.model import ModelSpec
from appliance.spec.settings import Settings


def muse_glimmer(config: Settings) -> ModelSpec:
    config.require("attention_bias", False)
    parts = Parts(config, activation_key="hidden_activation", norm_offset=1.0)
    last, rope, eps = parts.layers - 1, parts.rope(), config.number("rms_norm_eps")
    types = parts.layer_types((FULL, WINDOW), lambda n: WINDOW if (last - n) % 4 else FULL)
    theta = rope.number("rope_theta")
    by_default = [theta if (last - n) % 4 else 0.0 for n in range(parts.layers)]
    thetas = config.get("layer_rope_theta", list[float], by_default)
    if len(thetas) != parts.layers or set(thetas) - {0, theta}:
        config.refuse("layer_rope_theta", f"it must be 0 or {theta:g} for each layer")

    def attention(layer: int) -> AttentionSpec:
        plain = parts.attention(layer, types[layer], rope if thetas[layer] else None)
        gates = Source(f"{plain.module}.gate_proj", plain.output.inputs)
        head_norm = NormSpec(None, plain.head_size, eps)
        return replace(
            plain,
            scale=plain.scale * config.number("qk_scale_factor"),
            qkv=replace(plain.qkv, sources=(*plain.qkv.sources, gates)),
            q_norm=head_norm,
            k_norm=head_norm,
            gated=True,
        )

    def block(layer: int, before: str, body: Body, after: str) -> BlockSpec:
        norm, post_norm = (parts.norm(f"layers.{layer}.{n}_layernorm") for n in (before, after))
        return BlockSpec(norm, body, replace(post_norm, eps=config.number("post_norm_eps")))

    def blocks(layer: int) -> list[BlockSpec]:
        return [
            block(layer, "input", attention(layer), "post_attention"),
            block(layer, "pre_feedforward", parts.mlp(layer), "post_feedforward"),
        ]

    model = parts.model(map(blocks, range(parts.layers)), rope)
    return replace(
        model,
        input_norm=NormSpec(None, parts.hidden, eps),
        norm=replace(model.norm, offset=0.0, factor=config.number("output_multiplier")),
        logit_cap=config.number("final_logit_softcapping"),
    )


_DEFAULTS = {
    "final_logit_softcapping": 20.0,
    "head_dim": 128,
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 2,
    "output_multiplier": 26**-0.5,
    "post_norm_eps": 1e-8,
    "qk_scale_factor": 3.87,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e4,
    "sliding_window": 2048,
}
FAMILIES = {"muse_glimmer": Family(muse_glimmer, _DEFAULTS, ("final_logit_softcapping",))}
