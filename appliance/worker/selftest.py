"""`appliance selftest`: checks every kernel, and then starts an engine as `start` would."""

from collections.abc import Sequence
from typing import get_args

from appliance.capacity.rules import check_rules, launched_models
from appliance.config import CandidateKernel
from appliance.runner.kernel_checks.checks import all_checks
from appliance.runner.kernel_checks.compare import SelftestError, compare
from appliance.wire import Launch, Passage
from appliance.worker.boot import boot, model_dtype, open_device


def main(launch: Launch, passages: Sequence[Passage]) -> int:
    """Prints a line for each check, and returns the exit status."""
    spec = launched_models(launch).target
    half = model_dtype(spec, launch)
    device = open_device(launch.engine, half)
    check_rules(spec, launch, device.properties)
    print(f"{device.name} with {device.ops.name} kernels, {spec.family} in {half}")
    disabled = launch.engine.disabled_kernels if device.choices else get_args(CandidateKernel)
    failures = 0
    for name, check in all_checks(spec, disabled).items():
        try:
            error = max(compare(device, name, check, half, seed) for seed in range(2))
            print(f"ok      {name} (error {error:.1e})", flush=True)
        except SelftestError as failure:
            failures += 1
            print(f"FAILED  {failure}", flush=True)
    if failures:
        print(f"{failures} checks failed.")
        return 1
    del device
    checks_answers = launch.model.sanity_check and passages
    _, ready = boot(launch, passages=(lambda: passages) if checks_answers else None)
    print(f"ok      loading the model and generating, with a context of {ready.max_context}")
    if checks_answers:
        print("ok      the sanity check of its answers")
    return 0
