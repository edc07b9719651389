"""Lets a sequence wait for a prefix that another is computing, so that it is computed once."""

from collections import Counter
from collections.abc import Callable

from appliance.engine.kv_cache.block_hash import BlockHash
from appliance.engine.kv_cache.manager import KVCacheManager, PrefixMatch
from appliance.engine.sequence import Sequence, SequenceGroup
from appliance.spec.kv_cache import BLOCK_TOKENS

MAX_FOLLOWS = 4  # After waiting for so many leaders, a sequence computes its prefix itself.


class PrefixWaits:
    """The sequence that computes the prefix is the leader, and those that wait are its followers.

    A follower is outside the waiting queue. `wake` puts it back once the prefix is in the cache, or
    once its leader has stopped. This is also how the choices of a request share their prompt.
    """

    def __init__(self, cache: KVCacheManager, wake: Callable[[Sequence], None]) -> None:
        self._cache = cache
        self._wake = wake
        self._promised: dict[BlockHash, Sequence] = {}  # blocks that a leader has yet to fill
        self._scorers: dict[SequenceGroup, Sequence] = {}  # the choice that scores their prompt
        self._followers: dict[Sequence, dict[Sequence, int]] = {}  # with the awaited position
        self._leaders: dict[Sequence, Sequence] = {}
        self._follows: Counter[Sequence] = Counter()

    def follow(self, sequence: Sequence, match: PrefixMatch) -> bool:
        """Makes it a follower, if a leader will compute blocks that it could reuse."""
        if self._follows[sequence] >= MAX_FOLLOWS:
            return False
        group = sequence.group
        if group.needs_scores and group in self._scorers:
            leader, position = self._scorers[group], len(group.request.prompt) - 1
        else:
            hashes, promised = self._cache.hashes(sequence), self._promised
            boundaries = range(match.reusable // BLOCK_TOKENS, match.hit, -1)
            shared = next((b for b in boundaries if hashes[b - 1] in promised), 0)
            if not shared:
                return False
            leader, position = promised[hashes[shared - 1]], shared * BLOCK_TOKENS
            if leader.group.request.priority > group.request.priority:
                return False
        self._follows[sequence] += 1
        self._leaders[sequence] = leader
        self._followers.setdefault(leader, {})[sequence] = position
        self._cache.add_resume_point(leader, position // BLOCK_TOKENS)
        return True

    def lead(self, sequence: Sequence, hit: int) -> None:
        """Records that a sequence has been admitted, and will compute its blocks after `hit`."""
        if sequence.group.needs_scores:
            self._scorers.setdefault(sequence.group, sequence)
        self._promised.update(dict.fromkeys(self._cache.hashes(sequence)[hit:], sequence))

    def nearest_goal(self, leader: Sequence) -> int:
        """Returns the first position that a follower waits for, or 0 if there is none."""
        return min(self._followers.get(leader, {}).values(), default=0)

    def advance(self, leader: Sequence, start: int) -> None:
        """Wakes followers after a committed chunk, which began at position `start`."""
        self._drop_promises(leader, slice(start // BLOCK_TOKENS, leader.computed // BLOCK_TOKENS))
        for follower, position in list(self._followers.get(leader, {}).items()):
            if position <= leader.computed:
                self.unfollow(follower)
                self._wake(follower)

    def stop_leading(self, leader: Sequence) -> None:
        self._drop_promises(leader, slice(None))
        for follower in self._followers.pop(leader, ()):
            del self._leaders[follower]
            self._wake(follower)
        if self._scorers.get(leader.group) is leader:
            del self._scorers[leader.group]

    def unfollow(self, follower: Sequence) -> None:
        del self._followers[self._leaders.pop(follower)][follower]

    def forget(self, sequence: Sequence) -> None:
        self._follows.pop(sequence, None)

    def _drop_promises(self, leader: Sequence, blocks: slice) -> None:
        for block_hash in self._cache.hashes(leader)[blocks]:
            if self._promised.get(block_hash) is leader:
                del self._promised[block_hash]
