"""The rule by which tenants divide what is scarce."""

from collections import Counter

from appliance.fair_share import Debts, can_claim, heaviest_first, lightest

SHARES = {"small": 1, "large": 3, "late": 1}


def take_turns(debts, tenants, turns):
    served = Counter()
    for _ in range(turns):
        tenant = min(tenants, key=debts.__getitem__)
        debts.serve(tenant)
        debts.charge(tenant, 3, SHARES[tenant])
        served[tenant] += 1
    return served


def test_tenants_are_ranked_by_what_they_hold_for_their_share():
    held = {"small": 2, "large": 3, "late": 4}
    assert lightest(held, SHARES.get) == "large"
    assert heaviest_first(held, SHARES.get) == ["late", "small", "large"]


def test_a_tenant_can_claim_its_entitlement_and_what_the_others_leave():
    assert can_claim("small", 25, 100, {"large": 100}, SHARES.get)
    assert not can_claim("small", 26, 100, {"large": 100}, SHARES.get)
    assert can_claim("small", 90, 100, {"large": 10, "small": 50}, SHARES.get)


def test_turns_go_by_share_and_being_idle_earns_no_credit():
    debts = Debts()
    assert take_turns(debts, ["small", "large"], 400) == {"small": 100, "large": 300}
    assert take_turns(debts, list(SHARES), 50)["late"] in (10, 11)


def test_work_that_is_charged_at_its_end_is_set_against_what_others_had_meanwhile():
    debts = Debts()
    for _ in range(10):
        debts.charge("large", 3, 3)
        debts.serve("large", active=["small", "large"])
    debts.charge("small", 10, 1)
    assert debts["small"] == debts["large"] == debts["late"] == 0
