"""Admission: which waiting sequences get a row and blocks."""

from collections import Counter
from collections.abc import Callable, Iterator
from heapq import heapify, heappop, heappush
from itertools import count
from typing import NamedTuple

from appliance.capacity.pools import Capacity
from appliance.engine.kv_cache.manager import KVCacheManager
from appliance.engine.scheduler.preemption import PreemptionPolicy, Resource, elders
from appliance.engine.scheduler.prefix_waits import PrefixWaits
from appliance.engine.scheduler.waiting import WaitingQueue
from appliance.engine.sequence import NOT_ADMITTED, FirstAdmission, Phase, Sequence
from appliance.engine.tenants import Tenant, Tenants
from appliance.spec.kv_cache import BLOCK_TOKENS

LOOKAHEAD = 8  # how far into the queue to look for a sequence that fits; two for each of many keys
RETRY_ROUNDS = 32  # between lookups for one that does not: others may come to hold its prefix
# Lookups hold up the running sequences, so those of one round are bounded.
ROUND_BLOCKS = 4096
LOOKUP_BLOCKS = 32  # what a lookup costs besides its blocks


class _Shortfall(NamedTuple):
    """What is remembered of a sequence that did not fit."""

    demand: int  # in pages
    retry_round: int  # when to look its prefix up again


class Admission:
    """A sequence starts only when all of its tokens fit, with room left for the others to grow.

    The tenant that has the least for its share goes first. Sequences that fit may overtake one that
    does not, unless their tenant holds them less urgent. `preempt` makes way where `policy` allows.
    """

    def __init__(
        self,
        cache: KVCacheManager,
        tenants: Tenants,
        capacity: Capacity,
        clock: Callable[[], float],
        preempt: Callable[[Sequence], None],
    ) -> None:
        self.waiting = WaitingQueue()
        self._cache = cache
        self._clock = clock
        self._preempt = preempt
        # Every running sequence must be able to have a token in every step.
        self._row_count = min(capacity.max_rows, capacity.max_step_tokens)
        self._free_rows = list(reversed(range(self._row_count)))
        self._pool = cache.device
        self.policy = PreemptionPolicy(tenants, self._pool, self._row_count)
        self.prefix_waits = PrefixWaits(cache, self.enqueue)
        self._shortfalls: dict[Sequence, _Shortfall] = {}
        self._admitted = 0
        self._round = 0
        self._effort: Counter[Tenant] = Counter()

    @property
    def running(self) -> int:
        return self._row_count - len(self._free_rows)

    def enqueue(self, sequence: Sequence) -> None:
        sequence.phase = Phase.QUEUED
        self.waiting.add(sequence)

    def admit(self) -> Iterator[Sequence]:
        """Gives rows and blocks to as many as there is room for, one by one."""
        policy, lines = self.policy, self.waiting.lines
        self._round += 1
        self._effort.clear()
        policy.begin_round(self.waiting)
        if (sliced := policy.sliced) and sliced.phase is Phase.QUEUED:
            if not self._place(sliced):
                return
            yield sliced

        tenants = [tenant for tenant in lines if self._free_rows or policy.owed_a_row(tenant)]
        if not tenants or not (self._free_rows or policy.beyond_share(Resource.ROWS, tenants[0])):
            return
        effort, lookahead = ROUND_BLOCKS / len(tenants), max(LOOKAHEAD // len(tenants), 2)
        turns = count()
        heap = [(policy.load(tenant), next(turns), tenant) for tenant in tenants]
        heapify(heap)
        while heap:
            tenant = heappop(heap)[2]
            if sequence := self._next(tenant, lookahead, effort):
                if sequence.row >= 0:
                    yield sequence
                if tenant in lines:
                    heappush(heap, (policy.load(tenant), next(turns), tenant))

    def remove(self, sequence: Sequence, *, has_ended: bool) -> None:
        """Takes a sequence out of wherever it waits, or takes back its row and its blocks."""
        self.policy.end_slice(sequence)
        if sequence.phase is Phase.QUEUED:
            self._dequeue(sequence, served=False)
        elif sequence.phase is Phase.FOLLOWING:
            self.prefix_waits.unfollow(sequence)
        elif sequence.row >= 0:
            self.prefix_waits.stop_leading(sequence)
            self._cache.release(sequence, has_ended=has_ended)
            self._free_rows.append(sequence.row)
            del sequence.group.tenant.running[sequence]
            sequence.row = -1

    def _next(self, tenant: Tenant, lookahead: int, effort: float) -> Sequence | None:
        """Takes one of a tenant's sequences out of the queue, to start or to follow."""
        if not (self._free_rows or self.policy.owed_a_row(tenant)):
            return None
        passed = None  # the priority of one that did not fit
        for sequence in self.waiting.lines[tenant].head(lookahead):
            priority = sequence.group.request.priority
            if self._effort[tenant] >= effort:
                break
            if passed is None or priority <= passed:
                if self._place(sequence):
                    return sequence
                passed = priority
        return None

    def _place(self, sequence: Sequence) -> bool:
        """Whether it has left the queue, to start or to follow."""
        last = self._shortfalls.get(sequence)
        recent = last.demand if last and self.running and self._round < last.retry_round else None
        if recent and not self._fits(sequence, recent) and not self._victim(sequence, recent):
            return False
        group, hashes = sequence.group, self._cache.hashes(sequence)
        while True:
            self._effort[group.tenant] += LOOKUP_BLOCKS + len(hashes)
            # The last token is always computed, for its logits; so is any that lacks a score.
            reusable = len(group.prompt_scores) if group.needs_scores else len(sequence.tokens) - 1
            limit = reusable // BLOCK_TOKENS
            hit, seen = self._cache.match(hashes, limit)
            if sequence is not self.policy.sliced and self.prefix_waits.follow(
                sequence, hit, limit
            ):
                self._dequeue(sequence, served=False)
                sequence.phase = Phase.FOLLOWING
                return True
            demand = self._cache.demand(sequence, hit)
            if self._fits(sequence, demand):
                self._start(sequence, hit, seen, reusable)
                return True
            by_age = self._only_juniors_in_the_way(sequence, hit, demand)
            victim = self._victim(sequence, demand, by_age=by_age)
            if victim is None:
                break
            while victim:  # after which its hit may have changed
                self._preempt(victim)
                victim = self._victim(sequence, demand, by_age=by_age)
        self._shortfalls[sequence] = _Shortfall(demand, self._round + RETRY_ROUNDS)
        return False

    def _has_room(self, tenant: Tenant, pages: int) -> bool:
        """A tenant's first sequence may evict anything."""
        pool = self._pool
        return pool.can_take(tenant, pages) if tenant.running else pages <= pool.available

    def _fits(self, sequence: Sequence, demand: int) -> bool:
        return bool(self._free_rows) and self._has_pages(sequence, demand)

    def _has_pages(self, sequence: Sequence, demand: int) -> bool:
        """One that may preempt other tenants need not leave room for them to grow."""
        tenant = sequence.group.tenant
        needs = demand + self._cache.headroom(len(tenant.running))
        return self._has_room(tenant, needs) and (
            sequence is self.policy.sliced
            or self.policy.within_share(tenant, needs)
            or sequence is self.waiting.lines[tenant].overdue
            or self._has_room(tenant, demand + self._cache.headroom(self.running))
        )

    def _victim(self, sequence: Sequence, demand: int, *, by_age: bool = False) -> Sequence | None:
        """The next to preempt for the row or the pages that a sequence lacks, if it may."""
        policy, tenant = self.policy, sequence.group.tenant
        needs = demand + self._cache.headroom(len(tenant.running))
        lacking = Resource.ROWS if self._has_room(tenant, needs) else Resource.PAGES
        if lacking is Resource.ROWS and self._free_rows:
            return None
        if sequence is policy.sliced:
            return policy.victim(lacking)
        if lacking is Resource.ROWS:
            owed = policy.owed_a_row(tenant) and self._has_pages(sequence, demand)
            return policy.victim(lacking, policy.beyond_share(lacking, tenant)) if owed else None
        if policy.within_share(tenant, needs):
            return policy.victim(lacking, policy.beyond_share(lacking, tenant))
        return policy.victim(lacking, [tenant], sequence.arrival) if by_age else None

    def _only_juniors_in_the_way(self, sequence: Sequence, hit: int, demand: int) -> bool:
        """Whether it is overdue, and would fit but for its tenant's younger sequences."""
        tenant, pool = sequence.group.tenant, self._pool
        if sequence is not self.waiting.lines[tenant].overdue:
            return False
        staying = elders(sequence)
        room = pool.available + self._cache.freed_without(sequence, hit, staying)
        reserved = pool.reserved_from(tenant) if staying else 0
        return demand + self._cache.headroom(len(staying)) <= room - reserved

    def _start(self, sequence: Sequence, hit: int, seen: int, reusable: int) -> None:
        group = sequence.group
        self._dequeue(sequence, served=True)
        cached_tokens = self._cache.attach(sequence, hit, reusable)
        sequence.start(self._free_rows.pop(), cached_tokens)
        if sequence.admitted is NOT_ADMITTED:
            self._admitted += 1
            queued_seconds = self._clock() - group.arrived_at
            sequence.admitted = FirstAdmission(self._admitted, cached_tokens, queued_seconds)
            self._cache.choose_resume_points(sequence, hit, seen)
        group.tenant.running[sequence] = None
        self.prefix_waits.lead(sequence, hit)
        sequence.phase = Phase.LOADING if self._cache.is_loading(sequence) else Phase.PREFILL

    def _dequeue(self, sequence: Sequence, *, served: bool) -> None:
        self.waiting.remove(sequence, served=served)
        self._shortfalls.pop(sequence, None)
