"""A tenant is whoever a key stands for. This module gives each one its policy and rate limits."""

from dataclasses import dataclass, field

from msgspec.structs import asdict

from appliance.config import Policy, PolicyConfig
from appliance.front.tenancy.ratelimit import RateLimiter


@dataclass(frozen=True, slots=True)
class Tenant:
    name: str = ""  # the name in the key file, which is empty for a request without a key
    policy: Policy = field(default_factory=Policy)
    rate_limiter: RateLimiter = field(default_factory=RateLimiter)

    @property
    def share(self) -> float:
        return self.policy.share


class TenantDirectory:
    """Finds a tenant by name. Its policy is `[policy]`, overridden by `[policy.keys.NAME]`."""

    def __init__(self, config: PolicyConfig) -> None:
        self._config = config
        self._tenants: dict[str, Tenant] = {}

    def apply(self, config: PolicyConfig) -> None:
        """Replaces all policies. Open requests keep theirs, and rate limits keep their counts."""
        self._config = config
        for name, tenant in self._tenants.items():
            self._tenants[name] = self._build(name, tenant.rate_limiter)

    def get(self, name: str) -> Tenant:
        if name not in self._tenants:
            self._tenants[name] = self._build(name, RateLimiter())
        return self._tenants[name]

    def policy_of(self, name: str) -> Policy:
        """Unlike `get`, this changes nothing, so any thread may call it."""
        config = self._config
        rules = {rule: getattr(config, rule) for rule in Policy.__struct_fields__}
        if own := config.keys.get(name):
            rules |= {rule: value for rule, value in asdict(own).items() if value is not None}
        return Policy(**rules)

    def _build(self, name: str, rate_limiter: RateLimiter) -> Tenant:
        tenant = Tenant(name, self.policy_of(name), rate_limiter)
        rate_limiter.apply(tenant.policy)
        return tenant
