"""How the Qwen families differ from Llama."""

from msgspec.structs import replace

from appliance.spec.blocks import (
    AttentionSpec,
    Body,
    DeltaNetSpec,
    MatrixSpec,
    Source,
    VectorSpec,
)
from appliance.spec.llama import DELTA, FULL, WINDOW, Llama


class Qwen2(Llama):
    layer_types = (FULL, WINDOW)

    def default_type(self, layer: int) -> str:
        slides = self.config.flag("use_sliding_window") and "sliding_window" in self.config
        return WINDOW if slides and layer >= self.first_window_layer() else FULL

    def first_window_layer(self) -> int:
        return self.config.size("max_window_layers")

    def biases(self) -> tuple[bool, bool]:
        return True, False


class Qwen3(Qwen2):
    head_norms = True

    def biases(self) -> tuple[bool, bool]:
        return Llama.biases(self)


class Qwen3Moe(Qwen3):
    def first_window_layer(self) -> int:
        return 0

    def feed_forward(self, layer: int) -> Body:
        config, module = self.config, f"layers.{layer}.mlp"
        dense = layer in config.get("mlp_only_layers", list[int], [])
        if dense or (layer + 1) % config.count("decoder_sparse_step", 1):
            return super().feed_forward(layer)
        count = "num_local_experts" if "num_local_experts" in config else "num_experts"
        experts = self.experts(f"{module}.experts", f"{module}.gate", count, "num_experts_per_tok")
        return replace(experts, normalize=config.flag("norm_topk_prob"))


class Qwen35(Llama):
    """Three gated delta nets to each gated attention layer.

    Its multimodal RoPE gives text the same position on all three axes, which is plain RoPE.
    """

    layer_types = (FULL, DELTA)
    norm_offset = 1.0
    head_norms = True
    partial_rope = True
    neutral = Llama.neutral | {
        "attn_output_gate": (True,),
        "output_gate_type": ("silu", "swish"),
        "hidden_act": ("silu", "swish"),
        "mlp_only_layers": ([],),
        "norm_topk_prob": (True,),
    }

    def default_type(self, layer: int) -> str:
        return DELTA if (layer + 1) % self.config.count("full_attention_interval", 4) else FULL

    def mixer(self, layer: int) -> Body:
        return self.delta_net(layer) if self.types[layer] == DELTA else self.gated_attention(layer)

    def gated_attention(self, layer: int) -> AttentionSpec:
        """The checkpoint has each head's gate after its query. The gates move to the end."""
        plain = self.attention(layer, self.config)
        (queries, *keys_and_values), size = plain.qkv.sources, plain.head_size
        rows = range(2 * queries.outputs)
        queries, gates = (
            Source(queries.module, len(rows), tuple(row for row in rows if row // size % 2 == half))
            for half in (0, 1)
        )
        qkv = replace(plain.qkv, sources=(queries, *keys_and_values, gates))
        return replace(plain, qkv=qkv, gated=True)

    def delta_net(self, layer: int) -> DeltaNetSpec:
        config, module = self.config, f"layers.{layer}.linear_attn"
        key_heads = config.count("linear_num_key_heads")
        value_heads = config.count("linear_num_value_heads", multiple_of=key_heads)
        config.require("linear_conv_kernel_dim", 2, 3, 4)
        for key in ("linear_key_head_dim", "linear_value_head_dim"):
            config.require(key, *range(32, 257, 32))
        key_size = config.count("linear_key_head_dim")
        value_size = config.count("linear_value_head_dim")
        values = value_heads * value_size
        channels = 2 * key_heads * key_size + values
        qkvz = Source(f"{module}.in_proj_qkv", channels), Source(f"{module}.in_proj_z", values)
        gates = tuple(Source(f"{module}.in_proj_{gate}", value_heads) for gate in "ba")
        taps = (channels, 1, config.count("linear_conv_kernel_dim"))
        return DeltaNetSpec(
            key_heads=key_heads,
            value_heads=value_heads,
            key_size=key_size,
            value_size=value_size,
            qkvz=MatrixSpec(qkvz, self.hidden),
            gates=MatrixSpec(gates, self.hidden, role="scores"),
            output=MatrixSpec((Source(f"{module}.out_proj", self.hidden),), values),
            taps=VectorSpec(f"{module}.conv1d.weight", taps),
            log_decay=VectorSpec(f"{module}.A_log", (value_heads,)),
            decay_bias=VectorSpec(f"{module}.dt_bias", (value_heads,)),
            norm=replace(self.norm(f"{module}.norm", value_size), offset=0.0),
        )


class Qwen35Moe(Qwen35):
    def feed_forward(self, layer: int) -> Body:
        module = f"layers.{layer}.mlp"
        experts = self.experts(
            f"{module}.experts", f"{module}.gate", "num_experts", "num_experts_per_tok"
        )
        sources = (*experts.router.sources, Source(f"{module}.shared_expert_gate", 1))
        shared = self.mlp(f"{module}.shared_expert", "shared_expert_intermediate_size")
        return replace(experts, router=replace(experts.router, sources=sources), shared=shared)
