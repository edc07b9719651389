"""An LRU cache whose entries are private to a tenant, and whose capacity tenants share fairly."""

import sys
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable
from hashlib import sha256
from typing import Generic, NamedTuple, TypeVar

from appliance.fair_share import heaviest_first

V = TypeVar("V")

ENTRY_BYTES = 256  # An entry takes this much besides its value.


class CacheScope(NamedTuple):
    """As in the KV cache, two scopes share no entry, so timing reveals nothing across them."""

    tenant: str
    salt: str = ""  # This is the request's `cache_salt`.
    share: float = 1

    def digest(self, content: bytes) -> bytes:
        """Returns the key under which this scope caches what is derived from `content`."""
        digest = sha256(f"{len(self.salt)}:{self.salt}".encode())
        digest.update(content)
        return digest.digest()


class TenantCache(Generic[V]):
    """Any thread may use it. When it is full, the tenant with the highest load loses an entry."""

    def __init__(self, capacity_bytes: int, bytes_of: Callable[[V], int] = sys.getsizeof) -> None:
        self._capacity_bytes = capacity_bytes
        self._bytes_of = bytes_of
        self._entries: dict[str, OrderedDict[bytes, V]] = {}  # A tenant's oldest comes first.
        self._held_bytes: Counter[str] = Counter()
        self._shares: dict[str, float] = {}
        self._lock = threading.Lock()

    def get(self, scope: CacheScope, digest: bytes) -> V | None:
        with self._lock:
            entries = self._entries.get(scope.tenant)
            if entries is None or digest not in entries:
                return None
            entries.move_to_end(digest)
            return entries[digest]

    def put(self, scope: CacheScope, digest: bytes, value: V) -> None:
        with self._lock:
            entries, held = self._entries.setdefault(scope.tenant, OrderedDict()), self._held_bytes
            if digest not in entries:
                entries[digest] = value
                held[scope.tenant] += ENTRY_BYTES + self._bytes_of(value)
            self._shares[scope.tenant] = scope.share
            while held.total() > self._capacity_bytes:
                tenant = heaviest_first(held, self._shares.__getitem__)[0]
                _, oldest = self._entries[tenant].popitem(last=False)
                held[tenant] -= ENTRY_BYTES + self._bytes_of(oldest)
