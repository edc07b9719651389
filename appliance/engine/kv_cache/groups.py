"""A cache group for each kind of layer state, with its rules for holding and keeping blocks."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from appliance.engine.kv_cache.block import UNPLACED, Block, Standing
from appliance.engine.kv_cache.block_hash import BlockHash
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

CHECKPOINT_BLOCKS = 4  # between a running sequence's checkpoints; the least that a branch must save


@dataclass(slots=True, eq=False)
class SequenceCache:
    """The cache's record of one sequence, from its arrival to its end."""

    tenant: TenantState
    root: BlockHash  # the parent of its first block
    prompt_hashes: list[BlockHash]  # one list for all choices of the request
    hashes: list[BlockHash] = field(default_factory=list)
    published: int = 0  # the boundary up to which its blocks can be hit
    resume_points: set[int] = field(default_factory=set)  # boundaries that others may go on from
    anchor: int = 0  # the first of them from which its own next turn will probably go on
    seen: int = 0  # the boundary up to which earlier requests had the same tokens
    loads: list[Block] = field(default_factory=list)  # the blocks that it waits for


@dataclass(slots=True)
class StepBlocks:
    """The blocks that the next step names. They get numbers last, since they may still move."""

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


class CacheGroup(ABC):
    """The layers of one kind, and the blocks of that kind that each sequence holds."""

    def __init__(self, number: int, kind: CacheKind, pages: int, offload: OffloadManager) -> None:
        self.number, self.kind, self.pages = number, kind, pages
        self.on_device = offload.device.indexes[number]
        self.on_host = offload.host.indexes[number]
        self._offload, self._device = offload, offload.device

    def needed(self, hashes: list[BlockHash], boundary: int) -> list[BlockHash]:
        """The hashes of the blocks that it takes to go on from a boundary."""
        return hashes[self.kind.first_needed(boundary) : boundary]

    def first_missing(self, hashes: list[BlockHash], boundary: int) -> int:
        """The first block needed at a boundary that neither tier has, or else the boundary.

        No boundary between the two can be resumed from, since each needs that block too.
        """
        device, host = self.on_device, self.on_host
        for entry in range(self.kind.first_needed(boundary), boundary):
            if hashes[entry] not in device and hashes[entry] not in host:
                return entry
        return boundary

    @abstractmethod
    def fresh_blocks(self, hit: int, tokens: int, least_chunk: int) -> int:
        """How many blocks a sequence takes at admission besides its hit."""

    @abstractmethod
    def headroom(self, running: int, step_blocks: int) -> int:
        """How many pages admission leaves free, for so many running sequences to grow."""

    @abstractmethod
    def attach(
        self, owner: SequenceCache, hit: int, cached: list[Block], fresh: list[Block]
    ) -> None:
        """Gives a sequence these blocks, which are held for it."""

    @abstractmethod
    def held(self, owner: SequenceCache) -> Iterable[Block]: ...

    @abstractmethod
    def map(self, owner: SequenceCache, row: int, entries: range, step: StepBlocks) -> None:
        """Names the blocks for these entries of a row's block table."""

    @abstractmethod
    def uses(self, owner: SequenceCache, blocks: list[Block]) -> list[Block]:
        """Those of the blocks that the sequence has at their `entry` of its table."""

    @abstractmethod
    def publish(self, owner: SequenceCache, start: int) -> None:
        """Makes what steps have filled since boundary `start` a hit for others."""

    @abstractmethod
    def release(
        self, owner: SequenceCache, tail: BlockHash | None, standings: dict[int, Standing]
    ) -> None:
        """Takes back its blocks. Those needed at a boundary get that boundary's standing."""

    def _awaited(self) -> Standing:
        """The standing of a block that a running sequence leaves behind."""
        return Standing(self._offload.tenants.now, is_awaited=True)

    def _ranks(self, standings: dict[int, Standing]) -> Iterator[tuple[int, Standing]]:
        """The entries that the boundaries need, each with the slowest standing of those that do.

        They come tail first, since a block is of no use without those before it.
        """
        ranks: dict[int, Standing] = {}
        for boundary, standing in sorted(standings.items(), key=lambda item: -item[1].pace):
            ranks.update(dict.fromkeys(range(self.kind.first_needed(boundary), boundary), standing))
        return iter(sorted(ranks.items(), reverse=True))


@dataclass(slots=True)
class BlockTable:
    blocks: list[Block]  # from entry `first` on
    first: int  # earlier entries have left the window, and are not held


class AttentionGroup(CacheGroup):
    """A sequence grows by a block for every 16 positions."""

    def __init__(self, number: int, kind: CacheKind, pages: int, offload: OffloadManager) -> None:
        super().__init__(number, kind, pages, offload)
        self.tables: dict[SequenceCache, BlockTable] = {}

    def fresh_blocks(self, hit: int, tokens: int, least_chunk: int) -> int:
        most = self.kind.first_needed(hit) + self.kind.least_blocks(tokens, least_chunk)
        return min(blocks_for(tokens), most) - hit

    def attach(
        self, owner: SequenceCache, hit: int, cached: list[Block], fresh: list[Block]
    ) -> None:
        self.tables[owner] = BlockTable(cached + fresh, self.kind.first_needed(hit))

    def held(self, owner: SequenceCache) -> Iterable[Block]:
        return self.tables[owner].blocks

    def lacking(self, owner: SequenceCache, entries: int) -> int:
        """How many more pages it takes for a sequence's table to have that many entries."""
        table = self.tables[owner]
        return max(entries - table.first - len(table.blocks), 0) * self.pages

    def grow(self, owner: SequenceCache, start: int, stop: int) -> list[Block]:
        """Returns the blocks between two entries. Those that are new have yet to be placed."""
        table = self.tables[owner]
        blocks, first = table.blocks, table.first
        while first + len(blocks) < stop:
            blocks.append(self._device.take(self.number, owner.tenant))
        return blocks[start - first : stop - first]

    def map(self, owner: SequenceCache, row: int, entries: range, step: StepBlocks) -> None:
        table = self.tables[owner]
        for entry in range(max(entries.start, table.first), entries.stop):
            block = table.blocks[entry - table.first]
            block.entry = entry
            step.tables[row, block] = None

    def uses(self, owner: SequenceCache, blocks: list[Block]) -> list[Block]:
        own, first = self.tables[owner].blocks, self.tables[owner].first
        end = first + len(own)
        return [b for b in blocks if first <= b.entry < end and own[b.entry - first] is b]

    def publish(self, owner: SequenceCache, start: int) -> None:
        table = self.tables[owner]
        for entry in range(start, owner.published):
            block_hash = owner.hashes[entry]
            self._device.publish(table.blocks[entry - table.first], block_hash)
            if block_hash in self.on_host:
                self._offload.demote_host_copy(self.number, block_hash)

    def release(
        self, owner: SequenceCache, tail: BlockHash | None, standings: dict[int, Standing]
    ) -> None:
        table, device, boundary = self.tables.pop(owner), self._device, owner.published
        blocks, first = table.blocks, table.first
        if tail is not None:
            device.publish(blocks[boundary - first], tail)
        while len(blocks) > boundary - first:
            device.release(blocks.pop(), standings[boundary])
        for entry, standing in self._ranks(standings):
            block_hash = owner.hashes[entry]
            if entry >= first:
                block = blocks[entry - first]
                if block.hash is None:
                    device.publish(block, block_hash)  # its twin may have been evicted by now
                device.release(block, standing)
                if block.hash is not None:
                    continue
            self._offload.rank(self.number, block_hash, standing)


class FullAttentionGroup(AttentionGroup):
    def headroom(self, running: int, step_blocks: int) -> int:
        return running * self.pages


class SlidingWindowGroup(AttentionGroup):
    def headroom(self, running: int, step_blocks: int) -> int:
        return running * self.pages + min(step_blocks * self.pages, self._device.size // 32)

    def publish(self, owner: SequenceCache, start: int) -> None:
        """Also releases what has left the window. That is spare, except at a resume point."""
        super().publish(owner, start)
        table, first_needed = self.tables[owner], self.kind.first_needed
        count = first_needed(owner.published) - table.first
        kept = [range(first_needed(at), at) for at in owner.resume_points if at > table.first]
        for entry, block in enumerate(table.blocks[:count], table.first):
            is_kept = kept and any(entry in window for window in kept)
            self._device.release(block, self._awaited() if is_kept else None)
        del table.blocks[:count]
        table.first += count


@dataclass(slots=True)
class StateBlocks:
    live: Block
    source: Block | None  # the checkpoint that its first step restores
    latest: int  # the boundary of its newest checkpoint
    upcoming: Block | None = None  # taken for the checkpoint at its next resume point
    snapshots: list[tuple[int, Block]] = field(default_factory=list)  # in flight, by boundary


class RecurrentGroup(CacheGroup):
    """A sequence has one live state. Others can go on only from a checkpoint of it."""

    def __init__(self, number: int, kind: CacheKind, pages: int, offload: OffloadManager) -> None:
        super().__init__(number, kind, pages, offload)
        self.states: dict[SequenceCache, StateBlocks] = {}

    def fresh_blocks(self, hit: int, tokens: int, least_chunk: int) -> int:
        return 1

    def headroom(self, running: int, step_blocks: int) -> int:
        return (1 + running // 8) * self.pages  # for checkpoints

    def attach(
        self, owner: SequenceCache, hit: int, cached: list[Block], fresh: list[Block]
    ) -> None:
        self.states[owner] = StateBlocks(fresh[0], cached[0] if hit else None, hit)

    def held(self, owner: SequenceCache) -> Iterable[Block]:
        state = self.states[owner]
        snapshots = (block for _, block in state.snapshots)
        return [state.live, *filter(None, (state.source, state.upcoming)), *snapshots]

    def unplaced(self, owner: SequenceCache, end: int) -> list[Block]:
        """The blocks that must get memory before a chunk that ends at that position can run.

        A prompt waits for the checkpoint at a resume point, since without it no later turn hits.
        """
        state = self.states[owner]
        needed = [state.live]
        if not end % BLOCK_TOKENS and end // BLOCK_TOKENS in owner.resume_points:
            if state.upcoming is None and self._device.can_take(owner.tenant, self.pages):
                state.upcoming = self._device.take(self.number, owner.tenant)
            needed += filter(None, [state.upcoming])
        return [block for block in needed if block.page == UNPLACED]

    def map(self, owner: SequenceCache, row: int, entries: range, step: StepBlocks) -> None:
        if entries.start == 0:
            state = self.states[owner]
            step.tables[row, state.live] = None
            if state.source is not None:
                step.restores.append((state.source, state.live))

    def uses(self, owner: SequenceCache, blocks: list[Block]) -> list[Block]:
        live = self.states[owner].live
        return [live] if live in blocks else []

    def is_due(self, owner: SequenceCache, boundary: int) -> bool:
        state = self.states[owner]
        latest = state.snapshots[-1][0] if state.snapshots else state.latest
        return boundary in owner.resume_points or boundary - latest >= CHECKPOINT_BLOCKS

    def drop_snapshots(self, owner: SequenceCache) -> None:
        """Drops those in flight, which were planned for positions that their steps will miss."""
        snapshots = self.states[owner].snapshots
        while snapshots:
            self._device.release(snapshots.pop()[1], None)

    def checkpoint(self, owner: SequenceCache, boundary: int, step: StepBlocks) -> None:
        """Saves the state after a step that ends on a boundary, if there is room for it at once."""
        state, device = self.states[owner], self._device
        block, state.upcoming = state.upcoming, None
        if block is None:
            if not device.can_take(owner.tenant, self.pages):
                return
            block = device.take(self.number, owner.tenant)
        if block.page != UNPLACED or self._offload.place(block, is_short=True):
            state.snapshots.append((boundary, block))
            step.snapshots.append((state.live, block))
        else:
            device.release(block, None)

    def publish(self, owner: SequenceCache, start: int) -> None:
        """A checkpoint that is not at a resume point gives way to the sequence's next."""
        state, device = self.states[owner], self._device
        if state.source is not None:
            device.release(state.source, self._awaited())
            state.source = None
        while state.snapshots and state.snapshots[0][0] <= owner.published:
            boundary, block = state.snapshots.pop(0)
            device.publish(block, owner.hashes[boundary - 1])
            self._offload.rank(self.number, owner.hashes[boundary - 1], self._awaited())
            device.release(block, block.standing)
            if state.latest and state.latest not in owner.resume_points:
                self._offload.rank(self.number, owner.hashes[state.latest - 1], None)
            state.latest = boundary

    def release(
        self, owner: SequenceCache, tail: BlockHash | None, standings: dict[int, Standing]
    ) -> None:
        for block in self.held(owner):
            self._device.release(block, block.standing)
        del self.states[owner]
        for entry, standing in self._ranks(standings):
            self._offload.rank(self.number, owner.hashes[entry], standing)


GROUPS: dict[type[CacheKind], type[CacheGroup]] = {
    FullAttention: FullAttentionGroup,
    SlidingWindow: SlidingWindowGroup,
    Recurrent: RecurrentGroup,
}
