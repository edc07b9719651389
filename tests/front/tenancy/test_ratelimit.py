"""Tests the token buckets and their reloads, on a clock that the tests move."""

import heapq
import random
from types import SimpleNamespace

import pytest

from appliance.config import KeyPolicy, PolicyConfig
from appliance.front.errors import ApiError
from appliance.front.tenancy import ratelimit
from appliance.front.tenancy.tenant import TenantDirectory
from appliance.wire import Request


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(ratelimit, "monotonic", lambda: clock.seconds)
    return clock


def limiter_of(**limits):
    tenants = TenantDirectory(PolicyConfig(**limits))
    return tenants, tenants.get("web").rate_limiter


def request(prompt=10, max_tokens=8192, **fields):
    return Request(0, [1] * prompt, max_tokens, **{"stop_tokens": (2,), **fields})


def retry_after(limiter):
    """Makes the checks of a generating request, in order. Returns None if they admit it."""
    try:
        limiter.check_requests()
        limiter.count_request()
        limiter.check_tokens()
    except ApiError as error:
        return int(error.headers["Retry-After"])
    return None


def serve(limiter, prompt=10, cached=0, output=1):
    charge = limiter.charge([request(prompt)])
    charge.add_prompt(prompt, cached)
    charge.add_output(output)
    charge.settle()


def tokens_left(limiter):
    return int(limiter.tokens.headers()["x-ratelimit-remaining-tokens"])


@pytest.mark.parametrize(("waited", "is_served"), [(89, False), (90, True)])
def test_a_debt_is_paid_off_exactly_when_retry_after_says(clock, waited, is_served):
    _, limiter = limiter_of(tokens_per_minute=600)
    limiter.tokens.spend(1499)
    assert limiter.tokens.headers() == {
        "x-ratelimit-limit-tokens": "600",
        "x-ratelimit-remaining-tokens": "0",
        "x-ratelimit-reset-tokens": "2m30s",
    }
    assert retry_after(limiter) == 90
    clock.seconds = waited
    assert (retry_after(limiter) is None) == is_served


def test_short_requests_are_not_refused_for_their_output_limits():
    _, limiter = limiter_of(tokens_per_minute=200_000)
    for _ in range(500):
        assert retry_after(limiter) is None
        limiter.charge([request(30)])


def test_prompts_that_are_usually_cached_are_not_refused_for_their_length():
    _, limiter = limiter_of(tokens_per_minute=200_000)
    for _ in range(12):
        serve(limiter, prompt=100_000, cached=99_900)
    for _ in range(20):
        assert retry_after(limiter) is None
        charge = limiter.charge([request(100_000)])
    left = tokens_left(limiter)
    charge.add_prompt(100_000, cached_tokens=0)
    assert left - tokens_left(limiter) > 95_000


@pytest.mark.parametrize(
    ("fields", "taken"),
    [
        ({}, 256),
        ({"max_tokens": 5}, 5),
        ({"min_tokens": 1000, "choices": 3}, 3000),
        ({"stop_tokens": ()}, 8192),
    ],
)
def test_output_that_is_certain_is_paid_in_advance(fields, taken):
    _, limiter = limiter_of(tokens_per_minute=100_000)
    limiter.charge([request(10, **fields)])
    assert tokens_left(limiter) == 100_000 - 10 - taken


def test_output_is_paid_as_it_comes_and_long_replies_are_then_expected():
    _, limiter = limiter_of(tokens_per_minute=100_000)
    charge = limiter.charge([request(10)])
    charge.add_prompt(10, 0)
    charge.add_output(5000)
    assert tokens_left(limiter) == 100_000 - 5010
    charge.settle()
    limiter.charge([request(10)])
    assert tokens_left(limiter) == 100_000 - 2 * 5010


def test_a_client_that_waited_is_served_although_an_open_request_went_on(clock):
    _, limiter = limiter_of(tokens_per_minute=600)
    running = limiter.charge([request()])
    running.add_output(700)
    clock.seconds += retry_after(limiter)
    running.add_output(5000)
    assert retry_after(limiter) is None
    serve(limiter)
    assert retry_after(limiter) > 400  # the slot was for one request, and the debt stands


@pytest.mark.parametrize(
    "limits",
    [
        {"requests_per_minute": 30},
        {"tokens_per_minute": 3000},
        {"requests_per_minute": 32, "tokens_per_minute": 3000},
        {"requests_per_minute": 28, "tokens_per_minute": 3000},
    ],
)
@pytest.mark.parametrize("seed", range(5))
def test_each_client_of_a_burst_is_served_at_its_first_retry(clock, limits, seed):
    _, limiter = limiter_of(**limits)
    draw = random.Random(seed)
    arrivals, retried = [(number / 100, False) for number in range(45)], 0
    while arrivals:
        clock.seconds, has_waited = heapq.heappop(arrivals)
        if seconds := retry_after(limiter):
            assert not has_waited
            heapq.heappush(arrivals, (clock.seconds + seconds, True))
            retried += 1
        elif limiter.tokens.per_minute:
            serve(limiter, prompt=draw.randrange(40, 80), output=draw.randrange(20, 60))
    assert retried > 10


def test_a_newcomer_does_not_take_the_place_of_a_client_that_waits(clock):
    _, limiter = limiter_of(requests_per_minute=40)
    while (seconds := retry_after(limiter)) is None:
        pass
    assert seconds == 2  # the room is there after 1.5
    clock.seconds = 1.75
    assert retry_after(limiter) == 2
    clock.seconds = 2
    assert retry_after(limiter) is None


@pytest.mark.parametrize("later_prompt", [100, 3000])
def test_a_client_that_never_waits_gains_little_and_is_told_no_hours(clock, later_prompt):
    _, limiter = limiter_of(tokens_per_minute=6000)
    used = 0
    for tick in range(12_000):
        clock.seconds = tick / 20
        prompt = 100 if clock.seconds < 30 else later_prompt
        if seconds := retry_after(limiter):
            assert seconds <= limiter.tokens.seconds_to_wait() + 61
        else:
            serve(limiter, prompt)
            used += prompt + 1
        allowed = 6000 + 100 * clock.seconds
        assert used <= allowed + (6000 if later_prompt > 100 else 0) + 3 * later_prompt
    assert used > 0.9 * allowed


def test_idle_time_saves_up_one_minute_at_most(clock):
    _, limiter = limiter_of(tokens_per_minute=600)
    clock.seconds = 3600
    limiter.tokens.spend(600)
    assert retry_after(limiter) == 1


@pytest.mark.parametrize(
    ("limit", "seconds"), [(600, 61), (6, 10), (1000, 1), (60_000, None), (None, None)]
)
def test_a_reload_keeps_what_is_used_and_a_lower_limit_makes_no_long_debt(limit, seconds):
    tenants, limiter = limiter_of(tokens_per_minute=600)
    limiter.tokens.spend(1200)
    tenants.apply(PolicyConfig(keys={"web": KeyPolicy(tokens_per_minute=limit)}))
    assert retry_after(tenants.get("web").rate_limiter) == seconds


def test_a_request_from_before_a_limit_is_not_charged():
    _, limiter = limiter_of()
    assert limiter.charge([request()]) is None
