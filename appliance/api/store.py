"""Keeps responses in memory for a while, each for the key that made it."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

KEEP_SECONDS = 24 * 3600
ENTRY_BYTES = 512  # about what the bookkeeping of a response or an item takes


@dataclass(frozen=True, slots=True)
class Stored:
    response: bytes
    history: bytes  # every item of its conversation, so it outlives the responses that it continues
    items: Mapping[str, bytes]  # its own output, by id

    @property
    def size(self) -> int:
        items = sum(ENTRY_BYTES + len(item) for item in self.items.values())
        return ENTRY_BYTES + len(self.response) + len(self.history) + items


@dataclass(slots=True)
class _Shelf:
    """One key's responses, the oldest first, each with the time at which it expires."""

    responses: OrderedDict[str, tuple[float, Stored]] = field(default_factory=OrderedDict)
    items: dict[str, bytes] = field(default_factory=dict)
    size: int = 0


class ResponseStore:
    """When it is full, the key that holds the most loses its oldest. Any thread may call it."""

    def __init__(self, capacity_bytes: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.capacity_bytes = capacity_bytes
        self._clock = clock
        self._shelves: dict[str, _Shelf] = {}
        self._lock = threading.Lock()

    def put(self, owner: str, response_id: str, stored: Stored) -> bool:
        if stored.size > self.capacity_bytes:
            return False
        with self._lock:
            self._expire()
            shelf = self._shelves.setdefault(owner, _Shelf())
            shelf.responses[response_id] = (self._clock() + KEEP_SECONDS, stored)
            shelf.items.update(stored.items)
            shelf.size += stored.size
            while sum(other.size for other in self._shelves.values()) > self.capacity_bytes:
                fullest = max(self._shelves.values(), key=lambda other: other.size)
                self._remove(fullest, next(iter(fullest.responses)))
            return response_id in shelf.responses

    def get(self, owner: str, response_id: str) -> Stored | None:
        with self._lock:
            entry = self._shelf(owner).responses.get(response_id)
            return entry[1] if entry else None

    def item(self, owner: str, item_id: str) -> bytes | None:
        with self._lock:
            return self._shelf(owner).items.get(item_id)

    def delete(self, owner: str, response_id: str) -> bool:
        with self._lock:
            shelf = self._shelf(owner)
            found = response_id in shelf.responses
            if found:
                self._remove(shelf, response_id)
            return found

    def _shelf(self, owner: str) -> _Shelf:
        self._expire()
        return self._shelves.get(owner) or _Shelf()

    def _expire(self) -> None:
        now = self._clock()
        for owner, shelf in list(self._shelves.items()):
            while shelf.responses:
                response_id, (expiry, _) = next(iter(shelf.responses.items()))
                if expiry > now:
                    break
                self._remove(shelf, response_id)
            else:
                del self._shelves[owner]

    def _remove(self, shelf: _Shelf, response_id: str) -> None:
        _, stored = shelf.responses.pop(response_id)
        shelf.size -= stored.size
        for item_id in stored.items:
            del shelf.items[item_id]
