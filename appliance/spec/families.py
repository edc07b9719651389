"""Reads config.json into a ModelSpec: which families exist, and the defaults of their keys."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from appliance.errors import ConfigError
from appliance.spec.formats import read_format
from appliance.spec.gemma import Gemma3, Gemma4
from appliance.spec.llama import Llama, Mistral, SmolLM3
from appliance.spec.model import ModelSpec
from appliance.spec.qwen import Qwen2, Qwen3, Qwen3Moe, Qwen35, Qwen35Moe
from appliance.spec.settings import Settings


class Family(NamedTuple):
    reader: type[Llama]
    # The values that transformers gives to absent keys. Published Gemma 3 configs rely on them.
    defaults: Mapping[str, Any]


_LLAMA = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4}
_MISTRAL = _LLAMA | {
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "sliding_window": 4096,
}
_SMOLLM3 = _LLAMA | {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 4,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}
_QWEN2 = _LLAMA | {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_QWEN35 = _LLAMA | {
    "max_position_embeddings": 32_768,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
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

# By `model_type`, less any "_text".
FAMILIES = {
    "llama": Family(Llama, _LLAMA),
    "mistral": Family(Mistral, _MISTRAL),
    "ministral": Family(Mistral, _MISTRAL),
    "smollm3": Family(SmolLM3, _SMOLLM3),
    "qwen2": Family(Qwen2, _QWEN2),
    "qwen3": Family(Qwen3, _QWEN2 | {"head_dim": 128}),
    "qwen3_moe": Family(Qwen3Moe, _QWEN2 | {"num_key_value_heads": 4}),
    "qwen3_5": Family(Qwen35, _QWEN35 | {"num_key_value_heads": 4}),
    "qwen3_5_moe": Family(Qwen35Moe, _QWEN35 | {"num_key_value_heads": 2}),
    "gemma3": Family(Gemma3, _GEMMA3),
    "gemma4": Family(Gemma4, _GEMMA4 | {"hidden_size_per_layer_input": 256}),
    "gemma4_unified": Family(
        Gemma4, _GEMMA4 | {"sliding_window": 1024, "max_position_embeddings": 262_144}
    ),
}
# The multimodal models that hold one of those as `text_config`, and which one by default.
_WRAPPERS = {"mistral3": "mistral"} | {
    name: name for name in ("qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "gemma4_unified")
}


def load_spec(folder: Path) -> ModelSpec:
    path = folder / "config.json"
    if not path.exists():
        hint = (
            "it is not a model in the Hugging Face layout" if folder.is_dir() else "no such folder"
        )
        raise ConfigError(f"{path} is missing: {hint}")
    outer = text = Settings.read(path)
    name = outer.get("model_type", str)
    if name in _WRAPPERS:
        text = outer.section("text_config")
        name = text.get("model_type", str, _WRAPPERS[name])
    name = name.removesuffix("_text")
    if name not in FAMILIES:
        text.refuse("model_type", f"the supported ones are {', '.join(FAMILIES)}")
    for architecture in outer.get("architectures", list[str], []):
        if not architecture.endswith(("ForCausalLM", "ForConditionalGeneration")):
            outer.refuse("architectures", "only models that generate text can be served")
    outer.require("quantization")  # MLX's

    declared = next((part for part in (outer, text) if "quantization_config" in part), None)
    ties = [
        part.flag("tie_word_embeddings") for part in (outer, text) if "tie_word_embeddings" in part
    ]
    dtypes = [part.get(key, str, "") for part in (outer, text) for key in ("dtype", "torch_dtype")]
    reader = FAMILIES[name].reader(text.over(FAMILIES[name].defaults))
    return reader.model(
        family=name,
        tied=any(ties) if ties else reader.config.flag("tie_word_embeddings"),
        half=next(filter(None, dtypes), None) == "float16",
        stored_as=read_format(declared.section("quantization_config")) if declared else None,
    )
