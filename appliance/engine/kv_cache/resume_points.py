"""Chooses the boundaries at which windows and checkpoints are kept, and for how long."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from appliance.engine.kv_cache.block import EvictionPriority
from appliance.engine.kv_cache.block_hash import BlockHash
from appliance.engine.kv_cache.groups import (
    CHECKPOINT_BLOCKS,
    CacheGroup,
    FullAttentionGroup,
    Priorities,
    SequenceCache,
)
from appliance.engine.kv_cache.offload import OffloadManager
from appliance.spec.kv_cache import BLOCK_TOKENS
from appliance.wire import Request

REMEMBERED_HASHES = 1 << 16
MAX_AGING_RATE = 256


class RecentHashes(OrderedDict[BlockHash, None]):
    """An ordered set that forgets its oldest members."""

    def add(self, hashes: Iterable[BlockHash]) -> None:
        for block_hash in hashes:
            self[block_hash] = None
            self.move_to_end(block_hash)
        while len(self) > REMEMBERED_HASHES:
            self.popitem(last=False)


class ResumePoints:
    """A resume point is a boundary at which a sliding window or a recurrent state stays cached.

    With such layers a prefix hits only up to a resume point. Each can be as large as the KV of
    thousands of tokens, so few are kept, and they age at different rates:

    primary  The first point from which the conversation's next turn will probably go on.
    branch   A point that other conversations share, such as the end of a system prompt.
    later    A point after the primary one saves only the tokens between the two, and ages faster.
    earlier  The primary points of earlier turns are superseded, and age fastest.
    """

    def __init__(self, groups: list[CacheGroup[Any]], offload: OffloadManager) -> None:
        self._groups, self._offload = groups, offload
        self._others = [group for group in groups if not isinstance(group, FullAttentionGroup)]
        # Each point is remembered by the hash of the last block before it.
        self._branches, self._primaries = RecentHashes(), RecentHashes()

    def choose(self, record: SequenceCache, request: Request, hit: int, seen: int) -> None:
        """Chooses a sequence's resume points at its first admission, from its prefix match."""
        likely = _likely_points(request)
        record.resume_points = {hit, *likely}
        record.primary, record.seen = max(hit, likely[0]), seen
        # Other conversations will branch off after the system prompt, as this one has at `seen`.
        for point in ((request.shared_length or 0) // BLOCK_TOKENS, seen):
            if point - hit >= CHECKPOINT_BLOCKS:
                self.add_branch(record, point)
        if self._others and self._primaries.keys().isdisjoint(reversed(record.hashes[:hit])):
            self.add_branch(record, hit)  # The hit is not an earlier turn, so others share it.

    def add_branch(self, record: SequenceCache, point: int) -> None:
        record.resume_points.add(point)
        if 0 < point <= record.primary:
            self._branches.add([record.hashes[point - 1]])

    def priorities(
        self, record: SequenceCache, points: set[int], usual: EvictionPriority
    ) -> Priorities:
        """Returns the eviction priority for each resume point of a sequence that has ended."""
        hashes = record.hashes
        usable = (
            point
            for point in sorted(points)
            if point >= max(record.primary, 1)
            and all(group.first_missing(hashes, point) == point for group in self._others)
        )
        primary = next(usable, None)
        if primary is None or not self._others:
            return dict.fromkeys(points, usual)
        self._primaries.add([hashes[primary - 1]])
        superseded = usual._replace(aging_rate=MAX_AGING_RATE)
        later = usual._replace(aging_rate=self._aging_rate(primary, record.published))
        branches = [at for at, name in enumerate(hashes[:primary], 1) if name in self._branches]
        self._supersede(hashes[:primary], [*branches, primary], superseded)
        priorities = {point: later if point > primary else superseded for point in points}
        return priorities | dict.fromkeys({primary, *points.intersection(branches)}, usual)

    def _aging_rate(self, primary: int, end: int) -> int:
        """Returns the aging rate for the resume point at `end`, which is after the primary one.

        Each point costs some pages and saves some tokens of prefill. The rate is this point's pages
        per token saved, divided by the primary point's. It is rounded up to a power of two, so that
        there are few queues.
        """
        before = after = 0
        for group in self._groups:
            before += group.pages * (primary - group.kind.first_needed(primary))
            after += group.pages * (end - max(group.kind.first_needed(end), primary))
        ratio = round(after * primary / (before * max(end - primary, 1)))
        return min(1 << max(ratio - 1, 0).bit_length(), MAX_AGING_RATE)

    def _supersede(
        self, hashes: list[BlockHash], kept: list[int], priority: EvictionPriority
    ) -> None:
        """Gives that priority to the points of the conversation's earlier turns."""
        for group in self._others:
            cached = {name for name in hashes if name in group.on_device or name in group.on_host}
            cached.difference_update(*(group.needed(hashes, point) for point in kept))
            for name in filter(cached.__contains__, reversed(hashes)) if cached else ():
                for pool in (self._offload.device, self._offload.host):
                    block = pool.indexes[group.number].get(name)
                    if block and block.priority and block.priority.aging_rate == 1:
                        pool.set_priority(block, priority)


def _likely_points(request: Request) -> list[int]:
    """Returns the boundaries from which a later request will probably go on, in order."""
    last = (len(request.prompt) - 1) // BLOCK_TOKENS  # for a repeat of the same prompt
    if request.stable_length is None:
        # Nothing says how much of its end the next turn will rewrite. Allow for a sixteenth.
        margin = min(last // 16, 16)
        return [last - margin, last] if margin > 1 else [last]
    stable = min(request.stable_length // BLOCK_TOKENS, last)
    return [stable, last] if last - stable >= CHECKPOINT_BLOCKS else [stable]
