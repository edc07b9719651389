"""A tenant may use all of a limit alone and its share under load, and the total stays bounded."""

from collections import Counter, deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from appliance.config import Policy
from appliance.fair_share import FairLimit
from appliance.front.tenancy.tenant import Tenant


def tenant_of(name, share=1):
    return Tenant(name, Policy(share=share))


def fill(limit, tenant, amount=1):
    taken = 0
    while limit.admits(tenant.name, amount, tenant.share):
        limit.take(tenant.name, amount, tenant.share)
        taken += amount
    return taken


def test_each_new_key_finds_room_however_the_earlier_ones_flood():
    limit = FairLimit(1024, 1024)
    assert [fill(limit, tenant_of(name)) for name in "abcdef"] == [1024, 512, 256, 128, 64, 32]


def test_a_request_larger_than_the_limit_runs_alone_and_keeps_no_other_key_out():
    limit = FairLimit(4, 4)
    assert fill(limit, tenant_of("large"), 100) == 100
    assert fill(limit, tenant_of("other")) == 2


@pytest.mark.parametrize("reserve", [30, 120])
@pytest.mark.parametrize("shares", [(1, 1), (1, 3), (5, 1), (1, 2, 3)])
def test_keys_that_all_flood_come_to_their_shares(shares, reserve):
    limit, held = FairLimit(120, reserve), deque()
    tenants = [tenant_of(str(i), share) for i, share in enumerate(shares)]
    for _ in range(1000):  # the first key always asks first, and the oldest request ends
        for tenant in tenants:
            held += [tenant] * fill(limit, tenant)
        limit.release(held.popleft().name, 1)
    counts = Counter(tenant.name for tenant in held)
    expected = [120 * share / sum(shares) for share in shares]
    assert [counts[tenant.name] for tenant in tenants] == pytest.approx(expected, abs=1)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 40), st.booleans()), max_size=60))
def test_the_total_never_passes_the_capacity_and_the_reserve(steps):
    limit, held = FairLimit(40, 10), deque()
    for number, amount, releases in steps:
        tenant = tenant_of(str(number), 4**number)
        if releases and held:
            limit.release(*held.popleft())
        if limit.admits(tenant.name, amount, tenant.share):
            limit.take(tenant.name, amount, tenant.share)
            held.append((tenant.name, amount))
        assert sum(amount for _, amount in held) <= 50
