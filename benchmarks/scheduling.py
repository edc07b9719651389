"""Times the engine's own work in a step, on a runner that does none."""

import gc
import time
from concurrent.futures import Future
from random import Random
from statistics import mean, median

from appliance.capacity.pages import PageLayout
from appliance.capacity.pools import Capacity
from appliance.engine.core import EngineCore
from appliance.spec.kv_cache import FullAttention, Recurrent, SlidingWindow
from appliance.wire import Request
from benchmarks.idle_engine import VOCAB, IdleRunner

PROMPT_TOKENS = 500
STEPS = 640
# The ratios between the sizes of blocks are about those of Gemma 4 and of Qwen3.5-27B.
FULL, WINDOW, STATE = FullAttention(1024), SlidingWindow(10_240, window=256), Recurrent(153_600)


def measure(
    running, waiting=0, blocks=30_000, kinds=(FULL,), speculate=False, churn=False, tenants=8
):
    """Returns each step's processor time in microseconds. Both tiers are full throughout."""
    layout = PageLayout.of(kinds)
    pages = blocks + 2 * running * (layout.cached_pages(PROMPT_TOKENS) - 31 * kinds.count(FULL))
    runner = IdleRunner(
        Capacity(layout, pages, 2 * pages, VOCAB, 1 << 24, running, 8192, 8192, speculate)
    )
    engine = EngineCore(runner, compile_grammar=lambda _: Future(), speculate=speculate)
    random = Random(1)

    def ask(number, length, max_tokens):
        prompt = random.choices(range(VOCAB), k=length)
        engine.receive(Request(number, prompt, max_tokens, owner=f"tenant{number % tenants}"))

    for number in range(6 * pages // blocks):
        ask(number, blocks * 8, 1)
        while engine.busy:
            engine.step()
    for number in range(running):
        ask(number, PROMPT_TOKENS + number % 16, 32 + number if churn else 4 * STEPS)
    while len(engine.step().outputs) < running:
        pass
    for number in range(running, running + waiting):
        ask(number, PROMPT_TOKENS, running)
    gc.collect()
    gc.freeze()  # as the engine process does once it has started
    times = []
    for _ in range(STEPS):
        began = time.thread_time()
        engine.step()
        times.append((time.thread_time() - began) * 1e6)
    gc.unfreeze()
    return times


def main():
    cases = {
        "1 running": {"running": 1},
        "1 running, speculation on": {"running": 1, "speculate": True},
        "256 running": {"running": 256},
        "256 running, 1,024 waiting": {"running": 256, "waiting": 1024},
        "256 running, 10,240 waiting": {"running": 256, "waiting": 10_240},
        "the same, a new request every step": {"running": 256, "waiting": 10_240, "churn": True},
        "the same, one tenant": {"running": 256, "waiting": 10_240, "churn": True, "tenants": 1},
        "the same, 128 tenants": {"running": 256, "waiting": 10_240, "churn": True, "tenants": 128},
        "256 running, ten times the pools": {"running": 256, "blocks": 300_000},
        "256 running, all three kinds": {"running": 256, "kinds": (FULL, WINDOW, STATE)},
        "256 running, with a window": {"running": 256, "kinds": (FULL, WINDOW)},
        "256 running, with recurrent layers": {"running": 256, "kinds": (FULL, STATE)},
        "256 running, speculation on": {"running": 256, "speculate": True},
    }
    print(f"{'microseconds a step':<36}{'mean':>8}{'median':>8}")
    for name, case in cases.items():
        times = measure(**case)
        print(f"{name:<36}{mean(times):>8.0f}{median(times):>8.0f}", flush=True)


if __name__ == "__main__":
    main()
