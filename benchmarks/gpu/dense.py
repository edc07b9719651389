"""Times a dense 8B model against its goals: four formats, a next turn, idle time, the host tier."""

import time
from functools import partial
from statistics import median

import torch

from appliance.bench.workloads import Workload
from appliance.config import CacheConfig
from appliance.ops.choices import FLASH_FROM_TOKENS
from appliance.wire import Sampling
from benchmarks.gpu.plans import NVFP4
from benchmarks.gpu.rig import show

TIERS_FILL = 0.85  # The conversations take this share of both tiers together.
TIERS_STREAMS = 4


def dense(rig):
    plan, model = rig.plan, rig.start(rig.plan.dense, speculation="ngram")
    rates, prefill = _time_format(model)
    _time_next_turn(model)
    _time_idle(model)
    del model
    for config, quantization in (
        (plan.dense, "int4"),
        (plan.dense, "fp8"),
        (plan.dense | NVFP4, "none"),
    ):
        own_rates, own_prefill = _time_format(model := rig.start(config, quantization))
        name = f"8B {model.format}"
        del model
        for streams, rate in own_rates.items():
            goal = "1.25" if streams == plan.many else "1"
            show(f"{name}: {streams} streams, times bf16", rate / rates[streams], goal)
        show(f"{name}: prefill, times bf16", own_prefill / prefill, "1.5" * (quantization == "fp8"))


def _time_format(model):
    """Returns the decode rate for each number of streams, and the prefill rate."""
    rig, plan, name, rates = model.rig, model.rig.plan, f"8B {model.format}", {}
    show(f"{name}: trials, graphs and warm-up, s", model.start_seconds, "at most 10")
    for streams in plan.streams:
        rates[streams] = model.run(
            Workload(streams=streams, new_tokens=plan.new_tokens)
        ).decode_rate
        goal = rig.scaled(560) if (model.format, streams) == ("int4", 1) else ""
        show(f"{name}: {streams} streams, tokens/s", rates[streams], goal)
    step_bytes = model.roofline.decode_step(Workload(new_tokens=plan.new_tokens)).read_bytes
    share = 100 * rates[1] * step_bytes / rig.limits.memory_bandwidth
    show(f"{name}: one stream, % of the bandwidth", share, "85" if model.format == "bf16" else "")
    prefill = plan.long_prompt / model.first_token_seconds(Workload(prompt_tokens=plan.long_prompt))
    show(f"{name}: prefill of {plan.long_prompt}, tokens/s", prefill)
    return rates, prefill


def _time_next_turn(model):
    plan, choices = model.rig.plan, model.device.choices
    turn = Workload(cached_tokens=plan.cached_tokens, prompt_tokens=plan.next_turn)
    chosen, longest = model.first_token_seconds(turn), choices.longest_replayed_chunk
    choices.longest_replayed_chunk = min(FLASH_FROM_TOKENS, plan.next_turn) - 1
    with choices.forcing("flash"):
        by_flash = model.first_token_seconds(turn)
    choices.longest_replayed_chunk = longest
    name = f"8B bf16: {plan.next_turn} after {plan.cached_tokens} cached"
    show(f"{name}, first token, ms", 1000 * chosen)
    show(f"{name}, times sooner than by flash", by_flash / chosen, "3")


def _time_idle(model):
    plan = model.rig.plan

    def idle(kind, lengths):
        def generate():
            model.target.generate([_prompt(length) for length in lengths], plan.new_tokens // 2)

        generate()  # After this the engine knows its pace, and trusts the drafts.
        show(f"8B bf16: % GPU idle, {kind}", 100 * model.profile(generate)[1], "at most 3")

    idle(f"{plan.many} streams", [1] * plan.many)
    idle("the same beside prompts", [1] * plan.many + [plan.long_prompt] * (plan.many // 8 + 1))
    model.restart(Sampling(temperature=0, logit_bias={5: 100}), speculate=True)
    model.target.generate([[5] * 32], 4 * plan.new_tokens)
    _, share = model.profile(partial(model.target.generate, [[5] * 32], plan.new_tokens))
    show("8B bf16: % GPU idle, one stream with drafts", 100 * share, "at most 3")
    if not model.target.stats.accepted_tokens_total:
        raise SystemExit("no draft was accepted")


def tiers(rig):
    """Gives the host tier the device pool's size, and compares it with having no host tier."""
    size = rig.plan.tier_mib
    for dtype in ("fp8",) if rig.plan.dry else ("auto", "fp8"):
        name = f"8B, {'fp8' if dtype == 'fp8' else 'bf16'} cache"
        seconds, hits, first_token = _time_returns(rig, CacheConfig(size, size, dtype))
        without, _, computed = _time_returns(rig, CacheConfig(size, 0, dtype))
        cost = 100 * (seconds / without - 1)
        show(f"{name}: % that the tier costs with no hits", cost, "at most 2")
        show(f"{name}: % of returning tokens that hit", 100 * hits, "95")
        show(f"{name}: a return's first token, times sooner", computed / first_token)


def _time_returns(rig, cache):
    """Returns the first turns' time, and for the second turns the hit rate and the median wait."""
    plan, model = rig.plan, rig.start(rig.plan.dense, cache=cache)
    while model.runner.host_pages()[1]:  # The tier is pinned in the background.
        time.sleep(0.01)
    tokens = 2 * model.runner.capacity.device_tokens
    count = 2 if plan.dry else int(TIERS_FILL * tokens / (plan.long_prompt + plan.new_tokens))
    prompts, began = [_prompt(plan.long_prompt) for _ in range(count)], time.perf_counter()
    for first in range(0, count, TIERS_STREAMS):
        model.target.generate(prompts[first : first + TIERS_STREAMS], plan.new_tokens)
    seconds = time.perf_counter() - began
    returns = [model.target.generate([[*prompt, 0]], 1)[0] for prompt in prompts]
    hits = sum(each.cached_tokens for each in returns) / (count * plan.long_prompt)
    return seconds, hits, median(each.first_token_seconds for each in returns)


def _prompt(tokens):
    return torch.randint(1 << 30, (tokens,)).tolist()
