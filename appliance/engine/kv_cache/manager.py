"""The KV cache manager: prefix lookups, and each sequence's blocks in every cache group."""

import secrets
from bisect import bisect_right
from collections import defaultdict
from typing import NamedTuple

from appliance.engine.kv_cache.block import UNPLACED, Block, EvictionPriority
from appliance.engine.kv_cache.block_hash import BlockHash, BlockHasher
from appliance.engine.kv_cache.groups import (
    GROUPS,
    AttentionGroup,
    FullAttentionGroup,
    RecurrentGroup,
    SequenceCache,
    StepBlocks,
)
from appliance.engine.kv_cache.offload import SHORT_BLOCKS, OffloadManager
from appliance.engine.kv_cache.resume_points import RecentHashes, ResumePoints
from appliance.engine.sequence import Sequence, Status, least_chunk
from appliance.engine.step import Runner, Step
from appliance.engine.tenants import Tenants, TenantState
from appliance.spec.kv_cache import BLOCK_TOKENS, blocks_for
from appliance.wire import TierStats


class PrefixMatch(NamedTuple):
    hit: int  # the last boundary at which every cache group has what it needs, in either tier
    seen: int  # the last boundary up to which an earlier request had the same tokens
    reusable: int  # how many of the sequence's tokens may come from the cache at all


class KVCacheManager:
    """A block gets its hash once the step that filled it is committed, and never changes after.

    The exception is the partly filled block that a sequence leaves behind. It stays on the device
    only, and the first sequence that goes on from all of its tokens takes it over and fills it up.

    Steps run in order, and a transfer runs after the steps before it. So a block may be given to
    another sequence while a step that uses it is still in flight.
    """

    def __init__(self, runner: Runner, tenants: Tenants) -> None:
        self.offload = OffloadManager(runner, tenants)
        self.device = self.offload.device
        self._layout = layout = runner.capacity.layout
        self.groups = [
            GROUPS[type(kind)](number, kind, layout.block_pages[number], self.offload)
            for number, kind in enumerate(layout.kinds)
        ]
        self._growing = [group for group in self.groups if isinstance(group, AttentionGroup)]
        self._recurrent = [group for group in self.groups if isinstance(group, RecurrentGroup)]
        self._full = [group for group in self.groups if isinstance(group, FullAttentionGroup)]
        self._others = [group for group in self.groups if group not in self._full]
        self._step_blocks = blocks_for(runner.capacity.max_step_tokens)
        self._secret = secrets.token_bytes(32)
        self._tenants = tenants
        self._resume_points = ResumePoints(self.groups, self.offload)
        self._next_step = StepBlocks()
        self._records: dict[Sequence, SequenceCache] = {}
        self._attached: dict[TenantState, dict[Sequence, None]] = defaultdict(dict)  # ordered sets
        # `match` finds `seen` from the cached blocks of full attention. A model with no such layers
        # keeps too few blocks for that, so the hashes of its recent blocks are remembered here.
        self._remembered = RecentHashes()
        self._device_hits = 0
        self._host_hits = 0

    def add(self, choices: list[Sequence]) -> None:
        """Opens a record for each choice of a request."""
        group = choices[0].group
        hasher = BlockHasher(self._secret, group.request)
        self._records.update({each: SequenceCache(group.tenant, hasher) for each in choices})

    def forget(self, sequence: Sequence) -> None:
        """Closes the record of a sequence that has ended, and holds nothing."""
        del self._records[sequence]

    def hashes(self, sequence: Sequence) -> list[BlockHash]:
        """Returns the hashes of its whole blocks. A prompt is not hashed until this is called."""
        record = self._records[sequence]
        if not record.hashes:
            record.hashes = record.hasher.prompt_hashes.copy()
        return record.hashes

    # Before a sequence runs

    def match(self, sequence: Sequence) -> PrefixMatch:
        """Finds the longest cached prefix of a sequence."""
        hashes, shared = self.hashes(sequence), sequence.group
        # The last token is always computed, for its logits, and so is any that still needs a score.
        reusable = len(shared.prompt_scores) if shared.needs_scores else len(sequence.tokens) - 1
        seen = reusable // BLOCK_TOKENS
        for full in self._full:
            seen = full.first_missing(hashes, seen)
        hit, before = seen, -1
        while hit != before:
            before = hit
            for group in self._others:
                hit = group.first_missing(hashes, hit)
        if not self._full:
            while seen > hit and hashes[seen - 1] not in self._remembered:
                seen -= 1
        return PrefixMatch(hit, seen, reusable)

    def demand(self, sequence: Sequence, hit: int) -> int:
        """Returns how many unheld pages `attach` would use up."""
        pages, hashes = 0, self._records[sequence].hashes
        chunk = least_chunk(sequence.group.whole_tiles)
        for group in self.groups:
            found = map(group.on_device.get, group.needed(hashes, hit))
            reused = sum(block is None or not block.ref_count for block in found)
            pages += (reused + group.fresh_blocks(hit, len(sequence.tokens), chunk)) * group.pages
        return pages

    def headroom(self, running: int) -> int:
        """Returns the pages that admission leaves free, for so many sequences to grow."""
        if not running:
            return 0
        return sum(group.headroom(running, self._step_blocks) for group in self.groups)

    def freed_without(self, sequence: Sequence, hit: int, staying: list[Sequence]) -> int:
        """Returns the pages that preempting its tenant's sequences, but for `staying`, frees.

        Blocks of its own hit do not count, since it would hold them itself.
        """
        record, kept = self._records[sequence], set[Block]()
        for group in self.groups:
            found = map(group.on_device.get, group.needed(record.hashes, hit))
            kept.update(block for block in found if block and block.ref_count)
            for other in staying:
                kept.update(group.held(self._records[other]))
        return self.device.held_by(record.tenant) - sum(block.pages for block in kept)

    def attach(self, sequence: Sequence, match: PrefixMatch) -> tuple[int, int]:
        """Gives a sequence the blocks of its hit, and new blocks for the rest of its tokens.

        Returns the number of cached tokens, and how many of those come from the host tier.
        """
        record, offload, hit = self._records[sequence], self.offload, match.hit
        end, partials = self._claim_partial(sequence, hit, match.reusable)
        needed = [group.needed(record.hashes, hit) for group in self.groups]
        absent: list[list[BlockHash]] = [[] for _ in self.groups]
        from_host = 0
        # Hold every block that is on the device before placing any, which might evict them.
        for group, hashes, missing in zip(self.groups, needed, absent, strict=True):
            for block_hash in hashes:
                if block := group.on_device.get(block_hash):
                    self.device.hold(block)
                    offload.release_host_copy(group.number, block_hash)
                else:
                    missing.append(block_hash)
            if hashes:
                from_host = max(from_host, hit * len(missing) // len(hashes))
        self._host_hits += from_host * BLOCK_TOKENS
        self._device_hits += end - from_host * BLOCK_TOKENS

        chunk = least_chunk(sequence.group.whole_tiles)
        for group, hashes, missing in zip(self.groups, needed, absent, strict=True):
            offload.load(group.number, missing)
            cached = [group.on_device[block_hash] for block_hash in hashes]
            record.loads += filter(offload.arriving.__contains__, cached)
            fresh = [partials[group.number]] if partials else []
            count = group.fresh_blocks(hit, len(sequence.tokens), chunk) - len(fresh)
            fresh += (self.device.take(group.number, record.tenant) for _ in range(count))
            group.attach(record, hit, cached, fresh)
        offload.make_room(record.tenant)
        record.published = hit
        self._attached[record.tenant][sequence] = None
        if not sequence.admission_order:
            self._resume_points.choose(record, sequence.group.request, hit, match.seen)
        return end, from_host * BLOCK_TOKENS

    def add_resume_point(self, sequence: Sequence, boundary: int) -> None:
        self._resume_points.add_branch(self._records[sequence], boundary)

    def is_loading(self, sequence: Sequence) -> bool:
        """Says whether it still waits for blocks from the host tier."""
        loads = self._records[sequence].loads
        while loads and loads[-1] not in self.offload.arriving:
            loads.pop()
        return bool(loads)

    # While it runs

    def grow(self, sequence: Sequence, end: int) -> int:
        """Takes and places blocks for the positions before `end`. Returns how far it may write."""
        record, offload, start = self._records[sequence], self.offload, sequence.scheduled
        first, entries = blocks_for(start), self._reachable(record, blocks_for(end))
        decodes = sequence.status is Status.DECODE
        is_short = len(sequence.tokens) - start <= SHORT_BLOCKS * BLOCK_TOKENS
        for group in self._growing:
            for entry, block in enumerate(group.grow(record, first, entries), first):
                if block.page == UNPLACED and not (
                    offload.place_for_decode(block)
                    if decodes
                    else offload.place(block, is_short=is_short)
                ):
                    entries = entry
                    break
        end = min(end, entries * BLOCK_TOKENS)
        if not decodes:
            end = max(sequence.group.last_chunk_end(end), start)
        for states in () if decodes or end == start else self._recurrent:
            for block in states.unplaced(record, end):
                if not offload.place(block, is_short=is_short):
                    return start
        return end

    def is_exhausted(self, sequence: Sequence) -> bool:
        """Says whether it has no room to go on, and would have none after all transfers either."""
        entries = blocks_for(sequence.least_end)
        return self._reachable(self._records[sequence], entries) < entries

    def map(self, sequence: Sequence, end: int) -> int:
        """Puts the blocks before `end` in the runner's table, and returns how far they reach."""
        record = self._records[sequence]
        entries = range(blocks_for(sequence.mapped), blocks_for(end))
        for group in self.groups:
            group.map(record, sequence.row, entries, self._next_step)
        return min(max(entries.start, entries.stop) * BLOCK_TOKENS, sequence.limit)

    def chunk_end(self, sequence: Sequence, start: int, end: int) -> int:
        """A recurrent state can be saved only where a step ends, so chunks end at resume points."""
        if not self._recurrent:
            return end
        points = (point * BLOCK_TOKENS for point in self._records[sequence].resume_points)
        inside = (point for point in points if start < point < end)
        return min((p for p in inside if sequence.group.last_chunk_end(p) == p), default=end)

    def draft_end(self, sequence: Sequence, start: int, end: int) -> int:
        """Truncates a draft at the next boundary where a recurrent state is to be saved."""
        boundary, record = blocks_for(start), self._records[sequence]
        is_last = boundary == sequence.limit // BLOCK_TOKENS
        due = any(is_last or group.is_due(record, boundary) for group in self._recurrent)
        return min(end, boundary * BLOCK_TOKENS) if due else end

    def drop_unreached_checkpoints(self, sequence: Sequence) -> None:
        """Call this once a draft has been rejected, and all that came before it is published."""
        for group in self._recurrent:
            group.drop_snapshots(self._records[sequence])

    def full_attention_blocks(self, sequence: Sequence) -> list[Block]:
        """Returns a running sequence's blocks in the first group with full attention."""
        return self._full[0].holdings[self._records[sequence]].blocks

    def finish_step(self, sequences: list[Sequence], step: Step) -> None:
        """Adds to a step the checkpoints that it should save, and its block table changes.

        No block may move between this call and the step's forward pass.
        """
        blocks = self._next_step
        for group in self._recurrent:
            for sequence in sequences:
                if not sequence.scheduled % BLOCK_TOKENS:
                    record, boundary = self._records[sequence], sequence.scheduled // BLOCK_TOKENS
                    if boundary == sequence.limit // BLOCK_TOKENS or group.is_due(record, boundary):
                        group.checkpoint(record, boundary, blocks)
        self.offload.make_room()
        if self.offload.moved and sequences:
            self._follow_moves()
        blocks.move_into(step)

    def publish(self, sequence: Sequence) -> None:
        """Hashes the blocks that committed steps have filled, and releases any no longer read."""
        record = self._records[sequence]
        start, record.published = record.published, sequence.computed // BLOCK_TOKENS
        record.hasher.extend(record.hashes, sequence.tokens, record.published)
        for group in self.groups:
            group.publish(record, start)
        if not self._full:
            self._remembered.add(record.hashes[start : record.published])

    def release(self, sequence: Sequence, *, has_ended: bool) -> None:
        """Takes back a sequence's blocks. Those that others can resume from stay cached."""
        record = self._records[sequence]
        end, usual = record.published, EvictionPriority(self._tenants.now, may_resume=not has_ended)
        points = {end, *(point for point in record.resume_points if point < end)}
        points.update(group.holdings[record].latest for group in self._recurrent)
        priorities = dict.fromkeys(points, usual)
        if has_ended:
            priorities = self._resume_points.priorities(record, points, usual)
        partial = self._partial_hash(sequence, sequence.computed)
        # Windows and checkpoints are released first, and so evicted first. The blocks that remain
        # then still show where a later prompt branches off.
        for group in self._others:
            group.release(record, partial, priorities)
        # A prefix that earlier requests had too may be part of a longer conversation.
        shared = max(min(record.seen, end), *(p for p in points if priorities[p].aging_rate == 1))
        for group in self._full:
            group.release(record, partial, {end: priorities[end], shared: usual})
        record.loads.clear()
        del self._attached[record.tenant][sequence]

    def stats(self) -> tuple[TierStats, TierStats]:
        """Returns the device's statistics and the host's."""
        offload, device, host = self.offload, self.device, self.offload.host
        device_size, host_size = device.size, host.size or 1
        return (
            TierStats(
                device.held / device_size,
                1 - device.arena.free / device_size,
                self._device_hits,
                device.evictions,
                offload.loaded_bytes,
            ),
            TierStats(
                min(offload.copying / host_size, 1),
                (host.size - host.arena.free) / host_size,
                self._host_hits,
                host.evictions,
                offload.stored_bytes,
            ),
        )

    def tenant_bytes(self) -> dict[str, tuple[int, int]]:
        """Returns what each tenant holds or has cached, on the device and on the host."""
        device, host = self.device.policy.partitions, self.offload.host.policy.partitions
        size = self._layout.page_bytes
        return {
            tenant.name: (on_device.pages * size, host[tenant].pages * size)
            for tenant, on_device in device.items()
            if on_device.pages or host[tenant].pages
        }

    def _reachable(self, record: SequenceCache, entries: int) -> int:
        """Returns how many of these entries there is room for. A prefill chunk shrinks to that."""
        device, tenant, pages = self.device, record.tenant, 0
        for group in self._growing:
            pages += group.lacking(record, entries)
        if not pages:
            return entries
        # Room for a checkpoint is left, or a sequence that is preempted would lose all its work.
        left = 0
        for states in self._recurrent:
            left += states.pages if len(states.holdings) > 1 else 0
        if device.can_take(tenant, pages + left):
            return entries
        # A tenant's only running sequence may evict anything, or a long one might never end.
        is_alone = len(self._attached[tenant]) == 1
        room = device.unheld - (0 if is_alone else device.reserved_for_others(tenant))
        return bisect_right(
            range(1, entries + 1),
            max(room - left, 0),
            key=lambda count: sum(group.lacking(record, count) for group in self._growing),
        )

    def _follow_moves(self) -> None:
        """Has the next step point every table at the blocks that have moved since it named them."""
        moved: dict[tuple[TenantState, int], list[Block]] = {}
        for block in self.offload.moved:
            moved.setdefault((block.tenant, block.kind), []).append(block)
        self.offload.moved.clear()
        for (tenant, kind), blocks in moved.items():
            for sequence in self._attached[tenant]:
                for block in self.groups[kind].uses(self._records[sequence], blocks):
                    if block.entry < blocks_for(sequence.mapped):
                        self._next_step.tables[sequence.row, block] = None

    def _partial_hash(self, sequence: Sequence, end: int) -> BlockHash | None:
        """Returns the hash of a partly filled block, if such a block can be cached."""
        boundary, record = end // BLOCK_TOKENS, self._records[sequence]
        if self._recurrent or not boundary or not end % BLOCK_TOKENS:
            return None
        return record.hasher.partial(record.hashes[boundary - 1], sequence.tokens, end)

    def _claim_partial(
        self, sequence: Sequence, hit: int, reusable: int
    ) -> tuple[int, list[Block]]:
        """Takes over the longest partial block after a hit, in each group, and returns its end."""
        start = hit * BLOCK_TOKENS
        for end in range(min(reusable, start + BLOCK_TOKENS - 1), start, -1):
            partial = self._partial_hash(sequence, end)
            if partial and all(partial in group.on_device for group in self.groups):
                blocks = [group.on_device[partial] for group in self.groups]
                for block in blocks:
                    self.device.hold(block)
                    self.device.unpublish(block)
                return end, blocks
        return start, []
