"""Counts the memory that open requests make the front hold, against limits that keys share."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from appliance.front import limits
from appliance.front.backend import HttpCall
from appliance.front.errors import ApiError
from appliance.front.tenancy.fair_limit import FairLimit

UNCOUNTED_BYTES = 64 << 10  # of a reply; the limit on connections is bound enough for so little


class MemoryLimit:
    """Any thread may use it, since bodies are decoded and histories read off the event loop."""

    def __init__(self, capacity_bytes: int, reserve_bytes: int) -> None:
        self._limit = FairLimit(capacity_bytes, reserve_bytes)
        self._held: dict[HttpCall, int] = {}
        self._lock = threading.Lock()

    def open(self, call: HttpCall) -> Callable[[int], None]:
        """Returns a `hold` for the call, which counts against this limit until the call ends."""
        self._held[call] = 0
        call.on_end.append(partial(self._close, call))
        return partial(self._hold, call)

    def _hold(self, call: HttpCall, size_bytes: int) -> None:
        with self._lock:
            if (held := self._held.get(call)) is None:
                return  # a thread is finishing work that nobody waits for
            # The request is judged as a whole, so one that is alone is admitted at any size.
            self._limit.release(call, held)
            is_admitted = size_bytes <= 0 or self._limit.admits(call, held + size_bytes)
            self._held[call] = held = held + size_bytes if is_admitted else held
            if held:
                self._limit.take(call, held)
        if not is_admitted:
            raise ApiError(
                429,
                "The server holds too many large requests and replies. Retry shortly.",
                code="too_many_bodies",
                headers={"Retry-After": "1"},
            )

    def _close(self, call: HttpCall) -> None:
        with self._lock:
            self._limit.release(call, self._held.pop(call))


class Accumulation:
    """Counts tokens and log-probabilities as they pile up, and holds their memory in portions."""

    def __init__(self, call: HttpCall) -> None:
        self._call = call
        self._held_bytes = 0
        self.entries = 0

    def add(self, entries: int) -> None:
        """Raises a 429 ApiError."""
        self.entries += entries
        uncounted_bytes = self.entries * limits.ENTRY_BYTES - self._held_bytes
        if uncounted_bytes > UNCOUNTED_BYTES:
            self._call.hold_tokens(uncounted_bytes)
            self._held_bytes += uncounted_bytes

    def clear(self) -> None:
        if self._held_bytes:
            self._call.hold_tokens(-self._held_bytes)
        self._held_bytes = self.entries = 0


@contextmanager
def holding(hold: Callable[[int], None], size_bytes: int) -> Iterator[None]:
    hold(size_bytes)
    try:
        yield
    finally:
        hold(-size_bytes)
