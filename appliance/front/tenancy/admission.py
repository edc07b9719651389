"""Decides whether a request may join the engine's queue, by its key's share and token rate."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from appliance.config import Config
from appliance.front.backend import HttpCall
from appliance.front.http.middleware import overloaded
from appliance.front.tenancy.fair_limit import FairLimit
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

    def check_room(self, call: HttpCall) -> None:
        """Raises a 429 ApiError before a body is tokenized, if it would surely be refused.

        Its tokens are estimated from this key's last refused body, if that was no larger.
        """
        last = self._refused.get(call.key_name)
        if last and time.monotonic() < last.expires and call.body_bytes >= 0.9 * last.body_bytes:
            self._check(call, last.prompts, last.tokens)
        else:
            self._check(call, 1, 1)

    def admit(self, requests: Sequence[Request], call: HttpCall) -> None:
        """Raises a 429 ApiError, or takes the room. The caller releases it."""
        sequences = sum(request.choices for request in requests)
        tokens = sum(len(request.prompt) for request in requests)
        if call.body_bytes >= COSTLY_BODY_BYTES and self._shortage(call, len(requests), tokens):
            expires = time.monotonic() + REFUSAL_SECONDS
            refused = _RefusedBody(call.body_bytes, len(requests), tokens, expires)
            self._refused[call.key_name] = refused
        self._check(call, sequences, tokens)
        self.sequences.take(call, sequences)
        self.waiting_tokens.take(call, tokens)

    def _check(self, call: HttpCall, sequences: int, tokens: int) -> None:
        call.rate_limiter.check_tokens()
        if shortage := self._shortage(call, sequences, tokens):
            raise overloaded(shortage, "queue_full")

    def _shortage(self, call: HttpCall, sequences: int, tokens: int) -> str | None:
        if not self.sequences.admits(call, sequences):
            return "The server's queue is full."
        if not self.waiting_tokens.admits(call, tokens):
            return "The server's queue holds too many tokens."
        return None
