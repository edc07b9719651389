"""What tuning starts from: every kernel's time at every size, and whole steps by kernel."""

import re
from collections import Counter, defaultdict

from appliance.config import CacheConfig
from appliance.ops.choices import MatrixWork
from benchmarks.gpu.plans import NVFP4
from benchmarks.gpu.rig import GREEDY, USUAL, own_seconds, profiled

SHOWN_KERNELS = 12


def trials(rig):
    """Prints the microseconds of a start's trials, and fails if any kernel was rejected."""
    plan = rig.plan
    models = [(name, config, "none") for name, config in plan.current.items()]
    models += [(f"8B {form}", plan.dense, form) for form in ("int4", "none", "fp8", "int8")]
    shown, verdicts, is_sound = set(), [], True
    for name, config, quantization in models[4:5] if plan.dry else models:
        timings, rejections = rig.contest(config, quantization)[-1]
        _show_timings(timings, shown)
        own = [f"{name}: {kernel} was rejected: {cause}" for kernel, cause in rejections.items()]
        verdicts += own or [f"{name}: every kernel that had a trial is sound"]
        is_sound &= not rejections
        print("", *verdicts, sep="\n", flush=True)
    if not is_sound:
        raise SystemExit(1)


def _show_timings(timings, shown):
    """Prints a table for each work that is not in `shown`. An output head is cut to 32,768 rows."""
    table = defaultdict(lambda: defaultdict(dict))
    for timing in timings:
        table[timing.work][timing.holder][timing.tokens] = timing.holder_seconds
        table[timing.work][timing.challenger][timing.tokens] = timing.challenger_seconds
    for work in [work for work in table if str(work) not in shown]:
        shown.add(str(work))
        sizes = sorted({tokens for times in table[work].values() for tokens in times})
        note = ", with a small norm before it" if isinstance(work, MatrixWork) else ""
        print(f"\n{work}{note}\n{'tokens':20}" + "".join(f"{n:9}" for n in sizes))
        for kernel, times in table[work].items():
            cells = (f"{times[n] * 1e6:9.1f}" if n in times else " " * 9 for n in sizes)
            print(f"{kernel:20}" + "".join(cells))


def profile(rig):
    plan, overall = rig.plan, Counter()
    models = [("8B", plan.dense, form) for form in ("none", "int4", "fp8")]
    models.append(("30B-A3B", plan.mixture, "int4"))
    models += [
        ("gpt-oss-20b", plan.gpt_oss, "none"),
        ("Nemotron Nano", plan.nemotron | NVFP4, "none"),
    ]
    for name, config, quantization in models[1:2] if plan.dry else models:
        overall += _profile_steps(rig, name, rig.start(config, quantization))
    ours = [name for name, _ in overall.most_common() if name.endswith("_kernel")]
    print(f"\nOur top three: {'|'.join(ours[:3])}")


def counters(rig):
    """Int4 steps for ncu to watch, with a small cache: it copies all memory for each pass."""
    cache = CacheConfig(device_mib=8 if rig.plan.dry else 16_384, host_mib=0)
    served = rig.start(rig.plan.dense, "int4", cache=cache)
    for _, begin in _kinds_of_step(rig.plan, served):
        begin()
        rig.cuda.synchronize()
        rig.cuda.profiler.start()
        served.step()
        rig.cuda.synchronize()
        rig.cuda.profiler.stop()
        served.stop()
    print("The steps for ncu have run.")


def _kinds_of_step(plan, served):
    """By name, what makes the next step one of that kind."""
    (history,) = served.prompts(1, plan.cached_tokens)

    def decode(streams, sampling):
        prompts = served.prompts(streams, plan.long_prompt // 4)
        return lambda: served.begin(prompts, plan.long_prompt, sampling)

    def prefill():
        served.restart()  # a watched step is slow, and the scheduler would size the next ones by it
        for prompt in served.prompts(2, plan.long_prompt):
            served.run([prompt], 1, GREEDY)
        served.submit(served.prompts(1, plan.long_prompt), 1, GREEDY)

    def next_turn():
        served.restart()
        served.run([history], 1, GREEDY)
        served.submit([history + served.prompts(1, plan.next_turn)[0]], 1, GREEDY)

    yield "one stream", decode(1, GREEDY)
    yield f"{plan.many} streams", decode(plan.many, USUAL)
    yield f"{plan.next_turn} after {plan.cached_tokens}", next_turn
    yield "prefill", prefill


def _profile_steps(rig, model, served):
    """Returns each kernel's shares of the steps, added up."""
    shares = Counter()
    for kind, begin in _kinds_of_step(rig.plan, served):
        begin()
        shares += show_profile(rig, served, f"{model} {served.name}, {kind}")
    return shares


def show_profile(rig, served, title):
    """Prints the next step's time by kernel, ends all requests, and returns each kernel's share."""
    seconds, launches = Counter(), Counter()
    for symbol, own in own_seconds(profiled(rig, served.step)):
        ours = re.search(r"appliance::.*?(\w+_kernel)", symbol)
        name = ours[1] if ours else symbol[:60]
        seconds[name] += own
        launches[name] += 1
    served.stop()
    print(f"\n{title}: {1000 * seconds.total():.3f} ms in kernels")
    shares = Counter({name: own / seconds.total() for name, own in seconds.items()})
    for name, share in shares.most_common(SHOWN_KERNELS):
        each = f"{launches[name]:5} x {1e6 * seconds[name] / launches[name]:8.1f} us"
        print(f"{share:7.1%} {each}  {name}", flush=True)
    return shares
