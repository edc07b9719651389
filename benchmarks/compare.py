"""Drives appliance and its peers over HTTP in alternating rounds, and prints how they compare.

    python -m benchmarks.compare --llama-server PROGRAM --gguf 'FOLDER/{size}-{type}.gguf'
    python -m benchmarks.compare --sizes 135M --bits 16 --peer vllm=http://127.0.0.1:8001/v1=MODEL

A peer that is already running gets the key in $PEER_KEY.
"""

import argparse
import contextlib
import functools
import os
import statistics
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from appliance.bench import workloads
from appliance.bench.limits import measure_limits
from appliance.bench.roofline import Roofline
from appliance.bench.workloads import Workload
from appliance.ops.cpu import CpuOps
from appliance.runner.devices.cpu import CpuDevice
from appliance.spec import load_spec
from appliance.system.resources import usable_cores
from benchmarks import chart, contenders
from benchmarks.folders import model_folder
from benchmarks.http_target import Endpoint, HttpTarget

OURS = "appliance"
COLUMNS = (
    "Workload | Server | Median | We are faster by (range) | First token p50, p99 (ms) | "
    "Gap p50, p99, longest (ms) | Of bandwidth | Of arithmetic"
)


@dataclass(frozen=True)
class Contest:
    """A workload, and the figure by which the servers are compared on it."""

    workload: Workload
    figure: str  # a property of `Timing`
    repeats: int = 1  # in each round, since short workloads are the noisiest

    @property
    def is_latency(self):
        return self.figure == "first_token_seconds"

    def speed(self, figure):
        return 1 / figure if self.is_latency else figure

    def least_seconds(self, roofline, limits):
        """Returns the time that each resource needs for one token, or for a latency's request."""
        workload = self.workload
        prefill = Counter(roofline.prefill(workload).seconds(limits))
        step = roofline.decode_step(workload).seconds(limits)
        if self.figure == "decode_rate":
            return step
        prefill.update({name: (workload.new_tokens - 1) * each for name, each in step.items()})
        tokens = {"prefill_rate": workload.prompt_tokens, "output_rate": workload.new_tokens}
        units = workload.streams * tokens.get(self.figure, 1)
        return {name: seconds / units for name, seconds in prefill.items()}


WORKLOADS = {
    "decode": Contest(Workload(new_tokens=128), "decode_rate", repeats=3),
    "prefill": Contest(Workload(prompt_tokens=1024), "prefill_rate"),
    "batch16": Contest(Workload(streams=16, prompt_tokens=256, new_tokens=64), "output_rate"),
    "decode4k": Contest(Workload(cached_tokens=4064, new_tokens=64), "decode_rate"),
    "next_turn": Contest(
        Workload(cached_tokens=1000, prompt_tokens=40), "first_token_seconds", repeats=3
    ),
}


@dataclass(eq=False)
class Record:
    """One server's runs of one workload."""

    target: HttpTarget
    note: str = ""
    figures: list = field(default_factory=list)
    streams: list = field(default_factory=list)

    def run(self, contest):
        timing = workloads.run(self.target, contest.workload, seed=len(self.figures))
        self.figures.append(getattr(timing, contest.figure))
        self.streams += timing.streams


def arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-{size}-Instruct")
    parser.add_argument("--sizes", nargs="+", default=["135M", "360M"])
    parser.add_argument("--bits", nargs="+", type=int, choices=(16, 8, 4), default=[16, 8, 4])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, help="at 4 bits: decode")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--llama-server", help="llama.cpp's server program")
    parser.add_argument("--gguf", help="its models; {type} is bf16, Q8_0 or Q4_0")
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=URL=MODEL")
    parser.add_argument("--chart", type=Path, help="an SVG file of the ratios to the first peer")
    options = parser.parse_args()
    if bool(options.llama_server) != bool(options.gguf):
        parser.error("--llama-server and --gguf go together")
    if options.chart and not (options.llama_server or options.peer):
        parser.error("--chart needs a peer")
    if any(peer.count("=") != 2 for peer in options.peer):
        parser.error("--peer takes NAME=URL=MODEL")
    return options


def race(contest, candidates, rounds):
    """Runs the first round with each of a server's settings, and the others with its best."""
    order = [record for tried in candidates.values() for record in tried]
    for turn in range(1, rounds * contest.repeats + 1):
        for record in order:
            record.run(contest)
        order.reverse()
        if turn == contest.repeats:
            best = {
                name: max(tried, key=lambda r: contest.speed(statistics.median(r.figures)))
                for name, tried in candidates.items()
            }
            order = [record for record in order if record in best.values()]
    return best


def ratios_to(contest, ours, theirs):
    pairs = zip(ours.figures, theirs.figures, strict=True)
    return [contest.speed(mine) / contest.speed(other) for mine, other in pairs]


def print_rows(name, records, rooflines, limits):
    contest = WORKLOADS[name]
    for server, record in records.items():
        figure, ratios = (
            statistics.median(record.figures),
            ratios_to(contest, records[OURS], record),
        )
        ratio = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
        least = contest.least_seconds(rooflines[server == OURS], limits)
        cells = (
            name,
            f"{server} {record.note}".strip(),
            f"{1000 * figure:.0f} ms" if contest.is_latency else f"{figure:.0f} tok/s",
            "" if server == OURS else ratio,
            _percentiles([stream.first_token_seconds for stream in record.streams], 50, 99),
            _percentiles([gap for stream in record.streams for gap in stream.gaps], 50, 99, 100),
            *(f"{contest.speed(figure) * least[name]:.0%}" for name in ("memory", "matmul")),
        )
        print("| " + " | ".join(cells) + " |", flush=True)


def _percentiles(seconds, *ranks):
    return ", ".join(f"{1000 * s:.0f}" for s in np.percentile(seconds, ranks)) if seconds else ""


def compare(options, size, bits):
    """Prints one model's table at one width, and returns its ratios to the first peer."""
    folder = model_folder(options.model.format(size=size))
    spec, quantization, medians = load_spec(Path(folder)), contenders.QUANTIZATIONS[bits], {}
    # Only appliance packs bfloat16 weights, so a peer reads as many bytes as for float16.
    rooflines = {
        is_ours: Roofline(spec, quantization, spec.dtype if is_ours else "float16")
        for is_ours in (True, False)
    }
    limits = measure_limits(CpuDevice(CpuOps(usable_cores())))  # a shared machine's limits drift
    print(
        f"\n{size} at {bits} bits. The limits are {limits.memory_bandwidth / 1e9:.1f} GB/s, "
        f"{limits.matmul_rate / 1e9:.0f} GFLOP/s, {limits.narrow_matmul_rate / 1e9:.0f} in int8."
    )
    print(f"\n| {COLUMNS} |\n|{'---|' * len(COLUMNS.split('|'))}")
    with contextlib.ExitStack() as running:

        @functools.cache
        def started(contender, *settings):
            target = HttpTarget(running.enter_context(contender(*settings)), folder)
            workloads.run(target, Workload(prompt_tokens=64, new_tokens=16), "warm-up")
            return target

        for name in options.workloads or (["decode"] if bits == 4 else WORKLOADS):
            contest = WORKLOADS[name]
            candidates = {OURS: [Record(started(contenders.appliance, folder, bits))]}
            if options.llama_server:
                gguf = options.gguf.format(size=size, type=contenders.GGUF_TYPES[bits])
                llama_cpp = (contenders.llama_cpp, options.llama_server, gguf, usable_cores())
                candidates["llama.cpp"] = [
                    Record(started(*llama_cpp, settings), " ".join(settings))
                    for settings in contenders.llama_cpp_settings(contest.workload.streams)
                ]
            for peer, url, model in (peer.split("=") for peer in options.peer):
                endpoint = Endpoint(url, model, os.environ.get("PEER_KEY", ""))
                candidates[peer] = [Record(HttpTarget(endpoint, folder))]
            records = race(contest, candidates, options.rounds)
            print_rows(name, records, rooflines, limits)
            if len(records) > 1:
                ours, first_peer, *_ = records.values()
                medians[name] = statistics.median(ratios_to(contest, ours, first_peer))
    return medians


def main():
    options = arguments()
    ratios = {
        f"{size}, {bits} bits": compare(options, size, bits)
        for size in options.sizes
        for bits in options.bits
    }
    if options.chart:
        peer = "llama.cpp" if options.llama_server else options.peer[0].split("=")[0]
        title = f"Speed of appliance over that of {peer}, on {usable_cores()} CPU cores"
        options.chart.write_text(chart.draw(ratios, title))


if __name__ == "__main__":
    main()
