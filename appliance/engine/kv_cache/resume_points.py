"""Chooses the boundaries at which windows and checkpoints are kept, and for how long."""

from collections import OrderedDict
from collections.abc import Iterable

from appliance.engine.kv_cache.block import Standing
from appliance.engine.kv_cache.block_hash import BlockHash
from appliance.engine.kv_cache.groups import (
    CHECKPOINT_BLOCKS,
    CacheGroup,
    FullAttentionGroup,
    SequenceCache,
)
from appliance.engine.kv_cache.offload import OffloadManager
from appliance.spec.kv_cache import BLOCK_TOKENS
from appliance.wire import Request

REMEMBERED_HASHES = 1 << 16
FASTEST_PACE = 256


class RecentHashes(OrderedDict[BlockHash, None]):
    """A set that forgets its oldest members."""

    def add(self, hashes: Iterable[BlockHash]) -> None:
        for block_hash in hashes:
            self[block_hash] = None
            self.move_to_end(block_hash)
        while len(self) > REMEMBERED_HASHES:
            self.popitem(last=False)


class ResumePoints:
    """A window or a checkpoint can be as large as the KV of thousands of tokens, so few are kept.

    A conversation needs only one of them, its anchor: the first point from which its next turn
    will probably go on. A later point saves no more than the tokens since the anchor, and an
    earlier one is superseded, so both age faster and give way first when room is short. Branch
    points serve other conversations too, and age as the anchor does.
    """

    def __init__(self, groups: list[CacheGroup], offload: OffloadManager) -> None:
        self._groups, self._offload = groups, offload
        self._partial = [group for group in groups if not isinstance(group, FullAttentionGroup)]
        # Each point is remembered by the hash of the last block before it.
        self._branches, self._anchors = RecentHashes(), RecentHashes()

    def choose(self, record: SequenceCache, request: Request, hit: int, seen: int) -> None:
        """Call this at a sequence's first admission, with what the lookup of its prompt gave."""
        likely = _likely_returns(request)
        record.resume_points = {hit, *likely}
        record.anchor, record.seen = max(hit, likely[0]), seen
        # Other conversations will branch off after the system prompt, as this one has at `seen`.
        for point in ((request.shared_length or 0) // BLOCK_TOKENS, seen):
            if point - hit >= CHECKPOINT_BLOCKS:
                self.add_branch(record, point)
        if self._partial and self._anchors.keys().isdisjoint(reversed(record.hashes[:hit])):
            self.add_branch(record, hit)  # it is no conversation's next turn

    def add_branch(self, record: SequenceCache, point: int) -> None:
        record.resume_points.add(point)
        if 0 < point <= record.anchor:
            self._branches.add([record.hashes[point - 1]])

    def standings(
        self, record: SequenceCache, points: set[int], usual: Standing
    ) -> dict[int, Standing]:
        """Gives a standing to each point that a sequence which has ended leaves behind."""
        hashes = record.hashes
        usable = (
            point
            for point in sorted(points)
            if point >= max(record.anchor, 1)
            and all(group.first_missing(hashes, point) == point for group in self._partial)
        )
        anchor = next(usable, None)
        if anchor is None or not self._partial:
            return dict.fromkeys(points, usual)
        self._anchors.add([hashes[anchor - 1]])
        superseded = usual._replace(pace=FASTEST_PACE)
        later = usual._replace(pace=self._pace(anchor, record.published))
        branches = [at for at, name in enumerate(hashes[:anchor], 1) if name in self._branches]
        self._supersede(hashes[:anchor], [*branches, anchor], superseded)
        standings = {point: later if point > anchor else superseded for point in points}
        return standings | dict.fromkeys({anchor, *points.intersection(branches)}, usual)

    def _pace(self, anchor: int, end: int) -> int:
        """How many times more pages a token takes after the anchor than before it.

        It is rounded up to a power of two, so that there are few queues.
        """
        before = after = 0
        for group in self._groups:
            before += group.pages * (anchor - group.kind.first_needed(anchor))
            after += group.pages * (end - max(group.kind.first_needed(end), anchor))
        ratio = round(after * anchor / (before * max(end - anchor, 1)))
        return min(1 << max(ratio - 1, 0).bit_length(), FASTEST_PACE)

    def _supersede(self, hashes: list[BlockHash], kept: list[int], standing: Standing) -> None:
        """Gives that standing to the anchors of the conversation's earlier turns."""
        for group in self._partial:
            cached = {name for name in hashes if name in group.on_device or name in group.on_host}
            cached.difference_update(*(group.needed(hashes, point) for point in kept))
            for name in filter(cached.__contains__, reversed(hashes)) if cached else ():
                for pool in (self._offload.device, self._offload.host):
                    block = pool.indexes[group.number].get(name)
                    if block and block.standing and block.standing.pace == 1:
                        pool.rank(block, standing)


def _likely_returns(request: Request) -> list[int]:
    """The boundaries in a prompt from which a later request will probably go on, in order."""
    last = (len(request.prompt) - 1) // BLOCK_TOKENS  # the same prompt again
    if request.stable_length is None:
        # Nothing says how much of its end the next turn will rewrite. Allow for a sixteenth.
        margin = min(last // 16, 16)
        return [last - margin, last] if margin > 1 else [last]
    stable = min(request.stable_length // BLOCK_TOKENS, last)
    return [stable, last] if last - stable >= CHECKPOINT_BLOCKS else [stable]
