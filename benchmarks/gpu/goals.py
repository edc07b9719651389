"""Times a current model at an agent's context, against the six goals for long contexts.

Each goal is a ratio of two figures from this run. Profiles by kernel say where the time goes.
"""

import contextlib
import itertools
import warnings
from functools import partial
from statistics import fmean, median
from unittest import mock

import torch
from msgspec.structs import replace
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from appliance.bench.roofline import Work
from appliance.bench.workloads import Workload
from appliance.engine.drafting.controller import DraftController
from appliance.model.drafts.build import Draft
from appliance.ops.choices import AttentionWork, ExpertsWork
from appliance.runner.kernel_checks.inputs import Inputs
from appliance.runner.kernel_trials.workloads import attention_runs
from appliance.spec.blocks import AttentionSpec, ExpertsSpec, parts
from appliance.spec.drafts.models import COARSE_FORMAT, Models
from appliance.spec.drafts.mtp import mtp_head
from benchmarks.gpu.rig import DTYPE, RandomModel, show
from benchmarks.random_weights import random_matrix, random_weights

DRAFTS = 3
PROFILED_TOKENS = 16
TORCH_BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def time_model(rig, name):
    """Prints each figure as soon as it is known, and the goals again at the end."""
    plan, goals = rig.plan, []

    def note(what, value, goal=""):
        show(f"{name}: {what}", value, goal)
        if goal:
            goals.append((f"{name}: {what}", value, goal))

    # The kernels alone come first, while the cache has not yet taken the GPU's memory.
    config = plan.current[name]
    model = rig.start(config, before_loading=partial(_time_attention, rig, note))
    experts = next((part for part in parts(model.spec) if isinstance(part, ExpertsSpec)), None)
    if experts:
        _note_experts(model, experts, note)
    turn = Workload(cached_tokens=plan.long_context, prompt_tokens=plan.long_turn)
    seconds = model.first_token_seconds(turn)
    note(f"first token of {plan.long_turn} more, {model.format}, ms", 1000 * seconds)
    model.show_profile(f"{name}, {plan.long_turn} new tokens", turn)
    _time_streams(model, name, experts, note)

    if model.spec.family.startswith("qwen"):  # The other two have no MTP head.
        loaded = model.device, model.spec, model.weights, model.launch
        del model
        _time_drafts(rig, *loaded, note)
    model = loaded = None
    by_default = rig.start(config, has_trials=False).first_token_seconds(turn)
    goal = "2" if experts else "1.4"
    note("first token, times sooner than with the default kernels", by_default / seconds, goal)
    print()
    for goal in goals:
        show(*goal)


def _time_attention(rig, note, device, spec):
    """Compares rates of arithmetic: ours over the keys that it may see, and torch's with no mask.

    torch has cuDNN's attention only without a cached context's mask, and that is its best case.
    """
    context, tokens = rig.plan.long_context, rig.plan.long_turn
    bodies = [block.body for block in spec.blocks if isinstance(block.body, AttentionSpec)]
    works = (AttentionWork(b.heads, b.kv_heads, b.head_size, b.window, False) for b in bodies)
    for work in dict.fromkeys(works):
        given = Inputs(device.ops, device, DTYPE, seed=0)
        run = attention_runs(work, context + tokens, given, cached_tokens=context)(tokens)
        ours = _best_seconds(device, run.enqueue)
        keys = round(min(context + tokens / 2, work.window or context + tokens))
        by_backend = _time_torch_attention(device, given, work, tokens, keys)
        best = min(by_backend, key=by_backend.get)
        kernel = device.choices.kernel(work, tokens)
        note(f"attention, {work}, by {kernel}, ms", 1000 * ours)
        note(f"attention, {work}, % of torch's best ({best})", 100 * by_backend[best] / ours, "90")


def _time_torch_attention(device, given, work, tokens, keys):
    """Returns the seconds of each backend that takes this shape, by name."""

    def heads(count, length):
        pattern = given.activations(length, work.head_size)
        return pattern.expand(1, count, -1, -1).contiguous()

    queries, seconds = heads(work.heads, tokens), {}
    # A backend that cannot share the keys among heads gets a copy for each.
    for (name, backend), count in itertools.product(
        TORCH_BACKENDS.items(), (work.kv_heads, work.heads)
    ):
        if name not in seconds:
            tensors = queries, heads(count, keys), heads(count, keys)
            attend = partial(scaled_dot_product_attention, *tensors, enable_gqa=count < work.heads)
            refusal = contextlib.suppress(RuntimeError)
            with refusal, warnings.catch_warnings(action="ignore"), sdpa_kernel(backend):
                seconds[name] = _best_seconds(device, attend)
    return seconds


def _best_seconds(device, work):
    work()
    return min(device.seconds(work) for _ in range(5))


def _note_experts(model, experts, note):
    """The time is the trial's, and covers the routing, both products and the weighted sum.

    The limit counts each weight, input and result once, and no value in between.
    """
    own = [timing for timing in model.trial_timings if isinstance(timing.work, ExpertsWork)]
    timing = max(reversed(own), key=lambda timing: timing.tokens)  # FP8's trial is the last.
    work, tokens, rounds = timing.work, timing.tokens, timing.candidate == "fp8_matmul"
    is_used = rounds or model.device.choices.kernel(work, tokens) == timing.candidate
    kernel = timing.candidate if is_used else timing.default
    seconds = timing.candidate_seconds if is_used else timing.default_seconds
    weights = sum(matrix.outputs * matrix.inputs for matrix in parts(next(experts.experts())))
    operations = 2 * tokens * work.chosen * weights
    moved_bytes = work.experts * _expert_bytes(model.spec, experts) + 4 * tokens * work.hidden
    least = Work(moved_bytes, 0 if rounds else operations, operations if rounds else 0)
    limits = model.rig.limits
    share = 100 * least.least_seconds(limits) / seconds
    note(f"experts, {tokens} tokens, by {kernel}, ms", 1000 * seconds)
    note(
        f"experts, {tokens} tokens, % of the limit ({least.busiest_resource(limits)})", share, "70"
    )


def _expert_bytes(spec, experts):
    return sum(
        matrix.outputs * spec.format_of(matrix).row_bytes(matrix.inputs, on_cpu=False)
        for matrix in parts(next(experts.experts()))
    )


def _time_streams(model, name, experts, note):
    """Each stream has a context of its own. There are fewer than 16 if no more fit the cache."""
    plan = model.rig.plan
    room = model.runner.capacity.device_tokens // (plan.long_context + 2 * plan.new_tokens)
    many = max(1, min(plan.long_streams, room))
    for streams, goal in ((1, "60" if experts else "85"), (many, "80")):
        sizes = {"cached_tokens": plan.long_context, "prompt_tokens": 1}
        workload = Workload(streams=streams, new_tokens=plan.new_tokens, **sizes)
        brief = replace(workload, new_tokens=min(PROFILED_TOKENS, plan.new_tokens))
        rate = model.run(workload).decode_rate
        read_bytes = model.roofline.decode_step(workload).read_bytes
        if experts:  # The roofline assumes even routing, which random weights need not have.
            even = experts.count * (1 - (1 - experts.chosen / experts.count) ** streams)
            layers = sum(isinstance(part, ExpertsSpec) for part in parts(model.spec))
            unread = layers * (even - _experts_read(model, brief))
            read_bytes -= unread * _expert_bytes(model.spec, experts)
        share = 100 * rate / streams * read_bytes / model.rig.limits.memory_bandwidth
        label = "one stream" if goal != "80" else f"{streams} streams"
        note(f"{label}, tokens/s", rate)
        note(f"{label}, % of the bandwidth", share, goal)
        model.show_profile(f"{name}, {label}, {brief.new_tokens} tokens", brief)


def _experts_read(model, workload):
    """Returns the mean number in a layer of a decode step, run with no graph to see the routing."""
    ops, counts = model.device.ops, []
    mix = ops.mix_experts

    def counting(out, x, scores, layer, *rest):
        if len(x) == workload.streams:
            chosen = scores.cpu()[:, : layer.count].topk(layer.chosen).indices
            counts.append(len(chosen.unique()))
        mix(out, x, scores, layer, *rest)

    with (
        mock.patch.object(ops, "mix_experts", counting),
        mock.patch("appliance.runner.graphs._smallest_for", return_value=None),
    ):
        model.run(workload)
    return fmean(counts)


def _time_drafts(rig, device, spec, weights, launch, note):
    """A step's time does not depend on how many of its drafts are accepted."""
    rig.free()
    plan, models = rig.plan, Models.pair(spec, mtp_head(spec), launch.cache.dtype)
    launch = replace(launch, engine=replace(launch.engine, speculation="mtp"))
    draft = Draft(models.draft, random_weights(models.draft, device.ops, DTYPE, "none"))
    if head := models.coarse_head():
        few = random_matrix(251, head.inputs, COARSE_FORMAT, DTYPE, torch.Generator())
        draft = draft._replace(
            coarse_head=device.ops.pack(few.take(torch.arange(head.outputs) % 251))
        )
    model = RandomModel(rig, device, models.target, weights, launch, draft)
    workload = Workload(
        cached_tokens=plan.long_context, prompt_tokens=1, new_tokens=2 * plan.new_tokens
    )

    def step_seconds(depth):
        def choose(controller, decodes, options):
            return sum(option.depth <= depth for option in options)

        with mock.patch.object(DraftController, "choose", choose):
            steps = sorted(set(model.run(workload).streams[0].arrivals))
        return median(later - earlier for earlier, later in itertools.pairwise(steps))

    plain, drafted = step_seconds(0), step_seconds(DRAFTS)
    stats = model.target.stats
    if stats.drafted_tokens_total < (DRAFTS - 1) * max(stats.drafts_total, 1):
        raise SystemExit(f"{stats.drafts_total} steps drafted {stats.drafted_tokens_total} tokens")
    note(f"a step with {DRAFTS} MTP drafts, in plain steps", drafted / plain, "at most 1.25")
