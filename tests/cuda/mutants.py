"""Takes each barrier and each wait for copies out of the kernels in turn, and runs the cases again.

    python -m tests.cuda.mutants

prints, as JSON, which case noticed for each of them, or null. A mutant may crash, so each runs
in a process of its own.
"""

import json
import os

import torch

from appliance.runner.devices.discovery import open_cuda
from tests.cuda.cases import CANDIDATE_CASES, CUDA_CASES
from tests.cuda.double import EmulatedGpu
from tests.ops.cases import CASES, check

NAMES = (
    "add_norm",
    "attention-decode-256",
    "linear-thin-int8",
    "linear-split-int8",
    "mix_experts-512",
    "mamba-prompt",
    "sample-penalties",
    "sample",
    "delta_net_walk",
)
ORDERS = (0, 1, 2, 3)
KERNEL_OF = {name: kernel for kernel, cases in CANDIDATE_CASES.items() for name in cases}


def run(name, order, skipped=""):
    """Returns the waits that the case reaches."""
    with EmulatedGpu(seed=order) as gpu:
        gpu.controls.waits, gpu.controls.skipped_wait = set(), skipped
        device, kernel = open_cuda("cuda", torch.float16), KERNEL_OF.get(name)
        case = CANDIDATE_CASES[kernel][name] if kernel else (CASES | CUDA_CASES)[name]
        with device.choices.forcing(kernel):
            check(device.ops, case, seed=0, tolerance=1e-2 if kernel else None)
        return gpu.controls.waits


def fails(name, order, skipped):
    if (child := os.fork()) == 0:
        status = 1
        try:
            run(name, order, skipped)
            status = 0
        finally:
            os._exit(status)
    return os.waitpid(child, 0)[1] != 0


def main():
    torch.set_num_threads(1)
    reached = {name: run(name, order=2) for name in NAMES}
    assert not fails(NAMES[0], 0, "nowhere"), "a run with nothing taken out must pass"
    noticed = {}
    for site in sorted(set().union(*reached.values())):
        runs = ((name, order) for name in NAMES if site in reached[name] for order in ORDERS)
        noticed[site] = next((name for name, order in runs if fails(name, order, site)), None)
    print(json.dumps(noticed, indent=1))


if __name__ == "__main__":
    main()
