"""The host tier beside a device pool of its own size: its cost, and what returns from it."""

import time
from statistics import median

from appliance.config import CacheConfig
from benchmarks.gpu.rig import GREEDY, show

FILL = 0.85  # of both tiers together
AT_ONCE = 4


def tiers(rig):
    size = 6 * rig.plan.copy_mib
    for dtype in ("auto", "fp8"):
        name = f"8B, {'fp8' if dtype == 'fp8' else 'bf16'} cache"
        seconds, hits, first_token = _measure(rig, CacheConfig(size, size, dtype))
        without, _, computed = _measure(rig, CacheConfig(size, 0, dtype))
        show(f"{name}: % that the tier costs with no hits", 100 * (seconds / without - 1), "2")
        show(f"{name}: % of returning tokens that hit", 100 * hits, "95")
        show(f"{name}: a return's first token, times sooner", computed / first_token)


def _measure(rig, cache):
    """The time of the first turns; and on their return, the share of hits and a first token's."""
    plan, served = rig.plan, rig.start(rig.plan.dense, cache=cache)
    served.wait_until_pinned()
    tokens = 2 * served.runner.capacity.device_tokens
    count = int(FILL * tokens / (plan.long_prompt + plan.new_tokens))
    prompts = served.prompts(2 if plan.dry else count, plan.long_prompt)
    began = time.perf_counter()
    for first in range(0, len(prompts), AT_ONCE):
        served.run(prompts[first : first + AT_ONCE], plan.new_tokens, GREEDY)
    seconds, hits, waits = time.perf_counter() - began, 0, []
    for prompt in prompts:
        began = time.perf_counter()
        served.submit([[*prompt, 0]], 1, GREEDY)
        while not (outputs := served.step()):
            pass
        waits.append(time.perf_counter() - began)
        hits += outputs[0].start.cached_tokens
        served.stop()
    return seconds, hits / sum(map(len, prompts)), median(waits)
