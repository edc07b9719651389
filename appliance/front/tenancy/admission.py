"""Decides whether a request may join the engine's queue, by its key's share and token rate."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from appliance.config import Config
from appliance.front.errors import overloaded
from appliance.front.tenancy.fair_limit import FairLimit
from appliance.front.tenancy.tenant import Tenant
from appliance.wire import Request

COSTLY_BODY_BYTES = 16 << 10
REFUSAL_SECONDS = 10


@dataclass(frozen=True, slots=True)
class _RefusedBody:
    body_bytes: int
    prompts: int
    tokens: int
    expires: float


class QueueLimits:
    """Keys below their share may pass each limit, together by as much again."""

    def __init__(self, config: Config) -> None:
        sequences = config.engine.most_running + config.limits.max_waiting
        tokens = config.limits.max_waiting_tokens
        self.sequences = FairLimit(sequences, reserve=sequences)
        self.waiting_tokens = FairLimit(tokens, reserve=tokens)
        self._refused: dict[str, _RefusedBody] = {}  # each key's last costly one

    def check_room(self, tenant: Tenant, body_bytes: int) -> None:
        """Raises a 429 ApiError before a body is tokenized, if it would surely be refused.

        Its tokens are estimated from this key's last refused body, if that was no larger.
        """
        last = self._refused.get(tenant.name)
        if last and time.monotonic() < last.expires and body_bytes >= 0.9 * last.body_bytes:
            self._check(tenant, last.prompts, last.tokens)
        else:
            self._check(tenant, 1, 1)

    def admit(self, requests: Sequence[Request], tenant: Tenant, body_bytes: int) -> None:
        """Raises a 429 ApiError, or takes the room. The caller releases it."""
        sequences = sum(request.choices for request in requests)
        tokens = sum(len(request.prompt) for request in requests)
        if body_bytes >= COSTLY_BODY_BYTES and self._shortage(tenant, len(requests), tokens):
            expires = time.monotonic() + REFUSAL_SECONDS
            refused = _RefusedBody(body_bytes, len(requests), tokens, expires)
            self._refused[tenant.name] = refused
        self._check(tenant, sequences, tokens)
        self.sequences.take(tenant, sequences)
        self.waiting_tokens.take(tenant, tokens)

    def _check(self, tenant: Tenant, sequences: int, tokens: int) -> None:
        tenant.rate_limiter.check_tokens()
        if shortage := self._shortage(tenant, sequences, tokens):
            raise overloaded(shortage, "queue_full")

    def _shortage(self, tenant: Tenant, sequences: int, tokens: int) -> str | None:
        if not self.sequences.admits(tenant, sequences):
            return "The server's queue is full."
        if not self.waiting_tokens.admits(tenant, tokens):
            return "The server's queue holds too many tokens."
        return None
