"""Fair shares of a capacity limit: one key may fill it, and the others still get their part."""

from collections import Counter

from appliance.front.tenancy.tenant import Tenant


class FairLimit:
    """Counts what each key holds of `capacity`. Nothing is taken back from a key that has it.

    Once the capacity is used, only a key below its share is admitted, into `reserve`. That keeps
    the total high, so the keys above their share are refused until they have come down to it.
    """

    def __init__(self, capacity: int, reserve: int) -> None:
        self._capacity = capacity
        self._reserve = reserve
        self._held: Counter[str] = Counter()
        self._shares: dict[str, float] = {}  # of the keys that hold anything
        self._total = 0

    def admits(self, tenant: Tenant, amount: int) -> bool:
        """What is too large all by itself is admitted when it is alone."""
        if not self._total or self._total + amount <= self._capacity:
            return True
        held, share = self._held[tenant.name], tenant.share
        others = sum(weight for name, weight in self._shares.items() if name != tenant.name)
        if held and held + amount > self._capacity * share / (share + others):
            return False
        # As in a switch's buffer, a key's bound shrinks with the room that it would leave, so
        # some is always left for the next key. One oversized holding does not use the reserve up.
        used = sum(min(holding, self._capacity) for holding in self._held.values())
        left = self._capacity + self._reserve - used - amount
        return left >= 0 and (held + amount - 1) * self._reserve <= left * self._capacity

    def take(self, tenant: Tenant, amount: int) -> None:
        self._held[tenant.name] += amount
        self._shares[tenant.name] = tenant.share
        self._total += amount

    def release(self, tenant: Tenant, amount: int) -> None:
        if amount:
            self._total -= amount
            self._held[tenant.name] -= amount
            if not self._held[tenant.name]:
                del self._held[tenant.name], self._shares[tenant.name]
