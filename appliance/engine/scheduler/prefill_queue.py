"""The order of prefill in a step: fair queuing between keys, and shortest first within one."""

from collections import Counter
from collections.abc import Collection, Iterator

from appliance.engine.scheduler.prefix_waits import PrefixWaits
from appliance.engine.sequence import Phase, Sequence
from appliance.engine.tenants import Tenant, Tenants
from appliance.fair_share import Debts

MAX_SKIPPED_STEPS = 3  # then a tenant's oldest prompt goes first
BURST_TOKENS = 128  # how far a tenant with little to prefill may run ahead of its share


class PrefillQueue:
    """A tenant's debt is the prefill work that it has had beyond the others', over its share.

    The least in debt goes first, and an idle tenant saves up nothing. But tenants whose prompts all
    fit in a burst go before those, the shortest first.
    """

    def __init__(self, tenants: Tenants, waits: PrefixWaits, max_step_tokens: int) -> None:
        self._waits = waits
        self._tenants = tenants
        self._max_step_tokens = max_step_tokens
        self._debts: Debts[Tenant] = Debts()
        self._skipped_steps: Counter[Tenant] = Counter()

    def order(self, prompts: Collection[Sequence]) -> Iterator[Sequence]:
        lines: dict[Tenant, list[Sequence]] = {}
        for sequence in prompts:
            lines.setdefault(sequence.group.tenant, []).append(sequence)
        self._debts.serve(min(lines, key=self._debts.__getitem__))

        def rank(tenant: Tenant) -> tuple[bool, float]:
            debt, left = self._debts[tenant], sum(map(_tokens_left, lines[tenant]))
            return (False, left) if debt * tenant.share + left <= BURST_TOKENS else (True, debt)

        for tenant in sorted(lines, key=rank):
            yield from self._own_order(tenant, lines[tenant])

    def charge(self, tenant: Tenant, work: float) -> None:
        self._debts.charge(tenant, work, tenant.share)

    def paused_decodes(self, prompts: Collection[Sequence], decodes: int) -> set[Sequence]:
        """Where decodes all but fill a step, those beyond a tenant's share give way to prompts."""
        tenants, total = self._tenants, self._max_step_tokens
        if len(tenants.active) == 1 or total - decodes >= BURST_TOKENS:
            return set()
        left: Counter[Tenant] = Counter()
        for sequence in prompts:
            left[sequence.group.tenant] += _tokens_left(sequence)
        wanted = 0
        paused: list[Sequence] = []
        for tenant in tenants.active:
            decoding = [sequence for sequence in tenant.running if sequence.phase is Phase.DECODE]
            quota = tenants.quota(tenant, total)
            wanted += min(left[tenant], max(quota - len(decoding), 0))
            paused += reversed(decoding[quota:])
        return set(paused[: max(min(wanted, BURST_TOKENS) - (total - decodes), 0)])

    def _own_order(self, tenant: Tenant, line: list[Sequence]) -> Iterator[Sequence]:
        line.sort(key=self._urgency)
        oldest = min(line, key=lambda sequence: sequence.admitted.order)
        if self._skipped_steps[tenant] >= MAX_SKIPPED_STEPS:
            line.remove(oldest)
            line.insert(0, oldest)
        yield line[0]
        # Only a step that had room for the first counts, so it is counted when the next is wanted.
        skipped = self._skipped_steps[tenant] + 1
        self._skipped_steps[tenant] = 0 if oldest is line[0] else skipped
        yield from line[1:]

    def _urgency(self, sequence: Sequence) -> tuple[int, int, int]:
        """Priority, and then the tokens left until it or one of its followers can go on."""
        goal = self._waits.nearest_goal(sequence)
        if goal <= sequence.scheduled:
            goal = len(sequence.tokens)
        return sequence.group.request.priority, goal - sequence.scheduled, sequence.admitted.order


def _tokens_left(sequence: Sequence) -> int:
    return len(sequence.tokens) - sequence.scheduled
