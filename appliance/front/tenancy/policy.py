"""The policy that applies to each key's name, and what each has used of its rate limits."""

from msgspec.structs import asdict

from appliance.config import Policy, PolicyConfig
from appliance.front.tenancy.ratelimit import RateLimiter


class Policies:
    """`[policy]`, with each `[policy.keys.NAME]` laid over it."""

    def __init__(self, config: PolicyConfig) -> None:
        self._rate_limiters: dict[str, RateLimiter] = {}
        self.apply(config)

    def apply(self, config: PolicyConfig) -> None:
        """Replaces them all. Open requests keep the policy that they began with."""
        common = {name: getattr(config, name) for name in Policy.__struct_fields__}
        self._common = Policy(**common)
        self._by_name = {
            name: Policy(**common | {k: v for k, v in asdict(own).items() if v is not None})
            for name, own in config.keys.items()
        }
        for name, limiter in self._rate_limiters.items():
            limiter.apply(self.of(name))

    def of(self, key_name: str) -> Policy:
        return self._by_name.get(key_name, self._common)

    def rate_limiter(self, key_name: str) -> RateLimiter:
        if key_name not in self._rate_limiters:
            self._rate_limiters[key_name] = RateLimiter()
            self._rate_limiters[key_name].apply(self.of(key_name))
        return self._rate_limiters[key_name]
