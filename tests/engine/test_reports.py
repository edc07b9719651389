"""Reports explain where a request's time went, and what each tenant has in the cache."""

import pytest

from appliance.wire import Admitted
from tests.engine.rig import FULL, Rig, words


def test_a_request_that_is_aborted_during_its_prefill_is_counted():
    rig = Rig(step_tokens=64)
    rig.serve(words(100, 0))
    before = len(rig.step_stats)
    sequence = rig.ask(words(100, 0) + words(900, 1))
    rig.step()
    rig.abort(sequence)
    rig.finish()
    assert sequence not in rig.starts
    assert rig.admitted[sequence] == Admitted(sequence, 0, 1000, 100, 0)
    assert [(s.prefill_tokens, s.decode_tokens) for s in rig.step_stats[before:]] == [(60, 0)]


@pytest.mark.parametrize("overlaps", [False, True])
def test_queue_and_prefill_times_add_up_to_the_first_token(overlaps):
    rig = Rig(rows=1, step_tokens=64, overlaps=overlaps)
    first, second = rig.ask(words(100, 0), 5), rig.ask(words(200, 1), 5)
    rig.finish()
    start = rig.starts[second]
    assert start.queued_seconds == pytest.approx(rig.times[first][-1])
    assert start.queued_seconds + start.prefill_seconds == pytest.approx(rig.times[second][0])
    assert sum(step.seconds for step in rig.step_stats) == pytest.approx(rig.runner.now)


def test_a_return_from_the_host_tier_reports_its_tokens_and_its_wait():
    rig = Rig(device=100, host=100)
    rig.serve(words(161, 0))
    rig.engine.offload_cache()
    rig.run()
    rig.runner.haste = 0
    sequence = rig.ask(words(161, 0))
    rig.step()
    rig.runner.now += 3
    rig.runner.haste = 1
    rig.finish()
    assert rig.admitted[sequence].host_tokens == 160
    assert rig.starts[sequence].load_seconds == pytest.approx(3)
    assert rig.starts[0].load_seconds == 0


def test_a_preemption_names_its_sequence():
    rig = Rig(device=12)
    for number in range(2):
        rig.ask(words(10, number), 100)
    rig.finish()
    assert list(rig.preempted) == [1]


def test_each_tenants_cache_is_reported_when_work_ends_and_every_second_until_then():
    rig, block_bytes = Rig(device=100, host=100), FULL.block_bytes
    rig.serve(words(64, 0), owner="a")
    rig.engine.offload_cache()
    rig.serve(words(32, 0), owner="b")
    assert rig.report.tenant_bytes == {"a": (0, 4 * block_bytes), "b": (2 * block_bytes, 0)}
    rig.runner.step_seconds = lambda _: 0.125
    rig.ask([1], 100, owner="b")
    assert sum(rig.step().tenant_bytes is not None for _ in range(44)) == 5
