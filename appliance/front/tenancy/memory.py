"""Counts the memory that open requests make the front hold, against limits that tenants share."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from appliance.config import Config
from appliance.fair_share import FairLimit
from appliance.front.errors import overloaded
from appliance.front.limits import ENTRY_BYTES
from appliance.front.tenancy.tenant import Tenant

BODIES_HELD = 64  # all open requests together may hold this many bodies of the largest size
BODIES_RESERVED = 16  # tenants that are below their share may hold this many more
MIN_TOKEN_BYTES_HELD = 1 << 30
UNCOUNTED_BYTES = 64 << 10  # a smaller reply is not counted, since connections are limited too


_LOCK = threading.Lock()  # bodies are decoded and histories are read on other threads


def memory_limits(config: Config) -> dict[str, FairLimit]:
    """Prompts and output have their own limit, since they do not shrink with `max_body_mib`."""
    body_bytes = config.max_body_bytes
    token_bytes = max(MIN_TOKEN_BYTES_HELD, 64 * config.limits.max_waiting_tokens)
    return {
        "bodies": FairLimit(BODIES_HELD * body_bytes, BODIES_RESERVED * body_bytes),
        "tokens": FairLimit(token_bytes, token_bytes // 4),
    }


@dataclass
class RequestMemory:
    """The memory that one request holds. Any thread may use it. Without limits it counts nothing.

    Memory stays counted until a negative size gives it back, or the request ends.
    """

    limits: dict[str, FairLimit] = field(default_factory=dict)
    tenant: Tenant = field(default_factory=Tenant)
    _held_bytes: Counter[str] = field(default_factory=Counter)

    def hold(self, size_bytes: int) -> None:
        """Counts a body, a history or a reply. Raises a 429 ApiError if the tenant has no room."""
        self._add("bodies", size_bytes)

    def hold_tokens(self, size_bytes: int) -> None:
        """Does the same as `hold` for the memory of prompts and output."""
        self._add("tokens", size_bytes)

    def release(self) -> None:
        with _LOCK:
            for kind, limit in self.limits.items():
                limit.release(self.tenant.name, self._held_bytes[kind])
            self.limits = {}  # a thread may still be finishing its work for the request

    def _add(self, kind: str, size_bytes: int) -> None:
        name, share = self.tenant.name, self.tenant.share
        with _LOCK:
            if (limit := self.limits.get(kind)) is None:
                return
            # The request is judged as a whole, so one that is alone is admitted at any size.
            limit.release(name, held := self._held_bytes[kind])
            is_admitted = size_bytes <= 0 or limit.admits(name, held + size_bytes, share)
            self._held_bytes[kind] = held = held + size_bytes if is_admitted else held
            if held:
                limit.take(name, held, share)
        if not is_admitted:
            message = "The server holds too many large requests and replies."
            raise overloaded(message, "too_many_bodies")


class Accumulation:
    """Counts tokens and log-probabilities as they accumulate, and holds their memory in steps."""

    def __init__(self, memory: RequestMemory) -> None:
        self._memory = memory
        self._held_bytes = 0
        self.entries = 0

    def add(self, entries: int) -> None:
        """Raises a 429 ApiError if the tenant has no room for them."""
        self.entries += entries
        uncounted_bytes = self.entries * ENTRY_BYTES - self._held_bytes
        if uncounted_bytes > UNCOUNTED_BYTES:
            self._memory.hold_tokens(uncounted_bytes)
            self._held_bytes += uncounted_bytes

    def clear(self) -> None:
        if self._held_bytes:
            self._memory.hold_tokens(-self._held_bytes)
        self._held_bytes = self.entries = 0


@contextmanager
def holding(hold: Callable[[int], None], size_bytes: int) -> Iterator[None]:
    hold(size_bytes)
    try:
        yield
    finally:
        hold(-size_bytes)
