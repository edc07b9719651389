"""A draft model drafts at the best depth, overlaps with the host, and computes nothing twice."""

from collections import Counter
from itertools import pairwise

import pytest

from appliance.engine.prefill_budget import SHARED_SECONDS
from tests.engine.rig import FULL, HEAD, RECURRENT, SMALLER, Rig, words


def timed_rig(model, *, odds=0.75, fixed=0.09, each=0.015, **options):
    """A step takes as long as the slower of reading the weights and the arithmetic."""
    options = {"rows": 16, "draws": 256, "device": 2000} | options
    rig = Rig(speculate=model is not None, draft_model=model, draft_odds=odds, **options)

    def seconds(step):
        passes = max(map(len, step.drafts.values()), default=0)
        draft = passes * max(fixed, each * len(step.drafts)) + each * caught_up([step])
        return max(fixed, each * sum(step.counts)) + (model.cost * draft if model else 0)

    rig.runner.step_seconds = seconds
    return rig


def caught_up(steps):
    return sum(count for step in steps for _, _, count in step.catch_up)


def run(model, streams=1, tokens=400, **options):
    rig = timed_rig(model, **options)
    for number in range(streams):
        rig.ask(words(40, number), tokens)
    rig.finish()
    return rig.runner


def usual_depth(runner):
    return Counter(max(step.counts) - 1 for step in runner.steps).most_common(1)[0][0]


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("model", [HEAD, SMALLER])
def test_one_stream_gains_nearly_what_the_best_depth_would(model, overlaps):
    def gain(depth):
        tokens = sum(0.75**kept for kept in range(depth + 1))
        return tokens / (max(1, (depth + 1) / 6) + depth * model.cost)

    plain = run(None, overlaps=overlaps).now
    assert plain / run(model, overlaps=overlaps).now > 0.85 * max(map(gain, range(8)))


def test_the_depth_falls_with_the_batch_size_and_with_the_odds():
    assert usual_depth(run(HEAD, odds=0.95)) >= 5
    assert 1 <= usual_depth(run(HEAD, streams=3, tokens=200)) <= 2
    assert usual_depth(run(SMALLER, odds=0.02)) <= 1


def test_a_batch_that_is_bound_by_arithmetic_never_runs_the_draft_model():
    steps = [step for step in run(SMALLER, streams=16, tokens=100).steps if len(step.rows) > 8]
    assert len(steps) > 80
    assert not any(step.drafts or step.catch_up for step in steps)


def test_a_batch_that_would_only_break_even_does_not_try_drafts_at_each_slow_spell():
    rig = timed_rig(SMALLER, odds=0.8)
    rig.serve(words(200, 0), 100)
    even, steps = rig.runner.step_seconds, rig.runner.steps
    rig.runner.step_seconds = lambda step: even(step) * (1.8 + 0.3 * (len(steps) // 20 % 2))
    for number in range(16):
        rig.ask(words(40, number), 200)
    rig.finish()
    assert not any(step.drafts for step in steps if len(step.rows) == 16)


def test_drafts_that_are_always_wrong_cost_little():
    assert run(SMALLER, odds=0, tokens=2000).now < 1.03 * run(None, tokens=2000).now


def test_the_host_schedules_the_next_step_before_it_knows_what_was_accepted():
    pairs = [(a, b) for a, b in pairwise(run(HEAD, overlaps=True).steps) if a.drafts and b.drafts]
    assert len(pairs) > 50
    assert sum(later.unsettled == later.rows for _, later in pairs) > 0.95 * len(pairs)


@pytest.mark.parametrize("evicted", [False, True])
def test_a_next_turn_finds_the_draft_models_kv_in_either_tier(evicted):
    rig, history = timed_rig(SMALLER, device=150, host=600), words(2000, 0)
    rig.serve(history, 100)
    assert caught_up(rig.runner.steps) >= 2000
    if evicted:
        rig.serve(words(2300, 1))
    before = len(rig.runner.steps)
    assert rig.serve([*history, *words(30, 2)], 100) == 2000
    assert (rig.report.stats.host.hit_tokens_total > 0) == evicted
    assert 0 < caught_up(rig.runner.steps[before:]) < 50


def test_catching_up_holds_up_no_step_for_long():
    rig = timed_rig(SMALLER)
    rig.serve(words(4000, 0), 200)
    slowest = max(rig.runner.step_seconds(step) for step in rig.runner.steps if step.catch_up)
    assert slowest < 0.09 + 2 * SHARED_SECONDS  # all at once it would take 6 s
    assert rig.report.stats.accepted_tokens_total > 50


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_recurrent_state_is_still_saved_during_an_answer(overlaps):
    rig, prompt = timed_rig(HEAD, kinds=(FULL, RECURRENT), overlaps=overlaps), words(40, 0)
    rig.serve(prompt, 600)
    turn = prompt + rig.answers[0].tokens
    assert rig.serve(turn) >= len(turn) - 128
