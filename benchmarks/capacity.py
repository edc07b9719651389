"""Counts the conversations that each tier keeps, with the real plan and scheduler, and no GPU.

    python -m benchmarks.capacity FOLDER [--card H100] [--quantization fp8]

FOLDER needs only a model's config.json. One engine takes conversations of each length in turn, so
every row but the first starts from tiers that are full of other traffic.
"""

import argparse
from itertools import count

from msgspec.structs import replace

from appliance.capacity.cards import CARD_MIB
from appliance.capacity.devices import CUDA
from appliance.capacity.estimate import estimate
from appliance.capacity.rules import launched_models
from appliance.config import CacheConfig, EngineConfig, ModelConfig
from appliance.spec.kv_cache import BLOCK_TOKENS
from appliance.system.resources import MIB
from appliance.wire import Launch
from benchmarks.idle_engine import VOCAB, IdleServer

RAM_BYTES = 128 << 30
LENGTHS = (100_000, 2000, 30_000)
ANSWER_TOKENS = 80

_conversations = count()


def plan_for(folder, card, quantization, cache=None):
    """Returns the capacity that a model gets on that card, by `check`'s estimate."""
    model = ModelConfig(folder, quantization=quantization)
    launch = Launch(folder, model, EngineConfig(), cache or CacheConfig())
    device = replace(CUDA, memory_bytes=CARD_MIB[card] * MIB)
    return estimate(launch, launched_models(launch), device, RAM_BYTES)


def new_prompt(length):
    """Returns a prompt that shares no block with any other."""
    return [*divmod(next(_conversations), VOCAB), *[1] * (length - 2)]


def conversation_bytes(kinds, length):
    """Returns the least that any cache must keep: one window or state, and no padding."""
    end = length // BLOCK_TOKENS
    return sum(kind.block_bytes * (end - kind.first_needed(end)) for kind in kinds)


def could_hold(capacity, pages, length):
    """Returns how many whole conversations the bytes of so many pages could hold."""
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
    """Yields (held, could hold) for the device alone and for what the host adds, by length."""
    alone, both = IdleServer(replace(capacity, host_pages=0)), IdleServer(capacity)
    for length in lengths:
        on_device = held(alone, length)
        yield (
            (on_device, could_hold(capacity, capacity.device_pages, length)),
            (held(both, length) - on_device, could_hold(capacity, capacity.host_pages, length)),
        )


def agents(capacity, number=8, turns=4, first_tokens=2000, turn_tokens=100):
    """Returns how many agents run at once, and the cached fraction of their later prompts."""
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
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    parser.add_argument("--card", default="H100", choices=CARD_MIB)
    parser.add_argument("--quantization", default="none", help="as in model.quantization")
    options = parser.parse_args()
    capacity = plan_for(options.folder, options.card, options.quantization)
    running, hits = agents(capacity)
    print(f"{running} of 8 agents run at once, and {hits:.0%} of their later prompts hit")
    print(f"{'tokens':>8}{'device':>22}{'host':>22}")
    lengths = [length for length in LENGTHS if length < capacity.max_context]
    for length, tiers in zip(lengths, each_tier(capacity, lengths), strict=True):
        cells = (f"{got:,} of {most:,}" for got, most in tiers)
        print(f"{length:>8,}", *(f"{cell:>21}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
