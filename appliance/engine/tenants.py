"""The tenants that use the engine, and the fraction of it that each is entitled to."""

from dataclasses import dataclass
from math import inf

from appliance.fair_share import entitlement
from appliance.wire import Request

RECENT_SECONDS = 300.0  # how long after its last request a tenant keeps its share of the cache
MIN_SHARE = 1e-12  # Amounts are divided by a share, and must stay finite.


@dataclass(slots=True, eq=False)
class TenantState:
    """A tenant is active while it has an open request, and recent for a while after that."""

    name: str
    share: float  # its weight, as given by its latest request
    fraction: float = 0.0  # its share divided by the sum over the active tenants
    cache_fraction: float = 0.0  # its share divided by the sum over the recent tenants
    requests: int = 0
    left_at: float = 0.0


def share_of(tenant: TenantState) -> float:
    return tenant.share


class Tenants:
    def __init__(self) -> None:
        self.active: list[TenantState] = []
        self.epoch = 0  # increases whenever the fractions are computed again
        self.now = 0.0  # the time of the latest request or step
        self._by_name: dict[str, TenantState] = {}
        self._recent: dict[TenantState, None] = {}
        self._next_expiry = inf

    def enter(self, request: Request) -> TenantState:
        """Counts a new request of a tenant. Call `leave` when that request has ended."""
        share = max(request.share, MIN_SHARE)
        tenant = self._by_name.setdefault(request.owner, TenantState(request.owner, share))
        tenant.requests += 1
        if tenant.requests == 1 or tenant.share != share:
            tenant.share = share
            self._recent[tenant] = None
            self._update_fractions()
        return tenant

    def leave(self, tenant: TenantState) -> None:
        tenant.requests -= 1
        if not tenant.requests:
            tenant.left_at = self.now
            self._update_fractions()

    def tick(self, now: float) -> None:
        self.now = now
        if now >= self._next_expiry:
            self._update_fractions()

    def quota(self, tenant: TenantState, total: int) -> int:
        """Divides rows or a step's tokens: each active tenant gets one, and the rest by share."""
        return 1 + int(max(total - len(self.active), 0) * tenant.fraction)

    def _update_fractions(self) -> None:
        self._next_expiry = inf
        for tenant in [tenant for tenant in self._recent if not tenant.requests]:
            expiry = tenant.left_at + RECENT_SECONDS
            if expiry <= self.now:
                del self._recent[tenant]
                tenant.cache_fraction = 0.0
            else:
                self._next_expiry = min(self._next_expiry, expiry)
        self.active = [tenant for tenant in self._recent if tenant.requests]
        active_shares = sum(map(share_of, self.active))
        recent_shares = sum(map(share_of, self._recent))
        for tenant in self._recent:
            tenant.fraction = entitlement(1, tenant.share, active_shares) if tenant.requests else 0
            tenant.cache_fraction = entitlement(1, tenant.share, recent_shares)
        self.epoch += 1
