"""One tier's blocks of every kind, with their reference counts and an index by hash."""

from collections import OrderedDict
from collections.abc import Sequence

from appliance.engine.kv_cache.arenas import DeviceArena, HostArena
from appliance.engine.kv_cache.block import UNPLACED, Block, EvictionPriority
from appliance.engine.kv_cache.block_hash import BlockHash
from appliance.engine.kv_cache.eviction import EvictionPolicy
from appliance.engine.tenants import Tenants, TenantState


class BlockPool:
    """All amounts are in pages. A block is in one of four states:

    held         A sequence uses it. It may still be unplaced, until there is memory for it.
    evictable    Nobody holds it, and it stays cached under its hash. `policy` orders these blocks.
    reclaimable  It can still be hit, but any new block may overwrite it. Either the other tier has
                 it too, or it has been chosen for eviction, or it is unlikely to be hit.
    draining     It becomes reclaimable as soon as a transfer that uses it has ended.

    A new block only replaces reclaimable ones. `OffloadManager` sees to it that there are enough.
    """

    def __init__(
        self, arena: DeviceArena | HostArena, block_pages: Sequence[int], tenants: Tenants
    ) -> None:
        self.arena = arena
        self.policy = EvictionPolicy(tenants)
        self.indexes: list[dict[BlockHash, Block]] = [{} for _ in block_pages]  # by kind
        self.held = 0
        self.unplaced = 0  # the part of `held` that has no memory yet
        self.draining = 0
        self.evictions = 0  # in blocks
        self._block_pages = block_pages
        self._reclaimable: list[OrderedDict[Block, None]] = [OrderedDict() for _ in block_pages]
        self._reclaimable_pages = 0

    @property
    def size(self) -> int:
        return self.arena.size

    @property
    def unheld(self) -> int:
        """The pages that may still be taken, though some must first be evicted."""
        return self.arena.size - self.held

    @property
    def ready(self) -> int:
        """The pages on which a block can be placed at once: those that are free or reclaimable."""
        return self.arena.free + self._reclaimable_pages

    def held_by(self, tenant: TenantState) -> int:
        return self.policy.partitions[tenant].held

    def reserved_for_others(self, tenant: TenantState) -> int:
        """Returns the unheld pages that have other tenants' cache, within their shares."""
        return self.policy.reserved_for_others(tenant)

    def can_take(self, tenant: TenantState, pages: int) -> bool:
        """Says whether a tenant can take these pages and leave what is reserved for the others."""
        policy, left = self.policy, self.arena.size - self.held - pages
        return left >= 0 and (
            left >= policy.max_reserved or left >= policy.reserved_for_others(tenant)
        )

    def take(self, kind: int, tenant: TenantState) -> Block:
        """Returns a new block that is held and unplaced. So many pages must be unheld."""
        return self.add(Block(kind, self._block_pages[kind], tenant))

    def add(self, block: Block) -> Block:
        """Counts a new block that is held and unplaced."""
        self.held += block.pages
        self.unplaced += block.pages
        self.policy.count_held(block.tenant, block.pages)
        return block

    def place(self, block: Block) -> bool:
        """Gives a held block memory, if enough is ready."""
        if is_placed := self._allocate(block):
            self.unplaced -= block.pages
        return is_placed

    def receive(self, originals: list[Block]) -> list[Block]:
        """Makes evictable blocks for copies of the other tier's, as far as memory is ready."""
        copies = []
        for original in originals:
            assert original.hash is not None
            block = original.twin(ref_count=0)
            if not self._allocate(block):
                break
            block.hash, block.priority = original.hash, original.priority
            self.indexes[block.kind][original.hash] = block
            copies.append(block)
        if copies:
            self.policy.add(copies)
        return copies

    def make_reclaimable(self, victims: list[Block]) -> int:
        """Makes evictable blocks reclaimable, or draining if pinned, and returns their pages."""
        before = self.policy.evictable
        self.policy.remove(victims)
        for block in victims:
            block.priority = None
            self._begin_idling(block)
        return before - self.policy.evictable

    def evict(self, block: Block) -> None:
        """Frees a reclaimable block."""
        self._drop(block)
        self.arena.deallocate(block)

    def publish(self, block: Block, block_hash: BlockHash) -> None:
        """Gives a held block its hash, unless another block has it already."""
        if self.indexes[block.kind].setdefault(block_hash, block) is block:
            block.hash = block_hash

    def unpublish(self, block: Block) -> None:
        if block.hash is not None:
            del self.indexes[block.kind][block.hash]
            block.hash = None

    def hold(self, block: Block) -> None:
        if not block.ref_count:
            self._end_idling(block)
            self.held += block.pages
            self.policy.count_held(block.tenant, block.pages)
        block.ref_count += 1

    def release(self, block: Block, priority: EvictionPriority | None) -> None:
        """Ends one hold. A block that has a hash stays cached, with this priority."""
        block.ref_count -= 1
        block.priority = priority if block.hash else None
        if block.ref_count:
            return
        self.held -= block.pages
        self.policy.count_held(block.tenant, -block.pages)
        if block.page == UNPLACED:
            self.unplaced -= block.pages
            self.unpublish(block)
        else:
            self._begin_idling(block)

    def unpin(self, block: Block) -> None:
        """Ends a transfer's pin, which it took while the block was held or evictable."""
        block.pins -= 1
        if not (block.pins or block.ref_count or block.priority):
            self.draining -= block.pages
            self._begin_idling(block)

    def set_priority(self, block: Block, priority: EvictionPriority | None) -> None:
        """Gives a hashed block a new place in the order of eviction. None makes it reclaimable."""
        if block.ref_count:
            block.priority = priority
        elif priority or block.priority:
            self._end_idling(block)
            block.priority = priority
            self._begin_idling(block)

    def _allocate(self, block: Block) -> bool:
        """Unless there is a gap, it prefers to overwrite a reclaimable block of the same kind."""
        arena, pages, own = self.arena, block.pages, self._reclaimable[block.kind]
        if own and (arena.free < pages or not arena.has_gap(pages)):
            self._drop(replaced := next(iter(own)))
            arena.replace(replaced, block)
            return True
        if arena.free + self._reclaimable_pages < pages:
            return False
        for reclaimable in self._reclaimable:
            while reclaimable and arena.free < pages:
                self.evict(next(iter(reclaimable)))
        return arena.allocate(block)

    def _drop(self, block: Block) -> None:
        """Takes a reclaimable block out of the cache, and leaves its pages allocated."""
        assert block.hash is not None
        del self._reclaimable[block.kind][block], self.indexes[block.kind][block.hash]
        block.hash = None
        self._reclaimable_pages -= block.pages
        self.evictions += 1

    def _begin_idling(self, block: Block) -> None:
        if block.priority:
            self.policy.add((block,))
        elif block.pins:
            self.draining += block.pages
        elif block.hash:
            self._reclaimable[block.kind][block] = None
            self._reclaimable_pages += block.pages
        else:
            self.arena.deallocate(block)

    def _end_idling(self, block: Block) -> None:
        if block.priority:
            self.policy.remove((block,))
        elif block.pins:
            self.draining -= block.pages
        else:
            del self._reclaimable[block.kind][block]
            self._reclaimable_pages -= block.pages
