"""Decides whether a request may join the engine's queue, by its tenant's share and token rate."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from appliance.config import Config
from appliance.fair_share import FairLimit
from appliance.front.errors import overloaded
from appliance.front.tenancy.tenant import Tenant
from appliance.wire import Request

COSTLY_BODY_BYTES = 16 << 10
REFUSAL_SECONDS = 10


class _RefusedBody(NamedTuple):
    body_bytes: int
    prompts: int
    tokens: int
    expires: float


class QueueLimits:
    """Tenants that are below their share may exceed each limit, up to twice the limit in all."""

    def __init__(self, config: Config, retry_seconds: Callable[[], float]) -> None:
        self._retry_seconds = retry_seconds
        sequences = config.engine.most_running + config.limits.max_waiting
        tokens = config.limits.max_waiting_tokens
        self.sequences = FairLimit(sequences, reserve=sequences)
        self.waiting_tokens = FairLimit(tokens, reserve=tokens)
        self._refused: dict[str, _RefusedBody] = {}  # each tenant's last large one

    def check_room(self, tenant: Tenant, body_bytes: int) -> None:
        """Raises a 429 ApiError before a body is tokenized, if it would surely be refused.

        It estimates the token count from the tenant's last refused body, if that was no larger.
        """
        last = self._refused.get(tenant.name)
        if last and time.monotonic() < last.expires and body_bytes >= 0.9 * last.body_bytes:
            self._check(tenant, last.prompts, last.tokens)
        else:
            self._check(tenant, 1, 1)

    def admit(self, requests: Sequence[Request], tenant: Tenant, body_bytes: int) -> None:
        """Takes room in both limits, which the caller releases, or raises a 429 ApiError."""
        sequences = sum(request.choices for request in requests)
        tokens = sum(len(request.prompt) for request in requests)
        if body_bytes >= COSTLY_BODY_BYTES and self._shortage(tenant, len(requests), tokens):
            expires = time.monotonic() + REFUSAL_SECONDS
            self._refused[tenant.name] = _RefusedBody(body_bytes, len(requests), tokens, expires)
        self._check(tenant, sequences, tokens)
        self.sequences.take(tenant.name, sequences, tenant.share)
        self.waiting_tokens.take(tenant.name, tokens, tenant.share)

    def _check(self, tenant: Tenant, sequences: int, tokens: int) -> None:
        tenant.rate_limiter.check_tokens()
        if shortage := self._shortage(tenant, sequences, tokens):
            raise overloaded(shortage, "queue_full", self._retry_seconds())

    def _shortage(self, tenant: Tenant, sequences: int, tokens: int) -> str | None:
        if not self.sequences.admits(tenant.name, sequences, tenant.share):
            return "The server's queue is full."
        if not self.waiting_tokens.admits(tenant.name, tokens, tenant.share):
            return "The server's queue holds too many tokens."
        return None
