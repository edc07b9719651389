"""The sequences that wait for admission: a queue for each tenant, by priority and arrival."""

from bisect import bisect_left, insort
from dataclasses import dataclass, field

from appliance.engine.sequence import Sequence
from appliance.engine.tenants import TenantState

MAX_OVERTAKES = 16


def _urgency(sequence: Sequence) -> tuple[int, int]:
    return sequence.group.request.priority, sequence.arrival


def _age(sequence: Sequence) -> int:
    return sequence.arrival


@dataclass(slots=True)
class TenantQueue:
    """A priority orders only the sequences of one tenant, so no tenant gains by claiming one."""

    by_urgency: list[Sequence] = field(default_factory=list)
    by_age: list[Sequence] = field(default_factory=list)
    overtakes: int = 0  # how many have been admitted since the oldest one last was

    @property
    def overdue(self) -> Sequence | None:
        """The oldest sequence, once MAX_OVERTAKES others have overtaken it.

        It is then tried first in each round. While it does not fit, others may still overtake it.
        """
        return self.by_age[0] if self.overtakes >= MAX_OVERTAKES else None

    def head(self, count: int) -> list[Sequence]:
        """Returns the next sequences to try, in order."""
        urgent, overdue = self.by_urgency[:count], self.overdue
        return [overdue, *(s for s in urgent if s is not overdue)] if overdue else urgent


class WaitingQueue:
    def __init__(self) -> None:
        self.by_tenant: dict[TenantState, TenantQueue] = {}  # the longest unserved tenant is first

    def __bool__(self) -> bool:
        return bool(self.by_tenant)

    def add(self, sequence: Sequence) -> None:
        queue = self.by_tenant.setdefault(sequence.group.tenant, TenantQueue())
        insort(queue.by_urgency, sequence, key=_urgency)
        insort(queue.by_age, sequence, key=_age)

    def remove(self, sequence: Sequence, *, served: bool) -> None:
        tenant = sequence.group.tenant
        queue = self.by_tenant[tenant]
        if served:
            queue.overtakes = 0 if sequence is queue.by_age[0] else queue.overtakes + 1
            self.by_tenant[tenant] = self.by_tenant.pop(tenant)
        del queue.by_urgency[bisect_left(queue.by_urgency, _urgency(sequence), key=_urgency)]
        del queue.by_age[bisect_left(queue.by_age, sequence.arrival, key=_age)]
        if not queue.by_age:
            del self.by_tenant[tenant]
