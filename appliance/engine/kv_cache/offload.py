"""KV offload: makes room on the device by storing blocks on the host, and loads them on a hit."""

from collections import deque
from itertools import takewhile

from appliance.engine.kv_cache.arenas import DeviceArena, HostArena
from appliance.engine.kv_cache.block import Block, Standing
from appliance.engine.kv_cache.block_hash import BlockHash, is_tail
from appliance.engine.kv_cache.block_pool import BlockPool
from appliance.engine.kv_cache.copies import CopyQueue
from appliance.engine.kv_cache.eviction import Victims
from appliance.engine.step import Runner
from appliance.engine.tenants import Tenants, TenantState
from appliance.spec.kv_cache import blocks_for

RUNWAY_SHARE = 0.015  # of both tiers: the most that is kept twice
RUNWAY_STEPS = 4  # more than these steps' worth of pages would not help
SHORT_BLOCKS = 4  # a request that needs no more may use up the runway


class OffloadManager:
    """Keeps the two tiers' pools, which hold different blocks except for the runway.

    The runway is the device's next pages to be evicted. They are stored ahead of time, so that a
    running stream can place a block with no wait. Prompts and loads leave half of it to the
    streams, and wait for further stores if they need more.

    A transfer pins both of its blocks, so it is safe whatever becomes of any sequence, and no two
    transfers ever write the same page at once.
    """

    def __init__(self, runner: Runner, tenants: Tenants) -> None:
        self._runner, self.tenants = runner, tenants
        capacity = runner.capacity
        self._layout = layout = capacity.layout
        self._host_arena = HostArena()
        arena = DeviceArena(capacity.device_pages, layout.block_pages, self._move)
        self.device = BlockPool(arena, layout.block_pages, tenants)
        self.host = BlockPool(self._host_arena, layout.block_pages, tenants)
        # What the device keeps for one key's return, another's requests cannot run in. So it keeps
        # at most half, and little where the host has room for as much.
        self.device.policy.size = arena.size
        self.device.policy.max_reserved = arena.size // (
            8 if capacity.host_pages >= arena.size else 2
        )
        self.arriving: set[Block] = set()  # device blocks whose load has not finished
        self.moved: set[Block] = set()  # held blocks that the runner's tables have yet to follow
        self.host_tokens: int | None = None  # once the host's size is settled
        self.copying = 0  # pages
        self.stored_bytes = 0
        self.loaded_bytes = 0
        self._copies = CopyQueue(runner)
        self._unplaced_loads: deque[tuple[Block, Block]] = deque()  # target and source
        self._leaving: set[Block] = set()  # device blocks to evict as soon as they are stored
        self._runway = 0
        self._kept = 0  # the part of the runway that only streams and short requests may use
        self._grow_host()

    @property
    def busy(self) -> bool:
        return bool(self._copies.unfinished)

    def rank(self, kind: int, block_hash: BlockHash, standing: Standing | None) -> None:
        """A block that both tiers have is ranked on the device, and is spare on the host."""
        on_device = self.device.indexes[kind].get(block_hash)
        if on_device:
            self.device.rank(on_device, standing)
        if on_host := self.host.indexes[kind].get(block_hash):
            self.host.rank(on_host, None if on_device else standing)

    def demote_host_copy(self, kind: int, block_hash: BlockHash) -> None:
        """Makes it spare, now that the device holds the block. One that a load awaits is left."""
        if (on_host := self.host.indexes[kind].get(block_hash)) and not on_host.holds:
            self.host.rank(on_host, None)

    def load(self, kind: int, hashes: list[BlockHash]) -> None:
        """Takes a device block for each of these on the host. Call `make_room` afterwards."""
        for block_hash in hashes:
            source = self.host.indexes[kind][block_hash]
            target = self.device.add(source.twin(holds=1))
            self.host.hold(source)
            self.device.publish(target, block_hash)
            self.arriving.add(target)
            if len(hashes) <= SHORT_BLOCKS and self.device.place(target):
                self._start_load(target, source)
            else:
                self._unplaced_loads.append((target, source))

    def place(self, block: Block, *, is_short: bool) -> bool:
        """Places a block for a prompt, unless that has to wait for a transfer."""
        if self.host.size and self._place(block, 0 if is_short else self._kept):
            return True
        self.make_room(block.tenant)
        return self._place(block, 0 if is_short else self._kept)

    def place_for_stream(self, block: Block) -> bool:
        """With no runway left, a stream drops its key's own blocks sooner than wait for a store."""
        device, tenant = self.device, block.tenant
        if not self.host.size:
            self._evict_ahead(tenant)
        while (missing := block.pages - device.ready) > 0:
            victims = device.policy.victims(missing, tenant)
            if victims is None:
                return False
            if not self._demote_clean(victims):
                if victims.blocks[0].tenant is not tenant or victims.standing.is_awaited:
                    return False
                device.demote(self._dirty(victims))
        return device.place(block)

    def make_room(self, taker: TenantState | None = None) -> None:
        """Works towards memory for every unplaced block. This may move blocks on the device."""
        if self.device.unplaced or self._unplaced_loads:
            self._start_loads()
            self._evict_ahead(taker)
            self._start_loads()

    def store_all(self) -> None:
        """Stores every idle block that the host has room for, and then evicts it."""
        self._grow_host()
        for kind, index in enumerate(self.device.indexes):
            for block_hash, block in reversed(list(index.items())):
                if block.standing and not (block.holds or is_tail(block_hash)):
                    victims = Victims([block], block.standing)
                    if not self._demote_clean(victims):
                        self._make_host_room(victims, block.pages, block.pages)
                        self._store(victims)
                if not (block.holds or block.standing) and block_hash in self.host.indexes[kind]:
                    (self._leaving.add if block.pins else self.device.evict)(block)
        self._copies.send()

    def send(self) -> None:
        """Fills the runway, and starts the transfers that have gathered. It moves no block."""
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
            if not (block.holds or block.standing):
                self.device.evict(block)
        return bool(finished)

    def _grow_host(self) -> None:
        """Only memory that is pinned is used, so the tier stays smaller if the rest cannot be."""
        pages, is_growing = self._runner.host_pages()
        layout, capacity, device = self._layout, self._runner.capacity, self.device
        if not is_growing:
            self.host_tokens = layout.tokens_in(pages)
        if pages > self.host.size:
            self._host_arena.grow_to(pages)
            self.host.policy.size = self.host.policy.max_reserved = pages
            step_blocks = RUNWAY_STEPS * blocks_for(capacity.max_step_tokens) + capacity.max_rows
            wanted = min(RUNWAY_SHARE * (device.size + pages), step_blocks * layout.growth_pages)
            least = min(2 * sum(layout.block_pages), device.size // 4)
            self._runway = max(min(max(int(wanted), least), device.size // 2, pages // 2), 1)
            device.policy.size = device.size - self._runway

    def _place(self, block: Block, kept: int) -> bool:
        return self.device.ready >= block.pages + kept and self.device.place(block)

    def _start_loads(self) -> None:
        waiting = self._unplaced_loads
        while waiting:
            target, source = waiting[0]
            if not target.holds:  # its sequences have been aborted or preempted
                self.arriving.remove(target)
                self.host.release(source, source.standing)
            elif self._place(target, self._kept):
                self._start_load(target, source)
            else:
                return
            waiting.popleft()

    def _start_load(self, target: Block, source: Block) -> None:
        self._copy(target, source, to_host=False)
        self.host.release(source, None)

    def _evict_ahead(self, taker: TenantState | None) -> None:
        """Chooses victims until there will be room for the unplaced blocks and for the runway."""
        device, runway = self.device, self._runway
        missing = runway + device.unplaced - device.ready - device.draining
        self._kept = runway // 2
        while missing > 0:
            is_needed = missing > runway
            pages = missing - runway if is_needed else missing
            if self._unplaced_loads and not self._is_swapping():
                pages = min(pages, runway)  # enough to begin a swap, after which nothing is lost
            victims = device.policy.victims(pages, taker, is_needed=is_needed)
            if victims is None:  # the runway stays short, and nothing should wait for it to grow
                self._kept = max(min(self._kept, runway - missing), 0)
                return
            if not self.host.size:
                missing -= device.demote(victims)
            elif pages := self._demote_clean(victims) or self._offload(
                self._dirty(victims), missing
            ):
                missing -= pages
            else:
                return

    def _is_clean(self, block: Block) -> bool:
        """Whether it needs no store, because the host has it or because it is a tail."""
        assert block.hash is not None
        return block.hash in self.host.indexes[block.kind] or is_tail(block.hash)

    def _dirty(self, victims: Victims) -> Victims:
        """The victims before the first clean one."""
        blocks = list(takewhile(lambda block: not self._is_clean(block), victims.blocks))
        return Victims(blocks, victims.standing)

    def _demote_clean(self, victims: Victims) -> int:
        """Demotes those before the first dirty one. Their host copies take their standing."""
        clean = list(takewhile(self._is_clean, victims.blocks))
        for block in clean:
            if on_host := self.host.indexes[block.kind].get(block.hash or b""):
                self.host.rank(on_host, victims.standing)
        return self.device.demote(Victims(clean, victims.standing)) if clean else 0

    def _offload(self, victims: Victims, missing: int) -> int:
        """Stores or drops dirty victims, and returns their pages. 0 means wait for a transfer."""
        blocks, standing = victims
        pages = sum(block.pages for block in blocks)
        if self._make_host_room(victims, pages, missing):
            return self._store(victims)
        # Victims come tail first, so if the host cannot take them all, it gets the last ones.
        dropped = 0
        while pages > self.host.ready:
            pages -= blocks[dropped].pages
            dropped += 1
        pages = self.device.demote(Victims(blocks[:dropped], standing))
        return pages + self._store(Victims(blocks[dropped:], standing))

    def _make_host_room(self, incoming: Victims, pages: int, missing: int) -> bool:
        """Evicts for so many pages. Returns whether they are ready, or are worth waiting for."""
        host, tenant, now = self.host, incoming.blocks[0].tenant, self.tenants.now
        if host.ready >= pages:
            return True
        # What is draining is left to the later victims, or steady loads would hold these up.
        # In a swap, the pages that loads have yet to leave need not be evicted either.
        vacating = host.held if self._is_swapping() else 0
        wanted = min(pages + host.draining, max(missing, pages) - vacating)
        allowed = min(wanted, host.available - host.reserved_from(tenant))
        host.policy.count_held(tenant, pages)  # for its share, they count as there already
        while (lacking := allowed - host.ready - host.draining) > 0:
            victims = host.policy.victims(lacking, tenant)
            if victims is None or (
                victims.blocks[0].tenant is tenant
                and victims.standing.age(now) < incoming.standing.age(now)
            ):
                break
            host.demote(victims)
        host.policy.count_held(tenant, -pages)
        return host.ready >= pages or (self.busy and host.draining + host.held > 0)

    def _store(self, victims: Victims) -> int:
        """Starts to store as many as the host has memory ready for, and returns their pages."""
        copies = self.host.receive(*victims)
        for on_device, on_host in zip(victims.blocks, copies, strict=False):
            self._copy(on_device, on_host, to_host=True)
        stored = Victims(victims.blocks[: len(copies)], victims.standing)
        return self.device.demote(stored) if copies else 0

    def _is_swapping(self) -> bool:
        """Whether stores can wait for the host pages that loads will leave, and so evict nothing.

        With too few pages going round, a long conversation would take too many turns to return.
        """
        device, host = self.device, self.host
        circling = max(device.ready - self._kept, 0) + device.draining + host.ready + host.draining
        return self.busy and 4 * circling >= self._runway

    def _copy(self, on_device: Block, on_host: Block, *, to_host: bool) -> None:
        self._copies.add(on_device, on_host, self._host_arena.pages_of(on_host), to_host=to_host)
        on_device.pins += 1
        on_host.pins += 1
        self.copying += on_device.pages

    def _move(self, moved: list[tuple[Block, int]]) -> None:
        self.moved.update(block for block, _ in moved if block.holds)
        self._runner.move(
            [(was + at, block.page + at) for block, was in moved for at in range(block.pages)]
        )
