"""The order of admission and preemption, the size of steps, and freedom from starvation."""

from itertools import pairwise

import pytest

from tests.engine.rig import FULL, RECURRENT, WINDOW, Rig, pages_of, words


def flood(rig, victim, ask, most=300):
    """Keeps other requests waiting until the victim ends, and returns how many that took."""
    for number in range(most):
        ask(100 + number)
        rig.run(until=lambda: rig.step().stats.waiting + rig.report.stats.running < 8)
        if victim in rig.ended:
            return number
    raise AssertionError("starved")


def test_a_lower_priority_runs_sooner():
    rig = Rig(rows=1)
    order = [rig.ask(words(20, p), 3, priority=p) for p in (5, 0, -3, 1)]
    rig.finish()
    assert rig.ended == [order[2], order[1], order[3], order[0]]


def test_priorities_hold_while_requests_wait_for_memory():
    rig = Rig(device=100)
    running, low = rig.ask(words(1000, 0), 30), rig.ask(words(1000, 1), priority=1)
    rig.step()
    high, small = rig.ask(words(1590, 2)), rig.ask(words(20, 3), priority=2)
    rig.finish()
    assert rig.ended == [running, high, low, small]


def test_tenants_take_turns_whatever_priority_they_claim():
    rig = Rig(rows=1)
    for owner, priority, count in (("a", -100, 10), ("b", 0, 2), ("c", 7, 2)):
        for number in range(count):
            rig.ask(words(20, number), 3, owner=owner, priority=priority)
    rig.finish()
    assert "".join(rig.requests[sequence].owner for sequence in rig.ended[:7]) == "abcabca"


def test_tenants_share_prefill():
    rig = Rig(rows=32, device=4000)
    for number in range(20):
        rig.ask(words(1000, number), owner="a")
    other = rig.ask(words(1500, 0), owner="b")
    rig.run(until=lambda: other in rig.ended)
    assert len(rig.ended) <= 3


def test_a_short_request_overtakes_a_long_prompt():
    rig = Rig(step_tokens=2048)
    long = rig.ask(words(4000, 1))
    rig.run(until=lambda: rig.computed > 500)
    began, short = rig.runner.now, rig.ask(words(10, 2))
    rig.finish()
    assert rig.ended == [short, long]
    assert rig.times[short][0] - began < 0.2


def test_a_short_request_overtakes_a_prompt_that_waits_for_memory():
    rig = Rig(device=100)
    running, long, short = rig.ask(words(800, 0), 50), rig.ask(words(1000, 1)), rig.ask([1, 2])
    rig.finish()
    assert rig.ended == [short, running, long]


def test_a_low_priority_does_not_starve():
    rig = Rig(rows=1)
    victim = rig.ask(words(20, 0), priority=9)
    assert flood(rig, victim, lambda number: rig.ask(words(20, number), 2)) < 40


def test_a_long_prompt_does_not_starve_for_memory():
    rig = Rig(device=100)
    rig.ask(words(40, 1), 30)
    victim = rig.ask(words(1590, 0))
    assert flood(rig, victim, lambda number: rig.ask(words(40, number), 10 + number % 20)) < 40


def test_a_long_prompt_does_not_starve_for_time():
    rig = Rig(step_tokens=64, rows=16)
    victim = rig.ask(words(1000, 0), priority=9)
    for number in range(80):
        rig.ask(words(64, 1 + number))
        rig.step()
    assert victim in rig.ended


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("kinds", [(FULL,), (FULL, WINDOW), (FULL, RECURRENT)])
def test_a_preempted_sequence_resumes_from_the_host(kinds, overlaps):
    rig = Rig(kinds, pages_of(kinds, full=90, window=30, recurrent=12), 9000, overlaps=overlaps)
    for number in range(8):
        rig.ask(words(60, number), 260)
    rig.finish()
    stats = rig.report.stats
    assert 0 < stats.preemptions_total <= 8  # It does not thrash.
    assert stats.host.hit_tokens_total > 0
    lost_each = 64 if RECURRENT in kinds else 16
    assert rig.computed <= 8 * 319 + lost_each * stats.preemptions_total


@pytest.mark.parametrize(
    ("fields", "victim"),
    [
        ([{}, {}, {}], 2),
        ([{"priority": 1}, {}, {}], 0),
        ([{"owner": "a"}, {"owner": "a"}, {"owner": "b"}], 1),
    ],
)
def test_who_is_preempted(fields, victim):
    rig = Rig(device=12)
    for number, extra in enumerate(fields):
        rig.ask(words(10, number), 100, **extra)
        rig.step()
    rig.run(until=lambda: rig.report.stats.preemptions_total)
    assert [number for number in range(3) if rig.status(number) == "QUEUED"] == [victim]


def test_a_prompt_is_admitted_only_when_all_of_it_fits():
    rig = Rig(device=100)
    for number in range(4):
        rig.ask(words(1000, number), 20)
    rig.finish()
    assert rig.report.stats.preemptions_total == 0
    assert rig.computed == 4 * 1019


def test_more_rows_than_tokens_in_a_step():
    rig = Rig(rows=64, step_tokens=16)
    for number in range(40):
        rig.ask(words(3, number), 20)
    rig.finish()
    assert max(len(step.rows) for step in rig.runner.steps) == 16


def cpu(tokens_a_second):
    def seconds(step):
        spans = zip(step.starts, step.counts, strict=True)
        return (4 + sum(count * (1 + start / 3000) for start, count in spans)) / tokens_a_second

    return seconds


@pytest.mark.parametrize("tokens_a_second", [300, 1000])
def test_on_a_cpu_a_stream_waits_about_150_ms(tokens_a_second):
    rig = Rig(step_tokens=2048)
    rig.runner.step_seconds = cpu(tokens_a_second)
    stream = rig.ask(words(30, 0), 600)
    rig.step()
    rig.ask(words(4000, 1))
    rig.ask(words(1000, 2))
    rig.finish()
    gaps = sorted(after - before for before, after in pairwise(rig.times[stream]))
    assert 0.13 < gaps[-10] <= gaps[-1] < 0.2


def test_on_a_cpu_a_lone_prompt_gets_half_a_second():
    rig = Rig(step_tokens=2048)
    rig.runner.step_seconds = seconds = cpu(700)
    rig.serve(words(4000, 1))
    assert all(0.4 < seconds(step) < 0.6 for step in rig.runner.steps[1:-1])


def test_a_slow_model_still_prefills_beside_a_stream():
    rig = Rig()
    rig.runner.step_seconds = cpu(10)
    rig.ask(words(3, 0), 100)
    prompt = rig.ask(words(320, 1))
    rig.run(until=lambda: prompt in rig.ended)
    assert len(rig.runner.steps) <= 21


@pytest.mark.parametrize("overlaps", [False, True])
def test_on_a_gpu_the_token_limit_sizes_the_step(overlaps):
    rig = Rig(step_tokens=2048, overlaps=overlaps)
    rig.runner.step_seconds = lambda step: 0.007 + sum(step.counts) / 40_000
    rig.serve(words(4000, 0))
    for number in range(20):  # small steps are mostly fixed cost, and must not shrink the budget
        rig.serve(words(3, number))
    rig.ask(words(3, 0), 50)
    rig.step()
    rig.ask(words(6000, 1))
    rig.step()
    assert sum(rig.runner.steps[-1].counts) > 2048 - 16
