"""The order in which waiting sequences are offered a row."""

from bisect import bisect_left, insort
from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import islice

from appliance.engine.sequence import Sequence

MAX_OVERTAKES = 16


def _urgency(sequence: Sequence) -> tuple[int, int]:
    return sequence.group.request.priority, sequence.arrival


def _age(sequence: Sequence) -> int:
    return sequence.arrival


@dataclass(slots=True)
class _Line:
    """One owner's sequences."""

    by_urgency: list[Sequence] = field(default_factory=list)
    by_age: list[Sequence] = field(default_factory=list)
    overtakes: int = 0  # admissions since the oldest last had its turn

    def head(self, count: int) -> list[Sequence]:
        if self.overtakes >= MAX_OVERTAKES:
            return self.by_age[:count]
        return self.by_urgency[:count]


class Waiting:
    """Owners take turns. Priorities order an owner's own sequences, and no other's.

    An owner's oldest sequence goes next once MAX_OVERTAKES others have gone before it.
    """

    def __init__(self) -> None:
        self._lines: OrderedDict[str, _Line] = OrderedDict()  # the next to be served comes first

    def __bool__(self) -> bool:
        return bool(self._lines)

    def add(self, sequence: Sequence) -> None:
        owner = sequence.group.request.owner
        line = self._lines.get(owner)
        if line is None:
            line = self._lines[owner] = _Line()
        insort(line.by_urgency, sequence, key=_urgency)
        insort(line.by_age, sequence, key=_age)

    def head(self, count: int) -> list[Sequence]:
        """The next sequences, in order."""
        heads = [line.head(count) for line in islice(self._lines.values(), count)]
        return [head[at] for at in range(count) for head in heads if at < len(head)][:count]

    def remove(self, sequence: Sequence, *, served: bool = False) -> None:
        owner = sequence.group.request.owner
        line = self._lines[owner]
        if served:
            line.overtakes = 0 if sequence is line.by_age[0] else line.overtakes + 1
            self._lines.move_to_end(owner)
        del line.by_urgency[bisect_left(line.by_urgency, _urgency(sequence), key=_urgency)]
        del line.by_age[bisect_left(line.by_age, sequence.arrival, key=_age)]
        if not line.by_age:
            del self._lines[owner]
