"""Times models with random weights on the GPU, and prints each figure beside its goal.

python -m benchmarks.gpu [--dry-run] PART [PART ...]
"""

import argparse
from functools import partial
from unittest import mock

import torch

from appliance.runner.kernel_checks.compare import compare
from benchmarks.gpu.dense import dense, tiers
from benchmarks.gpu.goals import time_model
from benchmarks.gpu.plans import DRY, FULL
from benchmarks.gpu.rig import Rig
from benchmarks.gpu.saturated import saturated
from benchmarks.gpu.trials import counters, trials

PARTS = {name: partial(time_model, name=name) for name in FULL.current}
PARTS |= {part.__name__: part for part in (dense, saturated, tiers, trials, counters)}


def run(names, plan, cuda):
    rig = Rig(plan, cuda)
    for name in names:
        PARTS[name](rig)


def run_on_the_emulator(names):
    """Each small kernel check runs only once, and the Triton kernels, which are slow here, lose."""
    from tests.cuda.double import MILLISECONDS, EmulatedGpu

    passed = set()

    def compare_once(device, name, *rest):
        if name not in passed:
            compare(device, name, *rest)
            passed.add(name)

    print("This is a dry run, so these figures say nothing of any GPU.")
    milliseconds = MILLISECONDS | {"attend_chunks": 99}
    with (
        EmulatedGpu(memory_bytes=420 << 20, milliseconds=milliseconds) as gpu,
        mock.patch("appliance.runner.kernel_trials.contest.compare", compare_once),
    ):
        run(names, DRY, gpu.cuda)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="+", choices=PARTS, metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--dry-run", action="store_true", help="runs tiny models on the emulator")
    options = parser.parse_args()
    if options.dry_run:
        run_on_the_emulator(options.parts)
    else:
        run(options.parts, FULL, torch.cuda)


if __name__ == "__main__":
    main()
