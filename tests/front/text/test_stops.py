"""Fuzzes stop strings against a definition that looks at one character at a time."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from appliance.front.text.chat import Expectation
from appliance.front.text.stops import StopFilter, StringMatcher
from tests.front.text.models import examples, sample

ALPHABET = "ab]^\\-é"


def by_definition(text, stops, keep):
    for end in range(len(text) + 1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end if keep else end - max(map(len, found))], True
    return text, False


@pytest.mark.slow
@examples(600)
@given(
    st.lists(st.text(ALPHABET, max_size=6), max_size=8),
    st.lists(
        st.text(ALPHABET[:3], min_size=1, max_size=5) | st.just("^\\-é"), min_size=1, max_size=4
    ),
    st.booleans(),
)
def test_every_cut_stops_at_the_same_place_and_holds_back_no_more_than_it_must(cuts, stops, keep):
    stop_filter = StopFilter(StringMatcher(stops), keep_stop=keep)
    seen = passed = ""
    for piece in cuts:
        seen += piece
        passed += stop_filter.push(piece)
        if stop_filter.stopped:
            break
        assert any(stop.startswith(seen[len(passed) :]) for stop in stops)
    passed += stop_filter.flush()
    assert (passed, stop_filter.stopped) == by_definition("".join(cuts), stops, keep)


def test_a_stop_wins_over_the_length_that_comes_with_it():
    model = sample()
    reply, reason = model.decode(
        model.spell("aEND"), Expectation(), cut=True, stops=StringMatcher(["END"])
    )
    assert (reply["text"], reason) == ("a", "stop")


def test_what_might_have_become_a_stop_is_flushed():
    model = sample()
    reply, reason = model.decode(
        model.spell("aEN"), Expectation(), cut=True, stops=StringMatcher(["END"])
    )
    assert (reply["text"], reason) == ("aEN", "length")


def test_stops_wait_for_min_tokens():
    model = sample()
    reply, _ = model.decode(
        model.spell("a.b.c"), Expectation(), stops=StringMatcher(["."]), min_tokens=3
    )
    assert reply["text"] == "a.b"
    stops = StringMatcher(
        ["bcd", "c"]
    )  # The first stop begins earlier, but the second ends earlier.
    assert (
        model.decode(model.spell("abcde"), Expectation(), stops=stops, min_tokens=3)[0]["text"]
        == "a"
    )
