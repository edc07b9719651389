"""The runner needs each of its waits, and needs no other."""

import multiprocessing
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import appliance.runner
from appliance.engine.step import UNDRAWN, NewSequence, Step, Transfer
from appliance.runner.devices.discovery import open_cuda
from tests.cuda.double import EmulatedGpu
from tests.cuda.serving import GREEDY
from tests.model.drafts.heads import Pair
from tests.model.drafts.rig import runner_maker
from tests.support.checkpoints import random_tokens

PACES = [("slow", "fast", "fast"), ("fast", "slow", "slow"), ("random", "random", "random")]
DIFFERS = 3  # an exit status


def prompt(runner, row, block, seed):
    """Enqueues a step that fills a block."""
    join = NewSequence(row, random_tokens(16, seed), 16, GREEDY, 0, 0)
    runner.forward(Step([row], [0], [16], [1], [join], [(0, row, 0, block)]))
    runner.sample({})


def finish(runner, transfer):
    runner.transfer(transfer)
    while transfer.id not in runner.finished_transfers():
        pass


def logprobs(folder):
    """A block goes to the host and comes back elsewhere, with a step in flight at each move."""
    make_runner = runner_maker(
        Pair(folder, folder), open_cuda("cuda", torch.float16), torch.float16
    )
    room = {"spare": 0, "host": 8, "rows": 3, "step_tokens": 16, "draws": 4}
    with mock.patch("appliance.runner.uploads.PAGE_WORDS", 8):  # The ring wraps within a step.
        runner = make_runner(**room)
    prompt(runner, row=0, block=1, seed=0)
    finish(runner, Transfer(0, True, [(1, 5)]))
    results = [runner.collect()]
    prompt(runner, row=1, block=1, seed=1)  # the stored block is free for another
    results.append(runner.collect())
    prompt(runner, row=2, block=2, seed=2)  # this one is aborted, and its block is loaded into
    finish(runner, Transfer(1, False, [(2, 5)]))
    tables, drafts = [(0, 0, 0, 2), (0, 0, 1, 3)], {0: [UNDRAWN]}
    runner.forward(Step([0], [16], [2], [2], tables=tables, drafts=drafts, catch_up=[(0, 0, 15)]))
    drafts = runner.drafts()
    runner.sample({})
    results += [runner.collect(), runner.collect()]
    return [result.scores[0].logprob for result in results], drafts


def exit_if_it_differs(folder, skipped_wait, expected):
    for paces in PACES:
        with EmulatedGpu(paces, skipped_wait=skipped_wait):
            if logprobs(folder) != expected:
                sys.exit(DIFFERS)


@pytest.mark.slow
def test_taking_out_any_wait_changes_the_result(emulator, tiny_model):
    def run(paces):
        with emulator(paces) as gpu:
            return logprobs(tiny_model), gpu.waits

    expected, waits = run(("fast",) * 3)
    assert [run(paces)[0] for paces in PACES] == [expected] * len(PACES)
    in_source = {
        (path.name, number)
        for path in Path(appliance.runner.__file__).parent.glob("*.py")
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if re.search(r"\.(wait|done)\(", line) and "Event" in path.read_text()
    }
    assert {site[:2] for site in waits} == in_source
    # Each in a process of its own, since a kernel that reads stale indices writes out of bounds.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([__name__])
    for site in sorted(waits):
        child = processes.Process(target=exit_if_it_differs, args=(tiny_model, site, expected))
        child.start()
        child.join()
        assert child.exitcode == DIFFERS or child.exitcode < 0, site
