"""Prints the table of docs/sizing.md: which popular model suits which card, by `check`'s plan."""

import argparse
from pathlib import Path

from msgspec.structs import replace

from appliance.capacity.advice import MEDIUM_TOKENS
from appliance.capacity.cards import find_card
from appliance.capacity.devices import CUDA
from appliance.capacity.estimate import estimate
from appliance.capacity.rules import launched_models
from appliance.commands.sizing import ASSUMED_RAM_BYTES
from appliance.config import CacheConfig, EngineConfig, ModelConfig
from appliance.errors import ConfigError
from appliance.hub.source import download
from appliance.wire import Launch

CARDS = ("RTX 4090", "RTX 5090", "L40S", "H100", "RTX PRO 6000", "H200")
MODELS = (
    "Qwen/Qwen3-8B",
    "meta-llama/Llama-3.1-8B-Instruct",
    "RedHatAI/Qwen3.5-9B-FP8-dynamic",
    "openai/gpt-oss-20b",
    "nvidia/Gemma-4-26B-A4B-NVFP4",
    "nvidia/Qwen3.6-27B-NVFP4",
    "Qwen/Qwen3.8-27B-FP8",
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4",
    "RedHatAI/gemma-4-31B-it-FP8-dynamic",
    "Qwen/Qwen3.5-35B-A3B",
    "nvidia/Llama-3.1-70B-Instruct-FP8",
    "Qwen/Qwen3.5-122B-A10B-FP8",
)


def cell(folder, card):
    """Returns the conversations that run at once with the 16-bit cache and with the FP8 one."""
    device, counts = replace(CUDA, memory_bytes=find_card(card).memory_bytes), []
    for dtype in ("auto", "fp8"):
        launch = Launch(str(folder), ModelConfig("-"), EngineConfig(), CacheConfig(dtype=dtype))
        models = launched_models(launch)
        try:
            capacity = estimate(launch, models, device, ASSUMED_RAM_BYTES)
        except ConfigError:
            return "-"
        counts.append(capacity.running_sequences(MEDIUM_TOKENS))
    return "{}/{}".format(*counts)


def row(hub_id, folder):
    return f"| {hub_id} | {' | '.join(cell(folder, card) for card in CARDS)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--configs", type=Path, help="a folder of OWNER--NAME folders, in place of the hub"
    )
    configs = parser.parse_args().configs
    print(f"| Model | {' | '.join(CARDS)} |\n|{'---|' * (1 + len(CARDS))}")
    for hub_id in MODELS:
        if configs:
            folder = configs / hub_id.replace("/", "--")
        else:
            folder = download(ModelConfig(hub_id), weights=False)
        print(row(hub_id, folder), flush=True)


if __name__ == "__main__":
    main()
