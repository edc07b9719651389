"""A block of layer state in one tier, and its place in the order of eviction."""

from typing import NamedTuple

from msgspec import Struct

from appliance.engine.kv_cache.block_hash import BlockHash
from appliance.engine.tenants import TenantState

UNPLACED = -1


class EvictionPriority(NamedTuple):
    """Eviction is a weighted LRU: the block with the greatest `age` goes first."""

    last_used: float
    aging_rate: int = 1  # A block that saves little work for its size ages faster.
    may_resume: bool = False  # Its sequence is running or preempted, so a decode never drops it.

    def age(self, now: float) -> tuple[float, int]:
        return (now - self.last_used) * self.aging_rate, self.aging_rate


class Block(Struct, eq=False, gc=False):
    """A tier may have a million of these, so they are hidden from the garbage collector.

    A block counts against its tier from the moment that it is taken, but it has no memory until it
    is placed. On the device it may be moved later, so read `page` only when it is needed.
    """

    kind: int  # the index of its cache group
    pages: int
    tenant: TenantState
    ref_count: int = 1  # how many sequences hold it
    has_draft_kv: bool = False  # It also holds the KV of a separate draft model.
    page: int = UNPLACED  # its first page
    hash: BlockHash | None = None
    pins: int = 0  # how many transfers use it; until they end it is neither moved nor overwritten
    priority: EvictionPriority | None = None  # With None it is reclaimable once nobody holds it.
    entry: int = 0  # its index in the block table of every sequence that has mapped it

    def twin(self, ref_count: int) -> "Block":
        """Returns an unplaced block for a copy of this one's contents in the other tier."""
        return Block(self.kind, self.pages, self.tenant, ref_count, self.has_draft_kv)

    @property
    def number(self) -> int:
        """Returns the block's index when the device's memory is seen as an array of its kind."""
        return self.page // self.pages
