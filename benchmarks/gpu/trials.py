"""Shows what tuning starts from: each kernel's time at each size, and steps for a profiler."""

from collections import defaultdict

from appliance.bench import workloads
from appliance.bench.workloads import Workload
from appliance.config import CacheConfig
from appliance.ops.choices import MatrixWork
from benchmarks.gpu.rig import run_trials


def trials(rig):
    """Prints the microseconds of a start's trials, and fails if any kernel was rejected."""
    plan = rig.plan
    models = [(name, config, "none") for name, config in plan.current.items()]
    models += [(f"8B {form}", plan.dense, form) for form in ("int4", "none", "fp8", "int8")]
    shown, verdicts, is_sound = set(), [], True
    for name, config, quantization in models[4:5] if plan.dry else models:
        timings, rejections = run_trials(*rig.prepare(config, quantization))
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
        table[timing.work][timing.default][timing.tokens] = timing.default_seconds
        table[timing.work][timing.candidate][timing.tokens] = timing.candidate_seconds
    for work in [work for work in table if str(work) not in shown]:
        shown.add(str(work))
        sizes = sorted({tokens for times in table[work].values() for tokens in times})
        note = ", with a small norm before it" if isinstance(work, MatrixWork) else ""
        print(f"\n{work}{note}\n{'tokens':20}" + "".join(f"{n:9}" for n in sizes))
        for kernel, times in table[work].items():
            cells = (f"{times[n] * 1e6:9.1f}" if n in times else " " * 9 for n in sizes)
            print(f"{kernel:20}" + "".join(cells))


def counters(rig):
    """Runs int4 steps for ncu to watch. The cache is small, as ncu copies it for each pass."""
    plan = rig.plan
    model = rig.start(plan.dense, "int4", cache=CacheConfig(plan.tier_mib, 0))
    for workload in (
        Workload(prompt_tokens=1),
        Workload(streams=plan.many, prompt_tokens=1),
        Workload(cached_tokens=plan.cached_tokens, prompt_tokens=plan.next_turn),
        Workload(prompt_tokens=plan.long_prompt),
    ):
        model.restart()  # A watched step is slow, and the scheduler would size the next ones by it.
        model.run(workload)
        rig.cuda.profiler.start()
        workloads.measure(model.target, workload, "watched")
        rig.cuda.synchronize()
        rig.cuda.profiler.stop()
    print("The steps for ncu have run.")
