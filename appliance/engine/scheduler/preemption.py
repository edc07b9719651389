"""Preemption: which running sequence gives way, to one that waits or one that has to grow."""

from collections import Counter
from collections.abc import Iterable
from enum import Enum, auto

from appliance.engine.kv_cache.block_pool import BlockPool
from appliance.engine.scheduler.waiting import WaitingQueue
from appliance.engine.sequence import Phase, Sequence
from appliance.engine.tenants import Tenant, Tenants, share_of
from appliance.fair_share import heaviest_first, load

MAX_PREEMPTIONS = 3  # then a sequence gives way only after its tenant's others
STALL_ROUNDS = 256  # before a time slice, and between two
SLICE_TOKENS = 64


class Resource(Enum):
    ROWS = auto()
    PAGES = auto()  # of the device


class PreemptionPolicy:
    """A waiting sequence may preempt on three grounds, none of which lets its victim strike back:

    share  Its tenant stays within its share, and the victim's is beyond its own.
    age    It is overdue, and the victim is a younger one of its own tenant.
    slice  It has stalled, since it needs more than its share or there are more tenants than rows.
           It preempts anybody, and nobody preempts it until it has made SLICE_TOKENS.
    """

    def __init__(self, tenants: Tenants, pool: BlockPool, row_count: int) -> None:
        self.sliced: Sequence | None = None  # it has the time slice
        self._tenants = tenants
        self._pool = pool
        self._row_count = row_count
        self._slice_end = 0  # its length then
        self._pause = 0  # the rounds until the next slice
        self._preemptions: Counter[Sequence] = Counter()
        # The rounds in which other keys have kept each waiting since its last token.
        self._stalled: Counter[Sequence] = Counter()

    def begin_round(self, waiting: WaitingQueue) -> None:
        """Ends a time slice, or gives one to the sequence that has stalled for longest."""
        if self.sliced is None:
            self._pause -= 1
        elif len(self.sliced.tokens) >= self._slice_end:
            self.end_slice(self.sliced)
        if len(self._tenants.active) < 2:
            return
        longest, rounds = None, STALL_ROUNDS - 1
        for tenant, line in waiting.lines.items():
            oldest = line.by_age[0]
            if not tenant.running or (line.overdue and not elders(oldest)):
                self._stalled[oldest] += 1
                if self._stalled[oldest] > rounds:
                    longest, rounds = oldest, self._stalled[oldest]
        if longest and self.sliced is None and self._pause <= 0:
            self.sliced, self._slice_end = longest, len(longest.tokens) + SLICE_TOKENS

    def end_slice(self, sequence: Sequence) -> None:
        if sequence is self.sliced:
            self.sliced, self._pause = None, STALL_ROUNDS

    def note_preempted(self, victim: Sequence) -> None:
        self._preemptions[victim] += 1
        if victim.phase is Phase.DECODE:
            self._stalled.pop(victim, None)

    def forget(self, sequence: Sequence) -> None:
        self._preemptions.pop(sequence, None)
        self._stalled.pop(sequence, None)

    def load(self, tenant: Tenant) -> float:
        """Its fraction of the rows or of the pages, whichever is larger, over its share."""
        rows, pages = len(tenant.running), self._pool.held_by(tenant)
        return load(max(rows / self._row_count, pages / self._pool.size), tenant.share)

    def owed_a_row(self, tenant: Tenant) -> bool:
        tenants = self._tenants
        return tenant.fraction < 1 and len(tenant.running) < tenants.quota(tenant, self._row_count)

    def within_share(self, tenant: Tenant, pages: int) -> bool:
        """Whether it would be within its share with one more row and so many more pages."""
        share = tenant.fraction * self._contested(tenant)
        return self.owed_a_row(tenant) and self._pool.held_by(tenant) + pages <= share

    def beyond_share(self, resource: Resource, claimant: Tenant) -> list[Tenant]:
        """The other tenants that have more than their share of a resource."""
        tenants = self._tenants
        others = (tenant for tenant in tenants.active if tenant is not claimant)
        if resource is Resource.ROWS:
            return [t for t in others if len(t.running) > tenants.quota(t, self._row_count)]
        pages = self._contested(claimant)
        return [tenant for tenant in others if self._pool.held_by(tenant) > tenant.fraction * pages]

    def victim(
        self, resource: Resource, tenants: Iterable[Tenant] | None = None, younger_than: int = 0
    ) -> Sequence | None:
        """The least urgent and then the newest sequence of the tenant with most of a resource.

        It comes from among `tenants`, or from any.
        """

        def amount(tenant: Tenant) -> int:
            return len(tenant.running) if resource is Resource.ROWS else self._pool.held_by(tenant)

        candidates = self._tenants.active if tenants is None else tenants
        for tenant in heaviest_first({t: amount(t) for t in candidates}, share_of):
            found = (s for s in tenant.running if s.arrival > younger_than and s is not self.sliced)
            if victim := max(found, key=self._expendability, default=None):
                return victim
        return None

    def _contested(self, claimant: Tenant) -> int:
        """The pages that running sequences share. A tenant's first may evict anything."""
        return self._pool.size - (self._pool.reserved_from(claimant) if claimant.running else 0)

    def _expendability(self, sequence: Sequence) -> tuple[bool, int, int]:
        if self._preemptions[sequence] >= MAX_PREEMPTIONS:
            return False, 0, sequence.admitted.order
        return True, sequence.group.request.priority, sequence.admitted.order


def elders(sequence: Sequence) -> list[Sequence]:
    """The running sequences of its tenant that came before it."""
    return [other for other in sequence.group.tenant.running if other.arrival < sequence.arrival]
