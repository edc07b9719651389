"""A block of layer state in one tier, and its standing in the order of eviction."""

from typing import NamedTuple

from msgspec import Struct

from appliance.engine.kv_cache.block_hash import BlockHash
from appliance.engine.tenants import TenantState

UNPLACED = -1


class Standing(NamedTuple):
    """When a cached block was last used. The block with the greatest `age` is evicted first."""

    since: float
    pace: int = 1  # a block that saves little work for its size ages this many times as fast
    is_awaited: bool = False  # its sequence has not ended, and may come back for it

    def age(self, now: float) -> tuple[float, int]:
        return (now - self.since) * self.pace, self.pace


class Block(Struct, eq=False, gc=False):
    """A tier may have a million of these, so they are hidden from the garbage collector.

    A block counts against its tier from the moment that it is taken, but it has no memory until it
    is placed. On the device it may later be moved, so read `page` only when it is needed.
    """

    kind: int
    pages: int
    tenant: TenantState
    page: int = UNPLACED  # its first
    hash: BlockHash | None = None
    holds: int = 1  # by sequences
    pins: int = 0  # by transfers. A pinned block is neither moved nor overwritten.
    standing: Standing | None = None  # None: it is spare whenever nobody holds it
    entry: int = 0  # its position in the block table of every sequence that has mapped it
    has_draft_kv: bool = False  # It also holds the KV of a separate draft model.

    def twin(self, holds: int) -> "Block":
        """Returns an unplaced block for a copy of this one's contents in the other tier."""
        return Block(
            self.kind, self.pages, self.tenant, holds=holds, has_draft_kv=self.has_draft_kv
        )

    @property
    def number(self) -> int:
        """Its index in the device's memory, when that is seen as an array of its kind's blocks."""
        return self.page // self.pages
