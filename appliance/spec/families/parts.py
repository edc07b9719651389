"""Builds the parts that families share, from the config keys that they name alike."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from appliance.spec.blocks import (
    Activation,
    AttentionSpec,
    BlockSpec,
    Body,
    ExpertsSpec,
    MatrixSpec,
    MlpActivation,
    MlpSpec,
    NormSpec,
    Source,
    VectorSpec,
)
from appliance.spec.model import ModelSpec
from appliance.spec.rope import read_rope, stretched_context
from appliance.spec.settings import Settings

FULL, WINDOW, RECURRENT = "full_attention", "sliding_attention", "linear_attention"

_OLDER_LAYER_TYPES = {"attention": FULL, "mamba": RECURRENT}
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_MAX_LAYERS = 1024
_MAX_HEADS = 256
_MAX_EXPERTS = 512
_MAX_CHOSEN = 32


class Family(NamedTuple):
    describe: Callable[[Settings], ModelSpec]
    # These are the values that transformers gives to absent keys. Published configs rely on them.
    defaults: Mapping[str, Any]
    reads: tuple[str, ...] = ()  # the family implements these keys, which other families refuse
    has_rope_by_layer_type: bool = False  # `rope_parameters` holds a table for each type of layer


class Parts:
    """`norm_offset` is added to each norm's stored weight, as Gemma 3 requires.

    `mlp_activation` overrides the activation that the config names for the MLPs.
    """

    def __init__(
        self,
        config: Settings,
        *,
        activation_key: str = "hidden_act",
        default_activation: str = "silu",
        mlp_activation: MlpActivation | None = None,
        eps_key: str = "rms_norm_eps",
        norm_offset: float = 0.0,
    ) -> None:
        self.config = config
        self.hidden = config.count("hidden_size", multiple_of=32)
        self.layers = config.count("num_hidden_layers", most=_MAX_LAYERS)
        config.require(activation_key, *_ACTIVATIONS)
        self.activation = _ACTIVATIONS[config.get(activation_key, str, default_activation)]
        self._mlp_activation = mlp_activation or self.activation
        self._eps_key, self._norm_offset = eps_key, norm_offset

    def layer_types(self, allowed: tuple[str, ...], default: Callable[[int], str]) -> list[str]:
        """Returns the types that the config lists, or else those of the family's `default`."""
        config = self.config
        types = config.get("layer_types", list[str], []) or [*map(default, range(self.layers))]
        types = [_OLDER_LAYER_TYPES.get(kind, kind) for kind in types]
        if len(types) != self.layers:
            config.refuse("layer_types", f"it must name {self.layers} layers")
        for kind in types:
            if kind not in allowed:
                config.refuse("layer_types", f"it must be {' or '.join(allowed)}", kind)
        return types

    def rope(self, *, partial: bool = False) -> Settings:
        """Returns the RoPE parameters of a family that has one set of them for all layers."""
        config = self.config
        key = "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
        rope = config.section(key)
        if FULL in rope or WINDOW in rope:
            config.refuse("rope_parameters", "this family has one set for all layers")
        return self.complete_rope(rope, config.number("rope_theta"), partial=partial)

    def complete_rope(self, rope: Settings, theta: float | None, *, partial: bool) -> Settings:
        """Adds the defaults. Unless `partial` is set, RoPE must rotate the whole of a head."""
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
        if not partial:
            rope.require("partial_rotary_factor", 1)
        return rope

    def norm(self, module: str, width: int | None = None) -> NormSpec:
        eps = self.config.number(self._eps_key)
        return NormSpec(f"{module}.weight", width or self.hidden, eps, self._norm_offset)

    def attention(
        self,
        layer: int,
        layer_type: str,
        rope: Settings | None,
        *,
        name: str = "self_attn",
        head_norms: bool = False,
        biases: tuple[bool, bool] | None = None,
        config: Settings | None = None,
    ) -> AttentionSpec:
        """`biases` says whether qkv and the output have one. `config` replaces the model's."""
        module, config = f"layers.{layer}.{name}", config or self.config
        heads = config.count("num_attention_heads", most=_MAX_HEADS)
        kv_heads = config.count("num_key_value_heads", heads)
        if heads % kv_heads:
            config.refuse("num_key_value_heads", f"it must divide the {heads} query heads")
        size = config.count("head_dim", max(1, self.hidden // heads), multiple_of=32, most=512)
        qkv = (
            Source(f"{module}.q_proj", heads * size),
            Source(f"{module}.k_proj", kv_heads * size),
            Source(f"{module}.v_proj", kv_heads * size),
        )
        output = (Source(f"{module}.o_proj", self.hidden),)
        qkv_bias, output_bias = biases or (config.flag("attention_bias"),) * 2
        return AttentionSpec(
            heads=heads,
            kv_heads=kv_heads,
            head_size=size,
            scale=size**-0.5,
            window=config.count("sliding_window") if layer_type == WINDOW else 0,
            rope=read_rope(rope, size) if rope else None,
            qkv=MatrixSpec(qkv, self.hidden, qkv_bias, role="qkv"),
            output=MatrixSpec(output, heads * size, output_bias),
            q_norm=self.norm(f"{module}.q_norm", size) if head_norms else None,
            k_norm=self.norm(f"{module}.k_norm", size) if head_norms else None,
        )

    def mlp(
        self, layer: int, name: str = "mlp", width_key: str = "intermediate_size", widen: int = 1
    ) -> MlpSpec:
        width = self.config.count(width_key, multiple_of=32) * widen
        module, bias = f"layers.{layer}.{name}", self.config.flag("mlp_bias")
        return MlpSpec.named(module, self.hidden, width, self._mlp_activation, bias)

    def experts(
        self,
        module: str,
        router: str,
        count_key: str,
        chosen_key: str = "num_experts_per_tok",
        width_key: str = "moe_intermediate_size",
    ) -> ExpertsSpec:
        count = self.config.count(count_key, most=_MAX_EXPERTS)
        chosen = self.config.count(chosen_key, most=min(count, _MAX_CHOSEN))
        width = self.config.count(width_key, multiple_of=32)
        scores = MatrixSpec((Source(router, count),), self.hidden, role="scores")
        return ExpertsSpec(module, count, chosen, width, self._mlp_activation, scores)

    def sigmoid_experts(self, module: str) -> ExpertsSpec:
        """Describes experts with DeepSeek-V3's router, which must be free to choose any of them."""
        config = self.config
        if config.count("topk_group", 1) != config.count("n_group", 1):
            config.refuse("n_group", "routing within some groups of experts is not implemented")
        experts = self.experts(f"{module}.experts", f"{module}.gate", "n_routed_experts")
        return replace(
            experts,
            normalize=config.flag("norm_topk_prob", True),
            factor=config.number("routed_scaling_factor", 1.0),
            choice_bias=VectorSpec(f"{module}.gate.e_score_correction_bias", (experts.count,)),
        )

    def pre_norm(self, layer: int, mixer: Body, feed_forward: Body) -> list[BlockSpec]:
        """Returns the usual layer: two residual blocks, each with a norm before its body."""
        return [
            BlockSpec(self.norm(f"layers.{layer}.input_layernorm"), mixer),
            BlockSpec(self.norm(f"layers.{layer}.post_attention_layernorm"), feed_forward),
        ]

    def model(
        self,
        layers: Iterable[list[BlockSpec]],
        *ropes: Settings,
        embedding: str = "embed_tokens",
        norm: str = "norm",
    ) -> ModelSpec:
        """Puts the layers between an embedding and a head. `load_spec` fills in the rest."""
        vocab_size = self.config.count("vocab_size")
        context = max(
            [self.config.count("max_position_embeddings"), *map(stretched_context, ropes)]
        )

        def vocabulary(module: str) -> MatrixSpec:
            return MatrixSpec((Source(module, vocab_size),), self.hidden, role="vocabulary")

        def without_unused_window(block: BlockSpec) -> BlockSpec:
            if isinstance(block.body, AttentionSpec) and block.body.window >= context:
                return replace(block, body=replace(block.body, window=0))
            return block

        return ModelSpec(
            vocab_size=vocab_size,
            hidden_size=self.hidden,
            layers=self.layers,
            max_context=context,
            embedding=vocabulary(embedding),
            blocks=tuple(without_unused_window(block) for layer in layers for block in layer),
            norm=self.norm(norm),
            head=vocabulary("lm_head"),
        )
