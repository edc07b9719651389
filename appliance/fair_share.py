"""Weighted fair sharing: the one rule by which tenants divide anything that is scarce.

A tenant is whoever an API key stands for, and its share is its weight. Its load is the amount that
it uses, divided by its share. The tenant with the lowest load is served first, and the tenant with
the highest load is the first to give something up. One tenant may use all that the others leave.

`Debts` applies the rule to work that is done over time, and `FairLimit` to holdings that cannot be
taken back. The functions apply it to holdings that can.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Generic, TypeVar

T = TypeVar("T")  # whatever identifies a tenant


def load(amount: float, share: float) -> float:
    return amount / share


def entitlement(capacity: float, share: float, total_shares: float) -> float:
    """Returns how much a tenant has when all who compete for the capacity have the same load."""
    return capacity * share / total_shares


def lightest(held: Mapping[T, float], share_of: Callable[[T], float]) -> T | None:
    """Returns the tenant to serve next. Of several with the same load, it is the first."""
    return min(held, key=lambda tenant: load(held[tenant], share_of(tenant)), default=None)


def heaviest_first(held: Mapping[T, float], share_of: Callable[[T], float]) -> list[T]:
    """Returns the tenants in the order in which they give something up."""
    return sorted(held, key=lambda tenant: -load(held[tenant], share_of(tenant)))


def can_claim(
    tenant: T,
    amount: float,
    capacity: float,
    held: Mapping[T, float],
    share_of: Callable[[T], float],
) -> bool:
    """Says whether a tenant can hold `amount` in all, once nobody keeps a higher load than that."""
    level = load(amount, share_of(tenant))
    kept = sum(min(held[other], level * share_of(other)) for other in held if other != tenant)
    return amount + kept <= capacity


class Debts(Generic[T]):
    """Start-time fair queueing: serve the tenant with the least debt, and charge it for the work.

    A debt is a tenant's load so far, relative to that of the tenant that was served last. An idle
    tenant's debt falls to zero and no further, so being idle earns no credit.
    """

    def __init__(self) -> None:
        self._debts: dict[T, float] = {}

    def __getitem__(self, tenant: T) -> float:
        return self._debts.get(tenant, 0)

    def charge(self, tenant: T, work: float, share: float) -> None:
        self._debts[tenant] = self[tenant] + load(work, share)

    def serve(self, tenant: T, active: Collection[T] = ()) -> None:
        """Takes the debt of the tenant whose turn it is off everybody's debt.

        Only the `active` tenants can go below zero. That suits work that is charged when it ends.
        """
        paid = max(self[tenant], 0)
        kept = [other for other, debt in self._debts.items() if debt > paid]
        self._debts = {other: self[other] - paid for other in (*kept, *active)}


class FairLimit:
    """Counts what each tenant holds of a capacity, and never takes any of it back.

    Once the capacity is used up, only a tenant below its entitlement is admitted, into `reserve`.
    That keeps the total high, so the tenants above theirs are refused until they have come down.
    """

    def __init__(self, capacity: int, reserve: int) -> None:
        self._capacity = capacity
        self._reserve = reserve
        self._held: Counter[str] = Counter()
        self._shares: dict[str, float] = {}  # only for the tenants that hold something
        self._total = 0

    def admits(self, tenant: str, amount: int, share: float) -> bool:
        """An amount that exceeds the capacity by itself is admitted when nothing else is held."""
        if not self._total or self._total + amount <= self._capacity:
            return True
        held = self._held[tenant]
        others = sum(weight for other, weight in self._shares.items() if other != tenant)
        if held and held + amount > entitlement(self._capacity, share, share + others):
            return False
        # A tenant's bound shrinks with the room that it would leave, so some room is always left
        # for the next tenant. One oversized holding does not use the reserve up.
        used = sum(min(holding, self._capacity) for holding in self._held.values())
        left = self._capacity + self._reserve - used - amount
        return left >= 0 and (held + amount - 1) * self._reserve <= left * self._capacity

    def take(self, tenant: str, amount: int, share: float) -> None:
        self._held[tenant] += amount
        self._shares[tenant] = share
        self._total += amount

    def release(self, tenant: str, amount: int) -> None:
        if amount:
            self._total -= amount
            self._held[tenant] -= amount
            if not self._held[tenant]:
                del self._held[tenant], self._shares[tenant]
