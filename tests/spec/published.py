"""Configs with the sizes and the layout of published models, cut down to the keys that matter."""

import json

_LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "rms_norm_eps": 1e-5}
_QWEN = {"vocab_size": 151_936, "rope_theta": 1e6, "torch_dtype": "bfloat16", "rope_scaling": None}
_QWEN35 = {
    "vocab_size": 248_320,
    "max_position_embeddings": 262_144,
    "head_dim": 256,
    "full_attention_interval": 4,
    "attn_output_gate": True,
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000_000,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
_GEMMA4 = {
    "model_type": "gemma4_text",
    "final_logit_softcapping": 30.0,
    "global_head_dim": 512,
    "max_position_embeddings": 262_144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "use_bidirectional_attention": "vision",
}
_NEMOTRON = {
    "model_type": "nemotron_h",
    "vocab_size": 131_072,
    "max_position_embeddings": 131_072,
    "mamba_num_heads": 128,
}


def _sizes(hidden, layers, heads, kv_heads, width=None):
    sizes = {
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }
    return sizes | ({"intermediate_size": width} if width else {})


CONFIGS = {
    "Llama-2-7B": _LLAMA
    | _sizes(4096, 32, 32, None, 11_008)
    | {"vocab_size": 32_000, "max_position_embeddings": 4096, "torch_dtype": "float16"},
    "Llama-3.1-8B": _LLAMA
    | _sizes(4096, 32, 32, 8, 14_336)
    | {
        "vocab_size": 128_256,
        "max_position_embeddings": 131_072,
        "rope_theta": 500_000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
    "Mistral-7B-v0.1": _sizes(4096, 32, 32, 8, 14_336)
    | {"model_type": "mistral", "vocab_size": 32_000, "max_position_embeddings": 32_768},
    "Mistral-Nemo": _sizes(5120, 40, 32, 8, 14_336)
    | {"model_type": "mistral", "vocab_size": 131_072, "head_dim": 128, "sliding_window": None},
    "SmolLM3-3B": _sizes(2048, 36, 16, 4, 11_008)
    | {"model_type": "smollm3", "vocab_size": 128_256},
    "Qwen2.5-7B": _QWEN
    | _sizes(3584, 28, 28, 4, 18_944)
    | {"model_type": "qwen2", "sliding_window": 131_072, "use_sliding_window": False},
    "Qwen3-8B with YaRN": _QWEN
    | _sizes(4096, 36, 32, 8, 12_288)
    | {
        "model_type": "qwen3",
        "max_position_embeddings": 40_960,
        "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768},
    },
    "Qwen3-30B-A3B": _QWEN
    | _sizes(2048, 48, 32, 4, 6144)
    | {
        "model_type": "qwen3_moe",
        "head_dim": 128,
        "max_position_embeddings": 40_960,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "gemma-3-4b": {
        "model_type": "gemma3",
        "architectures": ["Gemma3ForConditionalGeneration"],
        "text_config": {
            "model_type": "gemma3_text",
            "hidden_size": 2560,
            "intermediate_size": 10_240,
            "num_hidden_layers": 34,
            "sliding_window": 1024,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    },
    "gemma-4-E2B": {
        "model_type": "gemma4",
        "text_config": _GEMMA4
        | _sizes(1536, 35, 8, 1, 6144)
        | {
            "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
            "max_position_embeddings": 131_072,
            "sliding_window": 512,
            "hidden_size_per_layer_input": 256,
            "attention_k_eq_v": False,
            "num_kv_shared_layers": 20,
            "use_double_wide_mlp": True,
        },
    },
    "gemma-4-26B-A4B": {
        "model_type": "gemma4",
        "text_config": _GEMMA4
        | _sizes(2816, 30, 16, 8, 2112)
        | {
            "num_global_key_value_heads": 2,
            "enable_moe_block": True,
            "num_experts": 128,
            "top_k_experts": 8,
            "moe_intermediate_size": 704,
        },
    },
    "gemma-4-31B": {
        "model_type": "gemma4",
        "text_config": _GEMMA4
        | _sizes(5376, 60, 32, 16, 21_504)
        | {"num_global_key_value_heads": 4},
    },
    "Qwen3.5-27B": {
        "model_type": "qwen3_5",
        "text_config": _QWEN35 | _sizes(5120, 64, 24, 4, 17_408) | {"linear_num_value_heads": 48},
    },
    "Qwen3.5-35B-A3B": {
        "model_type": "qwen3_5_moe",
        "text_config": _QWEN35
        | _sizes(2048, 40, 16, 2)
        | {
            "num_experts": 256,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 512,
            "shared_expert_intermediate_size": 512,
        },
    },
    "Qwen3-Next-80B": _QWEN
    | _sizes(2048, 48, 16, 2)
    | {
        "model_type": "qwen3_next",
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    "Qwen2.5-VL-7B": _QWEN
    | _sizes(3584, 28, 28, 4, 18_944)
    | {
        "model_type": "qwen2_5_vl",
        "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    },
    "Qwen3-VL-30B-A3B": {
        "model_type": "qwen3_vl_moe",
        "text_config": _QWEN
        | _sizes(2048, 48, 32, 4)
        | {
            "head_dim": 128,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
        },
    },
    "gpt-oss-20b": _sizes(2880, 24, 64, 8, 2880)
    | {"model_type": "gpt_oss", "vocab_size": 201_088, "num_local_experts": 32},
    "Nemotron-Nano-9B-v2": _NEMOTRON
    | _sizes(4480, 56, 40, 8, 15_680)
    | {
        "hybrid_override_pattern": "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-",
        "mamba_head_dim": 80,
    },
    "Nemotron-3-Nano": _NEMOTRON
    | _sizes(2688, 52, 32, 2)
    | {
        "hybrid_override_pattern": "E".join("ME" * count + "M*" for count in (2, 2, 2, 2, 2, 3))
        + "EMEMEMEME",
        "max_position_embeddings": 262_144,
        "mamba_num_heads": 64,
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
    },
    "Nemotron-3-Super": _NEMOTRON
    | _sizes(4096, 88, 32, 2)
    | {
        "hybrid_override_pattern": "E".join(
            "ME" * count + "M*" for count in (3, 3, 3, 4, 4, 4, 4, 3)
        )
        + "EMEMEMEME",
        "n_routed_experts": 512,
        "num_experts_per_tok": 22,
        "moe_intermediate_size": 2688,
        "moe_latent_size": 1024,
        "moe_shared_expert_intermediate_size": 5376,
    },
    "granite-4.0-h-small": _sizes(4096, 40, 32, 8, 768)
    | {
        "model_type": "granitemoehybrid",
        "vocab_size": 100_352,
        "layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4,
        "attention_multiplier": 1 / 128,
        "mamba_d_state": 128,
        "num_local_experts": 72,
        "num_experts_per_tok": 10,
        "shared_intermediate_size": 1536,
        "position_embedding_type": "nope",
        "tie_word_embeddings": True,
    },
    "GLM-4.5-Air": _sizes(4096, 46, 96, 8, 10_944)
    | {
        "model_type": "glm4_moe",
        "vocab_size": 151_552,
        "head_dim": 128,
        "attention_bias": True,
        "n_routed_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1408,
    },
    "Ministral-3-8B": _sizes(4096, 34, 32, 8, 14_336)
    | {"model_type": "ministral3", "vocab_size": 131_072},
    "Muse-Glimmer-30B": {
        "model_type": "muse_glimmer",
        "text_config": _sizes(6656, 52, 32, 2, 19_968)
        | {"vocab_size": 202_048, "rope_parameters": {"rope_type": "default", "rope_theta": 5e5}},
    },
    "Phi-4-mini": _sizes(3072, 32, 24, 8, 8192)
    | {
        "model_type": "phi3",
        "vocab_size": 200_064,
        "max_position_embeddings": 131_072,
        "partial_rotary_factor": 0.75,
        "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48},
        "tie_word_embeddings": True,
    },
}


def write_config(folder, name, *, outer=None, **changes):
    """`changes` go to the text model's config, and `outer` to the top level."""
    config = json.loads(json.dumps(CONFIGS[name]))
    config.get("text_config", config).update(changes)
    (folder / "config.json").write_text(json.dumps(config | (outer or {})))
    return folder
