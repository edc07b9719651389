"""KV offload: makes room on the device by storing blocks on the host, and loads them on a hit."""

from collections import deque
from itertools import takewhile

from appliance.engine.kv_cache.arenas import DeviceArena, HostArena
from appliance.engine.kv_cache.block import Block, EvictionPriority
from appliance.engine.kv_cache.block_hash import BlockHash, is_partial
from appliance.engine.kv_cache.block_pool import BlockPool
from appliance.engine.kv_cache.copies import CopyQueue
from appliance.engine.kv_cache.eviction import priority_of
from appliance.engine.step import Runner
from appliance.engine.tenants import Tenants, TenantState
from appliance.spec.kv_cache import blocks_for

# The target for the device's ready pages is a share of both tiers, or a few steps' worth if less.
READY_SHARE = 0.015
READY_STEPS = 4
SHORT_BLOCKS = 4  # A prefill or a load of no more blocks may use all the ready pages.


class OffloadManager:
    """Owns the two tiers' pools. Few blocks are in both, so their sizes nearly add up.

    A block is stored on the host only when the device is about to evict it. That is done a little
    ahead of need, so that the device has `_ready_target` pages that it can overwrite at once, and a
    decode never waits for a copy. Prefills and loads leave half of those pages to the decodes, and
    wait for further stores if they need more. A device block is clean if the host has it too, and
    dirty if it would have to be stored.

    Block metadata is updated when a copy is queued, before it completes. A transfer pins both of
    its blocks, so it is safe whatever becomes of any sequence.
    """

    def __init__(self, runner: Runner, tenants: Tenants) -> None:
        self._runner, self.tenants = runner, tenants
        capacity = runner.capacity
        self._layout = layout = capacity.layout
        self._host_arena = HostArena()
        arena = DeviceArena(capacity.device_pages, layout.block_pages, self._move)
        self.device = BlockPool(arena, layout.block_pages, tenants)
        self.host = BlockPool(self._host_arena, layout.block_pages, tenants)
        # Requests cannot run in what is reserved for the cache of another tenant. So at most
        # half is reserved, and little if the host is large enough to take those blocks.
        self.device.policy.size = arena.size
        has_large_host = capacity.host_pages >= arena.size
        self.device.policy.max_reserved = arena.size // (8 if has_large_host else 2)
        self.arriving: set[Block] = set()  # device blocks whose load has not finished
        self.moved: set[Block] = set()  # held blocks that the runner's tables have yet to follow
        self.host_tokens: int | None = None  # known once the host's memory has been pinned
        self.copying = 0  # the pages of unfinished transfers
        self.stored_bytes = 0
        self.loaded_bytes = 0
        self._copies = CopyQueue(runner)
        self._unplaced_loads: deque[tuple[Block, Block]] = deque()  # target and source
        self._leaving: set[Block] = set()  # device blocks to evict as soon as they are stored
        self._ready_target = 0
        self._for_decodes = 0  # the ready pages that long prefills and loads must leave
        self._grow_host()

    @property
    def busy(self) -> bool:
        return bool(self._copies.unfinished)

    def set_priority(
        self, kind: int, block_hash: BlockHash, priority: EvictionPriority | None
    ) -> None:
        """A block that both tiers have is evictable on the device, and reclaimable on the host."""
        on_device = self.device.indexes[kind].get(block_hash)
        if on_device:
            self.device.set_priority(on_device, priority)
        if on_host := self.host.indexes[kind].get(block_hash):
            self.host.set_priority(on_host, None if on_device else priority)

    def release_host_copy(self, kind: int, block_hash: BlockHash) -> None:
        """Makes the host's copy of a device block reclaimable, unless a load still needs it."""
        if (on_host := self.host.indexes[kind].get(block_hash)) and not on_host.ref_count:
            self.host.set_priority(on_host, None)

    def load(self, kind: int, hashes: list[BlockHash]) -> None:
        """Takes a device block for each of these host blocks. Call `make_room` afterwards."""
        for block_hash in hashes:
            source = self.host.indexes[kind][block_hash]
            target = self.device.add(source.twin(ref_count=1))
            self.host.hold(source)
            self.device.publish(target, block_hash)
            self.arriving.add(target)
            if len(hashes) <= SHORT_BLOCKS and self.device.place(target):
                self._start_load(target, source)
            else:
                self._unplaced_loads.append((target, source))

    def place(self, block: Block, *, is_short: bool) -> bool:
        """Places a block for a prefill. Returns False if that has to wait for a transfer."""
        if self.host.size and self._place(block, 0 if is_short else self._for_decodes):
            return True
        self.make_room(block.tenant)
        return self._place(block, 0 if is_short else self._for_decodes)

    def place_for_decode(self, block: Block) -> bool:
        """With no pages ready, a decode drops its tenant's dirty blocks rather than wait."""
        device, tenant = self.device, block.tenant
        if not self.host.size:
            self._evict_ahead(tenant)
        while (missing := block.pages - device.ready) > 0:
            victims = device.policy.victims(missing, tenant)
            if not victims:
                return False
            if not self._reclaim_clean(victims):
                if victims[0].tenant is not tenant or priority_of(victims).may_resume:
                    return False
                device.make_reclaimable(self._dirty(victims))
        return device.place(block)

    def make_room(self, taker: TenantState | None = None) -> None:
        """Starts the stores and loads that unplaced blocks need. It may move device blocks."""
        if self.device.unplaced or self._unplaced_loads:
            self._start_loads()
            self._evict_ahead(taker)
            self._start_loads()

    def store_all(self) -> None:
        """Stores every idle block that the host has room for, and then evicts it."""
        self._grow_host()
        for on_device, on_host in zip(self.device.indexes, self.host.indexes, strict=True):
            for block_hash, block in reversed(list(on_device.items())):
                is_idle = block.priority and not (block.ref_count or is_partial(block_hash))
                if is_idle and not self._reclaim_clean([block]):
                    self._make_host_room([block], block.pages, block.pages)
                    self._store([block])
                if not (block.ref_count or block.priority) and block_hash in on_host:
                    (self._leaving.add if block.pins else self.device.evict)(block)
        self._copies.send()

    def send(self) -> None:
        """Evicts towards the ready target, and starts the queued transfers. It moves no block."""
        if self.host_tokens is None:
            self._grow_host()
        self._evict_ahead(None)
        self._copies.send()

    def poll(self) -> bool:
        """Starts the transfers that have gathered, and says whether any transfer has finished."""
        self._copies.send()
        finished = self._copies.finished()
        for transfer, blocks in finished:
            for on_device, on_host in blocks:
                self.device.unpin(on_device)
                self.host.unpin(on_host)
            self.copying -= len(transfer.pages)
            size_bytes = len(transfer.pages) * self._layout.page_bytes
            if transfer.to_host:
                self.stored_bytes += size_bytes
            else:
                self.loaded_bytes += size_bytes
                self.arriving.difference_update(on_device for on_device, _ in blocks)
        for block in [block for block in self._leaving if not block.pins]:
            self._leaving.remove(block)
            if not (block.ref_count or block.priority):
                self.device.evict(block)
        return bool(finished)

    def _grow_host(self) -> None:
        """Lets the host tier use the memory that the runner has pinned so far."""
        pages, is_growing = self._runner.host_pages()
        layout, capacity, device = self._layout, self._runner.capacity, self.device
        if not is_growing:
            self.host_tokens = layout.tokens_in(pages)
        if pages > self.host.size:
            self._host_arena.grow_to(pages)
            self.host.policy.size = self.host.policy.max_reserved = pages
            step_blocks = READY_STEPS * blocks_for(capacity.max_step_tokens) + capacity.max_rows
            wanted = min(READY_SHARE * (device.size + pages), step_blocks * layout.growth_pages)
            least = min(2 * sum(layout.block_pages), device.size // 4)
            self._ready_target = max(min(max(int(wanted), least), device.size // 2, pages // 2), 1)
            device.policy.size = device.size - self._ready_target

    def _place(self, block: Block, kept: int) -> bool:
        return self.device.ready >= block.pages + kept and self.device.place(block)

    def _start_loads(self) -> None:
        waiting = self._unplaced_loads
        while waiting:
            target, source = waiting[0]
            if not target.ref_count:  # Its sequences have been aborted or preempted.
                self.arriving.remove(target)
                self.host.release(source, source.priority)
            elif self._place(target, self._for_decodes):
                self._start_load(target, source)
            else:
                return
            waiting.popleft()

    def _start_load(self, target: Block, source: Block) -> None:
        self._copy(target, source, to_host=False)
        self.host.release(source, None)

    def _evict_ahead(self, taker: TenantState | None) -> None:
        """Chooses victims until there will be room for the unplaced blocks and the target."""
        device, target = self.device, self._ready_target
        missing = target + device.unplaced - device.ready - device.draining
        self._for_decodes = target // 2
        while missing > 0:
            is_needed = missing > target
            pages = missing - target if is_needed else missing
            if self._unplaced_loads and not self._is_swapping():
                pages = min(pages, target)  # This is enough to begin a swap, which loses no block.
            victims = device.policy.victims(pages, taker, is_needed=is_needed)
            if not victims:  # The target cannot be met, so nothing should wait for that.
                self._for_decodes = max(min(self._for_decodes, target - missing), 0)
                return
            if not self.host.size:
                missing -= device.make_reclaimable(victims)
            elif pages := self._reclaim_clean(victims) or self._offload(victims, missing):
                missing -= pages
            else:
                return

    def _is_clean(self, block: Block) -> bool:
        """A partly filled block counts as clean, since it is never stored."""
        assert block.hash is not None
        return block.hash in self.host.indexes[block.kind] or is_partial(block.hash)

    def _dirty(self, victims: list[Block]) -> list[Block]:
        """Returns the victims before the first clean one."""
        return list(takewhile(lambda block: not self._is_clean(block), victims))

    def _reclaim_clean(self, victims: list[Block]) -> int:
        """Makes the leading clean victims reclaimable, and their host copies evictable."""
        clean = list(takewhile(self._is_clean, victims))
        for block in clean:
            if on_host := self.host.indexes[block.kind].get(block.hash or b""):
                self.host.set_priority(on_host, block.priority)
        return self.device.make_reclaimable(clean) if clean else 0

    def _offload(self, victims: list[Block], missing: int) -> int:
        """Stores or drops the first dirty victims, and returns their pages, or 0 to wait."""
        blocks = self._dirty(victims)
        pages = sum(block.pages for block in blocks)
        if self._make_host_room(blocks, pages, missing):
            return self._store(blocks)
        # Victims run backwards through a sequence, so storing the last ones keeps a prefix.
        dropped = 0
        while pages > self.host.ready:
            pages -= blocks[dropped].pages
            dropped += 1
        return self.device.make_reclaimable(blocks[:dropped]) + self._store(blocks[dropped:])

    def _make_host_room(self, incoming: list[Block], pages: int, missing: int) -> bool:
        """Evicts host blocks for `incoming` victims, but none of their tenant's that are newer.

        Returns True if the room is there, or if a transfer under way will free some. With False,
        the caller drops the victims that do not fit.
        """
        host, tenant, now = self.host, incoming[0].tenant, self.tenants.now
        if host.ready >= pages:
            return True
        # Draining pages are left for later victims, or a steady flow of loads would delay these.
        # During a swap, the pages that queued loads will vacate need no eviction either.
        vacating = host.held if self._is_swapping() else 0
        wanted = min(pages + host.draining, max(missing, pages) - vacating)
        allowed = min(wanted, host.unheld - host.reserved_for_others(tenant))
        host.policy.count_held(tenant, pages)  # They count towards its share already.
        while (lacking := allowed - host.ready - host.draining) > 0:
            victims = host.policy.victims(lacking, tenant)
            if not victims or (
                victims[0].tenant is tenant
                and priority_of(victims).age(now) < priority_of(incoming).age(now)
            ):
                break
            host.make_reclaimable(victims)
        host.policy.count_held(tenant, -pages)
        return host.ready >= pages or (self.busy and host.draining + host.held > 0)

    def _store(self, victims: list[Block]) -> int:
        """Starts to store as many as the host has memory ready for, and returns their pages."""
        copies = self.host.receive(victims)
        for on_device, on_host in zip(victims, copies, strict=False):
            self._copy(on_device, on_host, to_host=True)
        return self.device.make_reclaimable(victims[: len(copies)]) if copies else 0

    def _is_swapping(self) -> bool:
        """Says whether two full tiers can exchange blocks, so that a load loses none.

        Each load vacates a host page, a store then fills it and vacates a device page, and the next
        load fills that. This needs transfers under way, and enough free pages in the cycle, or a
        long conversation would take too many steps to load. Otherwise the host evicts for stores.
        """
        device, host = self.device, self.host
        on_device = max(device.ready - self._for_decodes, 0) + device.draining
        return self.busy and 4 * (on_device + host.ready + host.draining) >= self._ready_target

    def _copy(self, on_device: Block, on_host: Block, *, to_host: bool) -> None:
        self._copies.add(on_device, on_host, self._host_arena.pages_of(on_host), to_host=to_host)
        on_device.pins += 1
        on_host.pins += 1
        self.copying += on_device.pages

    def _move(self, moved: list[tuple[Block, int]]) -> None:
        self.moved.update(block for block, _ in moved if block.ref_count)
        self._runner.move(
            [(was + at, block.page + at) for block, was in moved for at in range(block.pages)]
        )
