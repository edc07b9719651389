"""The prefix cache reuses what it should, from either tier, for each mix of layer kinds."""

import pytest

from tests.engine.rig import FULL, MIXES, RECURRENT, WINDOW, Rig, pages_of, words

any_mix = pytest.mark.parametrize("kinds", MIXES.values(), ids=MIXES)
either_loop = pytest.mark.parametrize("overlaps", [False, True])


def tight(kinds, tokens, **options):
    """The device has room for little more than one sequence, and the host for many."""
    return Rig(
        kinds, pages_of(kinds, full=tokens // 16 + 4, window=12, recurrent=4), 9000, **options
    )


@any_mix
def test_a_repeated_prompt_is_cached_up_to_its_last_block(kinds):
    rig = Rig(kinds)
    assert [rig.serve(words(320, 1), 5) for _ in range(3)] == [0, 304, 304]


def test_owners_and_salts_share_nothing():
    rig = Rig(host=100)
    scopes = [("", ""), ("a", ""), ("", "a"), ("ab", "c"), ("a", "bc"), ("a", "\ud7ff")]
    for expected in (0, 96):
        hits = [rig.serve(words(100, 1), owner=owner, cache_salt=salt) for owner, salt in scopes]
        assert hits == [expected] * len(scopes)


@pytest.mark.slow
@any_mix
@either_loop
@pytest.mark.parametrize("stops_early", [False, True])
def test_the_next_turn_hits_the_previous_answer(kinds, overlaps, stops_early):
    rig = Rig(kinds, overlaps=overlaps)
    prompt = words(1000, 1)
    first = rig.ask(prompt, 2000 if stops_early else 1000)
    rig.run(until=lambda: len(rig.answers[first].tokens) == 1000)
    rig.abort(first)
    cached = rig.serve(prompt + rig.answers[first].tokens + words(30, 2))
    if RECURRENT in kinds:
        assert cached >= (1920 if stops_early else 1984)
    else:
        assert cached == 1999  # The answer's last token was sampled, but never computed.


@pytest.mark.parametrize("kinds", [MIXES["full"], MIXES["full+window"]], ids=["full", "window"])
def test_a_partial_block_serves_the_first_that_goes_on_from_all_of_it_in_its_scope(kinds):
    rig = Rig(kinds)
    prompt = words(105, 1)
    rig.serve(prompt)
    assert rig.serve(prompt + words(9, 2), owner="another") == 0
    assert rig.serve([*prompt[:-1], 0, *words(3, 2)]) == 96
    assert [rig.serve(prompt + words(3, seed)) for seed in (3, 4)] == [105, 96]
    rig.finish()


@pytest.mark.slow
@any_mix
@pytest.mark.parametrize("stable_length", [None, 1990])
@pytest.mark.parametrize("evicted", [False, True])
def test_a_next_turn_that_rewrites_the_end_of_the_prompt_hits(kinds, stable_length, evicted):
    rig = tight(kinds, 2300) if evicted else Rig(kinds)
    prompt = words(2003, 1)
    rig.serve(prompt, 200, stable_length=stable_length)
    for other in range(3 * evicted):
        rig.serve(words(2003, 10 + other), 200)
    assert rig.serve(prompt[:1990] + words(100, 2)) >= (1984 if stable_length else 1800)
    assert (rig.report.stats.host.hit_tokens_total > 0) == evicted


@any_mix
def test_a_branch_point_serves_those_that_come_after(kinds):
    rig = (
        tight(kinds, 2000)
        if FULL in kinds
        else Rig(kinds, device=pages_of(kinds, window=30, recurrent=30))
    )
    hits = [rig.serve(words(500, 0) + words(1000, 1 + user)) for user in range(3)]
    assert hits[2] == 496


@any_mix
@either_loop
def test_choices_and_requests_that_arrive_together_compute_a_prefix_once(kinds, overlaps):
    rig = Rig(kinds, overlaps=overlaps)
    rig.ask(words(800, 0) + words(100, 1), choices=4)
    rig.ask(words(800, 0) + words(100, 2))
    rig.ask(words(800, 0) + words(100, 3))
    rig.finish()
    assert rig.computed == 800 + 3 * 100 + 3 * (900 % 16)


def test_a_follower_takes_over_from_an_aborted_leader():
    rig = Rig()
    leader = rig.ask(words(2000, 0), choices=3)
    rig.step()
    assert rig.status(leader + 1) == "FOLLOWING"
    rig.abort(leader)
    rig.finish()
    assert rig.computed == 2000 + 16


@any_mix
@either_loop
def test_every_stored_conversation_comes_back_from_the_host(kinds, overlaps):
    rig = tight(kinds, 700, overlaps=overlaps, haste=0.3)
    hits = [rig.serve(words(700, number % 6), 12) for number in range(12)]
    assert hits == [0] * 6 + [688] * 6
    stats = rig.report.stats
    assert stats.host.hit_tokens_total + stats.device.hit_tokens_total == 6 * 688
    assert stats.host.hit_tokens_total >= 5 * 640
    page_bytes = rig.runner.capacity.layout.page_bytes
    for tier, to_host in ((stats.host, True), (stats.device, False)):
        pages = sum(len(t.pages) for t in rig.runner.transfers if t.to_host == to_host)
        assert tier.received_bytes_total == pages * page_bytes


@pytest.mark.parametrize(("device", "host"), [(30, 0), (21, 10)])
@pytest.mark.parametrize("haste", [0.3, 1])
def test_a_tier_evicts_the_end_of_a_sequence_first(device, host, haste):
    rig = Rig(device=device, host=host, haste=haste)
    rig.serve(words(321, 1))
    rig.serve(words(321, 2))
    assert rig.serve(words(321, 1)) in (9 * 16, 10 * 16)


def test_requests_that_need_one_load_share_it_while_others_run():
    rig = Rig(device=60, host=200)
    for number in range(3):
        rig.serve(words(600, number))
    stream = rig.ask(words(5, 9), 40)
    rig.runner.haste = 0
    sharers = [rig.ask(words(600, 0) + words(5, number)) for number in range(3)]
    rig.run(until=lambda: stream in rig.ended)
    assert [rig.status(sharer) for sharer in sharers] == ["LOADING"] * 3
    rig.abort(sharers[0])  # the one that began the load
    rig.runner.haste = 1
    rig.finish()
    loaded = [page for t in rig.runner.transfers if not t.to_host for page in t.pages]
    assert 30 < len(loaded) <= 600 // 16
    assert rig.times[sharers[1]] == rig.times[sharers[2]]


@either_loop
def test_a_window_layer_holds_only_its_window(overlaps):
    rig = Rig((WINDOW,), device=1000, step_tokens=32, overlaps=overlaps)
    rig.ask(words(3000, 1), 500)
    most = 0
    while rig.engine.busy:
        most = max(most, rig.step().stats.device.usage_ratio * 1000)
    assert most <= 3 + 2


@pytest.mark.parametrize("host", [0, 40])
def test_a_long_prompt_does_not_flush_the_windows_of_others(host):
    rig = Rig((FULL, WINDOW), device=370 - host, host=host, step_tokens=32)
    rig.serve(words(300, 1))
    rig.serve(words(5000, 2))
    assert rig.serve(words(300, 1)) == 288


def test_a_long_answer_does_not_flush_the_checkpoints_of_others():
    rig = Rig((FULL, RECURRENT), device=200)
    rig.serve(words(300, 1))
    rig.serve(words(20, 2), 2000)
    assert rig.serve(words(300, 1)) == 288


@any_mix
def test_prompt_scores_are_right_and_computed_once_even_when_the_prompt_is_cached(kinds):
    rig = Rig(kinds, draws=8)
    rig.serve(words(200, 1))
    first = rig.ask(words(200, 1), 3, score_prompt=True, logprobs=0, choices=3)
    rig.finish()
    assert [len(rig.answers[first + choice].prompt_scores) for choice in range(3)] == [199] * 3
    assert sum(sum(step.logit_rows) for step in rig.runner.steps) == 1 + 199 + 3 * 3
