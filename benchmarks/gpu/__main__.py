"""Times models of random weights on the GPU, beside its limits and the goals.

python -m benchmarks.gpu [--dry-run] [PART ...]
"""

import argparse
from unittest import mock

import torch

from appliance.runner.kernel_checks.compare import compare
from benchmarks.gpu.dense import dense, peer
from benchmarks.gpu.drafts import drafts
from benchmarks.gpu.long_context import gemma, gpt_oss_long, qwen, qwen_mixture
from benchmarks.gpu.plans import DRY, FULL
from benchmarks.gpu.rig import Rig
from benchmarks.gpu.sparse import delta_net, gpt_oss, mixture, nemotron
from benchmarks.gpu.tiers import tiers
from benchmarks.gpu.tuning import counters, profile, trials


def saturated(rig):
    from benchmarks.gpu.saturated import saturate  # only this part needs the web stack

    saturate(rig)


PARTS = {
    part.__name__: part
    for part in (
        *(qwen, qwen_mixture, gpt_oss_long, gemma),
        *(dense, delta_net, gpt_oss, nemotron, mixture, drafts, saturated, tiers, peer),
        *(trials, profile, counters),
    )
}


def run(names, plan, cuda):
    rig = Rig(plan, cuda)
    for name in names:
        PARTS[name](rig)


def rehearse(names):
    """On the emulator, where each start would spend seconds on the same kernel checks."""
    from tests.cuda.double import EmulatedGpu

    passed = set()

    def compare_once(device, name, *rest):
        if name not in passed:
            compare(device, name, *rest)
            passed.add(name)

    print("A dry run: these figures say nothing of any GPU.")
    with (
        EmulatedGpu(memory_bytes=420 << 20) as gpu,
        mock.patch("appliance.runner.kernel_trials.contest.compare", compare_once),
        mock.patch("appliance.runner.kernel_checks.compare.compare", compare_once),
    ):
        run(names, DRY, gpu.cuda)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--dry-run", action="store_true", help="tiny models on the emulator")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    names = options.parts or ["dense"]
    if not options.dry_run:
        return run(names, FULL, torch.cuda)
    return rehearse(names)


if __name__ == "__main__":
    main()
