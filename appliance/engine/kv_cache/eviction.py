"""Chooses the block to evict: the least recently used, among the keys beyond their share."""

from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from math import ceil
from typing import NamedTuple

from appliance.engine.kv_cache.block import Block, Standing
from appliance.engine.tenants import Tenants, TenantState, share_of
from appliance.fair_share import heaviest_first

RANKING_PAGES = 32  # how many are evicted before the tenants are ranked again
MAX_VICTIMS = 256  # at a time


@dataclass(slots=True, eq=False)
class Partition:
    """One tenant's pages in one tier. Keys share no block, so each block is in one partition."""

    tenant: TenantState
    held: int = 0  # by sequences
    ranked: int = 0  # cached, and in a queue
    reserved: int = 0  # the ranked pages within its share, when they were last counted
    # A queue for each pace of ageing, with the blocks of every kind in the order of their last use.
    queues: dict[int, OrderedDict[Block, Standing]] = field(
        default_factory=lambda: defaultdict(OrderedDict)
    )

    @property
    def pages(self) -> int:
        return self.held + self.ranked

    def oldest(self, now: float) -> Standing:
        heads = [next(iter(queue.values())) for queue in self.queues.values()]
        return heads[0] if len(heads) == 1 else max(heads, key=lambda head: head.age(now))


class Victims(NamedTuple):
    """Blocks of one tenant that were last used together, in the order of their eviction."""

    blocks: list[Block]
    standing: Standing


class Partitions(dict[TenantState, Partition]):
    def __missing__(self, tenant: TenantState) -> Partition:
        return self.setdefault(tenant, Partition(tenant))


class EvictionPolicy:
    """Orders the ranked blocks of a tier. All amounts are in pages.

    A tenant that leaves free what `reserved_from` says evicts nothing within another's share.
    """

    def __init__(self, tenants: Tenants) -> None:
        self.partitions = Partitions()
        self.size = 0  # the pages that are divided into shares
        self.max_reserved = 0  # the most that is kept for other tenants' return
        self.ranked = 0
        self._tenants = tenants
        self._losers: list[Partition] = []  # the next to lose a block comes last
        self._until_ranking = 0
        self._reserved = 0
        self._uncounted: set[Partition] = set()
        self._epoch = 0

    def count_held(self, tenant: TenantState, change: int) -> None:
        partition = self.partitions[tenant]
        partition.held += change
        self._uncounted.add(partition)

    def add(self, blocks: Sequence[Block], standing: Standing) -> None:
        """Puts blocks of one tenant after its others of that pace."""
        partition, pages = self.partitions[blocks[0].tenant], 0
        queue = partition.queues[standing.pace]
        for block in blocks:
            queue[block] = standing
            pages += block.pages
        self._count_ranked(partition, pages)

    def remove(self, blocks: Sequence[Block], standing: Standing) -> None:
        partition, pages = self.partitions[blocks[0].tenant], 0
        queue = partition.queues[standing.pace]
        for block in blocks:
            del queue[block]
            pages += block.pages
        if not queue:
            del partition.queues[standing.pace]
        self._count_ranked(partition, -pages)

    def victims(
        self, pages: int, taker: TenantState | None, *, is_needed: bool = True
    ) -> Victims | None:
        """The next blocks to evict, towards room for so many that `taker` already counts as held.

        If every tenant that has a ranked block is within its share, the taker gives up its own.
        Unless the room `is_needed`, nobody then gives up any, as far as `max_reserved` allows.
        """
        if loser := self._next_loser():
            pages = min(pages, ceil(self._excess(loser)))
        elif self.ranked <= (0 if is_needed else self.max_reserved):
            return None
        elif is_needed and taker and self.partitions[taker].ranked:
            loser = self.partitions[taker]
        else:
            ranked = {tenant: partition.ranked for tenant, partition in self.partitions.items()}
            loser = self.partitions[heaviest_first(ranked, share_of)[0]]
            pages = pages if is_needed else min(pages, self.ranked - self.max_reserved)
        victims = Victims([], loser.oldest(self._tenants.now))
        self._until_ranking -= pages
        for block, standing in islice(loser.queues[victims.standing.pace].items(), MAX_VICTIMS):
            if pages <= 0 or standing != victims.standing:
                break
            victims.blocks.append(block)
            pages -= block.pages
        self._until_ranking += pages
        return victims

    def reserved_from(self, tenant: TenantState) -> int:
        """How many ranked pages are kept for the other tenants."""
        if self._epoch != self._tenants.epoch:
            self._epoch = self._tenants.epoch
            self._uncounted.update(self.partitions.values())
        while self._uncounted:
            partition = self._uncounted.pop()
            unused = int(partition.tenant.cache_fraction * self.size) - partition.held
            self._reserved -= partition.reserved
            partition.reserved = min(partition.ranked, max(unused, 0))
            self._reserved += partition.reserved
        return min(self._reserved - self.partitions[tenant].reserved, self.max_reserved)

    def _count_ranked(self, partition: Partition, change: int) -> None:
        partition.ranked += change
        self.ranked += change
        self._uncounted.add(partition)

    def _next_loser(self) -> Partition | None:
        """Of the tenants beyond their share, the one whose oldest block was lately the oldest."""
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
        """How many of its ranked pages are beyond its share."""
        unused = partition.tenant.cache_fraction * self.size - partition.held
        return partition.ranked - unused if unused > 0 else partition.ranked
