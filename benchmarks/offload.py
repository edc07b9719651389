"""What the host tier gives a returning conversation, and what it costs when nothing returns."""

import time
from pathlib import Path
from random import Random
from statistics import median

from appliance.capacity.pages import PageLayout
from appliance.spec import load_spec
from appliance.system.resources import MIB
from benchmarks.in_process import arguments, race, start

CONTEXT = 2112
PROMPT_TOKENS, ANSWER_TOKENS, QUESTION_TOKENS = 1968, 32, 20
CONVERSATIONS = 5
RETURNS = 3


def timed(call, seconds):
    def timed_call(*args):
        began = time.perf_counter()
        call(*args)
        seconds.append(time.perf_counter() - began)

    return timed_call


def main():
    options = arguments(__doc__)
    spec = load_spec(Path(options.model))
    layout = PageLayout.of(spec.cache_kinds())
    needed = layout.running_pages(CONTEXT, 2048) * layout.page_bytes
    device_mib = -(-needed // MIB)
    on, ready = start(options, CONTEXT, device_mib=device_mib, host_mib=8 * device_mib)
    off, _ = start(options, CONTEXT, device_mib=device_mib, host_mib=0)
    random = Random(0)

    def words(count):
        return random.choices(range(spec.vocab_size), k=count)

    copy_seconds, all_seconds = [], []
    on._runner.transfer = timed(on._runner.transfer, copy_seconds)
    histories, costs = [], []
    for _ in range(CONVERSATIONS):
        prompt = words(PROMPT_TOKENS)
        with_tier, without = race((on, off), prompt, ANSWER_TOKENS)
        histories.append(prompt + with_tier.tokens)
        costs.append(with_tier.seconds / without.seconds - 1)
        all_seconds.append(with_tier.seconds)
    size = sum(map(len, histories)) / ready.device_tokens
    print(f"{CONVERSATIONS} conversations of {len(histories[0])} tokens: {size:.1f} device pools")
    print(
        f"with no hits the tier costs {median(costs):+.1%} "
        f"(from {min(costs):+.1%} to {max(costs):+.1%})"
    )
    # Less noisy than the difference.
    print(f"its copies take {sum(copy_seconds) / sum(all_seconds):.1%} of the engine's time")

    returns = [race((on, off), old + words(QUESTION_TOKENS), 1) for old in histories[:RETURNS]]
    seconds = []
    for name, replies in zip(("on", "off"), zip(*returns, strict=True), strict=True):
        seconds.append(median(reply.first_token_seconds for reply in replies))
        cached = min(reply.cached_tokens for reply in replies)
        print(f"tier {name}: first token in {seconds[-1] * 1000:.0f} ms, {cached} tokens cached")
    print(f"a returning conversation gets its first token {seconds[1] / seconds[0]:.1f}x sooner")


if __name__ == "__main__":
    main()
