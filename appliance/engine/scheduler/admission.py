"""Admission: moves sequences from the waiting queue into the running batch, and back again."""

from collections import Counter
from collections.abc import Callable
from heapq import heapify, heappop, heappush
from itertools import count

from appliance.engine.kv_cache.manager import KVCacheManager, PrefixMatch
from appliance.engine.scheduler.preemption import PreemptionPolicy, Resource
from appliance.engine.scheduler.prefix_waits import PrefixWaits
from appliance.engine.scheduler.running import RunningSequences
from appliance.engine.scheduler.waiting import WaitingQueue
from appliance.engine.sequence import Sequence, Status
from appliance.engine.tenants import Tenants, TenantState
from appliance.spec.kv_cache import BLOCK_TOKENS
from appliance.wire import Admitted

# How many waiting sequences are tried in search of one that fits. Each tenant gets at least two.
LOOKAHEAD = 8
# A sequence that did not fit is looked up in the prefix cache again after so many rounds, since
# other sequences may by then hold its prefix, so that it needs fewer pages.
RETRY_ROUNDS = 32
# Lookups delay the running sequences, so a round looks up about this many blocks at most.
ROUND_BLOCKS = 4096
LOOKUP_BLOCKS = 32  # The fixed cost of a lookup counts as this many blocks.


class _StepInFlightError(Exception):
    """Ends a round at the point where it would preempt a sequence while a step is in flight."""


class Admission:
    """A sequence is admitted only if all its tokens fit, with room left for the others to grow.

    There is one round of admission before each step at which a sequence waits. The tenant with the
    lowest load goes first. Within a tenant, a sequence that fits may overtake one that does not,
    unless it has a worse priority. Running sequences are preempted where `policy` allows it.
    """

    def __init__(
        self,
        cache: KVCacheManager,
        tenants: Tenants,
        running: RunningSequences,
        clock: Callable[[], float],
    ) -> None:
        self.waiting = WaitingQueue()
        self.policy = PreemptionPolicy(tenants, cache.device, running)
        self.prefix_waits = PrefixWaits(cache, self.enqueue)
        # The next report takes these two lists.
        self.first_admissions: list[Admitted] = []
        self.preempted: list[int] = []
        self._cache = cache
        self._pool = cache.device
        self._running = running
        self._clock = clock
        # For a sequence that did not fit: the pages that it needed, and when to look it up again.
        self._shortfalls: dict[Sequence, tuple[int, int]] = {}
        self._orders = count(1)
        self._round = 0
        self._looked_up: Counter[TenantState] = Counter()  # in blocks, during this round
        self._may_preempt = False
        self._is_round_over = True

    def enqueue(self, sequence: Sequence) -> None:
        sequence.status = Status.QUEUED
        self.waiting.add(sequence)

    def admit(self, *, may_preempt: bool) -> bool:
        """Runs a round. If that stops for lack of `may_preempt`, the next call goes on with it.

        Returns whether the round is over.
        """
        if self._is_round_over:
            self._round += 1
            self.policy.begin_round(self.waiting)
        self._looked_up.clear()
        self._may_preempt = may_preempt
        try:
            self._admit_all()
            self._is_round_over = True
        except _StepInFlightError:
            self._is_round_over = False
        return self._is_round_over

    def preempt(self, victim: Sequence) -> None:
        """Takes back a sequence's row and blocks. It keeps its tokens and its place in line."""
        self.withdraw(victim)
        self.enqueue(victim)

    def withdraw(self, sequence: Sequence) -> None:
        """Preempts a sequence without putting it back in the queue, which the caller does later."""
        self.preempted.append(sequence.id)
        self.policy.note_preempted(sequence)
        self._remove(sequence, has_ended=False)
        sequence.status = Status.WITHDRAWN

    def finish(self, sequence: Sequence) -> None:
        """Ends a sequence of any status. A step in flight may still compute it, to no effect."""
        self._remove(sequence, has_ended=True)
        sequence.status = Status.DONE
        self.policy.forget(sequence)
        self.prefix_waits.forget(sequence)

    def _remove(self, sequence: Sequence, *, has_ended: bool) -> None:
        self.policy.end_time_slice(sequence)
        if sequence.status is Status.QUEUED:
            self._dequeue(sequence, served=False)
        elif sequence.status is Status.FOLLOWING:
            self.prefix_waits.unfollow(sequence)
        elif sequence.row >= 0:
            self.prefix_waits.stop_leading(sequence)
            self._running.remove(sequence, has_ended=has_ended)

    def _admit_all(self) -> None:
        policy, queues, free_rows = self.policy, self.waiting.by_tenant, self._running.free_rows
        holder = policy.slice_holder
        if holder and holder.status is Status.QUEUED and not self._try_to_admit(holder):
            return
        tenants = [tenant for tenant in queues if free_rows or policy.is_owed_a_row(tenant)]
        if not tenants or not (free_rows or policy.beyond_share(Resource.ROWS, tenants[0])):
            return
        most_blocks, lookahead = ROUND_BLOCKS / len(tenants), max(LOOKAHEAD // len(tenants), 2)
        turns = count()
        heap = [(policy.load(tenant), next(turns), tenant) for tenant in tenants]
        heapify(heap)
        while heap:
            tenant = heappop(heap)[2]
            if self._admit_one(tenant, lookahead, most_blocks) and tenant in queues:
                heappush(heap, (policy.load(tenant), next(turns), tenant))

    def _admit_one(self, tenant: TenantState, lookahead: int, most_blocks: float) -> bool:
        """Tries a tenant's next sequences in order, and says whether one has left the queue."""
        if not (self._running.free_rows or self.policy.is_owed_a_row(tenant)):
            return False
        skipped = None  # Only a priority as good as that of a skipped sequence may overtake it.
        for sequence in self.waiting.by_tenant[tenant].head(lookahead):
            priority = sequence.group.request.priority
            if self._looked_up[tenant] >= most_blocks:
                break
            if skipped is None or priority <= skipped:
                if self._try_to_admit(sequence):
                    return True
                skipped = priority
        return False

    def _try_to_admit(self, sequence: Sequence) -> bool:
        """Says whether the sequence has left the queue, to run or to wait for a shared prefix."""
        demand, retry_round = self._shortfalls.get(sequence, (0, 0))
        is_recent = demand and self._running and self._round < retry_round
        if is_recent and not self._fits(sequence, demand) and not self._victim(sequence, demand):
            return False
        may_follow = sequence is not self.policy.slice_holder
        blocks = len(sequence.tokens) // BLOCK_TOKENS
        while True:
            self._looked_up[sequence.group.tenant] += LOOKUP_BLOCKS + blocks
            match = self._cache.match(sequence)
            if may_follow and self.prefix_waits.follow(sequence, match):
                self._dequeue(sequence, served=False)
                sequence.status = Status.FOLLOWING
                return True
            demand = self._cache.demand(sequence, match.hit)
            if self._fits(sequence, demand):
                self._start(sequence, match)
                return True
            by_age = self._only_younger_in_the_way(sequence, match.hit, demand)
            victim = self._victim(sequence, demand, by_age=by_age)
            if victim is None:
                self._shortfalls[sequence] = demand, self._round + RETRY_ROUNDS
                return False
            if not self._may_preempt:
                raise _StepInFlightError
            while victim:  # Preemption changes what is cached, so the lookup is then repeated.
                self.preempt(victim)
                victim = self._victim(sequence, demand, by_age=by_age)

    def _fits(self, sequence: Sequence, demand: int) -> bool:
        return bool(self._running.free_rows) and self._has_pages(sequence, demand)

    def _has_pages(self, sequence: Sequence, demand: int) -> bool:
        """Says whether the device has that many pages, and headroom for running sequences to grow.

        Headroom is normally left for all running sequences. But a sequence that could preempt to
        get it (see `PreemptionPolicy`) need only leave headroom for those of its own tenant.
        """
        tenant, needs = sequence.group.tenant, self._with_own_headroom(sequence, demand)
        return self._can_take(tenant, needs) and (
            sequence is self.policy.slice_holder
            or self.policy.is_within_share(tenant, needs)
            or sequence is self.waiting.by_tenant[tenant].overdue
            or self._can_take(tenant, demand + self._cache.headroom(len(self._running)))
        )

    def _with_own_headroom(self, sequence: Sequence, demand: int) -> int:
        return demand + self._cache.headroom(len(self._running.of(sequence.group.tenant)))

    def _can_take(self, tenant: TenantState, pages: int) -> bool:
        """A tenant with nothing running may even evict the cache that is reserved for others."""
        pool = self._pool
        return pool.can_take(tenant, pages) if self._running.of(tenant) else pages <= pool.unheld

    def _victim(self, sequence: Sequence, demand: int, *, by_age: bool = False) -> Sequence | None:
        """Returns a sequence that this one may preempt, for the row or the pages that it lacks."""
        policy, tenant = self.policy, sequence.group.tenant
        needs = self._with_own_headroom(sequence, demand)
        lacking = Resource.ROWS if self._can_take(tenant, needs) else Resource.PAGES
        if lacking is Resource.ROWS and self._running.free_rows:
            return None
        if sequence is policy.slice_holder:
            return policy.victim(lacking)
        if lacking is Resource.ROWS:
            owed = policy.is_owed_a_row(tenant) and self._has_pages(sequence, demand)
            return policy.victim(lacking, policy.beyond_share(lacking, tenant)) if owed else None
        if policy.is_within_share(tenant, needs):
            return policy.victim(lacking, policy.beyond_share(lacking, tenant))
        return policy.victim(lacking, [tenant], sequence.arrival) if by_age else None

    def _only_younger_in_the_way(self, sequence: Sequence, hit: int, demand: int) -> bool:
        """Says whether it is overdue, and would fit without its tenant's younger sequences."""
        tenant, pool = sequence.group.tenant, self._pool
        if sequence is not self.waiting.by_tenant[tenant].overdue:
            return False
        staying = self._running.older_than(sequence)
        room = pool.unheld + self._cache.freed_without(sequence, hit, staying)
        reserved = pool.reserved_for_others(tenant) if staying else 0
        return demand + self._cache.headroom(len(staying)) <= room - reserved

    def _start(self, sequence: Sequence, match: PrefixMatch) -> None:
        self._dequeue(sequence, served=True)
        cached_tokens, host_tokens = self._cache.attach(sequence, match)
        self._running.add(sequence, cached_tokens)
        if not sequence.admission_order:
            sequence.admission_order, sequence.cached_tokens = next(self._orders), cached_tokens
            sequence.queued_seconds = seconds = self._clock() - sequence.group.arrived_at
            event = Admitted(sequence.id, seconds, len(sequence.tokens), cached_tokens, host_tokens)
            self.first_admissions.append(event)
        self.prefix_waits.lead(sequence, match.hit)

    def _dequeue(self, sequence: Sequence, *, served: bool) -> None:
        self.waiting.remove(sequence, served=served)
        self._shortfalls.pop(sequence, None)
