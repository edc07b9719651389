"""The API keys that use the engine, and the fraction of it that each is entitled to."""

from dataclasses import dataclass, field
from math import inf
from typing import TYPE_CHECKING

from appliance.fair_share import entitlement
from appliance.wire import Request

if TYPE_CHECKING:
    from appliance.engine.sequence import Sequence

RECENT_SECONDS = 300.0  # how long after its last request a key keeps its share of the cache
MIN_SHARE = 1e-12  # amounts are divided by it, and must stay finite


@dataclass(slots=True, eq=False)
class Tenant:
    """One `Request.owner`. It is active while it has a request, and recent for a while after."""

    share: float  # that of its latest request
    fraction: float = 0.0  # of the active tenants' shares
    cache_fraction: float = 0.0  # of the recent tenants' shares
    requests: int = 0
    left_at: float = 0.0
    running: "dict[Sequence, None]" = field(default_factory=dict)  # those that have a row


def share_of(tenant: Tenant) -> float:
    return tenant.share


class Tenants:
    def __init__(self) -> None:
        self.active: list[Tenant] = []
        self.epoch = 0  # counts the changes of any fraction
        self._by_owner: dict[str, Tenant] = {}
        self._recent: dict[Tenant, None] = {}
        self.now = 0.0
        self._next_expiry = inf

    def enter(self, request: Request) -> Tenant:
        share = max(request.share, MIN_SHARE)
        tenant = self._by_owner.setdefault(request.owner, Tenant(share))
        tenant.requests += 1
        if tenant.requests == 1 or tenant.share != share:
            tenant.share = share
            self._recent[tenant] = None
            self._divide()
        return tenant

    def leave(self, tenant: Tenant) -> None:
        """One of its requests has ended."""
        tenant.requests -= 1
        if not tenant.requests:
            tenant.left_at = self.now
            self._divide()

    def tick(self, now: float) -> None:
        self.now = now
        if now >= self._next_expiry:
            self._divide()

    def quota(self, tenant: Tenant, total: int) -> int:
        """An active tenant's part of the rows, or of a step's tokens: one, and then by share."""
        return 1 + int(max(total - len(self.active), 0) * tenant.fraction)

    def _divide(self) -> None:
        self._next_expiry = inf
        for tenant in [tenant for tenant in self._recent if not tenant.requests]:
            expiry = tenant.left_at + RECENT_SECONDS
            if expiry <= self.now:
                del self._recent[tenant]
                tenant.cache_fraction = 0.0
            else:
                self._next_expiry = min(self._next_expiry, expiry)
        self.active = [tenant for tenant in self._recent if tenant.requests]
        active_shares = sum(tenant.share for tenant in self.active)
        recent_shares = sum(tenant.share for tenant in self._recent)
        for tenant in self._recent:
            tenant.fraction = (
                entitlement(1, tenant.share, active_shares) if tenant.requests else 0.0
            )
            tenant.cache_fraction = entitlement(1, tenant.share, recent_shares)
        self.epoch += 1
