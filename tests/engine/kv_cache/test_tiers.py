"""The two tiers hold the sum of their sizes, and keep what will be asked for again."""

from random import Random

import pytest

from appliance.engine.kv_cache.offload import OffloadManager
from tests.engine.rig import FULL, MIXES, Rig, pages_of, words

RATIOS = [(1, 4), (1, 2), (1, 1), (2, 1), (4, 1)]
PROMPT, ANSWER = 321, 3
# Such a conversation leaves 20 blocks and a partial one, their last window, and a checkpoint.
BLOCKS = {"full": 21, "window": 4, "recurrent": 1}


def filled(kinds, ratio, conversations, **options):
    """Returns a rig in which so many conversations take 85% of both tiers."""
    both = int(conversations * pages_of(kinds, **BLOCKS) / 0.85)
    device = both * ratio[0] // sum(ratio)
    return Rig(kinds, device, both - device, **{"step_tokens": 64, "rows": 4} | options)


def share_of_hits(rig, conversations, order, at_once=1):
    numbers = list(range(conversations))
    later = numbers * 2 if order == "in turn" else Random(0).choices(numbers, k=2 * conversations)
    asked = []
    for first in range(0, 3 * conversations, at_once):
        prompts = (words(PROMPT, number) for number in (numbers + later)[first : first + at_once])
        asked += [
            rig.ask(prompt, ANSWER, temperature=0, stable_length=PROMPT) for prompt in prompts
        ]
        rig.run()
    rig.finish()
    cached = [rig.starts[sequence].cached_tokens for sequence in asked[conversations:]]
    return sum(cached) / (len(cached) * (PROMPT - 1))


@pytest.mark.slow
@pytest.mark.parametrize("order", ["in turn", "at random"])
@pytest.mark.parametrize("ratio", RATIOS, ids=str)
@pytest.mark.parametrize("kinds", MIXES.values(), ids=MIXES)
def test_a_working_set_of_85_percent_of_both_tiers_comes_back(kinds, ratio, order):
    rig = filled(kinds, ratio, 60, overlaps=True, haste=0.5)
    assert share_of_hits(rig, 60, order, at_once=2) >= 0.95


@pytest.mark.parametrize("ratio", RATIOS, ids=str)
def test_a_working_set_of_conversations_larger_than_the_spare_room_comes_back(ratio):
    rig = filled((FULL,), ratio, 5)
    assert share_of_hits(rig, 5, "in turn") >= 0.99


@pytest.mark.parametrize("host", [45, 91])
def test_a_return_that_finds_the_ready_pages_half_used_pushes_nothing_out(host):
    rig, count = Rig(device=91, host=host, step_tokens=1024), (91 + host) // 34
    hits = [rig.serve(words(464, turn % count), 4, temperature=0) for turn in range(3 * count)]
    assert hits[count:] == [448] * 2 * count


def the_tiers_never_swap(patch):
    patch.setattr(OffloadManager, "_is_swapping", lambda _: False)


def a_long_prompt_drops_what_it_evicts(patch):
    patch.setattr(OffloadManager, "place", lambda offload, b, **_: offload.place_for_decode(b))
    patch.setattr(OffloadManager, "make_room", lambda offload, *_: offload._start_loads())


@pytest.mark.parametrize("plant", [the_tiers_never_swap, a_long_prompt_drops_what_it_evicts])
def test_a_planted_waste_of_room_is_caught(monkeypatch, plant):
    plant(monkeypatch)
    assert min(share_of_hits(filled((FULL,), ratio, 5), 5, "in turn") for ratio in RATIOS) < 0.99


@pytest.mark.parametrize("haste", [0.1, 1])
def test_a_stream_is_in_every_step_while_others_evict_and_return(haste):
    rig = filled((FULL,), (1, 1), 12, overlaps=True, haste=haste)
    for number in range(12):
        rig.serve(words(PROMPT, number), ANSWER)
    stream = rig.ask(words(5, 99), 400)
    rig.run(until=lambda: rig.answers[stream].tokens)
    row, before = rig.engine._requests.sequences[stream].row, len(rig.runner.steps)
    for number in range(12):
        asked = rig.ask(words(PROMPT, number), ANSWER)
        while asked not in rig.ended and stream not in rig.ended:
            rig.step()
            assert not rig.idle_turns, "no step ran"
    steps = rig.runner.steps[before : before + len(rig.answers[stream].tokens) - 2]
    assert all(row in step.rows for step in steps)
    assert rig.report.stats.host.hit_tokens_total > 1000


def test_a_preempted_request_comes_back_from_the_host():
    rig = Rig(device=30, host=30, haste=0.5)
    for number in range(2):
        rig.ask(words(200, number), 200)
    rig.finish()
    assert rig.report.stats.preemptions_total > 0
    assert rig.report.stats.host.hit_tokens_total > 0
    assert rig.computed < 2 * 400 + 16 * rig.report.stats.preemptions_total


def test_nothing_is_copied_until_the_device_is_nearly_full():
    rig = Rig(device=100, host=100)
    for number in range(4):
        rig.serve(words(PROMPT, number), ANSWER)
    assert not rig.runner.transfers


@pytest.mark.parametrize("kinds", MIXES.values(), ids=MIXES)
@pytest.mark.parametrize("host", [0, 100])
def test_the_device_can_be_told_to_offload_all_that_it_has_cached(kinds, host):
    rig = Rig(kinds, device=100, host=host, overlaps=True, haste=0.3)
    rig.serve(words(60, 0), 4, stable_length=55)
    rig.engine.offload_cache()
    rig.run()
    rig.serve(words(60, 1), 4)
    assert rig.serve(words(60, 0), 4, stable_length=55) == 48
    assert rig.report.stats.host.hit_tokens_total == (48 if host else 0)
    rig.finish()


def test_a_host_tier_that_cannot_all_be_pinned_shrinks():
    rig = Rig(device=40, host=200, pins_slowly=True, pinnable=0.2)
    hits = [rig.serve(words(PROMPT, number % 3), 10) for number in range(9)]
    assert hits[-3:] == [320] * 3
    assert rig.report.stats.host_tokens == 40 * 16


def test_conversations_that_have_stopped_coming_back_make_way():
    rig = Rig(device=60, host=60)
    for number in [0, 1, 2, 3, 4] * 5:
        rig.serve(words(PROMPT, number))
    rig.runner.now += 600
    hits = [rig.serve(words(PROMPT, number)) for number in [10, 11, 12, 13] * 2]
    assert hits[4:] == [320] * 4


@pytest.mark.parametrize("kinds", [MIXES["recurrent"], MIXES["all"]], ids=["recurrent", "all"])
def test_with_recurrent_layers_a_shared_system_prompt_is_computed_once(kinds):
    rig = Rig(kinds, step_tokens=2048)
    hits = [rig.serve(words(500, 0) + words(300, user), shared_length=500) for user in (1, 2, 3)]
    assert hits == [0, 496, 496]
