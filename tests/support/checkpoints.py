"""Tiny random checkpoints of every family, saved by transformers, that a whole server can load.

    folder = save_checkpoint(tmp_path / "model", "gemma3", num_hidden_layers=6)
    expected = reference_logprobs(folder, tokens)

Every weight is exact in both bfloat16 and float16. The tokenizer has one token for each byte, whose
id is the byte, and then MARKERS.
"""

import json
import os
import re
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

torch.set_num_threads(1)  # on tensors this small, more threads only wait for each other

MARKERS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
END_OF_TEXT, TURN_START, TURN_END = range(256, 259)
VOCAB_SIZE = 272  # as in real checkpoints, a little more than the tokenizer has
WINDOW = 40
EXPERTS, CHOSEN = 8, 3

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "bos_token_id": END_OF_TEXT,
    "eos_token_id": TURN_END,
    "pad_token_id": END_OF_TEXT,
}
_EXPERTS = {"num_experts": EXPERTS, "moe_intermediate_size": 64}
_GEMMA = {"num_hidden_layers": 6, "num_attention_heads": 2, "sliding_window": WINDOW}
_GEMMA4 = _GEMMA | {
    "head_dim": 256,
    "final_logit_softcapping": 30.0,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
_QWEN35 = {
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_YARN = {"rope_type": "yarn", "factor": 256.0, "original_max_position_embeddings": 16}
# For routers with a bias: see `_rule_out_ties`.
_BIASED = {"num_experts_per_tok": CHOSEN + 1}
_SIGMOID = _BIASED | {
    "moe_intermediate_size": 64,
    "n_routed_experts": EXPERTS + 2,
    "routed_scaling_factor": 2.5,
}
_NEMOTRON = _SIGMOID | {
    "head_dim": 128,
    "num_key_value_heads": 1,
    "mamba_num_heads": 4,
    "n_groups": 2,
    "chunk_size": 16,
    "moe_shared_expert_intermediate_size": 96,
}
_GRANITE = {
    "attention_multiplier": 1 / 32,
    "embedding_multiplier": 12.0,
    "logits_scaling": 1.5,
    "residual_multiplier": 0.22,
    "rms_norm_eps": 0.05,  # large enough to matter
}
_GRANITE_EXPERTS = {
    "num_local_experts": EXPERTS,
    "num_experts_per_tok": CHOSEN,
    "intermediate_size": 64,
}
_GRANITE4 = _GRANITE | {
    "head_dim": 128,
    "mamba_n_heads": 4,
    "mamba_d_state": 128,
    "mamba_chunk_size": 16,
    "shared_intermediate_size": 96,
}
_QWEN_VL_ROPE = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [24, 20, 20]}
_QWEN_VL = {"head_dim": 128, "rope_parameters": _QWEN_VL_ROPE}
QWEN_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "depth": 1,
    "num_heads": 2,
    "out_hidden_size": 128,
}


def _longrope(pairs):
    """Its original context is shorter than any test's prompt."""
    rope = {
        "rope_type": "longrope",
        "short_factor": [1 + pair / 50 for pair in range(pairs)],
        "long_factor": [1.0 + pair for pair in range(pairs)],
    }
    return {"rope_scaling": rope, "original_max_position_embeddings": 16}


# Each family has a model type and its settings. From Qwen3-MoE on, the layer patterns and the head
# sizes are those of the published models.
FAMILIES = {
    "llama": ("llama", {"num_attention_heads": 2}),
    "llama3": ("llama", {"rope_parameters": _LLAMA3_ROPE}),
    "smollm2": ("llama", {"tie_word_embeddings": True}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "mistral": ("mistral", {"sliding_window": WINDOW}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": (
        "qwen3_moe",
        _EXPERTS | {"head_dim": 128, "num_experts_per_tok": CHOSEN, "norm_topk_prob": True},
    ),
    "gemma3": (
        "gemma3_text",
        _GEMMA
        | {
            "head_dim": 256,
            "num_key_value_heads": 1,
            "query_pre_attn_scalar": 168,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    "gemma4": ("gemma4_text", _GEMMA4),
    "gemma4_moe": (
        "gemma4_text",
        _GEMMA4 | _EXPERTS | {"enable_moe_block": True, "top_k_experts": CHOSEN},
    ),
    "gemma4_edge": (  # as E2B and E4B
        "gemma4_text",
        _GEMMA4
        | {
            "num_hidden_layers": 10,
            "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 2,
            "num_key_value_heads": 1,
            "attention_k_eq_v": False,
            "num_kv_shared_layers": 5,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": VOCAB_SIZE,
        },
    ),
    "gemma4_unified": ("gemma4_unified_text", _GEMMA4),
    "qwen3_5": ("qwen3_5_text", _QWEN35),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        _QWEN35 | _EXPERTS | {"num_experts_per_tok": CHOSEN, "shared_expert_intermediate_size": 96},
    ),
    "qwen3_next": (
        "qwen3_next",
        _QWEN35
        | _EXPERTS
        | {
            "num_experts_per_tok": CHOSEN,
            "shared_expert_intermediate_size": 96,
            "rope_parameters": {"rope_type": "default", "rope_theta": 5e6},
        },
    ),
    "qwen2_5_vl": (
        "qwen2_5_vl",
        _QWEN_VL | {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1},
    ),
    "qwen3_vl": ("qwen3_vl", _QWEN_VL),
    "qwen3_vl_moe": (
        "qwen3_vl_moe",
        _QWEN_VL | _EXPERTS | {"num_experts_per_tok": CHOSEN, "tie_word_embeddings": False},
    ),
    "gpt_oss": (
        "gpt_oss",
        _BIASED
        | {
            "num_hidden_layers": 4,
            "num_local_experts": EXPERTS + 2,
            "intermediate_size": 128,  # as published, so that `down_proj` is square
            "sliding_window": WINDOW,
            "rope_scaling": _YARN | {"factor": 4.0, "truncate": False},
        },
    ),
    "nemotron_h": (  # as Nemotron Nano 2
        "nemotron_h",
        _NEMOTRON | {"hybrid_override_pattern": "M-M*-", "mamba_head_dim": 80},
    ),
    "nemotron_h_moe": ("nemotron_h", _NEMOTRON | {"hybrid_override_pattern": "MEM*E"}),
    "nemotron_h_latent": (  # as Nemotron 3 Super
        "nemotron_h",
        _NEMOTRON | {"hybrid_override_pattern": "M*E*", "moe_latent_size": 64},
    ),
    "granite": ("granite", _GRANITE | {"head_dim": 128}),
    "granite_moe": ("granitemoe", _GRANITE | _GRANITE_EXPERTS),
    "granite_hybrid": (
        "granitemoehybrid",
        _GRANITE4
        | _GRANITE_EXPERTS
        | {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"]},
    ),
    "glm4_moe": (
        "glm4_moe",
        _SIGMOID | {"head_dim": 128, "attention_bias": True, "num_hidden_layers": 3},
    ),
    "ministral3": (
        "ministral3",
        {
            "head_dim": 128,
            "rope_parameters": _YARN
            | {
                "rope_theta": 1e6,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.1,
            },
        },
    ),
    "phi3": (
        "phi3",
        _longrope(48) | {"hidden_size": 192, "num_attention_heads": 2, "head_dim": 96},
    ),
    "phi4_mini": (
        "phi3",
        _longrope(48)
        | {
            "hidden_size": 256,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "head_dim": 128,
            "partial_rotary_factor": 0.75,
            "tie_word_embeddings": True,
        },
    ),
    "muse": (
        "muse_glimmer",
        {"num_hidden_layers": 4, "num_key_value_heads": 1, "head_dim": 128}
        | {"sliding_window": WINDOW, "output_multiplier": 0.7, "post_norm_eps": 0.05},
    ),
}
_MUSE_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}


def some_of(*families):
    """Returns these for a slow test, or with EVERY_FAMILY=1 all families from Qwen3-MoE on."""
    names = tuple(FAMILIES)
    return names[names.index("qwen3_moe") :] if os.environ.get("EVERY_FAMILY") else families


def make_config(family="llama", **overrides):
    model_type, settings = FAMILIES[family]
    settings = json.loads(json.dumps(_COMMON | settings | overrides))  # transformers edits them
    model_type = settings.pop("model_type", model_type)
    if "_vl" in model_type:  # transformers has these only with their towers
        settings = {"text_config": settings, "vision_config": QWEN_TOWER | {"embed_dim": 32}}
    elif model_type == "muse_glimmer":
        sizes = {"out_hidden_size": 128, "projector_hidden_size": 32}
        settings = {"text_config": settings, "vision_config": _MUSE_TOWER, **sizes}
    return transformers.AutoConfig.for_model(model_type, **settings)


def _model_class(config):
    if "_vl" in config.model_type or config.model_type == "muse_glimmer":
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def load_model(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    return _model_class(config).from_pretrained(folder, dtype=torch.float32)


def make_model(family="llama", *, seed=0, **overrides):
    """Returns transformers' model in float32. `overrides` are keys of its config."""
    config = make_config(family, **overrides)
    return randomize(_model_class(config).from_config(config), seed)


def randomize(model, seed=0):
    """Gives every tensor values that matter, where transformers leaves many at zero or one."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in sorted(model.state_dict().items()):
        if not tensor.is_floating_point():
            continue
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith(("A_log", "dt_bias")):
            values = noise - 2  # memories from a few tokens to hundreds
        elif name.endswith("sinks"):
            values = noise + 2
        elif tensor.ndim <= 1 or name.endswith("bias"):
            values = tensor.mean().round() + 0.2 * noise
            if ".q_norm." in name and "gemma4" in model.config.model_type:
                values /= 8  # its attention has no scale of its own
        else:
            values = noise * tensor.shape[-1] ** -0.5
        tensor.copy_(values.bfloat16().half())
    if any(".experts." in name for name in model.state_dict()):
        _rule_out_ties(model, generator)
    return model.eval()


def _rule_out_ties(model, generator):
    """Makes routing the same under any rounding: one near tie would move logprobs by whole nats.

    Routers read the first values of the residual, which only the embedding writes. For each token
    CHOSEN of them are positive. Through the norm, their weights still depend on all that is before.
    A router with a bias has two more experts, which score zero. The bias alone chooses the second.
    """
    is_transposed = model.config.model_type == "gpt_oss"
    for name, tensor in sorted(model.state_dict().items()):
        if name.endswith(("embed_tokens.weight", "embeddings.weight")):
            ranks = torch.rand(len(tensor), EXPERTS, generator=generator).argsort(1)
            sizes = tensor[:, :EXPERTS].abs() + 1 / 32
            tensor[:, :EXPERTS] = torch.where(ranks < CHOSEN, sizes, -sizes).bfloat16()
        elif re.search(r"\.(gate|router|router\.proj)\.weight$", name):
            tensor.zero_()[range(EXPERTS), torch.randperm(EXPERTS, generator=generator)] = 4
        elif name.endswith(("router.bias", "e_score_correction_bias")):
            tensor.zero_()[-1] = 1
        elif re.search(r"layers.*\.((o|out|down|fc2_latent)_proj|output_linear)", name):
            by_output = name.endswith("bias") or ("experts" in name and is_transposed)
            (tensor[..., :EXPERTS] if by_output else tensor[..., :EXPERTS, :]).zero_()


def save_checkpoint(folder, family="llama", *, seed=0, dtype=torch.bfloat16, **overrides):
    return save_model(folder, make_model(family, seed=seed, **overrides).to(dtype))


def save_model(folder, model, **options):
    """`options` go to `save_pretrained`."""
    folder = Path(folder)
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder, **options)
    save_tokenizer(folder)
    return folder


def save_tokenizer(folder):
    # The byte-level alphabet keeps printable bytes as they are, and moves the rest to 256 and up.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    moved = iter(sorted(letter for letter in alphabet if ord(letter) >= 256))
    letters = [chr(byte) if chr(byte) in alphabet else next(moved) for byte in range(256)]
    tokenizer = Tokenizer(models.BPE({letter: byte for byte, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(MARKERS))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    generation = {"eos_token_id": [TURN_END, END_OF_TEXT], "pad_token_id": END_OF_TEXT}
    (folder / "generation_config.json").write_text(json.dumps(generation))


def edit_config(folder, **changes):
    """Sets keys of config.json. `...` removes one."""
    path = folder / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))


def edit_tensors(folder, edit):
    tensors = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


def random_tokens(count, seed=0):
    return torch.randint(256, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def reference_logprobs(model, tokens):
    """Returns transformers' float32 `[tokens, vocabulary]` logprobs, for a model or a folder."""
    if isinstance(model, Path):
        model = load_model(model)
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)
