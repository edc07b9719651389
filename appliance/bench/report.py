"""The report of `appliance bench`, as data and as text.

A report is meant for a public bug report. It holds numbers, the hardware's product name and words
from this package, and no path, host name, key or model name.
"""

from typing import get_args

from msgspec import Struct

from appliance.bench.limits import Limits
from appliance.bench.suite import BenchResult, Name, Skipped
from appliance.bench.workloads import Workload
from appliance.system.progress import format_size

TITLES: dict[Name, str] = {
    "one_stream": "One stream",
    "batch": "A batch",
    "prefill": "Prefill",
    "next_turn": "A next turn",
    "host_return": "From the host tier",
}
_LEGEND = """\
The last two rows time the first token of a conversation that is cached on the device, and in the
host tier, which is the cache in RAM. The best possible is what the measured rates would allow if
nothing else took any time. Rates far below the hardware's data sheet point to the machine: its
power limit, its PCIe link or other programs. A share far below half points to the kernels, or to a
model that is too small to keep the device busy."""


class MachineSummary(Struct, frozen=True):
    device: str  # the GPU's or the processor's product name
    kernels: str
    threads: int | None  # on a CPU
    versions: dict[str, str]


class ModelSummary(Struct, frozen=True):
    family: str
    layers: int
    hidden_size: int
    weights: str  # their formats
    weight_bytes: int
    cache_dtype: str
    max_context: int
    max_batch_tokens: int


class BenchReport(Struct, frozen=True):
    machine: MachineSummary
    model: ModelSummary
    limits: Limits
    results: list[BenchResult | Skipped]


def render(report: BenchReport) -> str:
    machine, model, limits = report.machine, report.model, report.limits
    threads = f", {machine.threads} thread{'s' * (machine.threads != 1)}" if machine.threads else ""
    narrow = ""
    if limits.narrow_matmul_rate != limits.matmul_rate:
        narrow = f" and {limits.narrow_matmul_rate / 1e12:,.3g} in 8 bits"
    rows = [("", "Measured", "Best possible", "Share", "Limited by", "Workload")]
    lines = [
        f"Device    {machine.device}{threads}, {machine.kernels} kernels",
        f"Software  {', '.join(f'{name} {number}' for name, number in machine.versions.items())}",
        f"Model     {model.family}, {model.layers} layers, {model.weights} weights that take "
        f"{format_size(model.weight_bytes)} as this device packs them, {model.cache_dtype} cache",
        f"Memory    {limits.memory_bandwidth / 1e9:,.1f} GB/s, and "
        f"{limits.host_bandwidth / 1e9:,.1f} GB/s from the host tier",
        f"Matmul    {limits.matmul_rate / 1e12:,.3g} TFLOP/s{narrow}",
        "",
    ]
    results = sorted(report.results, key=lambda result: get_args(Name).index(result.name))
    rows += [_cells(result) for result in results if isinstance(result, BenchResult)]
    lines += ["{:<19}{:>15}{:>15}{:>7}  {:<12}{}".format(*row) for row in rows]
    lines += [
        f"{TITLES[result.name]:<19}was skipped, because {result.reason}"
        for result in results
        if isinstance(result, Skipped)
    ]
    return "\n".join([*lines, "", _LEGEND])


def _cells(result: BenchResult) -> tuple[str, str, str, str, str, str]:
    unit = result.unit.replace("tokens", "tok")
    measured, limit = (
        f"{value:,.{int(value < 100)}f} {unit}" for value in (result.measured, result.limit)
    )
    share = f"{result.share_of_limit:.0%}"
    return TITLES[result.name], measured, limit, share, result.limited_by, _sizes(result.workload)


def _sizes(workload: Workload) -> str:
    if workload.cached_tokens:
        return f"{workload.cached_tokens:,} cached, {workload.prompt_tokens} new"
    if workload.new_tokens == 1:
        return f"{workload.prompt_tokens:,} in"
    streams = f"{workload.streams} x " if workload.streams > 1 else ""
    return f"{streams}{workload.prompt_tokens} in, {workload.new_tokens} out"
