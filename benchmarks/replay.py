"""Replays a serving trace through the engine's cache, beside plain LRU and the offline optimum.

    python -m benchmarks.replay TRACE [--tokens 1000000 3000000] [--host-share 0.5]

TRACE is in Mooncake's format, and may be gzipped: a JSON object a line, with `timestamp` in
milliseconds, `input_length`, and one of `hash_ids` for each 512 tokens of the prompt.

The engine runs at a smaller scale, at which 512 tokens are one block. Requests are served one at a
time, by a model with full attention. LRU and the optimum get one pool as large as both tiers, and
need no room for copies.
"""

import argparse
import gzip
import heapq
import sys
from collections import OrderedDict
from math import inf
from pathlib import Path

import msgspec

from appliance.capacity.devices import CUDA
from appliance.capacity.pages import PageLayout
from appliance.capacity.pools import Capacity
from appliance.config import EngineConfig
from appliance.spec.kv_cache import BLOCK_TOKENS, FullAttention
from benchmarks.idle_engine import VOCAB, IdleServer

TRACE_BLOCK_TOKENS = 512
SCALE = TRACE_BLOCK_TOKENS // BLOCK_TOKENS


class TracedRequest(msgspec.Struct):
    timestamp: float
    input_length: int
    hash_ids: list[int]

    @property
    def blocks(self):
        """Only whole blocks count, since a partial one has another id in the next turn."""
        return self.hash_ids[: self.input_length // TRACE_BLOCK_TOKENS]


def read_trace(path):
    requests = []
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            try:
                requests += [msgspec.json.decode(line, type=TracedRequest)] if line.strip() else []
            except msgspec.DecodeError as error:
                raise ValueError(f"line {number}: {error}") from None
    if not any(request.blocks for request in requests):
        raise ValueError(f"no request has a whole block of {TRACE_BLOCK_TOKENS} tokens")
    return sorted(requests, key=lambda request: request.timestamp)


def engine_hits(requests, device_blocks, host_blocks):
    """If a prompt is longer than the device holds, only the part that fits is served."""
    steps = EngineConfig().most_running // SCALE, CUDA.step_tokens // SCALE
    layout, context = PageLayout.of([FullAttention(1)]), device_blocks * BLOCK_TOKENS
    server = IdleServer(Capacity(layout, device_blocks, host_blocks, VOCAB, context, *steps, 8))
    # At this scale, the partial block that a request leaves would take the room of 512 tokens.
    server.engine._cache._partial_hash = lambda *_: None
    tokens, hits = {}, 0  # `tokens` has those of each block of the trace
    for request in requests:
        server.runner.now = max(server.runner.now, request.timestamp / 1000)
        prompt = []
        for block in request.blocks[: device_blocks - 1]:
            if block not in tokens:
                tokens[block] = [*divmod(len(tokens), VOCAB), *[0] * (BLOCK_TOKENS - 2)]
            prompt += tokens[block]
        ((_, cached),) = server.serve([[*prompt, 1]])
        hits += cached // BLOCK_TOKENS
    return hits


def lru_hits(requests, size):
    cache, hits = OrderedDict(), 0
    for request in requests:
        hits += _prefix_in(cache, request.blocks)
        for block in reversed(request.blocks):
            cache[block] = cache.pop(block, None)
        while len(cache) > size:
            cache.popitem(last=False)
    return hits


def optimal_hits(requests, size):
    """Belady's rule: it evicts the block that is needed last, and of those the deepest."""
    prompts, next_uses, later = [request.blocks[:size] for request in requests], [], {}
    for number in reversed(range(len(prompts))):
        next_uses.append([later.get(block, inf) for block in prompts[number]])
        later.update(dict.fromkeys(prompts[number], number))
    cache, order, hits = {}, [], 0
    for blocks, uses in zip(prompts, reversed(next_uses), strict=True):
        hits += _prefix_in(cache, blocks)
        cache.update(dict.fromkeys(blocks))  # none of the running request's can go
        while len(cache) > size:
            use, _, block = heapq.heappop(order)
            if cache.get(block) == -use:
                del cache[block]
        for depth, (block, use) in enumerate(zip(blocks, uses, strict=True)):
            cache[block] = use
            heapq.heappush(order, (-use, -depth, block))
    return hits


def _prefix_in(cache, blocks):
    return next((at for at, block in enumerate(blocks) if block not in cache), len(blocks))


def hit_rates(requests, tokens, host_share):
    """Returns the hit rates of LRU, the engine and the optimum, over all prompt tokens."""
    size = tokens // TRACE_BLOCK_TOKENS
    host = int(size * host_share)
    hits = (
        lru_hits(requests, size),
        engine_hits(requests, size - host, host),
        optimal_hits(requests, size),
    )
    prompt_tokens = sum(request.input_length for request in requests)
    return [blocks * TRACE_BLOCK_TOKENS / prompt_tokens for blocks in hits]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trace", type=Path)
    sizes = [1_024_000, 1_638_400, 3_072_000]
    parser.add_argument("--tokens", type=int, nargs="+", default=sizes, help="in both tiers")
    parser.add_argument("--host-share", type=float, default=0.5, help="of those tokens")
    options = parser.parse_args()
    if options.host_share < 0 or min(options.tokens) * (1 - options.host_share) < 2048:
        parser.error("the host's share must not be negative, and must leave the device 2048 tokens")
    try:
        requests = read_trace(options.trace)
    except (OSError, EOFError, ValueError) as error:
        sys.exit(f"{options.trace}: {error}")
    print(f"{'tokens':>12}{'LRU':>9}{'engine':>9}{'optimum':>9}")
    for tokens in options.tokens:
        rates = hit_rates(requests, tokens, options.host_share)
        print(f"{tokens:>12,}", *(f"{rate:>8.1%}" for rate in rates), flush=True)


if __name__ == "__main__":
    main()
