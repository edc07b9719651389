"""A request's grammar is compiled once, and one that costs too much fails without the others."""

import mmap
import threading
import time
from random import Random

import pytest
from msgspec import msgpack

from appliance.engine.step import ConstraintError
from appliance.engine.structured_output import budgets
from appliance.engine.structured_output.mask_threads import MaskThreads
from appliance.engine.structured_output.masks import MaskBuilder
from appliance.engine.structured_output.threads import MeteredFuture
from appliance.wire import Grammar, Output, Request, Sampling, ToEngine, bundle
from tests.engine.model import END, Rule
from tests.engine.rig import MIXES, Rig, words
from tests.engine.simulation import simulate_all
from tests.support.serving import eventually

GOOD, BAD = Grammar("30 -1", (END,)), Grammar("31 -1", (END,))


def start(rig):
    while rig.compiling:
        rig.finish_compiling()
    rig.run()


@pytest.fixture
def bad_masks(monkeypatch):
    """Lets a test set the work that each mask of the grammar BAD does."""

    def plant(work):
        def mask(rule, original=Rule.mask):
            if rule.length == 31:
                work()
            return original(rule)

        monkeypatch.setattr(Rule, "mask", mask)

    for name in ("MASK_SECONDS", "TENANT_SECONDS", "TENANT_SECONDS_A_STEP", "SECONDS_A_SEQUENCE"):
        monkeypatch.setattr(budgets, name, getattr(budgets, name) / 10)
    return plant


@pytest.fixture
def endless(bad_masks):
    """Masks of BAD compute until the test ends. Gives a list with an entry for each."""
    begun, over = [], threading.Event()

    def work():
        begun.append(None)
        while not over.wait(0.001):
            compute(0.001)

    bad_masks(work)
    yield begun
    over.set()


def compute(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


def test_all_prompts_of_a_request_share_one_grammar_and_one_verdict():
    rig, source = Rig(), Grammar("6 -1" + " " * 10_000, (END,))
    requests = [
        Request(2 * i, [i + 1], 3 + i, Sampling(i), choices=2, grammar=source) for i in range(20)
    ]
    sent = msgpack.encode(bundle(requests))
    assert len(sent) < 11_000
    message = msgpack.decode(sent, type=ToEngine)
    assert message.requests() == requests
    rig.engine.receive(message)
    assert len(rig.compiling) == 1
    rig.compiling.pop()[1].set_exception(ConstraintError("no"))
    assert rig.engine.step().outputs == [
        Output(i, finish="rejected", error="no") for i in range(40)
    ]


@pytest.mark.parametrize("threads", [1, 3])
def test_a_step_does_not_wait_for_a_mask_that_never_ends(endless, threads):
    rig = Rig(rows=32, mask_threads=threads)
    bad = rig.ask([1], 5, grammar=BAD, choices=16)
    others = [rig.ask([2], 20, grammar=GOOD, owner=owner) for owner in ("", "other")]
    start(rig)
    assert {rig.errors[bad + choice] for choice in range(16)} == {budgets.TOO_SLOW}
    assert 1 <= len(endless) <= threads
    for sequence in others:
        rig.check_answer(sequence)


def test_a_key_leaves_only_so_many_masks_running(endless):
    rig = Rig()
    for _ in range(6):
        rig.ask([1], 5, grammar=BAD)
        start(rig)
    assert len(endless) == budgets.MAX_OVERRUNS
    other = rig.ask([2], 20, grammar=GOOD, owner="other")
    start(rig)
    rig.check_answer(other)


def test_a_key_gets_masks_again_once_its_overruns_have_ended(bad_masks):
    rig = Rig()
    bad_masks(lambda: compute(0.15))
    for _ in range(budgets.MAX_OVERRUNS):
        rig.ask([1], 5, grammar=BAD)
        start(rig)

    def is_served():
        sequence = rig.ask([2], 5, grammar=GOOD)
        start(rig)
        return rig.errors[sequence] is None

    assert eventually(is_served)


def most_masks_in_a_step(rig, made):
    while rig.compiling:
        rig.finish_compiling()
    counts = []
    while rig.engine.busy:
        made.clear()
        rig.step()
        counts.append(len(made))
    return max(counts)


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("mix", ["full", "all"])
@pytest.mark.parametrize(("requests", "choices"), [(1, 24), (24, 1)])
def test_many_ordinary_masks_take_turns_and_none_fails(bad_masks, requests, choices, mix, overlaps):
    rig, made = Rig(MIXES[mix], rows=32, overlaps=overlaps), []
    bad_masks(lambda: made.append(compute(0.003)))
    for seed in range(requests):
        rig.ask(words(20, seed), 4, grammar=BAD, choices=choices)
    assert most_masks_in_a_step(rig, made) <= budgets.TENANT_SECONDS / 0.003 + 1
    assert 0 < rig.report.stats.preemptions_total < 2 * 24  # then their cost is known
    rig.finish()  # checks every answer


@pytest.mark.slow
def test_sequences_may_sit_out_or_lose_any_step_of_a_random_schedule(monkeypatch):
    random, run, skipped = Random(0), MaskThreads.start, []

    def run_some(threads, jobs):
        chosen = [job for job in jobs if random.random() < 0.8]
        skipped.append(len(jobs) - len(chosen))
        if chosen:
            run(threads, chosen)

    def begin_step(masks, original=MaskBuilder.begin_step):
        original(masks)
        return {sequence for sequence in masks._forks if random.random() < 0.2}

    monkeypatch.setattr(MaskThreads, "start", run_some)
    monkeypatch.setattr(MaskBuilder, "begin_step", begin_step)
    monkeypatch.setattr(Rig, "_check_that_nothing_can_run", lambda _: None)
    simulate_all(range(100))  # checks every answer, and that no block is lost
    assert sum(skipped) > 100


def test_a_request_whose_masks_are_slow_on_the_whole_fails(bad_masks):
    rig, made = Rig(rows=32), []
    bad_masks(lambda: made.append(compute(0.02)))
    bad = rig.ask([1], 20, grammar=BAD, choices=24)
    others = [rig.ask([2], 20, grammar=GOOD, owner=owner) for owner in ("", "other")]
    assert most_masks_in_a_step(rig, made) <= 2
    assert budgets.TOO_SLOW in {rig.errors[bad + choice] for choice in range(24)}
    for sequence in others:
        rig.check_answer(sequence)


def test_tokens_that_are_slow_to_take_do_not_multiply_a_steps_time(bad_masks, monkeypatch):
    rig, made = Rig(rows=32), []
    monkeypatch.setattr(budgets, "SECONDS_A_SEQUENCE", 1)
    monkeypatch.setattr(Rule, "advance", lambda *_: made.append(compute(0.02)))
    rig.ask([1], 20, grammar=BAD, choices=24)
    assert most_masks_in_a_step(rig, made) == 2


def test_a_key_in_debt_leaves_the_next_steps_to_the_others(bad_masks):
    rig, made = Rig(), []
    bad_masks(lambda: made.append(compute(0.045)))
    other = rig.ask([2], 12, owner="other")
    for _ in range(8):
        rig.ask([1], 1, grammar=BAD)
    while rig.compiling:
        rig.finish_compiling()
    rig.run(until=lambda: other in rig.ended)
    assert len(made) * 0.045 <= 12 * budgets.TENANT_SECONDS_A_STEP + 0.045
    rig.finish()


@pytest.mark.parametrize(
    ("limit", "requests", "choices", "error"),
    [("REQUEST_BYTES", 1, 4, budgets.TOO_LARGE), ("TENANT_BYTES", 4, 1, budgets.TENANT_TOO_LARGE)],
)
def test_the_memory_that_masks_keep_counts(bad_masks, monkeypatch, limit, requests, choices, error):
    rig, kept = Rig(), []

    def grow():
        kept.append(mmap.mmap(-1, 256 << 10))
        kept[-1].write(bytes(256 << 10))

    bad_masks(grow)
    monkeypatch.setattr(budgets, limit, 4 << 20)
    for _ in range(requests):
        rig.ask([1], 25, grammar=BAD, choices=choices)
    others = [rig.ask([2], 20, grammar=GOOD, owner=owner) for owner in ("", "other")]
    start(rig)
    assert error in rig.errors.values()
    for sequence in others:
        rig.check_answer(sequence)


def test_memory_that_masks_free_again_does_not_count(bad_masks, monkeypatch):
    rig = Rig()
    bad_masks(lambda: mmap.mmap(-1, 1 << 20).write(bytes(1 << 20)))
    monkeypatch.setattr(budgets, "REQUEST_BYTES", 8 << 20)
    sequence = rig.ask([1], 25, grammar=BAD)
    start(rig)
    rig.check_answer(sequence)


def test_a_keys_next_grammar_waits_while_its_compiled_ones_fill_its_memory():
    rig = Rig()
    large = Grammar("30 -1", (END,), trial_bytes=budgets.TENANT_COMPILED_BYTES)
    first, _ = (rig.ask([1], 5, grammar=large) for _ in range(2))
    rig.ask([1], 5, grammar=GOOD, owner="other")
    assert [grammar for grammar, _ in rig.compiling] == [large, GOOD]
    rig.finish_compiling()
    rig.run(until=lambda: first in rig.ended)
    assert [grammar for grammar, _ in rig.compiling] == [GOOD, large]
    rig.finish()


def test_a_compilation_that_passes_its_time_fails_and_keeps_its_thread(bad_masks):
    rig, future, over = Rig(), MeteredFuture(), threading.Event()

    def work():
        while not over.wait(0.001):
            compute(0.001)

    queue = rig.engine._requests._grammars
    queue._compile_grammar = lambda _: future
    sequence = rig.ask([1], 5, grammar=GOOD)
    thread = threading.Thread(target=future.run, args=[work])
    thread.start()
    try:
        assert eventually(lambda: rig.step().outputs)
        assert (rig.errors[sequence], queue._threads.total()) == (budgets.TOO_SLOW, 1)
    finally:
        over.set()
        thread.join()
    assert (queue._threads.total(), queue.take_results()) == (0, [])
