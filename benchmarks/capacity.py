"""Counts the conversations that each tier keeps, with the real plan and scheduler, and no GPU.

    python -m benchmarks.capacity [MODEL ...]

One engine for each model takes conversations of each length in turn, so every row but a model's
first starts from tiers that are full of other traffic.
"""

import sys
import tempfile
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from appliance.capacity.devices import CUDA
from appliance.capacity.memory import (
    divide_memory,
    estimated_gpu_bytes,
    least_capacity,
    plan_capacity,
)
from appliance.capacity.rules import launched_models
from appliance.config import CacheConfig, EngineConfig, ModelConfig
from appliance.spec.kv_cache import BLOCK_TOKENS
from appliance.system.resources import MIB
from appliance.wire import Launch
from benchmarks.idle_engine import VOCAB, IdleServer
from tests.spec.published import write_config

CARD_MIB = {"RTX 4090": 24_564, "RTX 5090": 32_607, "H100": 81_559}  # as nvidia-smi reports them
RAM_BYTES = 128 << 30
GPTQ = {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128}}
MODELS = ("Qwen3.5-27B", "Qwen3.5-35B-A3B", "gemma-4-31B", "Nemotron-3-Nano", "gpt-oss-20b")
LENGTHS = (100_000, 2000, 30_000)
ANSWER_TOKENS = 80

_conversations = count()


def plan(name, card, quantization="fp8", outer=None, cache=None):
    """The capacity that a published model gets on that card, by `check`'s estimate."""
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder), name, outer=outer)
        model = ModelConfig(folder, quantization=quantization)
        launch = Launch(folder, model, EngineConfig(), cache or CacheConfig())
        models = launched_models(launch)
    device = replace(CUDA, memory_bytes=CARD_MIB[card] * MIB)
    least = least_capacity(models.target, launch, device)
    gpu_bytes = estimated_gpu_bytes(models, model, device)
    tiers = divide_memory(least, launch.cache, device, ram_bytes=RAM_BYTES, gpu_bytes=gpu_bytes)
    return plan_capacity(least, launch, tiers)


def new_prompt(length):
    """It shares no block with any other."""
    return [*divmod(next(_conversations), VOCAB), *[1] * (length - 2)]


def conversation_bytes(kinds, length):
    """The least that any cache must keep: no padding, and a single window or recurrent state."""
    end = length // BLOCK_TOKENS
    return sum(kind.block_bytes * (end - kind.first_needed(end)) for kind in kinds)


def could_hold(capacity, pages, length):
    """How many whole conversations the bytes of so many pages could hold."""
    return pages * capacity.layout.page_bytes // conversation_bytes(capacity.kinds, length)


def held(server, length):
    """Overfills the cache, and counts the conversations that come back, newest first, and hit."""
    capacity = server.runner.capacity
    most = could_hold(capacity, capacity.device_pages + capacity.host_pages, length)
    prompts = [new_prompt(length - ANSWER_TOKENS) for _ in range(most + most // 10 + 1)]
    for prompt in prompts:
        server.runner.now += 1
        ((answer, _),) = server.serve([prompt], ANSWER_TOKENS)
        prompt.extend(answer)
    for hits, prompt in enumerate(reversed(prompts)):
        server.runner.now += 1
        ((_, cached),) = server.serve([[*prompt, 1]])
        if cached < length - ANSWER_TOKENS - BLOCK_TOKENS:
            return hits
    raise AssertionError("the cache holds more than its bytes could")


def each_tier(capacity, lengths):
    """For each length: what the device holds alone, and what the host adds, as (held, could)."""
    alone, both = IdleServer(replace(capacity, host_pages=0)), IdleServer(capacity)
    for length in lengths:
        on_device = held(alone, length)
        yield (
            (on_device, could_hold(capacity, capacity.device_pages, length)),
            (held(both, length) - on_device, could_hold(capacity, capacity.host_pages, length)),
        )


def agents(capacity, number=8, turns=4, first_tokens=2000, turn_tokens=100):
    """How many of the agents run at once, and the share of their later prompts that is cached."""
    server, hits, asked = IdleServer(capacity), 0, 0
    prompts = [new_prompt(first_tokens) for _ in range(number)]
    for turn in range(turns):
        server.runner.now += 10
        answers, cached = zip(*server.serve(prompts, ANSWER_TOKENS), strict=True)
        if turn:
            hits, asked = hits + sum(cached), asked + sum(map(len, prompts))
        prompts = [
            [*p, *answer, *[2] * turn_tokens] for p, answer in zip(prompts, answers, strict=True)
        ]
    return server.most_running, hits / asked


def main():
    for name, card in (
        ("Qwen3.5-27B", "RTX 5090"),
        ("Qwen3.5-27B", "RTX 4090"),
        ("gemma-4-31B", "RTX 4090"),
    ):
        capacity = plan(name, card, "none", GPTQ)
        running, hits = agents(capacity)
        print(
            f"{name} in GPTQ on an {card}: a context of {capacity.max_context:,}, "
            f"{capacity.max_rows} rows, steps of {capacity.max_step_tokens:,}; "
            f"{running} of 8 agents run at once, and {hits:.0%} of their later prompts hit"
        )
    print(f"{'FP8 weights on an H100':<24}{'tokens':>8}{'device':>22}{'host':>22}")
    for name in sys.argv[1:] or MODELS:
        for length, tiers in zip(LENGTHS, each_tier(plan(name, "H100"), LENGTHS), strict=True):
            cells = (f"{got:,} of {most:,}: {got / most:.0%}" for got, most in tiers)
            print(f"{name:<24}{length:>8,}", *(f"{cell:>21}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
