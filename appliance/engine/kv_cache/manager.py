"""The KV cache manager: prefix lookups, and each sequence's blocks in every cache group."""

from collections import OrderedDict
from collections.abc import Iterable

from appliance.engine.kv_cache.block_hash import BlockHash, BlockHasher
from appliance.engine.kv_cache.block_pool import BlockPool
from appliance.engine.kv_cache.groups import (
    CHECKPOINT_BLOCKS,
    GROUPS,
    AttentionGroup,
    FullAttentionGroup,
    RecurrentGroup,
    SequenceCache,
)
from appliance.engine.kv_cache.offload import OffloadManager
from appliance.engine.kv_cache.returns import Returns, Standing
from appliance.engine.sequence import Phase, Sequence
from appliance.engine.step import Runner, Step
from appliance.engine.tenants import Tenants
from appliance.spec.kv_cache import BLOCK_TOKENS, blocks_for
from appliance.wire import Request, TierStats

REMEMBERED_HASHES = 1 << 16


class KVCacheManager:
    """A block gets its hash once the step that filled it is committed, and never changes after.

    Steps run in order, and a transfer runs after the steps before it, so a block may be given to
    somebody else while a step that uses it is still in flight.

    The exception is a tail: the partly filled block that a sequence leaves behind. It is on the
    device only, and the first sequence that goes on from it takes it over and fills it up.
    """

    def __init__(self, runner: Runner, tenants: Tenants) -> None:
        self.offload = OffloadManager(runner, tenants)
        self.groups = [GROUPS[type(pool.kind)](pool, self.offload) for pool in self.offload.pools]
        self._growing = [group for group in self.groups if isinstance(group, AttentionGroup)]
        self._recurrent = [group for group in self.groups if isinstance(group, RecurrentGroup)]
        self._complete = [group for group in self.groups if isinstance(group, FullAttentionGroup)]
        self._partial = [group for group in self.groups if group not in self._complete]
        self._step_blocks = blocks_for(runner.capacity.max_step_tokens)
        self._hasher = BlockHasher()
        self._tenants = tenants
        self._returns = Returns()
        self._records: dict[Sequence, SequenceCache] = {}
        # Complete groups show where a prompt leaves earlier ones. With none, bare hashes have to.
        self._remembered: OrderedDict[BlockHash, None] = OrderedDict()
        self._device_hits = 0
        self._host_hits = 0

    def could_hold(self, positions: int) -> bool:
        return all(group.kind.least_blocks(positions) <= group.device.size for group in self.groups)

    def add(self, choices: list[Sequence]) -> None:
        """Opens a record for each choice of a request."""
        group = choices[0].group
        root = self._hasher.root(group.request.owner, group.request.cache_salt)
        prompt_hashes: list[BlockHash] = []
        for sequence in choices:
            self._records[sequence] = SequenceCache(group.tenant, root, prompt_hashes)

    def forget(self, sequence: Sequence) -> None:
        """Of a sequence that has ended, and holds nothing."""
        del self._records[sequence]

    def hashes(self, sequence: Sequence) -> list[BlockHash]:
        """Of its whole blocks. A prompt is hashed only when it nears the head of the queue."""
        record, prompt = self._records[sequence], sequence.group.request.prompt
        if not record.hashes:
            self._hasher.extend(
                record.prompt_hashes, record.root, prompt, len(prompt) // BLOCK_TOKENS
            )
            record.hashes = record.prompt_hashes.copy()
        return record.hashes

    # Before a sequence runs

    def match(self, hashes: list[BlockHash], limit: int) -> tuple[int, int]:
        """Up to `limit`: the last boundary at which every kind is present, and the last seen."""
        seen = limit
        for complete in self._complete:
            seen = complete.first_missing(hashes, seen)
        hit, before = seen, -1
        while hit != before:
            before = hit
            for group in self._partial:
                hit = group.first_missing(hashes, hit)
        if not self._complete:
            while seen > hit and hashes[seen - 1] not in self._remembered:
                seen -= 1
        return hit, seen

    def demand(self, sequence: Sequence, hit: int) -> list[int]:
        """By group, how many available blocks `attach` would use up."""
        counts, hashes = [], self._records[sequence].hashes
        for group in self.groups:
            found = map(group.device.index.get, group.needed(hashes, hit))
            reused = sum(block is None or group.device.is_idle(block) for block in found)
            counts.append(reused + group.fresh_blocks(hit, len(sequence.tokens)))
        return counts

    def with_headroom(self, demand: list[int], running: int) -> list[int]:
        """By group, a demand and the room that so many running sequences need to grow."""
        if not running:
            return demand
        return [
            blocks + group.headroom(running, self._step_blocks)
            for group, blocks in zip(self.groups, demand, strict=True)
        ]

    def freed_without(self, sequence: Sequence, hit: int, staying: list[Sequence]) -> list[int]:
        """By group, what a sequence would gain if only these others of its tenant went on."""
        record, freed = self._records[sequence], []
        for group in self.groups:
            found = map(group.device.index.get, group.needed(record.hashes, hit))
            kept = {block for block in found if block is not None and group.device.is_held(block)}
            for other in staying:
                kept.update(group.held(self._records[other]))
            freed.append(group.device.held_by(record.tenant) - len(kept))
        return freed

    def attach(self, sequence: Sequence, hit: int, reusable: int) -> int:
        """Gives a sequence its hit and room for all its tokens, and returns the cached tokens.

        A tail may carry the hit on, up to position `reusable`.
        """
        record = self._records[sequence]
        end, tails = self._claim_tail(sequence, hit, reusable)
        needed = [group.needed(record.hashes, hit) for group in self.groups]
        absent: list[list[BlockHash]] = [[] for _ in self.groups]
        from_host = 0
        # Hold all that is here before taking anything, which might evict it.
        for group, hashes, missing in zip(self.groups, needed, absent, strict=True):
            for block_hash in hashes:
                block = group.device.index.get(block_hash)
                if block is None:
                    missing.append(block_hash)
                else:
                    group.device.hold(block)
                    group.host.rank(block_hash, None)
            if hashes:
                from_host = max(from_host, hit * len(missing) // len(hashes))
        for group, missing in zip(self.groups, absent, strict=True):
            self.offload.load(group.pool, missing, record.tenant)
        self._host_hits += from_host * BLOCK_TOKENS
        self._device_hits += end - from_host * BLOCK_TOKENS

        for group, hashes in zip(self.groups, needed, strict=True):
            cached = [group.device.index[block_hash] for block_hash in hashes]
            if arriving := group.pool.arriving:
                record.loads.update(arriving[block] for block in cached if block in arriving)
            fresh = [tails[group.number]] if tails else []
            count = group.fresh_blocks(hit, len(sequence.tokens)) - len(fresh)
            fresh += self.offload.take(group.pool, record.tenant, count)
            group.attach(record, hit, cached, fresh)
        self.offload.end_start()
        record.published = hit
        return end

    def choose_resume_points(self, sequence: Sequence, hit: int, seen: int) -> None:
        """At its first admission, with what `match` gave. Windows and checkpoints stay there."""
        request = sequence.group.request
        points = {hit, *_likely_returns(request)}
        if (system := (request.shared_length or 0) // BLOCK_TOKENS) - hit >= CHECKPOINT_BLOCKS:
            points.add(system)  # other conversations will branch off there
        if seen - hit >= CHECKPOINT_BLOCKS:
            points.add(seen)  # it branches off an earlier prompt
        record = self._records[sequence]
        record.resume_points = points
        record.visit = self._returns.begin(record.tenant, record.hashes, seen, self._tenants.now)

    def add_resume_point(self, sequence: Sequence, boundary: int) -> None:
        self._records[sequence].resume_points.add(boundary)

    def is_loading(self, sequence: Sequence, finished_transfers: Iterable[int] = ()) -> bool:
        """Whether it still waits for the host tier, now that these transfers have finished."""
        loads = self._records[sequence].loads
        loads.difference_update(finished_transfers)
        return bool(loads)

    # While it runs

    def grow(self, sequence: Sequence, end: int) -> int:
        """Takes blocks for the positions before `end`, and returns how far it may write."""
        record, entries = self._records[sequence], blocks_for(end)
        for group in self._growing:
            entries = group.reachable(record, entries)
        for group in self._growing:
            group.grow(record, entries, decodes=sequence.phase is Phase.DECODE)
        for group in self._growing:
            entries = group.writable(record, blocks_for(sequence.scheduled), entries)
        return min(end, entries * BLOCK_TOKENS)

    def exhausted_pool(self, sequence: Sequence) -> BlockPool | None:
        """One with no room for its next token, even once the transfers in flight are done."""
        record = self._records[sequence]
        full = (group for group in self._growing if group.is_exhausted(record, sequence.scheduled))
        return next((group.device for group in full), None)

    def map(self, sequence: Sequence, end: int, step: Step) -> int:
        """Tells the runner of the blocks before position `end`. Returns how far it now knows."""
        record, entries = (
            self._records[sequence],
            range(blocks_for(sequence.mapped), blocks_for(end)),
        )
        for group in self.groups:
            group.map(record, sequence.row, entries, step)
        return min(max(entries.start, entries.stop) * BLOCK_TOKENS, sequence.limit)

    def chunk_end(self, sequence: Sequence, start: int, end: int) -> int:
        """A recurrent state can be saved only where a step ends, so chunks end at resume points."""
        if not self._recurrent:
            return end
        points = (point * BLOCK_TOKENS for point in self._records[sequence].resume_points)
        return min((point for point in points if start < point < end), default=end)

    def draft_end(self, sequence: Sequence, start: int, end: int) -> int:
        """And drafts end where a checkpoint is due."""
        boundary, record = blocks_for(start), self._records[sequence]
        is_last = boundary == sequence.limit // BLOCK_TOKENS
        due = any(is_last or group.is_due(record, boundary) for group in self._recurrent)
        return min(end, boundary * BLOCK_TOKENS) if due else end

    def drop_unreached_checkpoints(self, sequence: Sequence) -> None:
        """Once a draft has been rejected, and all that came before it is published."""
        for group in self._recurrent:
            group.drop_snapshots(self._records[sequence])

    def drafted_prefix(self, sequence: Sequence) -> int:
        """The positions for which a draft model that lags finds its KV in the sequence's blocks."""
        return self._complete[0].drafted_blocks(self._records[sequence]) * BLOCK_TOKENS

    def note_drafted(self, sequence: Sequence, start: int, end: int) -> None:
        """Committed steps have taken that KV from position `start` on to `end`."""
        entries = slice(start // BLOCK_TOKENS, end // BLOCK_TOKENS)
        self._complete[0].note_drafted(self._records[sequence], entries)

    def checkpoint(self, sequences: list[Sequence], step: Step) -> None:
        """Lets the sequences of a step that end on a boundary save their recurrent state."""
        for group in self._recurrent:
            for sequence in sequences:
                if not sequence.scheduled % BLOCK_TOKENS:
                    boundary = sequence.scheduled // BLOCK_TOKENS
                    last = boundary == sequence.limit // BLOCK_TOKENS
                    group.checkpoint(self._records[sequence], boundary, step, last=last)

    def publish(self, sequence: Sequence) -> None:
        """Hashes what committed steps have filled, and lets go of what no later step reads."""
        record = self._records[sequence]
        start, record.published = record.published, sequence.computed // BLOCK_TOKENS
        self._hasher.extend(record.hashes, record.root, sequence.tokens, record.published)
        for group in self.groups:
            group.publish(record, start)
        if not self._complete:
            self._remember(record.hashes[start : record.published])

    def note_end(self, sequence: Sequence) -> None:
        """Before its release, which without this is a preemption."""
        record, now = self._records[sequence], self._tenants.now
        if record.visit is not None:
            points = {*_likely_returns(sequence.group.request), record.published}
            ends = (record.hashes[point - 1] for point in points if 0 < point <= record.published)
            self._returns.end(record.visit, ends, now)
            record.standing = Standing(record.visit.habit, now)

    def release(self, sequence: Sequence) -> None:
        """Takes back a sequence's blocks. Those that others can resume from stay cached."""
        record = self._records[sequence]
        resume_at = [point for point in record.resume_points if point < record.published]
        resume_at += [group.states[record].latest for group in self._recurrent]
        tail = self._tail_hash(sequence, record.published, sequence.computed)
        for group in self.groups:
            group.release(record, tail, resume_at)
        record.loads.clear()

    def offload_all(self) -> None:
        """Starts to move every cached block that no sequence holds to the host tier.

        Call it while the engine is idle. A block that the host has no room for stays where it is.
        """
        self.offload.store_all()

    def stats(self) -> tuple[TierStats, TierStats]:
        """Of the device and the host. A ratio is that of the tier's fullest pool."""
        held = filled = pinned = stored = 0.0
        device_evictions = host_evictions = 0
        for group in self.groups:
            device, host = group.device, group.host
            held = max(held, device.held / device.size)
            filled = max(filled, device.filled / device.size)
            device_evictions += device.evictions
            if host.size:
                pinned = max(pinned, host.draining / host.size)
                stored = max(stored, host.filled / host.size)
                host_evictions += host.evictions
        return (
            TierStats(held, filled, self._device_hits, device_evictions, self.offload.loaded_bytes),
            TierStats(pinned, stored, self._host_hits, host_evictions, self.offload.stored_bytes),
        )

    def _tail_hash(self, sequence: Sequence, boundary: int, end: int) -> BlockHash | None:
        """For the positions from a boundary to `end`. A recurrent state cannot resume there."""
        start = boundary * BLOCK_TOKENS
        if self._recurrent or not 0 < start < end:
            return None
        parent = self._records[sequence].hashes[boundary - 1]
        return self._hasher.tail(parent, sequence.tokens[start:end])

    def _claim_tail(self, sequence: Sequence, hit: int, reusable: int) -> tuple[int, list[int]]:
        """Takes over the longest tail after a hit. Returns its end, and its block in each group."""
        start = hit * BLOCK_TOKENS
        for end in range(min(reusable, start + BLOCK_TOKENS - 1), start, -1):
            tail = self._tail_hash(sequence, hit, end)
            if tail and all(tail in group.device.index for group in self.groups):
                return end, [group.device.claim(tail) for group in self.groups]
        return start, []

    def _remember(self, hashes: list[BlockHash]) -> None:
        for block_hash in hashes:
            self._remembered[block_hash] = None
            self._remembered.move_to_end(block_hash)
        while len(self._remembered) > REMEMBERED_HASHES:
            self._remembered.popitem(last=False)


def _likely_returns(request: Request) -> list[int]:
    """The boundaries in a prompt from which a later request will probably go on."""
    last = (len(request.prompt) - 1) // BLOCK_TOKENS  # the same prompt again
    if request.stable_length is None:
        # Nothing says how much of its end the next turn will rewrite. Allow for a sixteenth.
        margin = min(last // 16, 16)
        return [last - margin, last] if margin > 1 else [last]
    stable = min(request.stable_length // BLOCK_TOKENS, last)
    return [stable, last] if last - stable >= CHECKPOINT_BLOCKS else [stable]
