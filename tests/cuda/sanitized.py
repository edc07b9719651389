"""Runs every kernel under the address sanitizer, and then one access that it must report.

python -m tests.cuda.sanitized MODEL_FOLDER
"""

import sys
from pathlib import Path

import torch

from appliance.runner.devices.discovery import open_cuda
from appliance.runner.kernel_checks.checks import all_checks
from appliance.spec import load_spec
from appliance.worker.selftest import compare
from tests.cuda.cases import CANDIDATE_CASES, CUDA_CASES, only_varies_triton
from tests.cuda.double import EmulatedGpu
from tests.ops.cases import check

SLOW = (
    "attention-flash-refused",
    "attention-flash-heads",
    "attention-flash-heads-sinks",
    "sample-peaked",
)


def main(folder):
    torch.set_num_threads(1)
    with EmulatedGpu(seed=7):
        device = open_cuda("cuda", torch.float16)
        # The selftest's tensors have no margins, so the sanitizer's own lie right beside them.
        for name, run in all_checks(load_spec(folder)).items():
            if not only_varies_triton(name):
                compare(device, name, run, torch.float16)
        for name, case in CUDA_CASES.items():
            if name not in SLOW:
                check(device.ops, case, seed=3)
        for kernel, cases in CANDIDATE_CASES.items():
            with device.choices.forcing(kernel):
                for name, case in cases.items():
                    if not only_varies_triton(name):
                        check(device.ops, case, seed=3, tolerance=1e-2)
        print("clean", flush=True)
        index = torch.tensor([1], dtype=torch.int32, device=device.ops.device)
        device.ops.put(index, index, index)
        index.tolist()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
