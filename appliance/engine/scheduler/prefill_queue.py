"""Orders a step's prefill: by fair queueing between tenants, and shortest first within one."""

from collections import Counter
from collections.abc import Collection, Iterator

from appliance.engine.scheduler.prefix_waits import PrefixWaits
from appliance.engine.scheduler.running import RunningSequences
from appliance.engine.sequence import Sequence, Status
from appliance.engine.tenants import Tenants, TenantState
from appliance.fair_share import Debts

MAX_SKIPPED_STEPS = 3  # After so many steps, a tenant's oldest prompt goes before its others.
BURST_TOKENS = 128  # how far a tenant with little to prefill may run ahead of its share


class PrefillQueue:
    """Tenants take turns by their debts of prefill work, as `appliance.fair_share` defines them.

    But a tenant whose prompts all fit in a burst goes before the others, the shortest first.
    """

    def __init__(
        self, tenants: Tenants, running: RunningSequences, waits: PrefixWaits, max_step_tokens: int
    ) -> None:
        self._tenants = tenants
        self._running = running
        self._waits = waits
        self._max_step_tokens = max_step_tokens
        self._debts: Debts[TenantState] = Debts()
        self._skipped_steps: Counter[TenantState] = Counter()

    def order(self, sequences: Collection[Sequence]) -> Iterator[Sequence]:
        """Yields these sequences in their order. The caller stops when the step is full."""
        prompts, debts = _by_tenant(sequences), self._debts
        debts.serve(min(prompts, key=debts.__getitem__))

        def rank(tenant: TenantState) -> tuple[bool, float]:
            debt, left = debts[tenant], _tokens_left(prompts[tenant])
            left += sum(int(sequence.encoder_work_left) for sequence in prompts[tenant])
            return (False, left) if debt * tenant.share + left <= BURST_TOKENS else (True, debt)

        for tenant in sorted(prompts, key=rank):
            yield from self._order_within(tenant, prompts[tenant])

    def charge(self, tenant: TenantState, work: float) -> None:
        self._debts.charge(tenant, work, tenant.share)

    def paused_decodes(self, sequences: Collection[Sequence]) -> set[Sequence]:
        """Returns the decodes that skip this step, so that these prompts get tokens.

        Only where decodes nearly fill a step are any paused, and only beyond a tenant's share.
        """
        tenants, total = self._tenants, self._max_step_tokens
        free = total - len(self._running.decoding)
        if len(tenants.active) == 1 or free >= BURST_TOKENS:
            return set()
        prompts, wanted = _by_tenant(sequences), 0
        paused: list[Sequence] = []
        for tenant in tenants.active:
            decoding = [each for each in self._running.of(tenant) if each.status is Status.DECODE]
            quota = tenants.quota(tenant, total)
            wanted += min(_tokens_left(prompts.get(tenant, [])), max(quota - len(decoding), 0))
            paused += reversed(decoding[quota:])
        return set(paused[: max(min(wanted, BURST_TOKENS) - free, 0)])

    def _order_within(self, tenant: TenantState, prompts: list[Sequence]) -> Iterator[Sequence]:
        prompts.sort(key=self._urgency)
        oldest = min(prompts, key=lambda sequence: sequence.admission_order)
        if self._skipped_steps[tenant] >= MAX_SKIPPED_STEPS:
            prompts.remove(oldest)
            prompts.insert(0, oldest)
        yield prompts[0]
        # The caller comes back only if the step had room for the first, and only such steps count.
        skipped = self._skipped_steps[tenant] + 1
        self._skipped_steps[tenant] = 0 if oldest is prompts[0] else skipped
        yield from prompts[1:]

    def _urgency(self, sequence: Sequence) -> tuple[int, float, int]:
        """Sorts by priority, and then by the work left until it or a follower can go on."""
        goal = self._waits.nearest_goal(sequence)
        if goal <= sequence.scheduled:
            goal = len(sequence.tokens)
        work = goal - sequence.scheduled + sequence.encoder_work_left
        return sequence.group.request.priority, work, sequence.admission_order


def _by_tenant(sequences: Collection[Sequence]) -> dict[TenantState, list[Sequence]]:
    prompts: dict[TenantState, list[Sequence]] = {}
    for sequence in sequences:
        prompts.setdefault(sequence.group.tenant, []).append(sequence)
    return prompts


def _tokens_left(prompts: list[Sequence]) -> int:
    return sum(len(sequence.tokens) - sequence.scheduled for sequence in prompts)
