"""One tier's blocks of every kind, with reference counts, an index by hash, and one budget."""

from collections import OrderedDict
from collections.abc import Sequence

from appliance.engine.kv_cache.arenas import PageArena
from appliance.engine.kv_cache.block import UNPLACED, Block, Standing
from appliance.engine.kv_cache.block_hash import BlockHash
from appliance.engine.kv_cache.eviction import EvictionPolicy, Victims
from appliance.engine.tenants import Tenants, TenantState


class BlockPool:
    """All amounts are in pages. A block is in one of four states:

    held      A sequence uses it. It may still be unplaced, until there is memory for it.
    ranked    Nobody uses it, but it has a hash and can be hit. The policy orders these.
    spare     The same, but any new block may overwrite it: the other tier has it too, or it has
              been chosen for eviction, or it is of little use.
    draining  It will be spare as soon as a transfer has ended.

    A new block only ever replaces spare ones. It is for the caller to make enough of them spare.
    """

    def __init__(self, arena: PageArena, block_pages: Sequence[int], tenants: Tenants) -> None:
        self.arena = arena
        self.policy = EvictionPolicy(tenants)
        self.indexes: list[dict[BlockHash, Block]] = [{} for _ in block_pages]  # by kind
        self.held = 0
        self.unplaced = 0  # of those that are held
        self.draining = 0
        self.evictions = 0  # in blocks
        self._block_pages = block_pages
        self._spare: list[OrderedDict[Block, None]] = [OrderedDict() for _ in block_pages]
        self._spare_pages = 0

    @property
    def size(self) -> int:
        return self.arena.size

    @property
    def available(self) -> int:
        """The pages that may still be taken, though some must first be evicted."""
        return self.arena.size - self.held

    @property
    def ready(self) -> int:
        """The pages on which a block can be placed at once: those that are free or spare."""
        return self.arena.free + self._spare_pages

    def held_by(self, tenant: TenantState) -> int:
        return self.policy.partitions[tenant].held

    def reserved_from(self, tenant: TenantState) -> int:
        """The available pages that a tenant should leave, since they are in others' shares."""
        return self.policy.reserved_from(tenant)

    def can_take(self, tenant: TenantState, pages: int) -> bool:
        """Whether it would leave what is reserved. That is counted only if the answer is close."""
        policy, left = self.policy, self.arena.size - self.held - pages
        return left >= 0 and (left >= policy.max_reserved or left >= policy.reserved_from(tenant))

    def take(self, kind: int, tenant: TenantState) -> Block:
        """Holds a new, unplaced block. Its pages must be available."""
        return self.add(Block(kind, self._block_pages[kind], tenant))

    def add(self, block: Block) -> Block:
        """Counts a new block that is held and unplaced."""
        self.held += block.pages
        self.unplaced += block.pages
        self.policy.count_held(block.tenant, block.pages)
        return block

    def place(self, block: Block) -> bool:
        """Gives a held block memory, if enough is ready."""
        if not self._allocate(block):
            return False
        self.unplaced -= block.pages
        return True

    def receive(self, originals: list[Block], standing: Standing) -> list[Block]:
        """Makes ranked blocks for copies of the other tier's, as far as memory is ready."""
        copies = []
        for original in originals:
            assert original.hash is not None
            block = original.twin(holds=0)
            if not self._allocate(block):
                break
            block.hash, block.standing = original.hash, standing
            self.indexes[block.kind][original.hash] = block
            copies.append(block)
        if copies:
            self.policy.add(copies, standing)
        return copies

    def demote(self, victims: Victims) -> int:
        """Makes them spare, or draining while they are pinned. Returns their pages."""
        before = self.policy.ranked
        self.policy.remove(*victims)
        for block in victims.blocks:
            block.standing = None
            self._begin_idling(block)
        return before - self.policy.ranked

    def evict(self, block: Block) -> None:
        """Frees a spare block."""
        del self._spare[block.kind][block]
        self._spare_pages -= block.pages
        self.unpublish(block)
        self.arena.deallocate(block)
        self.evictions += 1

    def publish(self, block: Block, block_hash: BlockHash) -> None:
        """Gives a held block its hash, unless another block has it already."""
        if self.indexes[block.kind].setdefault(block_hash, block) is block:
            block.hash = block_hash

    def unpublish(self, block: Block) -> None:
        if block.hash is not None:
            del self.indexes[block.kind][block.hash]
            block.hash = None

    def hold(self, block: Block) -> None:
        if not block.holds:
            self._end_idling(block)
            self.held += block.pages
            self.policy.count_held(block.tenant, block.pages)
        block.holds += 1

    def release(self, block: Block, standing: Standing | None) -> None:
        """Ends one hold. A block that has contents and a hash stays cached, with this standing."""
        block.holds -= 1
        block.standing = standing if block.hash else None
        if block.holds:
            return
        self.held -= block.pages
        self.policy.count_held(block.tenant, -block.pages)
        if block.page == UNPLACED:
            self.unplaced -= block.pages
            self.unpublish(block)
        else:
            self._begin_idling(block)

    def unpin(self, block: Block) -> None:
        """Ends a transfer's reference, which it took while the block was held or ranked."""
        block.pins -= 1
        if not (block.pins or block.holds or block.standing):
            self.draining -= block.pages
            self._begin_idling(block)

    def rank(self, block: Block, standing: Standing | None) -> None:
        """Puts a block that has a hash after the others of its pace. None makes it spare."""
        if block.holds:
            block.standing = standing
        elif standing or block.standing:
            self._end_idling(block)
            block.standing = standing
            self._begin_idling(block)

    def _allocate(self, block: Block) -> bool:
        """A spare block of its own kind fits best, and so is the first to give way."""
        arena, pages, own = self.arena, block.pages, self._spare[block.kind]
        if own and (arena.free < pages or not arena.has_gap(pages)):
            replaced = own.popitem(last=False)[0]
            self._spare_pages -= pages
            self.evictions += 1
            self.unpublish(replaced)
            arena.replace(replaced, block)
            return True
        if arena.free + self._spare_pages < pages:
            return False
        for spare in self._spare:
            while spare and arena.free < pages:
                self.evict(next(iter(spare)))
        return arena.allocate(block)

    def _begin_idling(self, block: Block) -> None:
        if block.standing:
            self.policy.add((block,), block.standing)
        elif block.pins:
            self.draining += block.pages
        elif block.hash:
            self._spare[block.kind][block] = None
            self._spare_pages += block.pages
        else:
            self.arena.deallocate(block)

    def _end_idling(self, block: Block) -> None:
        if block.standing:
            self.policy.remove((block,), block.standing)
        elif block.pins:
            self.draining -= block.pages
        else:
            del self._spare[block.kind][block]
            self._spare_pages -= block.pages
