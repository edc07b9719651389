"""Llama's config as blocks, and its closest kin. Every other family states how it differs."""

from collections.abc import Iterator
from typing import ClassVar

from msgspec.structs import replace

from appliance.spec.blocks import (
    Activation,
    AttentionSpec,
    BlockSpec,
    Body,
    ExpertsSpec,
    LayerEmbeddingSpec,
    MatrixSpec,
    MlpSpec,
    NormSpec,
    Source,
)
from appliance.spec.formats import Format
from appliance.spec.model import ModelSpec
from appliance.spec.rope import read_rope, stretched_context
from appliance.spec.settings import Settings

FULL, WINDOW, DELTA = "full_attention", "sliding_attention", "linear_attention"

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_MAX_LAYERS = 1024
_MAX_HEADS = 256
_MAX_EXPERTS = 512
_MAX_CHOSEN = 16


class Llama:
    layer_types: ClassVar[tuple[str, ...]] = (FULL,)
    activation_key: ClassVar[tuple[str, str]] = ("hidden_act", "silu")
    norm_offset: ClassVar[float] = 0.0  # 1 where a norm's weight is stored less one
    head_norms: ClassVar[bool] = False
    partial_rope: ClassVar[bool] = False
    fits_float16: ClassVar[bool] = True
    # Keys that would change the result, with the values that do not. None: the family reads it.
    neutral: ClassVar[dict[str, tuple[object, ...] | None]] = {
        "attn_logit_softcapping": (),
        "dual_chunk_attention_config": (),
        "final_logit_softcapping": (),
        "is_causal": (True,),
        "per_layer_config": ({},),
        "rope_interleaved": (False,),
        "use_bidirectional_attention": (False,),
    }

    def __init__(self, config: Settings) -> None:
        for key, allowed in self.neutral.items():
            if allowed is not None:
                config.require(key, *allowed)
        self.config = config
        self.hidden = config.count("hidden_size", multiple_of=32)
        self.layers = config.count("num_hidden_layers", most=_MAX_LAYERS)
        key, default = self.activation_key
        config.require(key, *_ACTIVATIONS)
        self.activation = _ACTIVATIONS[config.get(key, str, default)]
        self.types = config.get("layer_types", list[str], []) or [
            self.default_type(layer) for layer in range(self.layers)
        ]
        if len(self.types) != self.layers:
            config.refuse("layer_types", f"it must name {self.layers} layers")
        for kind in self.types:
            if kind not in self.layer_types:
                config.refuse("layer_types", f"it must be {' or '.join(self.layer_types)}", kind)
        self.context = max(
            config.count("max_position_embeddings"),
            *(stretched_context(self.rope_settings(kind)) for kind in self.types),
        )

    def model(self, family: str, tied: bool, half: bool, stored_as: Format | None) -> ModelSpec:
        vocab_size = self.config.count("vocab_size")

        def vocabulary(module: str) -> MatrixSpec:
            return MatrixSpec((Source(module, vocab_size),), self.hidden, role="vocabulary")

        return ModelSpec(
            family=family,
            vocab_size=vocab_size,
            hidden_size=self.hidden,
            layers=self.layers,
            max_context=self.context,
            dtype="float16" if half and self.fits_float16 else "bfloat16",
            embedding=vocabulary("embed_tokens"),
            embedding_scale=self.embedding_scale(),
            layer_embedding=self.layer_embedding(),
            blocks=tuple(block for layer in range(self.layers) for block in self.blocks(layer)),
            norm=self.norm("norm"),
            head=None if tied else vocabulary("lm_head"),
            logit_cap=self.config.number("final_logit_softcapping", 0.0),
            format=stored_as,
        )

    def embedding_scale(self) -> float:
        return 1.0

    def layer_embedding(self) -> LayerEmbeddingSpec | None:
        return None

    def default_type(self, layer: int) -> str:
        return FULL

    def blocks(self, layer: int) -> Iterator[BlockSpec]:
        yield BlockSpec(self.norm(f"layers.{layer}.input_layernorm"), self.mixer(layer))
        norm = self.norm(f"layers.{layer}.post_attention_layernorm")
        yield BlockSpec(norm, self.feed_forward(layer))

    def mixer(self, layer: int) -> Body:
        return self.attention(layer, self.config)

    def feed_forward(self, layer: int) -> Body:
        return self.mlp(f"layers.{layer}.mlp", "intermediate_size")

    def norm(self, module: str, width: int | None = None) -> NormSpec:
        eps = self.config.number("rms_norm_eps")
        return NormSpec(f"{module}.weight", width or self.hidden, eps, self.norm_offset)

    def biases(self) -> tuple[bool, bool]:
        """Whether the projections into and out of attention have them."""
        return (self.config.flag("attention_bias"),) * 2

    def attention(self, layer: int, config: Settings) -> AttentionSpec:
        module, heads = (
            f"layers.{layer}.self_attn",
            config.count("num_attention_heads", most=_MAX_HEADS),
        )
        kv_heads = config.count("num_key_value_heads", heads)
        if heads % kv_heads:
            config.refuse("num_key_value_heads", f"it must divide the {heads} query heads")
        size = config.count("head_dim", max(1, self.hidden // heads), multiple_of=32, most=512)
        window = config.count("sliding_window") if self.types[layer] == WINDOW else 0
        qkv = (
            Source(f"{module}.q_proj", heads * size),
            Source(f"{module}.k_proj", kv_heads * size),
            Source(f"{module}.v_proj", kv_heads * size),
        )
        qkv_bias, output_bias = self.biases()
        return AttentionSpec(
            heads=heads,
            kv_heads=kv_heads,
            head_size=size,
            scale=size**-0.5,
            window=window if window < self.context else 0,
            rope=read_rope(self.rope_settings(self.types[layer]), size),
            qkv=MatrixSpec(qkv, self.hidden, qkv_bias, role="qkv"),
            output=MatrixSpec(
                (Source(f"{module}.o_proj", self.hidden),), heads * size, output_bias
            ),
            q_norm=self.norm(f"{module}.q_norm", size) if self.head_norms else None,
            k_norm=self.norm(f"{module}.k_norm", size) if self.head_norms else None,
        )

    def rope_settings(self, layer_type: str) -> Settings:
        """The RoPE parameters, from either the present layout of the config or the older one."""
        config = self.config
        rope = config.section(
            "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
        )
        if FULL in rope or WINDOW in rope:
            config.refuse("rope_parameters", "this family has one set for all layers")
        return self.complete_rope(rope, config.number("rope_theta"))

    def complete_rope(self, rope: Settings, theta: float | None) -> Settings:
        context = self.config.count("max_position_embeddings")
        original = self.config.count("original_max_position_embeddings", context)
        rope = rope.over(
            {
                "rope_theta": theta,
                "partial_rotary_factor": self.config.number("partial_rotary_factor", 1.0),
                "max_position_embeddings": context,
                "original_max_position_embeddings": original,
            }
        )
        if not self.partial_rope:
            rope.require("partial_rotary_factor", 1)
        return rope

    def mlp(self, module: str, width_key: str, widen: int = 1) -> MlpSpec:
        width = self.config.count(width_key, multiple_of=32) * widen
        return MlpSpec.named(
            module, self.hidden, width, self.activation, self.config.flag("mlp_bias")
        )

    def experts(self, module: str, router: str, count_key: str, chosen_key: str) -> ExpertsSpec:
        count = self.config.count(count_key, most=_MAX_EXPERTS)
        chosen = self.config.count(chosen_key, most=min(count, _MAX_CHOSEN))
        width = self.config.count("moe_intermediate_size", multiple_of=32)
        scores = MatrixSpec((Source(router, count),), self.hidden, role="scores")
        return ExpertsSpec(module, count, chosen, width, self.activation, scores)


class Mistral(Llama):
    layer_types = (FULL, WINDOW)

    def default_type(self, layer: int) -> str:
        return WINDOW if "sliding_window" in self.config else FULL


class SmolLM3(Llama):
    """Every fourth layer has no RoPE."""

    layer_types = (FULL, WINDOW)

    def default_type(self, layer: int) -> str:
        slides = self.config.flag("use_sliding_window") and "sliding_window" in self.config
        return WINDOW if slides and not self.rotates(layer) else FULL

    def mixer(self, layer: int) -> Body:
        attention = self.attention(layer, self.config)
        return attention if self.rotates(layer) else replace(attention, rope=None)

    def rotates(self, layer: int) -> bool:
        if "no_rope_layers" not in self.config:
            return (layer + 1) % self.config.count("no_rope_layer_interval", 4) != 0
        uses_rope = self.config.get("no_rope_layers", list[int])  # despite its name
        if len(uses_rope) < self.layers:
            self.config.refuse("no_rope_layers", f"it must name {self.layers} layers")
        return bool(uses_rope[layer])
