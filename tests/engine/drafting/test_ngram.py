"""Drafts save time where they can, and cost little where they cannot."""

import pytest

from appliance.engine.drafting.ngram_index import NgramIndex
from tests.engine.rig import Rig, words


def seconds_for(*, speculate, temperature, fixed, each, streams=1, overlaps=False):
    rig = Rig(speculate=speculate, overlaps=overlaps, rows=16, draws=256, device=2000)
    rig.runner.step_seconds = lambda step: fixed + each * sum(step.counts)
    for number in range(streams):
        rig.ask(words(10, number), 1000, temperature=temperature)
    rig.finish()
    return rig.runner.now


@pytest.mark.parametrize("overlaps", [False, True])
def test_drafts_pay_on_repeated_text(overlaps):
    costs = {"temperature": 0.03, "fixed": 0.006, "each": 0.0008, "overlaps": overlaps}
    assert seconds_for(speculate=True, **costs) < seconds_for(speculate=False, **costs) / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "costs",
    [
        {"temperature": 1, "fixed": 0.006, "each": 0.0008},  # nothing to draft
        {"temperature": 0.6, "fixed": 0.003, "each": 0.003},  # little, and each token is costly
        {"temperature": 0.2, "fixed": 0.001, "each": 0.002, "streams": 8},  # bound by arithmetic
    ],
)
def test_drafts_back_off_where_they_do_not_pay(costs):
    assert seconds_for(speculate=True, **costs) < seconds_for(speculate=False, **costs) * 1.02


def test_drafts_go_on_when_steps_get_faster():
    rig = Rig(speculate=True, draws=256)
    for slowness in (5, 1):
        rig.runner.step_seconds = lambda step, by=slowness: by * (0.006 + 0.0008 * sum(step.counts))
        rig.serve(words(10, 0), 30, temperature=1)
        before = len(rig.runner.steps)
        rig.serve(words(10, slowness), 600, temperature=0.03)
        assert len(rig.runner.steps) - before < 200


def drafted(tokens, threshold, in_flight=0, index=None):
    draft = (index or NgramIndex()).draft(tokens, in_flight, threshold)
    return draft.tokens if draft else []


def test_a_draft_goes_on_from_the_match_and_is_longer_for_a_longer_one():
    text = list(range(100, 200))
    assert drafted([*text, 7, *text[10:12]], 0.2) == [112]
    assert drafted([*text, 7, *text[10:30]], 0.2) == text[30:42]
    assert drafted([*text, 7, *text[10:30]], 0.2, in_flight=1) == text[31:42]
    assert drafted([*text, 7, 8], 0.2) == []


def test_a_loop_is_drafted_beyond_its_period():
    assert drafted([1, 2, 3] * 9, 0.3)[:7] == [1, 2, 3, 1, 2, 3, 1]


def test_a_long_prompt_is_indexed_over_several_steps():
    index, tokens = NgramIndex(), [*range(9000), *range(20)]
    assert [drafted(tokens, 0.8, index=index) for _ in range(5)] == [[], [], [], [], [20]]
