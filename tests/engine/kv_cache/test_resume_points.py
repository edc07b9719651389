"""When room is short, a conversation keeps the one window or checkpoint that it needs most."""

import pytest

from appliance.spec.kv_cache import Recurrent, SlidingWindow
from tests.engine.rig import FULL, Rig, words

# A state or a window takes as much as 40 blocks of full attention.
any_kind = pytest.mark.parametrize(
    "kinds",
    [(FULL, Recurrent(40 * 1024)), (FULL, SlidingWindow(10 * 1024, window=64))],
    ids=["recurrent", "window"],
)


def take_turn(rig, prompt, answer_tokens=70, **fields):
    """Returns the next turn's prompt, and how much of this one was cached."""
    rig.runner.now += 10
    sequence = rig.ask(prompt, answer_tokens, stable_length=len(prompt), **fields)
    rig.run()
    return prompt + rig.answers[sequence].tokens + words(9, 0), rig.starts[sequence].cached_tokens


@any_kind
def test_conversations_keep_hitting_with_room_for_one_resume_point_each(kinds):
    """Twelve grow to 40 blocks each. With two points each, they would need 1,440 pages."""
    rig = Rig(kinds, device=1300, step_tokens=64)
    prompts = [words(400, number) for number in range(12)]
    for turn in range(3):
        for number, prompt in enumerate(prompts):
            prompts[number], cached = take_turn(rig, prompt)
            assert not turn or cached >= len(prompt) - 79 - 16


@any_kind
def test_with_room_to_spare_the_end_of_the_answer_and_the_turn_before_stay(kinds):
    rig = Rig(kinds, device=2000)
    first = words(401, 1)
    second, _ = take_turn(rig, first)
    assert take_turn(rig, second)[1] >= 464
    assert take_turn(rig, first)[1] == 400


@any_kind
@pytest.mark.parametrize("shared_length", [None, 320])
def test_a_shared_prefix_does_not_age_as_a_superseded_turn_does(kinds, shared_length):
    rig = Rig(kinds, device=700, step_tokens=64)
    for user in (1, 2, 3):
        take_turn(rig, words(320, 0) + words(200, user), 1, shared_length=shared_length)
    for other in range(6):
        take_turn(rig, words(400, 10 + other), 1)
    assert rig.report.stats.device.evictions_total > 0
    assert take_turn(rig, words(320, 0) + words(200, 4), 1)[1] >= 304
