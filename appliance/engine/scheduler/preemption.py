"""Decides which running sequence is preempted, for a waiting one or for one that has to grow."""

from collections import Counter
from collections.abc import Iterable
from enum import Enum, auto

from appliance.engine.kv_cache.block_pool import BlockPool
from appliance.engine.scheduler.running import RunningSequences
from appliance.engine.scheduler.waiting import WaitingQueue
from appliance.engine.sequence import Sequence, Status
from appliance.engine.tenants import Tenants, TenantState, share_of
from appliance.fair_share import heaviest_first, load

MAX_PREEMPTIONS = 3  # After so many, a sequence is preempted only after its tenant's others.
STALL_ROUNDS = 256  # how long a sequence waits for a time slice, and the pause between two slices
SLICE_TOKENS = 64


class Resource(Enum):
    ROWS = auto()
    PAGES = auto()  # the device's KV cache


class PreemptionPolicy:
    """A waiting sequence may preempt on three grounds. None lets the victim preempt it in return.

    share  Its tenant stays within its share, and the victim's tenant is beyond its own.
    age    It is overdue, and the victim is a younger sequence of the same tenant.
    slice  Other tenants have kept it waiting for STALL_ROUNDS, because it needs more than its share
           or because there are more tenants than rows. It then gets a time slice: it may preempt
           any sequence, and no other may preempt it until it has generated SLICE_TOKENS. It still
           gives way if it runs out of blocks itself and no other sequence is left to preempt.

    Preemption by share cannot oscillate: the victim could preempt in return only from a tenant that
    is beyond its share, and the claimant was admitted only because it stays within its own.
    """

    def __init__(self, tenants: Tenants, pool: BlockPool, running: RunningSequences) -> None:
        self.slice_holder: Sequence | None = None
        self._tenants = tenants
        self._pool = pool
        self._running = running
        self._slice_end = 0  # the holder's length at which its slice ends
        self._rounds_to_next_slice = 0
        self._preemptions: Counter[Sequence] = Counter()
        # For how many rounds other tenants have kept each sequence waiting since its last token.
        self._stalled: Counter[Sequence] = Counter()

    def begin_round(self, waiting: WaitingQueue) -> None:
        """Ends a time slice that is used up, and gives one to the longest stalled sequence."""
        if self.slice_holder is None:
            self._rounds_to_next_slice -= 1
        elif len(self.slice_holder.tokens) >= self._slice_end:
            self.end_time_slice(self.slice_holder)
        if len(self._tenants.active) < 2:
            return
        running, longest, rounds = self._running, None, STALL_ROUNDS - 1
        for tenant, queue in waiting.by_tenant.items():
            oldest = queue.by_age[0]
            if not running.of(tenant) or (queue.overdue and not running.older_than(oldest)):
                self._stalled[oldest] += 1
                if self._stalled[oldest] > rounds:
                    longest, rounds = oldest, self._stalled[oldest]
        if longest and self.slice_holder is None and self._rounds_to_next_slice <= 0:
            self.slice_holder, self._slice_end = longest, len(longest.tokens) + SLICE_TOKENS

    def end_time_slice(self, sequence: Sequence) -> None:
        if sequence is self.slice_holder:
            self.slice_holder, self._rounds_to_next_slice = None, STALL_ROUNDS

    def note_preempted(self, victim: Sequence) -> None:
        self._preemptions[victim] += 1
        if victim.status is Status.DECODE:
            self._stalled.pop(victim, None)

    def forget(self, sequence: Sequence) -> None:
        self._preemptions.pop(sequence, None)
        self._stalled.pop(sequence, None)

    def load(self, tenant: TenantState) -> float:
        """A tenant's load goes by its fraction of the rows or of the pages, whichever is larger."""
        rows, pages = len(self._running.of(tenant)), self._pool.held_by(tenant)
        return load(max(rows / self._running.row_count, pages / self._pool.size), tenant.share)

    def is_owed_a_row(self, tenant: TenantState) -> bool:
        return tenant.fraction < 1 and self._rows_beyond_quota(tenant) < 0

    def is_within_share(self, tenant: TenantState, pages: int) -> bool:
        """Says whether a tenant would be within its share with one more row and these pages."""
        share = tenant.fraction * self._contested_pages(tenant)
        return self.is_owed_a_row(tenant) and self._pool.held_by(tenant) + pages <= share

    def beyond_share(self, resource: Resource, claimant: TenantState) -> list[TenantState]:
        """Returns the other tenants that have more than their share of a resource."""
        others = (tenant for tenant in self._tenants.active if tenant is not claimant)
        if resource is Resource.ROWS:
            return [tenant for tenant in others if self._rows_beyond_quota(tenant) > 0]
        pages = self._contested_pages(claimant)
        return [tenant for tenant in others if self._pool.held_by(tenant) > tenant.fraction * pages]

    def victim(
        self,
        resource: Resource,
        tenants: Iterable[TenantState] | None = None,
        younger_than: int = 0,
    ) -> Sequence | None:
        """Returns a sequence of the most loaded of `tenants`, which are by default all active ones.

        It is that tenant's sequence with the worst priority, and of those the last to be admitted.
        """
        running, pool = self._running, self._pool
        held = {
            tenant: len(running.of(tenant)) if resource is Resource.ROWS else pool.held_by(tenant)
            for tenant in (self._tenants.active if tenants is None else tenants)
        }
        for tenant in heaviest_first(held, share_of):
            younger = (other for other in running.of(tenant) if other.arrival > younger_than)
            candidates = (other for other in younger if other is not self.slice_holder)
            if victim := max(candidates, key=self._victim_rank, default=None):
                return victim
        return None

    def _rows_beyond_quota(self, tenant: TenantState) -> int:
        return len(self._running.of(tenant)) - self._tenants.quota(tenant, self._running.row_count)

    def _contested_pages(self, claimant: TenantState) -> int:
        """Returns the pages that are divided among the tenants' running sequences.

        Other tenants' reserved cache is left out, unless the claimant has nothing running.
        """
        pool = self._pool
        return pool.size - (pool.reserved_for_others(claimant) if self._running.of(claimant) else 0)

    def _victim_rank(self, sequence: Sequence) -> tuple[bool, int, int]:
        if self._preemptions[sequence] >= MAX_PREEMPTIONS:
            return False, 0, sequence.admission_order
        return True, sequence.group.request.priority, sequence.admission_order
