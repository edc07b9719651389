"""How Gemma 3 and Gemma 4 differ from Llama."""

import dataclasses
import math
from collections.abc import Iterator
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
from appliance.spec.llama import FULL, WINDOW, Llama
from appliance.spec.rope import rope_kind
from appliance.spec.settings import Settings


class Gemma3(Llama):
    """Five window layers to each full one, and a norm on both sides of every block."""

    layer_types = (FULL, WINDOW)
    activation_key = ("hidden_activation", "gelu_pytorch_tanh")
    norm_offset = 1.0
    head_norms = True
    fits_float16 = False
    neutral = Llama.neutral | {"final_logit_softcapping": None}

    def embedding_scale(self) -> float:
        return math.sqrt(self.hidden)

    def default_type(self, layer: int) -> str:
        return WINDOW if (layer + 1) % self.config.count("sliding_window_pattern", 6) else FULL

    def blocks(self, layer: int) -> Iterator[BlockSpec]:
        for before, body, after in (
            ("input", self.mixer(layer), "post_attention"),
            ("pre_feedforward", self.feed_forward(layer), "post_feedforward"),
        ):
            norms = [self.norm(f"layers.{layer}.{name}_layernorm") for name in (before, after)]
            yield BlockSpec(norms[0], body, norms[1])

    def mixer(self, layer: int) -> Body:
        scale = self.config.number("query_pre_attn_scalar") ** -0.5
        return replace(self.attention(layer, self.config), scale=scale)

    def rope_settings(self, layer_type: str) -> Settings:
        config = self.config
        by_type = config.section("rope_parameters")
        if by_type.values.keys() - {FULL, WINDOW}:
            config.refuse("rope_parameters", f"its keys must be {FULL} and {WINDOW}")
        rope = by_type.section(layer_type)
        if layer_type == WINDOW:
            return self.complete_rope(rope, config.number("rope_local_base_freq", 1e4))
        if "rope_scaling" in config:
            rope = config.section("rope_scaling").over(rope.values)
        return self.complete_rope(rope, config.number("rope_theta", 1e6))


class Gemma4(Gemma3):
    """Full layers have larger heads. By size, it adds shared KV, per-layer inputs or experts."""

    norm_offset = 0.0
    partial_rope = True
    neutral = Gemma3.neutral | {
        "per_layer_config": None,
        "use_bidirectional_attention": (False, "vision"),
    }

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.types[-1] = FULL  # as transformers has it, whatever the config says
        self.first_borrower = self.layers - config.size("num_kv_shared_layers")
        if self.first_borrower < 1 or set(self.types[: self.first_borrower]) != set(self.types):
            config.refuse("num_kv_shared_layers", "each type of layer must first store its own KV")
        self.input_width = config.size("hidden_size_per_layer_input")
        if self.input_width:
            config.count("hidden_size_per_layer_input", multiple_of=32)

    def default_type(self, layer: int) -> str:
        return WINDOW if (layer + 1) % 6 else FULL

    def rope_settings(self, layer_type: str) -> Settings:
        return self.complete_rope(self.config.section("rope_parameters").section(layer_type), None)

    def layer_embedding(self) -> LayerEmbeddingSpec | None:
        if not self.input_width:
            return None
        rows = self.config.count("vocab_size_per_layer_input", 262_144)
        if rows < self.config.count("vocab_size"):
            self.config.refuse("vocab_size_per_layer_input", "it must cover the vocabulary")
        width = self.layers * self.input_width
        norm = self.norm("per_layer_projection_norm", self.input_width)
        return LayerEmbeddingSpec(
            table=MatrixSpec((Source("embed_tokens_per_layer", rows),), width, role="vocabulary"),
            table_scale=math.sqrt(self.input_width),
            projection=MatrixSpec((Source("per_layer_model_projection", width),), self.hidden),
            # The projection is to be divided by √hidden, which only the norm's epsilon can tell.
            norm=replace(norm, eps=norm.eps * self.hidden),
        )

    def blocks(self, layer: int) -> Iterator[BlockSpec]:
        module, blocks = f"layers.{layer}", list(super().blocks(layer))
        if width := self.input_width:
            gate = MatrixSpec((Source(f"{module}.per_layer_input_gate", width),), self.hidden)
            output = MatrixSpec((Source(f"{module}.per_layer_projection", self.hidden),), width)
            body = LayerInputSpec(layer, gate, output, self.activation)
            blocks.append(BlockSpec(None, body, self.norm(f"{module}.post_per_layer_input_norm")))
        yield from blocks[:-1]
        yield replace(blocks[-1], scale=VectorSpec(f"{module}.layer_scalar", (1,)))

    def mixer(self, layer: int) -> Body:
        kind = self.types[layer]
        plain = self.attention(layer, self.layer_settings(layer))
        queries, keys, values = plain.qkv.sources
        if kind == FULL and self.config.flag("attention_k_eq_v"):
            values = keys
        v_norm = NormSpec(None, plain.head_size, self.config.number("rms_norm_eps"))
        qkv = replace(plain.qkv, sources=(queries, keys, values))
        attention = replace(plain, scale=1.0, qkv=qkv, v_norm=v_norm)
        if rope_kind(self.rope_settings(kind)) == "proportional":
            attention = _turning_pairs_first(attention)
        else:
            self.rope_settings(kind).require("partial_rotary_factor", 1)
        if layer < self.first_borrower:
            return attention

        lender = max(index for index in range(self.first_borrower) if self.types[index] == kind)
        lent = self.attention(lender, self.layer_settings(lender))
        if (lent.kv_heads, lent.head_size) != (plain.kv_heads, plain.head_size):
            self.config.refuse("per_layer_config", "layers that share KV must have equal heads")
        return replace(
            attention,
            qkv=replace(qkv, sources=attention.qkv.sources[:1]),
            k_norm=None,
            v_norm=None,
            borrows=lender * (3 if self.input_width else 2),
        )

    def layer_settings(self, layer: int) -> Settings:
        config = self.config
        own: dict[str, Any] = {}
        if "per_layer_config" in config:
            by_layer = config.section("per_layer_config")
            for key in by_layer.values:
                overrides = by_layer.section(key).values
                if not key.isdecimal() or overrides.keys() - {"head_dim", "num_key_value_heads"}:
                    by_layer.refuse(key, "a layer may set only head_dim and num_key_value_heads")
                if int(key) == layer:
                    own = dict(overrides)
        elif self.types[layer] == FULL:
            own["head_dim"] = config.count("global_head_dim", 512, multiple_of=32)
            if config.flag("attention_k_eq_v") and "num_global_key_value_heads" in config:
                own["num_key_value_heads"] = config.count("num_global_key_value_heads")
        return dataclasses.replace(config, values={**config.values, **own})

    def feed_forward(self, layer: int) -> Body:
        module = f"layers.{layer}"
        doubled = self.config.flag("use_double_wide_mlp") and layer >= self.first_borrower
        mlp = self.mlp(f"{module}.mlp", "intermediate_size", 2 if doubled else 1)
        if not self.config.flag("enable_moe_block"):
            return mlp
        router = f"{module}.router"
        experts = self.experts(
            f"{module}.experts", f"{router}.proj", "num_experts", "top_k_experts"
        )
        scales = VectorSpec(f"{router}.per_expert_scale", (experts.count,))
        eps = self.config.number("rms_norm_eps")
        return ParallelSpec(
            mlp=mlp,
            experts=replace(experts, scales=scales),
            router_norm=NormSpec(f"{router}.scale", self.hidden, eps, factor=self.hidden**-0.5),
            experts_norm=self.norm(f"{module}.pre_feedforward_layernorm_2"),
            mlp_post_norm=self.norm(f"{module}.post_feedforward_layernorm_1"),
            experts_post_norm=self.norm(f"{module}.post_feedforward_layernorm_2"),
        )


def _turning_pairs_first(attention: AttentionSpec) -> AttentionSpec:
    """Reorders each head of the queries and keys alike, which leaves their products as they are.

    Proportional RoPE turns the start of each half of a head. The kernels turn the start of a head.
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
