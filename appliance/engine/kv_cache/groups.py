"""A cache group for each kind of layer state, with its rules for holding and keeping blocks."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from appliance.engine.kv_cache.block import UNPLACED, Block, EvictionPriority
from appliance.engine.kv_cache.block_hash import BlockHash, BlockHasher
from appliance.engine.kv_cache.offload import OffloadManager
from appliance.engine.step import Step
from appliance.engine.tenants import TenantState
from appliance.spec.kv_cache import (
    BLOCK_TOKENS,
    CacheKind,
    FullAttention,
    Recurrent,
    SlidingWindow,
    blocks_for,
)

# A running sequence saves its recurrent state after every so many blocks. A branch point is added
# only where it would make a hit longer by at least as many.
CHECKPOINT_BLOCKS = 4

Held = TypeVar("Held")  # what a group keeps for each running sequence
Priorities = dict[int, EvictionPriority]  # by boundary


@dataclass(slots=True, eq=False)
class SequenceCache:
    """The cache's record of one sequence, from its arrival to its end."""

    tenant: TenantState
    hasher: BlockHasher
    hashes: list[BlockHash] = field(default_factory=list)
    published: int = 0  # the boundary up to which its blocks can be hit
    resume_points: set[int] = field(default_factory=set)  # boundaries that others may go on from
    primary: int = 0  # the first of them from which its own next turn will probably go on
    seen: int = 0  # the boundary up to which earlier requests had the same tokens
    loads: list[Block] = field(default_factory=list)  # its blocks that are coming from the host


@dataclass(slots=True)
class StepBlocks:
    """The next step's table changes and state copies. Blocks may move, so numbers come last."""

    tables: dict[tuple[int, Block], None] = field(default_factory=dict)  # a set of (row, block)
    restores: list[tuple[Block, Block]] = field(default_factory=list)  # (from, to)
    snapshots: list[tuple[Block, Block]] = field(default_factory=list)

    def move_into(self, step: Step) -> None:
        if self.tables:
            step.tables.extend([(b.kind, row, b.entry, b.number) for row, b in self.tables])
            self.tables.clear()
        for pairs, copies in ((self.restores, step.restores), (self.snapshots, step.snapshots)):
            while pairs:
                source, target = pairs.pop()
                copies.append((source.kind, source.number, target.number))


class CacheGroup(ABC, Generic[Held]):
    """The layers of one kind, and the blocks of that kind that each sequence holds."""

    def __init__(self, number: int, kind: CacheKind, pages: int, offload: OffloadManager) -> None:
        self.number, self.kind, self.pages = number, kind, pages
        self.on_device = offload.device.indexes[number]
        self.on_host = offload.host.indexes[number]
        self.holdings: dict[SequenceCache, Held] = {}  # the blocks of each running sequence
        self._offload, self._device = offload, offload.device

    def needed(self, hashes: list[BlockHash], boundary: int) -> list[BlockHash]:
        """Returns the hashes of the blocks that a sequence needs to go on from a boundary."""
        return hashes[self.kind.first_needed(boundary) : boundary]

    def first_missing(self, hashes: list[BlockHash], boundary: int) -> int:
        """Returns the first entry needed at a boundary that neither tier has, or the boundary.

        No boundary between the two can be resumed from, since each needs that block too.
        """
        device, host = self.on_device, self.on_host
        for entry in range(self.kind.first_needed(boundary), boundary):
            if hashes[entry] not in device and hashes[entry] not in host:
                return entry
        return boundary

    @abstractmethod
    def fresh_blocks(self, hit: int, tokens: int, least_chunk: int) -> int:
        """Returns how many blocks a sequence takes at admission, besides those of its hit."""

    @abstractmethod
    def headroom(self, running: int, step_blocks: int) -> int:
        """Returns the pages that admission leaves free, for so many sequences to grow."""

    @abstractmethod
    def attach(
        self, record: SequenceCache, hit: int, cached: list[Block], fresh: list[Block]
    ) -> None:
        """Gives a sequence these blocks, which are already held for it."""

    @abstractmethod
    def held(self, record: SequenceCache) -> Iterable[Block]: ...

    @abstractmethod
    def map(self, record: SequenceCache, row: int, entries: range, step: StepBlocks) -> None:
        """Has the next step write these entries of a row's block table."""

    @abstractmethod
    def uses(self, record: SequenceCache, blocks: list[Block]) -> list[Block]:
        """Returns those of these blocks that are in the sequence's block table."""

    @abstractmethod
    def publish(self, record: SequenceCache, start: int) -> None:
        """Enters what committed steps have filled since boundary `start` in the prefix cache."""

    @abstractmethod
    def release(self, record: SequenceCache, partial: BlockHash | None, at: Priorities) -> None:
        """Takes back a sequence's blocks. Those needed `at` a boundary get its priority.

        The partly filled last block stays cached under the hash `partial`, if there is one.
        """

    def _resumable(self) -> EvictionPriority:
        """Returns the priority for a block that a running sequence leaves behind."""
        return EvictionPriority(self._offload.tenants.now, may_resume=True)

    def _entry_priorities(self, at: Priorities) -> list[tuple[int, EvictionPriority]]:
        """Returns the entries that the boundaries need, each with the slowest aging among those.

        The last entry comes first and so is evicted first, since it is useless without the others.
        """
        entries: dict[int, EvictionPriority] = {}
        for boundary, priority in sorted(at.items(), key=lambda item: -item[1].aging_rate):
            entries |= dict.fromkeys(range(self.kind.first_needed(boundary), boundary), priority)
        return sorted(entries.items(), reverse=True)


@dataclass(slots=True)
class BlockTable:
    blocks: list[Block]  # from entry `first` on
    first: int  # Earlier entries have left the sliding window, and are not held.


class AttentionGroup(CacheGroup[BlockTable]):
    """A sequence has a block for every 16 positions."""

    def fresh_blocks(self, hit: int, tokens: int, least_chunk: int) -> int:
        most = self.kind.first_needed(hit) + self.kind.least_blocks(tokens, least_chunk)
        return min(blocks_for(tokens), most) - hit

    def attach(
        self, record: SequenceCache, hit: int, cached: list[Block], fresh: list[Block]
    ) -> None:
        self.holdings[record] = BlockTable(cached + fresh, self.kind.first_needed(hit))

    def held(self, record: SequenceCache) -> Iterable[Block]:
        return self.holdings[record].blocks

    def lacking(self, record: SequenceCache, entries: int) -> int:
        """Returns how many more pages a sequence needs for its table to have that many entries."""
        table = self.holdings[record]
        return max(entries - table.first - len(table.blocks), 0) * self.pages

    def grow(self, record: SequenceCache, start: int, stop: int) -> list[Block]:
        """Returns the blocks between two entries. Those that are new have yet to be placed."""
        table = self.holdings[record]
        blocks, first = table.blocks, table.first
        while first + len(blocks) < stop:
            blocks.append(self._device.take(self.number, record.tenant))
        return blocks[start - first : stop - first]

    def map(self, record: SequenceCache, row: int, entries: range, step: StepBlocks) -> None:
        table = self.holdings[record]
        for entry in range(max(entries.start, table.first), entries.stop):
            block = table.blocks[entry - table.first]
            block.entry = entry
            step.tables[row, block] = None

    def uses(self, record: SequenceCache, blocks: list[Block]) -> list[Block]:
        own, first = self.holdings[record].blocks, self.holdings[record].first
        end = first + len(own)
        return [b for b in blocks if first <= b.entry < end and own[b.entry - first] is b]

    def publish(self, record: SequenceCache, start: int) -> None:
        table = self.holdings[record]
        for entry in range(start, record.published):
            block_hash = record.hashes[entry]
            self._device.publish(table.blocks[entry - table.first], block_hash)
            if block_hash in self.on_host:
                self._offload.release_host_copy(self.number, block_hash)

    def release(self, record: SequenceCache, partial: BlockHash | None, at: Priorities) -> None:
        table, device, boundary = self.holdings.pop(record), self._device, record.published
        blocks, first = table.blocks, table.first
        if partial is not None:
            device.publish(blocks[boundary - first], partial)
        while len(blocks) > boundary - first:
            device.release(blocks.pop(), at[boundary])
        for entry, priority in self._entry_priorities(at):
            block_hash = record.hashes[entry]
            if entry >= first:
                block = blocks[entry - first]
                if block.hash is None:
                    device.publish(block, block_hash)  # A duplicate had its hash, and may be gone.
                device.release(block, priority)
                if block.hash is not None:
                    continue
            self._offload.set_priority(self.number, block_hash, priority)


class FullAttentionGroup(AttentionGroup):
    def headroom(self, running: int, step_blocks: int) -> int:
        return running * self.pages


class SlidingWindowGroup(AttentionGroup):
    def headroom(self, running: int, step_blocks: int) -> int:
        return running * self.pages + min(step_blocks * self.pages, self._device.size // 32)

    def publish(self, record: SequenceCache, start: int) -> None:
        """Also releases what has left the window, which is reclaimable except at resume points."""
        super().publish(record, start)
        table, first_needed = self.holdings[record], self.kind.first_needed
        count = first_needed(record.published) - table.first
        kept = [range(first_needed(at), at) for at in record.resume_points if at > table.first]
        for entry, block in enumerate(table.blocks[:count], table.first):
            is_kept = kept and any(entry in window for window in kept)
            self._device.release(block, self._resumable() if is_kept else None)
        del table.blocks[:count]
        table.first += count


@dataclass(slots=True)
class StateBlocks:
    live: Block
    source: Block | None  # the checkpoint that its first step restores
    latest: int  # the boundary of its newest checkpoint
    upcoming: Block | None = None  # taken for the checkpoint at its next resume point
    snapshots: list[tuple[int, Block]] = field(default_factory=list)  # checkpoints in flight


class RecurrentGroup(CacheGroup[StateBlocks]):
    """A sequence has one live state. A prefix hits only where a copy, a checkpoint, was saved."""

    def fresh_blocks(self, hit: int, tokens: int, least_chunk: int) -> int:
        return 1

    def headroom(self, running: int, step_blocks: int) -> int:
        return (1 + running // 8) * self.pages  # for checkpoints

    def attach(
        self, record: SequenceCache, hit: int, cached: list[Block], fresh: list[Block]
    ) -> None:
        self.holdings[record] = StateBlocks(fresh[0], cached[0] if hit else None, hit)

    def held(self, record: SequenceCache) -> Iterable[Block]:
        state = self.holdings[record]
        snapshots = (block for _, block in state.snapshots)
        return [state.live, *filter(None, (state.source, state.upcoming)), *snapshots]

    def unplaced(self, record: SequenceCache, end: int) -> list[Block]:
        """Returns the blocks that need memory before a chunk that ends at `end` can run.

        A prompt waits for the checkpoint at a resume point, since without it no later turn hits.
        """
        state = self.holdings[record]
        needed = [state.live]
        if not end % BLOCK_TOKENS and end // BLOCK_TOKENS in record.resume_points:
            if state.upcoming is None and self._device.can_take(record.tenant, self.pages):
                state.upcoming = self._device.take(self.number, record.tenant)
            needed += filter(None, [state.upcoming])
        return [block for block in needed if block.page == UNPLACED]

    def map(self, record: SequenceCache, row: int, entries: range, step: StepBlocks) -> None:
        if entries.start == 0:
            state = self.holdings[record]
            step.tables[row, state.live] = None
            if state.source is not None:
                step.restores.append((state.source, state.live))

    def uses(self, record: SequenceCache, blocks: list[Block]) -> list[Block]:
        live = self.holdings[record].live
        return [live] if live in blocks else []

    def is_due(self, record: SequenceCache, boundary: int) -> bool:
        state = self.holdings[record]
        latest = state.snapshots[-1][0] if state.snapshots else state.latest
        return boundary in record.resume_points or boundary - latest >= CHECKPOINT_BLOCKS

    def drop_snapshots(self, record: SequenceCache) -> None:
        """Drops the checkpoints in flight, after a rejected draft has shifted their positions."""
        snapshots = self.holdings[record].snapshots
        while snapshots:
            self._device.release(snapshots.pop()[1], None)

    def checkpoint(self, record: SequenceCache, boundary: int, step: StepBlocks) -> None:
        """Saves the state after a step that ends on a boundary, if there is room for it at once."""
        state, device = self.holdings[record], self._device
        block, state.upcoming = state.upcoming, None
        if block is None:
            if not device.can_take(record.tenant, self.pages):
                return
            block = device.take(self.number, record.tenant)
        if block.page != UNPLACED or self._offload.place(block, is_short=True):
            state.snapshots.append((boundary, block))
            step.snapshots.append((state.live, block))
        else:
            device.release(block, None)

    def publish(self, record: SequenceCache, start: int) -> None:
        """A new checkpoint makes the previous one reclaimable, unless that is a resume point."""
        state, device = self.holdings[record], self._device
        if state.source is not None:
            device.release(state.source, self._resumable())
            state.source = None
        while state.snapshots and state.snapshots[0][0] <= record.published:
            boundary, block = state.snapshots.pop(0)
            device.publish(block, record.hashes[boundary - 1])
            self._offload.set_priority(self.number, record.hashes[boundary - 1], self._resumable())
            device.release(block, block.priority)
            if state.latest and state.latest not in record.resume_points:
                self._offload.set_priority(self.number, record.hashes[state.latest - 1], None)
            state.latest = boundary

    def release(self, record: SequenceCache, partial: BlockHash | None, at: Priorities) -> None:
        for block in self.held(record):
            self._device.release(block, block.priority)
        del self.holdings[record]
        for entry, priority in self._entry_priorities(at):
            self._offload.set_priority(self.number, record.hashes[entry], priority)


GROUPS: dict[type[CacheKind], type[CacheGroup[Any]]] = {
    FullAttention: FullAttentionGroup,
    SlidingWindow: SlidingWindowGroup,
    Recurrent: RecurrentGroup,
}
