"""Time and memory at ten times the prompt, batch and queue, and speed with a core taken."""

import argparse
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from appliance.spec import load_spec
from appliance.system.resources import MIB
from benchmarks.folders import model_folder
from benchmarks.workloads import Endpoint, Prompts, complete, decode
from tests.support.serving import KEY, NAME, SMALL_MODEL, Server

# At the usual size: requests at once, tokens in, tokens out, and how many may run.
JOBS = {
    "prompt": lambda times: (1, 800 * times, 1, 256),
    "batch": lambda times: (16 * times, 16, 32, 256),
    "queue": lambda times: (100 * times, 4, 2, 8),
}


def peak_mib(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024


def serve(folder, max_running):
    return Server(
        folder,
        engine={"threads": None, "max_running": max_running},
        cache={"device_mib": None, "host_mib": 0},
    )


def grow(folder, prompts, name):
    spec = load_spec(Path(folder))
    block_bytes = sum(kind.block_bytes for kind in spec.cache_kinds())
    with serve(folder, JOBS[name](1)[3]) as server:
        endpoint = Endpoint(f"{server.start().url}/v1", NAME, KEY)
        processes = server.engine(), server.front()
        complete(endpoint, prompts(64, "warm-up"), 8)
        for times in (1, 10):
            requests, length, tokens, _ = JOBS[name](times)
            before = [peak_mib(process) for process in processes]
            batch = [prompts(length, times, index) for index in range(requests)]
            began = time.perf_counter()
            with ThreadPoolExecutor(requests) as pool:
                list(pool.map(complete, [endpoint] * requests, batch, [tokens] * requests))
            seconds = time.perf_counter() - began
            engine, front = (peak_mib(p) - b for p, b in zip(processes, before, strict=True))
            kv_mib = requests * ((length + tokens) // 16) * block_bytes / MIB
            print(
                f"{name} x{times}: {seconds:.2f} s; the engine's peak grows by {engine:.0f} MiB "
                f"(new KV is {kv_mib:.0f}), the front's by {front:.0f}"
            )


def share_a_core(folder, prompts):
    with serve(folder, 256) as server:
        endpoint = Endpoint(f"{server.start().url}/v1", NAME, KEY)
        ratios = []
        for turn in range(3):
            alone, _ = decode(endpoint, prompts, turn)
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinner:
                try:
                    ratios.append(decode(endpoint, prompts, -1 - turn)[0] / alone)
                finally:
                    spinner.kill()
        print(f"beside a process that spins, decode keeps {statistics.median(ratios):.0%}")


def load(folder):
    probe = "import torch; print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    torch_mib = int(subprocess.check_output([sys.executable, "-c", probe])) / 1024
    weights_mib = load_spec(Path(folder)).weight_bytes("none") / MIB
    with serve(folder, 256) as server:
        peak = peak_mib(server.start().engine())
    print(
        f"the engine starts with a peak of {peak:.0f} MiB: torch's {torch_mib:.0f}, and "
        f"{(peak - torch_mib) / weights_mib:.2f} times the weights"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    folder = model_folder(parser.parse_args().model)
    prompts = Prompts(Path(folder, "tokenizer.json"))
    load(folder)
    for name in JOBS:
        grow(folder, prompts, name)
    share_a_core(folder, prompts)


if __name__ == "__main__":
    main()
