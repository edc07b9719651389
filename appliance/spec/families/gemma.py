"""Gemma 3 and Gemma 4: five window layers to each full one, and a norm on both sides of a block."""

import dataclasses
import math
from functools import partial
from typing import Any

from msgspec.structs import replace

from appliance.spec.blocks import (
    AttentionSpec,
    BlockSpec,
    Body,
    LayerEmbeddingSpec,
    LayerInputSpec,
    MatrixSpec,
    NormSpec,
    ParallelSpec,
    Source,
    VectorSpec,
)
from appliance.spec.families.parts import FULL, WINDOW, Family, Parts
from appliance.spec.model import ModelSpec
from appliance.spec.rope import rope_kind
from appliance.spec.settings import Settings


def gemma3(config: Settings) -> ModelSpec:
    parts = _parts(config, norm_offset=1.0)
    types = parts.layer_types(
        (FULL, WINDOW),
        lambda n: WINDOW if (n + 1) % config.count("sliding_window_pattern", 6) else FULL,
    )
    ropes = {kind: _gemma3_rope(parts, kind) for kind in types}
    scale = config.number("query_pre_attn_scalar") ** -0.5

    def blocks(layer: int, kind: str) -> list[BlockSpec]:
        attention = parts.attention(layer, kind, ropes[kind], head_norms=True)
        attention = replace(attention, scale=scale, bidirectional=True)
        return _pre_and_post_norm(parts, layer, attention, parts.mlp(layer))

    return _model(parts, [blocks(layer, kind) for layer, kind in enumerate(types)], ropes)


def gemma4(config: Settings) -> ModelSpec:
    """Full layers have larger heads. Some sizes add shared KV, per-layer inputs or experts."""
    config.require("use_bidirectional_attention", False, "vision")
    parts = _parts(config, norm_offset=0.0)
    types = parts.layer_types((FULL, WINDOW), lambda n: WINDOW if (n + 1) % 6 else FULL)
    types[-1] = FULL  # transformers forces this, whatever the config says
    by_type = config.section("rope_parameters")
    ropes = {kind: parts.complete_rope(by_type.section(kind), None, partial=True) for kind in types}
    first_borrower = parts.layers - config.size("num_kv_shared_layers")
    if first_borrower < 1 or set(types[:first_borrower]) != set(types):
        config.refuse("num_kv_shared_layers", "each type of layer must first store its own KV")
    inputs = _layer_embedding(parts)

    layers: list[list[BlockSpec]] = []
    lenders: dict[str, tuple[int, AttentionSpec]] = {}  # each type's last block with its own KV
    for layer, kind in enumerate(types):
        attention = _gemma4_attention(parts, layer, kind, ropes[kind])
        borrows = layer >= first_borrower
        if borrows:
            attention = _borrowing(config, attention, *lenders[kind])
        else:
            lenders[kind] = sum(map(len, layers)), attention
        blocks = _pre_and_post_norm(
            parts, layer, attention, _gemma4_feed_forward(parts, layer, borrows)
        )
        if inputs:
            blocks.append(_layer_input(parts, layer, inputs.norm.width))
        blocks[-1] = replace(blocks[-1], scale=VectorSpec(f"layers.{layer}.layer_scalar", (1,)))
        layers.append(blocks)
    return replace(_model(parts, layers, ropes), layer_embedding=inputs)


def _parts(config: Settings, *, norm_offset: float) -> Parts:
    return Parts(
        config,
        activation_key="hidden_activation",
        default_activation="gelu_pytorch_tanh",
        norm_offset=norm_offset,
    )


def _model(parts: Parts, layers: list[list[BlockSpec]], ropes: dict[str, Settings]) -> ModelSpec:
    return replace(
        parts.model(layers, *ropes.values()),
        embedding_scale=math.sqrt(parts.hidden),
        logit_cap=parts.config.number("final_logit_softcapping", 0.0),
        fits_float16=False,
    )


def _pre_and_post_norm(
    parts: Parts, layer: int, mixer: Body, feed_forward: Body
) -> list[BlockSpec]:
    def norm(name: str) -> NormSpec:
        return parts.norm(f"layers.{layer}.{name}_layernorm")

    return [
        BlockSpec(norm("input"), mixer, norm("post_attention")),
        BlockSpec(norm("pre_feedforward"), feed_forward, norm("post_feedforward")),
    ]


def _gemma3_rope(parts: Parts, layer_type: str) -> Settings:
    config = parts.config
    by_type = config.section("rope_parameters")
    if by_type.values.keys() - {FULL, WINDOW}:
        config.refuse("rope_parameters", f"its keys must be {FULL} and {WINDOW}")
    rope = by_type.section(layer_type)
    if layer_type == WINDOW:
        return parts.complete_rope(rope, config.number("rope_local_base_freq", 1e4), partial=False)
    return parts.complete_rope(rope, config.number("rope_theta", 1e6), partial=False)


def _gemma4_attention(parts: Parts, layer: int, kind: str, rope: Settings) -> AttentionSpec:
    config = _layer_config(parts.config, layer, kind)
    plain = parts.attention(layer, kind, rope, head_norms=True, config=config)
    queries, keys, values = plain.qkv.sources
    if kind == FULL and config.flag("attention_k_eq_v"):
        values = keys
    v_norm = NormSpec(None, plain.head_size, config.number("rms_norm_eps"))
    qkv = replace(plain.qkv, sources=(queries, keys, values))
    bidirectional = kind == WINDOW and config.values.get("use_bidirectional_attention") == "vision"
    attention = replace(plain, scale=1.0, qkv=qkv, v_norm=v_norm, bidirectional=bidirectional)
    if rope_kind(rope) == "proportional":
        return _with_rotary_pairs_first(attention)
    rope.require("partial_rotary_factor", 1)
    return attention


def _borrowing(
    config: Settings, own: AttentionSpec, lender_block: int, lender: AttentionSpec
) -> AttentionSpec:
    """Returns attention that has only queries, and reads an earlier block's KV."""
    if (lender.kv_heads, lender.head_size) != (own.kv_heads, own.head_size):
        config.refuse("per_layer_config", "layers that share KV must have equal heads")
    queries = replace(own.qkv, sources=own.qkv.sources[:1])
    return replace(own, qkv=queries, k_norm=None, v_norm=None, borrows=lender_block)


def _layer_config(config: Settings, layer: int, kind: str) -> Settings:
    own: dict[str, Any] = {}
    if "per_layer_config" in config:
        by_layer = config.section("per_layer_config")
        for key in by_layer.values:
            overrides = by_layer.section(key).values
            if not key.isdecimal() or overrides.keys() - {"head_dim", "num_key_value_heads"}:
                by_layer.refuse(key, "a layer may set only head_dim and num_key_value_heads")
            if int(key) == layer:
                own = dict(overrides)
    elif kind == FULL:
        own["head_dim"] = config.count("global_head_dim", 512, multiple_of=32)
        if config.flag("attention_k_eq_v") and "num_global_key_value_heads" in config:
            own["num_key_value_heads"] = config.count("num_global_key_value_heads")
    return dataclasses.replace(config, values={**config.values, **own})


def _gemma4_feed_forward(parts: Parts, layer: int, borrows_kv: bool) -> Body:
    config, module = parts.config, f"layers.{layer}"
    mlp = parts.mlp(layer, widen=2 if config.flag("use_double_wide_mlp") and borrows_kv else 1)
    if not config.flag("enable_moe_block"):
        return mlp
    router = f"{module}.router"
    experts = parts.experts(f"{module}.experts", f"{router}.proj", "num_experts", "top_k_experts")
    scales = VectorSpec(f"{router}.per_expert_scale", (experts.count,))
    eps = config.number("rms_norm_eps")
    return ParallelSpec(
        mlp=mlp,
        experts=replace(experts, scales=scales),
        router_norm=NormSpec(f"{router}.scale", parts.hidden, eps, factor=parts.hidden**-0.5),
        experts_norm=parts.norm(f"{module}.pre_feedforward_layernorm_2"),
        mlp_post_norm=parts.norm(f"{module}.post_feedforward_layernorm_1"),
        experts_post_norm=parts.norm(f"{module}.post_feedforward_layernorm_2"),
    )


def _layer_embedding(parts: Parts) -> LayerEmbeddingSpec | None:
    config = parts.config
    if not config.size("hidden_size_per_layer_input"):
        return None
    each = config.count("hidden_size_per_layer_input", multiple_of=32)
    rows = config.count("vocab_size_per_layer_input", 262_144)
    if rows < config.count("vocab_size"):
        config.refuse("vocab_size_per_layer_input", "it must cover the vocabulary")
    width, norm = parts.layers * each, parts.norm("per_layer_projection_norm", each)
    return LayerEmbeddingSpec(
        table=MatrixSpec((Source("embed_tokens_per_layer", rows),), width, role="vocabulary"),
        table_scale=math.sqrt(each),
        projection=MatrixSpec((Source("per_layer_model_projection", width),), parts.hidden),
        # Dividing the projection by √hidden before this norm is the same as scaling its epsilon.
        norm=replace(norm, eps=norm.eps * parts.hidden),
    )


def _layer_input(parts: Parts, layer: int, width: int) -> BlockSpec:
    module = f"layers.{layer}"
    gate = MatrixSpec((Source(f"{module}.per_layer_input_gate", width),), parts.hidden)
    output = MatrixSpec((Source(f"{module}.per_layer_projection", parts.hidden),), width)
    body = LayerInputSpec(layer, gate, output, parts.activation)
    return BlockSpec(None, body, parts.norm(f"{module}.post_per_layer_input_norm"))


def _with_rotary_pairs_first(attention: AttentionSpec) -> AttentionSpec:
    """Reorders each head of the queries and keys alike, which leaves their products as they are.

    Proportional RoPE rotates the start of each half of a head, and the kernels the start of a head.
    """
    assert attention.rope is not None
    assert attention.q_norm is not None
    assert attention.k_norm is not None
    size, pairs = attention.head_size, len(attention.rope.frequencies)
    order = tuple(sorted(range(size), key=lambda index: index % (size // 2) >= pairs))

    def reordered(source: Source) -> Source:
        starts = range(0, source.outputs, size)
        return replace(source, rows=tuple(start + index for start in starts for index in order))

    queries, keys, values = attention.qkv.sources
    return replace(
        attention,
        qkv=replace(attention.qkv, sources=(reordered(queries), reordered(keys), values)),
        q_norm=replace(attention.q_norm, order=order),
        k_norm=replace(attention.k_norm, order=order),
    )


_GEMMA3 = {
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-6,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_GEMMA4 = _GEMMA3 | {
    "vocab_size": 262_144,
    "sliding_window": 512,
    "rope_parameters": {
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 1e6,
            "partial_rotary_factor": 0.25,
        },
    },
}
_GEMMA4_READS = ("final_logit_softcapping", "per_layer_config", "use_bidirectional_attention")
_UNIFIED = _GEMMA4 | {"sliding_window": 1024, "max_position_embeddings": 262_144}
_UNIFIED |= {"use_bidirectional_attention": "vision"}
_family = partial(Family, has_rope_by_layer_type=True)
FAMILIES = {
    "gemma3": _family(gemma3, _GEMMA3, ("final_logit_softcapping",)),
    "gemma4": _family(gemma4, _GEMMA4 | {"hidden_size_per_layer_input": 256}, _GEMMA4_READS),
    "gemma4_unified": _family(gemma4, _UNIFIED, _GEMMA4_READS),
}
