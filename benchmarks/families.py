"""Writes a small model with random weights for each kind of layer, for `benchmarks.compare`.

    python -m benchmarks.families FOLDER

Each has the layer sizes of a published model, and the tokenizer and vocabulary of SmolLM2, so that
every model gets the same prompts. llama.cpp's convert_hf_to_gguf.py converts all of them.
"""

import argparse
import json
import shutil
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.folders import model_folder

COMMON = {
    "vocab_size": 49_152,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
MODELS = {
    # The first 8 of Qwen3.5-0.8B's 24 layers.
    "delta-net": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 8,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
    },
    # Five of the 40 layers of Granite 4.0 H 1B.
    "mamba": {
        "model_type": "granitemoehybrid",
        "num_hidden_layers": 5,
        "layer_types": ["mamba"] * 4 + ["attention"],
        "hidden_size": 1536,
        "intermediate_size": 4096,
        "shared_intermediate_size": 4096,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "position_embedding_type": "nope",
        "mamba_n_heads": 48,
        "mamba_d_head": 64,
        "mamba_d_state": 128,
    },
    # All of Gemma 3 270M's layers.
    "window": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 18,
        "hidden_size": 640,
        "intermediate_size": 2048,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "sliding_window": 512,
    },
    # The first 8 of the 24 layers of Granite 3.1 1B-A400M.
    "experts": {
        "model_type": "granitemoe",
        "num_hidden_layers": 8,
        "hidden_size": 1024,
        "intermediate_size": 512,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_local_experts": 32,
        "num_experts_per_tok": 8,
    },
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    tokenizer = Path(model_folder(options.tokenizer))
    for name, settings in MODELS.items():
        torch.manual_seed(0)
        config = AutoConfig.for_model(**COMMON, **settings)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        folder = options.folder / name
        model.save_pretrained(folder)
        # transformers renames Granite's layer types, and llama.cpp knows only the published names.
        config_file = folder / "config.json"
        config_file.write_text(json.dumps(json.loads(config_file.read_text()) | settings))
        for path in tokenizer.glob("tokenizer*.json"):
            shutil.copyfile(path, folder / path.name)


if __name__ == "__main__":
    main()
