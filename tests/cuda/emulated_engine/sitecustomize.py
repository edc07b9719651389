"""With this folder on PYTHONPATH, a real server's engine process finds the emulated GPU.

CUDA_FAULT may name a function of tests/cuda/faults.py, which is then planted in that GPU.
"""

import os
import sys

if "appliance.worker" in sys.orig_argv:
    from appliance.system import sandbox
    from tests.cuda.build import emulated_kernels

    emulated_kernels()  # building them runs programs, which the sandbox forbids
    confine = sandbox.confine

    def confine_and_emulate(*arguments, **options):
        confine(*arguments, **options)
        from tests.cuda import faults
        from tests.cuda.double import EmulatedGpu  # torch may start threads, so not before here

        sandbox.emulated_gpu = gpu = EmulatedGpu(("fast",) * 3).__enter__()
        if fault := os.environ.get("CUDA_FAULT"):
            gpu.enter_context(getattr(faults, fault)(gpu))

    sandbox.confine = confine_and_emulate
