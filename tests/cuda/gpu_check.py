"""Checks and times the CUDA path on a real GPU, offline, in three commands of nine minutes.

    python -m tests.cuda.gpu_check [--logs FOLDER] [--wheels FOLDER] [--dry-run] [COMMAND ...]

Each command builds the kernels, so it can run on a bare machine, and then runs its steps with the
most telling first. Only a failed build stops it early.
"""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from tests.cuda.bare_machine import PYTHON, ROOT, BareMachine

COMMAND_SECONDS = 520  # This leaves time to install the wheels and to end what still runs.
BUILD_SECONDS, TEST_FILE_SECONDS = 120, 90
PYTEST = (PYTHON, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-W", "default")
KERNEL_TESTS = ("operators", "candidates", "attention", "grouped_matmul", "rounded_arithmetic")
FIRST_TESTS = (*KERNEL_TESTS, "recovery", "serving", "families", "drafts", "trials")
# On a real GPU, the cases that ask for other emulated GPUs only repeat those for sm90.
CASES = "the_reference and not (-1] or sm86 or sm100)"
# On Hopper, racecheck itself crashes in cuBLAS's kernels, although it is told to leave them out.
WITHOUT_CUBLAS = f"{CASES} and not (linear-half or logits-half or widened)"
SANITIZERS = {"memcheck": CASES, "racecheck": WITHOUT_CUBLAS, "synccheck": CASES}


class Step(NamedTuple):
    name: str
    seconds: int  # The step may also use the time that earlier steps have left over.
    programs: list  # Each has a process of its own, so that a fault in one spoils no other.
    shown_lines: int = 1  # This many of a program's last lines are shown, if it passes.
    side_by_side: bool = False
    program_seconds: int = COMMAND_SECONDS


def build(machine):
    return Step("build", BUILD_SECONDS, machine.build_programs())


def benchmark(machine, *parts):
    return [PYTHON, "-m", "benchmarks.gpu", *["--dry-run"] * machine.dry_run, *parts]


def answers(machine):
    """Runs the selftest, the confined server, `appliance bench` and the kernels' trials."""

    def served(*checks):
        if machine.dry_run:  # One process saves the time of the imports.
            return [[PYTHON, "-m", "tests.cuda.served", *checks]]
        return [[PYTHON, "-m", "tests.cuda.served", check] for check in checks]

    shown_lines = 1000 if machine.dry_run else 1  # In one process, logs lie between the results.
    return [
        Step("selftest", 60, served("selftest"), shown_lines=2),
        Step("serve", 150, served("copy", "logprobs", "image", "encoder"), shown_lines),
        Step("trials", 130, [benchmark(machine, "trials")], shown_lines=12),
        *[Step("bench", 60, served("bench"), shown_lines=30)] * (not machine.dry_run),
    ]


def speed(machine):
    """Times four current models against the goals for long contexts, with profiles by kernel."""
    seconds = {"Qwen3.5-35B-A3B": 85, "gpt-oss-20b": 55, "Qwen3.5-27B": 130, "Gemma-4-31B": 130}
    if machine.dry_run:
        return [Step("models", 0, [benchmark(machine, *seconds)], shown_lines=500)]
    return [
        Step(name, limit, [benchmark(machine, name)], shown_lines=8)
        for name, limit in seconds.items()
    ]


def triton_kernel_names():
    sources = "".join(file.read_text() for file in sorted(ROOT.glob("csrc/triton/*.py")))
    return re.findall(r"^@kernel\(.*?^def (\w+)", sources, re.MULTILINE | re.DOTALL)


def tests(machine):
    """Runs the tests, with a process for each file, and then the sanitizers."""
    folder = ROOT / "tests/cuda"
    files = [folder / f"test_{name}.py" for name in FIRST_TESTS]
    files += sorted(set(folder.glob("test_*.py")) - set(files))
    cases = [*PYTEST, "-x", *files[: len(KERNEL_TESTS)], "-k"]
    # Without torch's cache every tensor is an allocation of its own, with bounds to check.
    sanitizer = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer"]
    sanitizer += ["--error-exitcode", "1", "--report-api-errors", "no"]
    for name in ("appliance", *triton_kernel_names()):
        sanitizer += ["--kernel-name", f"kns={name}"]
    by_file = [[*PYTEST, "--maxfail=5", file] for file in files]
    sanitized = [[*sanitizer, "--tool", tool, *cases, which] for tool, which in SANITIZERS.items()]
    if machine.dry_run:  # The test suite itself runs all of these on the emulator.
        by_file = [["ls", *files]]
        sanitized = [[*cases, f"{WITHOUT_CUBLAS} and add_norm"]]
    return [
        Step("tests", 240, by_file, program_seconds=TEST_FILE_SECONDS),
        Step("sanitizers", 130, sanitized, side_by_side=True),
    ]


COMMANDS = {command.__name__: command for command in (answers, speed, tests)}


def run_command(machine, name, logs):
    """Returns the names of the steps that failed or ran out of time."""
    failed, deadline = [], time.monotonic()
    for step in [build(machine), *COMMANDS[name](machine)]:
        began, label = time.monotonic(), f"{name}-{step.name}"
        deadline += step.seconds
        print(f"== {label}", flush=True)
        passed = run_step(machine, step, logs / f"{label}.log", deadline)
        outcome = "passed" if passed else "FAILED"
        print(f"== {label} {outcome} in {time.monotonic() - began:.0f} s", flush=True)
        if not passed:
            failed.append(label)
            if step.name == "build":
                break
    return failed


def run_step(machine, step, log_file, deadline):
    """Runs a step's programs, and puts the output of each into the step's log when it ends."""
    batches = [step.programs] if step.side_by_side else [[each] for each in step.programs]
    passed = True
    with log_file.open("w") as log:
        for batch in batches:
            limit = min(deadline, time.monotonic() + step.program_seconds)
            with contextlib.ExitStack() as running:
                started = [running.enter_context(_started(machine, each)) for each in batch]
                for program, (process, output) in zip(batch, started, strict=True):
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(None if machine.dry_run else max(limit - time.monotonic(), 0))
                    text = output.read_text(errors="replace")
                    text += "It ran out of time.\n" * (process.returncode is None)
                    print("$", *program, f"\n{text}", file=log, flush=True)
                    shown = step.shown_lines if process.returncode == 0 else 30
                    for line in text.splitlines()[-shown:]:
                        print(f"  {line[:160]}", flush=True)
                    passed &= process.returncode == 0
    return passed


@contextlib.contextmanager
def _started(machine, program):
    """Yields a process and the file of its output, and then ends it and its descendants."""
    with machine.scratch_file() as output:
        process = subprocess.Popen(
            program,
            cwd=ROOT,
            env=machine.environment,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            yield process, Path(output.name)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                with contextlib.suppress(subprocess.TimeoutExpired):  # It is stuck in the driver.
                    process.wait(5)


def main():
    described = "; ".join(f"{name}: {command.__doc__}" for name, command in COMMANDS.items())
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("commands", nargs="*", metavar="COMMAND", help=described)
    parser.add_argument("--logs", type=Path, default=ROOT / "build/gpu-check/logs")
    parser.add_argument("--wheels", type=Path, help="a folder with the packages that are missing")
    parser.add_argument("--dry-run", action="store_true", help="a short form, on the emulator")
    options = parser.parse_args()
    if unknown := set(options.commands) - set(COMMANDS):
        parser.error(f"there is no command {unknown.pop()}: there are {', '.join(COMMANDS)}")
    if options.wheels and not any(options.wheels.glob("*.whl")):
        parser.error(f"there is no wheel in {options.wheels}")
    names = options.commands or list(COMMANDS)
    machine = BareMachine(options.wheels, dry_run=options.dry_run)
    if missing := machine.missing(sanitizes="tests" in names):
        sys.exit(
            f"Missing: {', '.join(missing)}. docs/internals/cuda.md says how to bring them along."
        )

    options.logs.mkdir(parents=True, exist_ok=True)
    failed = [step for name in names for step in run_command(machine, name, options.logs)]
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}. The logs are in {options.logs}.")
    print("The dry run passed. Nothing ran on a GPU." if options.dry_run else "The check passed.")


if __name__ == "__main__":
    main()
