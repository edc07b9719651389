"""The goals for mixtures of experts, and for the gated delta net."""

from statistics import fmean
from unittest import mock

from msgspec.structs import replace

from appliance.ops.choices import DeltaNetWork
from appliance.spec.blocks import ExpertsSpec, parts
from appliance.spec.kv_cache import Recurrent
from benchmarks.gpu.plans import NVFP4
from benchmarks.gpu.rig import GREEDY, USUAL, show


def mixture(rig):
    for quantization in ("none", "int4"):
        _time_mixture(rig, "30B-A3B", rig.plan.mixture, quantization)


def gpt_oss(rig):
    _time_mixture(rig, "gpt-oss-20b", rig.plan.gpt_oss)


def nemotron(rig):
    configs = rig.plan.nemotron | NVFP4, rig.plan.nemotron
    for config in configs[:1] if rig.plan.dry else configs:
        _time_mixture(rig, "Nemotron Nano", config)


def delta_net(rig):
    timings = rig.contest(rig.plan.hybrid)[-1].timings
    own = (timing for timing in timings if isinstance(timing.work, DeltaNetWork))
    timing = max(own, key=lambda timing: timing.tokens)
    name = f"{timing.work}, {timing.tokens} tokens"
    show(f"{name}: one by one, ms", 1000 * timing.holder_seconds)
    show(f"{name}: in chunks, ms", 1000 * timing.challenger_seconds, "0.4")


def _time_mixture(rig, model, config, quantization="none"):
    plan, served = rig.plan, rig.start(config, quantization)
    name = f"{model} {served.name}"
    for streams, sampling, goal in ((1, GREEDY, "55"), (plan.many, USUAL, "75")):
        prompts = served.prompts(streams, 32)
        rate = served.run(prompts, plan.new_tokens, sampling).tokens_a_second
        visited = experts_visited(served, prompts, sampling)
        show(f"{name}: {streams} streams, tokens/s", rate)
        show(f"{name}: {streams} streams, experts read in a layer", visited)
        share = 100 * rate / streams * moved_bytes(served, streams, visited) / rig.bandwidth
        show(f"{name}: {streams} streams, % of the bandwidth", share, goal)
    for _ in range(2):  # the first lets the scheduler know the pace
        timing = served.run(served.prompts(1, plan.long_prompt), 1, GREEDY)
    prefill = plan.long_prompt / timing.first_token_seconds
    show(f"{name}: prefill of {plan.long_prompt}, tokens/s", prefill)


def moved_bytes(served, streams, visited):
    """A step skips the experts that are not visited, and reads and writes each recurrent state."""
    spec, quantization = served.spec, served.quantization
    state = sum(kind.block_bytes for kind in spec.cache_kinds() if isinstance(kind, Recurrent))
    if visited is None:
        return served.step_bytes() + 2 * streams * state
    count = next(part.count for part in parts(spec) if isinstance(part, ExpertsSpec))
    one_fewer = tuple(
        replace(b, body=replace(b.body, count=count - 1)) if isinstance(b.body, ExpertsSpec) else b
        for b in spec.blocks
    )
    expert = spec.weight_bytes(quantization) - replace(spec, blocks=one_fewer).weight_bytes(
        quantization
    )
    return served.step_bytes() - (count - visited) * expert + 2 * streams * state


def experts_visited(served, prompts, sampling):
    """In a decode step, run without its graph so that the routing can be seen."""
    ops, counts = served.device.ops, []
    mix = ops.mix_experts

    def counting(out, x, scores, layer, *rest):
        if len(x) == len(prompts):
            ranking = scores.cpu()[:, : layer.count]
            if layer.choice_bias is not None:
                ranking = ranking.sigmoid() + layer.choice_bias.cpu()
            counts.append(len(ranking.topk(layer.chosen).indices.unique()))
        mix(out, x, scores, layer, *rest)

    with (
        mock.patch.object(ops, "mix_experts", counting),
        mock.patch("appliance.runner.graphs._smallest_for", return_value=None),
    ):
        served.run(prompts, 8, sampling)
    return fmean(counts)
