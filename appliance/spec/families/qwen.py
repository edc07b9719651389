"""The decoders of Qwen2, Qwen3, Qwen3-Next and Qwen3.5, dense or with experts."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from appliance.spec.blocks import (
    AttentionSpec,
    BlockSpec,
    Body,
    DeltaNetSpec,
    ExpertsSpec,
    MatrixSpec,
    Source,
    VectorSpec,
)
from appliance.spec.families.parts import FULL, RECURRENT, WINDOW, Family, Parts
from appliance.spec.model import ModelSpec
from appliance.spec.settings import Settings

FeedForward = Callable[[Parts, int], Body]


def qwen3_vl_moe(config: Settings) -> ModelSpec:
    config.require("norm_topk_prob", True)
    return _attention_only(config, _experts_or_mlp, head_norms=True)


def _attention_only(
    config: Settings,
    feed_forward: FeedForward = Parts.mlp,
    *,
    all_may_slide: bool = False,
    head_norms: bool = False,
    biases: tuple[bool, bool] | None = None,
) -> ModelSpec:
    parts = Parts(config)
    slides = config.flag("use_sliding_window") and "sliding_window" in config
    first_window = config.size("max_window_layers") if slides and not all_may_slide else 0
    types = parts.layer_types(
        (FULL, WINDOW), lambda layer: WINDOW if slides and layer >= first_window else FULL
    )
    rope = parts.rope()

    def blocks(layer: int) -> list[BlockSpec]:
        mixer = parts.attention(layer, types[layer], rope, head_norms=head_norms, biases=biases)
        return parts.pre_norm(layer, mixer, feed_forward(parts, layer))

    return parts.model(map(blocks, range(parts.layers)), rope)


def _hybrid(config: Settings, feed_forward: FeedForward, *, by_key_head: bool = False) -> ModelSpec:
    """By default, every fourth layer has gated attention, and the others a gated delta net."""
    config.require("attn_output_gate", True)
    config.require("output_gate_type", "silu", "swish")
    config.require("hidden_act", "silu", "swish")
    config.require("mlp_only_layers", [])
    config.require("decoder_sparse_step", 1)
    config.require("norm_topk_prob", True)
    parts = Parts(config, norm_offset=1.0)
    types = parts.layer_types(
        (FULL, RECURRENT),
        lambda n: RECURRENT if (n + 1) % config.count("full_attention_interval", 4) else FULL,
    )
    rope = parts.rope(partial=True)

    def mixer(layer: int) -> Body:
        if types[layer] == RECURRENT:
            net = _delta_net(parts, layer)
            return _stored_by_key_head(net, f"layers.{layer}.linear_attn") if by_key_head else net
        return _with_gates(parts.attention(layer, FULL, rope, head_norms=True))

    layers = [parts.pre_norm(n, mixer(n), feed_forward(parts, n)) for n in range(parts.layers)]
    return parts.model(layers, rope)


def _experts_or_mlp(parts: Parts, layer: int) -> Body:
    config, module = parts.config, f"layers.{layer}.mlp"
    dense = layer in config.get("mlp_only_layers", list[int], [])
    if dense or (layer + 1) % config.count("decoder_sparse_step", 1):
        return parts.mlp(layer)
    count = "num_local_experts" if "num_local_experts" in config else "num_experts"
    experts = parts.experts(f"{module}.experts", f"{module}.gate", count)
    return replace(experts, normalize=config.flag("norm_topk_prob"))


def _experts_with_a_shared_one(parts: Parts, layer: int) -> ExpertsSpec:
    module = f"layers.{layer}.mlp"
    experts = parts.experts(f"{module}.experts", f"{module}.gate", "num_experts")
    sources = (*experts.router.sources, Source(f"{module}.shared_expert_gate", 1))
    shared = parts.mlp(layer, "mlp.shared_expert", "shared_expert_intermediate_size")
    return replace(experts, router=replace(experts.router, sources=sources), shared=shared)


def _with_gates(plain: AttentionSpec) -> AttentionSpec:
    """The checkpoint has each head's gate after its query. The gates move to the end."""
    (queries, *keys_and_values), size = plain.qkv.sources, plain.head_size
    rows = range(2 * queries.outputs)
    queries, gates = (
        Source(queries.module, len(rows), tuple(row for row in rows if row // size % 2 == half))
        for half in (0, 1)
    )
    qkv = replace(plain.qkv, sources=(queries, *keys_and_values, gates))
    return replace(plain, qkv=qkv, gated=True)


def _delta_net(parts: Parts, layer: int) -> DeltaNetSpec:
    config, module = parts.config, f"layers.{layer}.linear_attn"
    key_heads = config.count("linear_num_key_heads", most=256)
    value_heads = config.count("linear_num_value_heads", multiple_of=key_heads, most=256)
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
        qkvz=MatrixSpec(qkvz, parts.hidden),
        gates=MatrixSpec(gates, parts.hidden, role="scores"),
        output=MatrixSpec((Source(f"{module}.out_proj", parts.hidden),), values),
        taps=VectorSpec(f"{module}.conv1d.weight", taps),
        log_decay=VectorSpec(f"{module}.A_log", (value_heads,)),
        decay_bias=VectorSpec(f"{module}.dt_bias", (value_heads,)),
        norm=replace(parts.norm(f"{module}.norm", value_size), offset=0.0),
    )


def _stored_by_key_head(net: DeltaNetSpec, module: str) -> DeltaNetSpec:
    """Qwen3-Next stores each fused matrix with its rows grouped by key head. This ungroups them."""

    def gathered(matrix: MatrixSpec, name: str, *heights: int) -> MatrixSpec:
        part_of = [part for part, height in enumerate(heights) for _ in range(height)]
        rows = sorted(range(matrix.outputs), key=lambda row: part_of[row % len(part_of)])
        return replace(matrix, sources=(Source(f"{module}.{name}", len(rows), tuple(rows)),))

    heads = net.value_heads // net.key_heads
    keys, values = net.key_size, heads * net.value_size
    qkvz = gathered(net.qkvz, "in_proj_qkvz", keys, keys, values, values)
    return replace(net, qkvz=qkvz, gates=gathered(net.gates, "in_proj_ba", heads, heads))


qwen2 = partial(_attention_only, biases=(True, False))
qwen3 = partial(_attention_only, head_norms=True)
qwen3_moe = partial(qwen3, feed_forward=_experts_or_mlp, all_may_slide=True)
qwen3_5 = partial(_hybrid, feed_forward=Parts.mlp)
qwen3_5_moe = partial(_hybrid, feed_forward=_experts_with_a_shared_one)
qwen3_next = partial(qwen3_5_moe, by_key_head=True)

_COMMON = {"max_position_embeddings": 32_768, "rms_norm_eps": 1e-6, "rope_theta": 1e4}
_QWEN2 = _COMMON | {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_QWEN3_5 = _COMMON | {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_QWEN2_VL = _QWEN2 | {
    "max_window_layers": 80,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
}
_QWEN3_VL = _COMMON | {"max_position_embeddings": 128_000, "rope_theta": 5e5}
FAMILIES = {
    "qwen2": Family(qwen2, _QWEN2),
    "qwen3": Family(qwen3, _QWEN2 | {"head_dim": 128}),
    "qwen3_moe": Family(qwen3_moe, _QWEN2 | {"num_key_value_heads": 4}),
    "qwen2_vl": Family(qwen2, _QWEN2_VL),
    "qwen2_5_vl": Family(qwen2, _QWEN2_VL),
    "qwen3_vl": Family(qwen3, _QWEN3_VL | {"head_dim": 128, "num_key_value_heads": 32}),
    "qwen3_vl_moe": Family(
        qwen3_vl_moe, _QWEN3_VL | {"norm_topk_prob": True, "num_key_value_heads": 16}
    ),
    "qwen3_next": Family(qwen3_next, _QWEN3_5 | {"num_key_value_heads": 2}),
    "qwen3_5": Family(qwen3_5, _QWEN3_5 | {"num_key_value_heads": 4}),
    "qwen3_5_moe": Family(qwen3_5_moe, _QWEN3_5 | {"num_key_value_heads": 2}),
}
