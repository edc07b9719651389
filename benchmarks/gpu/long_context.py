"""Times four current models at the context of an agent, and shows each kind of step by kernel."""

from appliance.spec.blocks import ExpertsSpec, parts
from appliance.spec.kv_cache import BLOCK_TOKENS
from benchmarks.gpu.rig import GREEDY, USUAL, show
from benchmarks.gpu.sparse import experts_visited, moved_bytes
from benchmarks.gpu.tuning import show_profile


def qwen(rig):
    _time_model(rig, "Qwen3.5-27B")


def qwen_mixture(rig):
    _time_model(rig, "Qwen3.5-35B-A3B")


def gpt_oss_long(rig):
    _time_model(rig, "gpt-oss-20b")


def gemma(rig):
    _time_model(rig, "Gemma 4 31B")


def _time_model(rig, model):
    """Every figure is printed as soon as it is known, and all of them again at the end."""
    plan, served = rig.plan, rig.start(rig.plan.current[model])
    name, figures = f"{model} {served.name} at {plan.long_context}", []

    def note(what, value, goal=""):
        figures.append((f"{name}: {what}", value, goal))
        show(*figures[-1])

    histories = served.prompts(1, plan.long_context)
    seconds = served.run(histories, 1, GREEDY).first_token_seconds
    note("the whole prefill, tokens/s", plan.long_context / seconds)

    def next_turn():
        return [histories[0] + served.prompts(1, plan.long_turn)[0]]

    seconds = min(served.run(next_turn(), 1, GREEDY).first_token_seconds for _ in range(2))
    note(f"first token of {plan.long_turn} more, ms", 1000 * seconds)
    served.submit(next_turn(), 1, GREEDY)
    show_profile(rig, served, f"{name}, a step of prefill")

    is_mixture = any(isinstance(part, ExpertsSpec) for part in parts(served.spec))
    room = served.runner.capacity.device_tokens // (plan.long_context + plan.new_tokens)
    many = max(1, min(plan.long_streams, room))
    for streams, sampling, goal in ((1, GREEDY, "60" if is_mixture else "85"), (many, USUAL, "80")):
        # Each stream has a context of its own, which is read alone and then comes from the cache.
        for history in served.prompts(streams - len(histories), plan.long_context):
            served.run([history], 1, GREEDY)
            histories.append(history)
        prompts = [[*history, 0] for history in histories]
        rate = served.run(prompts, plan.new_tokens, sampling).tokens_a_second
        note(f"{streams} streams, tokens/s", rate)
        visited = experts_visited(served, prompts, sampling) if is_mixture else None
        moved = moved_bytes(served, streams, visited) + streams * _kv_bytes(served.spec, plan)
        share = 100 * rate / streams * moved / rig.bandwidth
        note(f"{streams} streams, % of the bandwidth", share, goal)
        served.begin(prompts, plan.new_tokens, sampling)
        show_profile(rig, served, f"{name}, {streams} streams")

    print()
    for figure in figures:
        show(*figure)


def _kv_bytes(spec, plan):
    """Returns the bytes of keys and values that a step reads for one stream."""
    return sum(
        kind.block_bytes // BLOCK_TOKENS * min(kind.window or plan.long_context, plan.long_context)
        for kind in spec.cache_kinds()
        if kind.per_token
    )
