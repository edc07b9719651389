"""The blocks of one kind in one tier: who uses them, what they hold, and which goes next."""

from collections import OrderedDict
from collections.abc import Iterable

from appliance.engine.names import Name


class Tier:
    """Every operation on a block takes constant time. A block is in one of four states:

    held      A sequence uses it.
    draining  Only a transfer does, so it will be available soon.
    idle      Nobody does, but it has a name and can be hit until it is evicted.
    empty     Nobody does, and it has no name.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.index: dict[Name, int] = {}
        self.available = size  # idle or empty
        self.held = 0
        self.evictions = 0
        # By block. They grow as blocks are first used, so a large pool costs nothing at start.
        self.names: list[Name | None] = []
        self._holds: list[int] = []
        self._pins: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # the next to go comes first
        self._empty: list[int] = []
        self._demoted: set[int] = set()  # in use, and first to go afterwards

    @property
    def draining(self) -> int:
        return self.size - self.available - self.held

    @property
    def filled(self) -> int:
        return len(self.names) - len(self._empty)

    def take(self) -> int:
        """Holds a block with no name, evicting one if none is empty. One must be available."""
        if self._empty:
            block = self._empty.pop()
        elif len(self.names) < self.size:
            block = len(self.names)
            self.names.append(None)
            self._holds.append(0)
            self._pins.append(0)
        else:
            block, _ = self._idle.popitem(last=False)
            del self.index[self.names[block] or b""]
            self.names[block] = None
            self.evictions += 1
        self._holds[block] = 1
        self.held += 1
        self.available -= 1
        return block

    def publish(self, block: int, name: Name) -> int:
        """Names a held block, unless another has the name. Returns the one that has it."""
        named = self.index.setdefault(name, block)
        if named == block:
            self.names[block] = name
        return named

    def claim(self, name: Name) -> int:
        """Holds an idle block and takes its name away, for the caller to write more into it."""
        block = self.index.pop(name)
        self.names[block] = None
        self.hold(block)
        return block

    def is_idle(self, block: int) -> bool:
        return block in self._idle

    def hold(self, block: int) -> None:
        if not self._holds[block]:
            self.held += 1
            if not self._pins[block]:
                self._wake(block)
        self._holds[block] += 1
        self._demoted.discard(block)

    def release(self, block: int) -> None:
        self._holds[block] -= 1
        if not self._holds[block]:
            self.held -= 1
            if not self._pins[block]:
                self._rest(block)

    def pin(self, block: int) -> None:
        """A transfer's own reference, which outlives the sequence that caused it."""
        if not self._holds[block] and not self._pins[block]:
            self._wake(block)
        self._pins[block] += 1

    def unpin(self, block: int) -> None:
        self._pins[block] -= 1
        if not self._holds[block] and not self._pins[block]:
            self._rest(block)

    def touch(self, names: Iterable[Name]) -> None:
        """Makes these the last to be evicted, in this order."""
        index, idle = self.index, self._idle
        for name in names:
            block = index.get(name, -1)
            if block in idle:
                idle.move_to_end(block)
            elif block in self._demoted:
                self._demoted.remove(block)

    def demote(self, name: Name) -> None:
        """Makes this the first to be evicted."""
        block = self.index.get(name, -1)
        if block in self._idle:
            self._idle.move_to_end(block, last=False)
        elif block >= 0:
            self._demoted.add(block)

    def _wake(self, block: int) -> None:
        del self._idle[block]
        self.available -= 1

    def _rest(self, block: int) -> None:
        self.available += 1
        if self.names[block] is None:
            self._empty.append(block)
            return
        self._idle[block] = None
        if block in self._demoted:
            self._demoted.remove(block)
            self._idle.move_to_end(block, last=False)
