"""Chooses the blocks to evict: the least recently used, among tenants beyond their share."""

from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from math import ceil

from appliance.engine.kv_cache.block import Block, EvictionPriority
from appliance.engine.tenants import Tenants, TenantState, share_of
from appliance.fair_share import heaviest_first

RANKING_PAGES = 32  # how many pages are evicted before the tenants are sorted again
MAX_VICTIMS = 256  # at a time

Queue = OrderedDict[Block, EvictionPriority]


@dataclass(slots=True, eq=False)
class Partition:
    """One tenant's pages in one tier. Tenants share no blocks, so each is in one partition."""

    tenant: TenantState
    held: int = 0  # by its running sequences
    evictable: int = 0  # in one of the queues
    reserved: int = 0  # the evictable pages within its share, when they were last counted
    # There is an LRU queue for each aging rate, and each holds blocks of every kind.
    queues: dict[int, Queue] = field(default_factory=lambda: defaultdict(OrderedDict))

    @property
    def pages(self) -> int:
        return self.held + self.evictable

    def oldest(self, now: float) -> EvictionPriority:
        heads = [next(iter(queue.values())) for queue in self.queues.values()]
        return heads[0] if len(heads) == 1 else max(heads, key=lambda head: head.age(now))


def priority_of(blocks: Sequence[Block]) -> EvictionPriority:
    """Returns the priority that these evictable blocks have in common."""
    assert blocks[0].priority is not None
    return blocks[0].priority


class Partitions(dict[TenantState, Partition]):
    def __missing__(self, tenant: TenantState) -> Partition:
        return self.setdefault(tenant, Partition(tenant))


class EvictionPolicy:
    """Orders the evictable blocks of a tier. All amounts are in pages.

    The tier is divided by share among the recent tenants. A tenant's evictable blocks within its
    share are reserved: admission keeps other tenants from taking them, up to `max_reserved` in all.
    """

    def __init__(self, tenants: Tenants) -> None:
        self.partitions = Partitions()
        self.size = 0  # the pages that are divided into shares
        self.max_reserved = 0  # the limit on `reserved_for_others`
        self.evictable = 0
        self._tenants = tenants
        self._losers: list[Partition] = []  # The next to lose a block is the last.
        self._until_ranking = 0
        self._reserved = 0
        self._uncounted: set[Partition] = set()
        self._epoch = 0

    def count_held(self, tenant: TenantState, change: int) -> None:
        partition = self.partitions[tenant]
        partition.held += change
        self._uncounted.add(partition)

    def add(self, blocks: Sequence[Block]) -> None:
        """Appends blocks that have one tenant and one priority to that tenant's queue."""
        partition, priority, pages = self.partitions[blocks[0].tenant], priority_of(blocks), 0
        queue = partition.queues[priority.aging_rate]
        for block in blocks:
            queue[block] = priority
            pages += block.pages
        self._count_evictable(partition, pages)

    def remove(self, blocks: Sequence[Block]) -> None:
        partition, priority, pages = self.partitions[blocks[0].tenant], priority_of(blocks), 0
        queue = partition.queues[priority.aging_rate]
        for block in blocks:
            del queue[block]
            pages += block.pages
        if not queue:
            del partition.queues[priority.aging_rate]
        self._count_evictable(partition, -pages)

    def victims(self, pages: int, taker: TenantState | None, is_needed: bool = True) -> list[Block]:
        """Returns the next blocks to evict towards room for `pages`, which `taker` holds unplaced.

        They all have one priority and one tenant. That is a tenant beyond its share, or else the
        taker, or else the tenant with the most evictable pages for its share. If the room is only
        wanted ahead of time and not `is_needed`, no reserved block is evicted for it.
        """
        if loser := self._next_loser():
            pages = min(pages, ceil(self._excess(loser)))
        elif self.evictable <= (0 if is_needed else self.max_reserved):
            return []
        elif is_needed and taker and self.partitions[taker].evictable:
            loser = self.partitions[taker]
        else:
            evictable = {tenant: each.evictable for tenant, each in self.partitions.items()}
            loser = self.partitions[heaviest_first(evictable, share_of)[0]]
            pages = pages if is_needed else min(pages, self.evictable - self.max_reserved)
        victims, oldest = [], loser.oldest(self._tenants.now)
        for block, priority in islice(loser.queues[oldest.aging_rate].items(), MAX_VICTIMS):
            if pages <= 0 or priority != oldest:
                break
            victims.append(block)
            pages -= block.pages
            self._until_ranking -= block.pages
        return victims

    def reserved_for_others(self, tenant: TenantState) -> int:
        """Returns how many evictable pages are reserved for the other tenants."""
        if self._epoch != self._tenants.epoch:
            self._epoch = self._tenants.epoch
            self._uncounted.update(self.partitions.values())
        while self._uncounted:
            partition = self._uncounted.pop()
            unused = int(partition.tenant.cache_fraction * self.size) - partition.held
            self._reserved -= partition.reserved
            partition.reserved = min(partition.evictable, max(unused, 0))
            self._reserved += partition.reserved
        return min(self._reserved - self.partitions[tenant].reserved, self.max_reserved)

    def _count_evictable(self, partition: Partition, change: int) -> None:
        partition.evictable += change
        self.evictable += change
        self._uncounted.add(partition)

    def _next_loser(self) -> Partition | None:
        """Returns the tenant beyond its share that had the oldest block at the last sorting."""
        losers, now = self._losers, self._tenants.now
        while losers and self._excess(losers[-1]) <= 0:
            losers.pop()
        if self._until_ranking <= 0 or not losers:
            losers = self._losers = [p for p in self.partitions.values() if self._excess(p) > 0]
            if len(losers) > 1:
                losers.sort(key=lambda partition: partition.oldest(now).age(now))
            self._until_ranking = min(1 + self.size // 128, RANKING_PAGES)
        return losers[-1] if losers else None

    def _excess(self, partition: Partition) -> float:
        """Returns how many of its evictable pages are beyond its share."""
        unused = partition.tenant.cache_fraction * self.size - partition.held
        return partition.evictable - unused if unused > 0 else partition.evictable
