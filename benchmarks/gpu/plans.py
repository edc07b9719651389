"""Lists the shapes and sizes of the GPU benchmarks: the real ones, and tiny ones for a dry run."""

import contextlib
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

from appliance.config import EngineConfig

# This was measured with a copy on the GPU. The goals in tokens a second scale from it.
H200_BYTES_PER_SECOND = 4137e9
MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}
NVFP4 = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}
FP8 = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}}
BLOCK_FP8 = {"quantization_config": FP8["quantization_config"] | {"weight_block_size": [128, 128]}}


def shape(model_type, layers, hidden, inner, heads, kv_heads, vocabulary=128_256, **more):
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "tie_word_embeddings": False,
        "max_position_embeddings": 40_960,
        **more,
    }


def experts(count, chosen, width):
    return {"num_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": width}


@contextlib.contextmanager
def folder_with(config):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        yield Path(folder)


@dataclass(frozen=True)
class Plan:
    dense: dict
    current: dict  # These are the four models that are timed at a long context, by name.
    long_context: int = 30_000
    long_turn: int = 2000
    long_streams: int = 16
    streams: tuple[int, ...] = (1, 8, 16, 32, 64, 128, 256)
    many: int = 64  # Most of the 8B model's goals are for this many streams.
    new_tokens: int = 128
    long_prompt: int = 4096
    cached_tokens: int = 32_000
    next_turn: int = 200
    saturated: tuple[int, int, int] = (512, 1000, 1000)  # These are streams, tokens in and out.
    tier_mib: int = 6144
    runs: int = 3
    engine: EngineConfig = EngineConfig()  # noqa: RUF009, it is frozen
    dry: bool = False


_QWEN_27B = shape("qwen3_5_text", 64, 5120, 17_408, 24, 4, 248_320, linear_num_value_heads=48)
_QWEN_35B = shape("qwen3_5_moe_text", 40, 2048, 512, 16, 2, 248_320, **experts(256, 8, 512))
_GPT_OSS_20B = shape("gpt_oss", 24, 2880, 2880, 64, 8, 201_088, num_local_experts=32) | MXFP4
_GEMMA4 = {
    "attention_k_eq_v": True,
    "final_logit_softcapping": 30.0,
    "hidden_size_per_layer_input": 0,
    "tie_word_embeddings": True,
}
_GEMMA_31B = shape("gemma4_text", 60, 5376, 21_504, 32, 16, 262_144, sliding_window=1024)
FULL = Plan(
    current={
        "Qwen3.5-27B": _QWEN_27B | BLOCK_FP8,
        "Qwen3.5-35B-A3B": _QWEN_35B | {"shared_expert_intermediate_size": 512} | BLOCK_FP8,
        "gpt-oss-20b": _GPT_OSS_20B,
        "Gemma-4-31B": _GEMMA_31B | _GEMMA4 | {"num_global_key_value_heads": 4} | NVFP4,
    },
    dense=shape("llama", 32, 4096, 14_336, 32, 8),  # This is Llama 3.1 8B.
)
_TINY = shape("llama", 1, 64, 64, 1, 1, vocabulary=288)
_TINY_QWEN = (
    _TINY
    | {"model_type": "qwen3_5_text", "num_hidden_layers": 2, "head_dim": 64}
    | {"layer_types": ["linear_attention", "full_attention"]}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    | {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
)
_TINY_GPT_OSS = (
    _TINY
    | {"model_type": "gpt_oss", "num_hidden_layers": 2}
    | {"num_local_experts": 4, "num_experts_per_tok": 2}
    | MXFP4
)
DRY = Plan(
    current={
        "Qwen3.5-27B": _TINY_QWEN | BLOCK_FP8,
        "Qwen3.5-35B-A3B": _TINY_QWEN
        | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 64}
        | experts(4, 2, 64)
        | BLOCK_FP8,
        "gpt-oss-20b": _TINY_GPT_OSS,
        "Gemma-4-31B": _TINY
        | _GEMMA4
        | {"model_type": "gemma4_text", "num_hidden_layers": 2, "sliding_window": 16}
        | {"head_dim": 64, "global_head_dim": 64}
        | NVFP4,
    },
    long_context=32,
    long_turn=16,
    long_streams=2,
    dense=_TINY,
    streams=(1, 2),
    many=2,
    new_tokens=6,
    long_prompt=32,
    cached_tokens=32,
    next_turn=16,
    saturated=(2, 8, 4),
    tier_mib=6,
    runs=1,
    engine=EngineConfig(max_running=3, max_batch_tokens=32),
    dry=True,
)
