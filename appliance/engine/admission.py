"""Decides which waiting sequences start, and which wait for a prefix that another is computing."""

from collections.abc import Callable

from appliance.engine.cache import CHECKPOINT_BLOCKS, Cache
from appliance.engine.names import Name
from appliance.engine.sequence import Phase, Sequence
from appliance.engine.step import Capacity
from appliance.engine.waiting import MAX_OVERTAKES, Waiting
from appliance.layout import BLOCK_TOKENS, blocks_for
from appliance.wire import Request

LOOKAHEAD = 8  # how far into the queue to look for a sequence that fits
RETRY_ROUNDS = 32  # between lookups for one that does not: others may come to hold its prefix
MAX_FOLLOWS = 4
# Lookups hold up the running sequences, so those of one round are bounded.
ROUND_BLOCKS = 4096
LOOKUP_BLOCKS = 32  # what a lookup costs besides its blocks


class Admission:
    """A sequence starts only when all of its tokens fit, with room left for the others to grow.

    Those that fit may overtake one that does not, but only MAX_OVERTAKES of them, and none that its
    owner holds less urgent.
    """

    def __init__(self, cache: Cache, capacity: Capacity, clock: Callable[[], float]) -> None:
        self.waiting = Waiting()
        self._cache = cache
        self._clock = clock
        self._step_blocks = blocks_for(capacity.max_step_tokens)
        # Every running sequence must be able to have a token in every step.
        self._row_count = min(capacity.max_rows, capacity.max_step_tokens)
        self._free_rows = list(reversed(range(self._row_count)))
        self._promised: dict[Name, Sequence] = {}  # blocks that a running sequence has yet to fill
        self._blocked: Sequence | None = None  # the oldest that has been found not to fit
        self._overtakes = 0
        self._tickets = 0
        self._round = 0
        self._effort = 0

    @property
    def running(self) -> int:
        return self._row_count - len(self._free_rows)

    def enqueue(self, sequence: Sequence) -> None:
        sequence.phase = Phase.QUEUED
        self.waiting.add(sequence)

    def admit(self) -> list[Sequence]:
        """Gives rows and blocks to as many as there is room for, and returns them."""
        self._round += 1
        self._effort = 0
        admitted = []
        while self._free_rows and self.waiting and self._effort < ROUND_BLOCKS:
            sequence = self._next()
            if sequence is None:
                break
            if sequence.row >= 0:
                admitted.append(sequence)
        return admitted

    def advance(self, leader: Sequence, start: int) -> None:
        """Wakes the followers of a sequence that has read on from position `start`."""
        self._withdraw(leader, leader.names[start // BLOCK_TOKENS : leader.published])
        for follower, position in list(leader.followers.items()):
            if position <= leader.computed:
                self._wake(leader, follower)

    def remove(self, sequence: Sequence) -> None:
        """Takes a sequence out of wherever it waits, or takes back its row and its blocks."""
        if sequence.phase is Phase.QUEUED:
            self._dequeue(sequence, served=False)
        elif sequence.leader is not None:
            del sequence.leader.followers[sequence]
            sequence.leader = None
        elif sequence.row >= 0:
            self._withdraw(sequence, sequence.names[sequence.published :])
            for follower in list(sequence.followers):
                self._wake(sequence, follower)
            if sequence.group.scorer is sequence:
                sequence.group.scorer = None
            self._cache.release(sequence)
            self._free_rows.append(sequence.row)
            sequence.row, sequence.joined = -1, False

    def _next(self) -> Sequence | None:
        """Takes one sequence out of the queue, to start or to follow."""
        if self._blocked is not None and self._overtakes >= MAX_OVERTAKES:
            candidates = [self._blocked]
        else:
            candidates = self.waiting.head(LOOKAHEAD)
        passed: dict[str, int] = {}  # by owner: the priority of one that did not fit
        for sequence in candidates:
            request = sequence.group.request
            if request.priority > passed.get(request.owner, request.priority):
                continue
            if self._place(sequence):
                self._overtakes += self._blocked is not None and sequence.row >= 0
                return sequence
            passed[request.owner] = request.priority
            if self._blocked is None or sequence.arrival < self._blocked.arrival:
                self._blocked = sequence
            if self._effort >= ROUND_BLOCKS:
                break
        return None

    def _place(self, sequence: Sequence) -> bool:
        demand = sequence.demand
        if demand and self.running and self._round < sequence.retry_at and not self._fits(demand):
            return False
        group = sequence.group
        self._name(sequence)
        self._effort += LOOKUP_BLOCKS + len(sequence.names)
        # The last token is always computed, for its logits; so is any that lacks a score.
        reusable = len(group.prompt_scores) if group.needs_scores else len(sequence.tokens) - 1
        limit = reusable // BLOCK_TOKENS
        hit, seen = self._cache.match(sequence.names, limit)
        if self._follow(sequence, hit, limit):
            return True
        demand = self._cache.demand(sequence, hit)
        if not self._fits(demand):
            sequence.demand, sequence.retry_at = demand, self._round + RETRY_ROUNDS
            return False
        self._start(sequence, hit, seen, reusable)
        return True

    def _name(self, sequence: Sequence) -> None:
        if not sequence.names:
            group = sequence.group
            prompt = group.request.prompt
            self._cache.namer.extend(group.names, group.root, prompt, len(prompt) // BLOCK_TOKENS)
            sequence.names = group.names.copy()

    def _fits(self, demand: list[int]) -> bool:
        running = self.running
        for shelf, blocks in zip(self._cache.shelves, demand, strict=True):
            device = shelf.device
            if not running:
                headroom = 0
            elif shelf.kind.state == "recurrent":
                headroom = device.size // 8  # for checkpoints
            elif shelf.kind.state == "window":
                headroom = running + min(self._step_blocks, device.size // 8)
            else:
                headroom = running
            if blocks + headroom > device.available:
                return False
        return True

    def _follow(self, sequence: Sequence, hit: int, limit: int) -> bool:
        """Parks a sequence behind one that is about to compute more of its prefix."""
        if sequence.times_followed >= MAX_FOLLOWS:
            return False
        group = sequence.group
        if group.needs_scores and group.scorer is not None:
            leader, position = group.scorer, len(group.request.prompt) - 1
        else:
            names, promised = sequence.names, self._promised
            shared = next((b for b in range(limit, hit, -1) if names[b - 1] in promised), 0)
            if not shared:
                return False
            leader, position = promised[names[shared - 1]], shared * BLOCK_TOKENS
            if leader.group.request.priority > group.request.priority:
                return False
        self._dequeue(sequence, served=False)
        sequence.phase, sequence.leader = Phase.FOLLOWING, leader
        sequence.times_followed += 1
        leader.followers[sequence] = position
        leader.marks.add(position // BLOCK_TOKENS)
        return True

    def _start(self, sequence: Sequence, hit: int, seen: int, reusable: int) -> None:
        group = sequence.group
        self._dequeue(sequence, served=True)
        self._cache.attach(sequence, hit, reusable)
        if not sequence.ticket:
            self._tickets += 1
            sequence.ticket = self._tickets
            sequence.tokens = sequence.tokens.copy()
            sequence.cached_tokens = sequence.computed
            sequence.queued_seconds = self._clock() - group.arrived_at
            sequence.marks = {hit, *_likely_returns(group.request)}
            if seen - hit >= CHECKPOINT_BLOCKS:
                sequence.marks.add(seen)  # a branch point
        if group.needs_scores and group.scorer is None:
            group.scorer = sequence
        sequence.row = self._free_rows.pop()
        self._promised.update(dict.fromkeys(sequence.names[hit:], sequence))
        sequence.phase = Phase.LOADING if sequence.loads else Phase.READING

    def _dequeue(self, sequence: Sequence, *, served: bool) -> None:
        self.waiting.remove(sequence, served=served)
        sequence.demand = None
        if sequence is self._blocked:
            self._blocked, self._overtakes = None, 0

    def _withdraw(self, sequence: Sequence, names: list[Name]) -> None:
        for name in names:
            if self._promised.get(name) is sequence:
                del self._promised[name]

    def _wake(self, leader: Sequence, follower: Sequence) -> None:
        del leader.followers[follower]
        follower.leader = None
        self.enqueue(follower)


def _likely_returns(request: Request) -> list[int]:
    """The boundaries in a prompt from which a later request will probably go on."""
    last = (len(request.prompt) - 1) // BLOCK_TOKENS  # the same prompt again
    if request.stable_length is None:
        # Nothing says how much of its end the next turn will rewrite. Allow for a sixteenth.
        margin = min(last // 16, 16)
        return [last - margin, last] if margin > 1 else [last]
    stable = min(request.stable_length // BLOCK_TOKENS, last)
    return [stable, last] if last - stable >= CHECKPOINT_BLOCKS else [stable]
