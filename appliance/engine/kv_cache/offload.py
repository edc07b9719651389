"""KV offload: moves blocks to the host tier as the device evicts them, and back on a hit."""

from collections import OrderedDict

from appliance.capacity.pools import PoolSize, tokens_held
from appliance.engine.kv_cache.block_hash import BlockHash, is_tail
from appliance.engine.kv_cache.block_pool import BlockPool
from appliance.engine.kv_cache.copies import CopyQueue
from appliance.engine.kv_cache.returns import IN_USE, Standing
from appliance.engine.step import Runner, Transfer
from appliance.engine.tenants import Tenant, Tenants
from appliance.spec.kv_cache import blocks_for

RUNWAY_SHARE = 0.05  # of both tiers: the most that is kept twice
RUNWAY_STEPS = 4  # more than these steps' worth of blocks would not help
SHORT_BLOCKS = 4  # a request that needs no more may use up the runway


class TieredPool:
    """The device's and the host's pool for one kind of layer state.

    The tiers hold different blocks, but for the runway: the device's next blocks to be evicted are
    written behind, so that taking one needs no wait.
    """

    def __init__(self, number: int, size: PoolSize, step_blocks: int, tenants: Tenants) -> None:
        self.number = number
        self.kind = size.kind
        # What the device keeps for one key's return, another's requests cannot run in. So it keeps
        # at most half, and little where the host has room for as much.
        reserved = size.device_blocks // (8 if size.host_blocks >= size.device_blocks else 2)
        self.device = BlockPool(size.device_blocks, reserved, tenants)
        self.host = BlockPool(0, 0, tenants)
        self.runway = 0
        self._step_blocks = step_blocks
        # By block, the last transfer that uses it. Whatever writes to the block must follow that.
        self.device_transfers: dict[int, int] = {}
        self.host_transfers: dict[int, int] = {}
        self.arriving: dict[int, int] = {}  # device block: the load that is filling it
        self.leaving: set[int] = set()  # device blocks that are being written behind
        # Host blocks that are being loaded from. A store may follow the load, and replace one.
        self.vacated: OrderedDict[int, None] = OrderedDict()

    def grow_host(self, blocks: int) -> None:
        self.host.grow_to(blocks)
        share = int(RUNWAY_SHARE * (self.device.size + blocks))
        most = min(share, RUNWAY_STEPS * self._step_blocks, self.device.size // 2, blocks // 2)
        self.runway = max(most, 1)

    @property
    def can_swap(self) -> bool:
        """With fewer blocks at a time, a long conversation would take too many turns to return."""
        return len(self.vacated) >= max(self.runway // 2, 1)

    def rank(self, block_hash: BlockHash, standing: Standing) -> None:
        """A block that both tiers have counts on the device, and is spare on the host."""
        self.host.rank(block_hash, None if self.device.rank(block_hash, standing) else standing)


class OffloadManager:
    """A transfer pins both of its blocks, so it is safe whatever becomes of any sequence.

    The books run ahead of the copies: a target has its hash from the start, and a source may have
    its next owner. That comes true since each use of a block follows its last transfer.
    """

    def __init__(self, runner: Runner, tenants: Tenants) -> None:
        self._runner, self._tenants = runner, tenants
        capacity = runner.capacity
        step_blocks = blocks_for(capacity.max_step_tokens) + capacity.max_rows // RUNWAY_STEPS
        self.pools = [
            TieredPool(number, size, step_blocks, tenants)
            for number, size in enumerate(capacity.pools)
        ]
        self._copies = CopyQueue(runner)
        self._is_host_growing = True
        self.host_tokens: int | None = None  # once its size is settled
        self.stored_bytes = 0
        self.loaded_bytes = 0
        self._grow_host()

    @property
    def busy(self) -> bool:
        return bool(self._copies.unfinished)

    def take(self, pool: TieredPool, tenant: Tenant, count: int) -> list[int]:
        """Holds available device blocks, which must not be written before their `device_transfers`.

        Half of the runway is left to the running sequences, which do not wait.
        """
        kept = 0 if count <= SHORT_BLOCKS else pool.runway // 2
        # Victims come tail first. If the host cannot take them all, it should get the last ones.
        room = pool.host.available + len(pool.vacated)
        return [self._take(pool, tenant, kept, saves=left <= room) for left in range(count, 0, -1)]

    def take_for_stream(self, pool: TieredPool, tenant: Tenant) -> int:
        """With no runway left it drops a block that it may, sooner than wait for its store."""
        if pool.device.ready:
            return pool.device.take(tenant)
        return self._evict(pool, tenant, saves=False)

    def take_at_once(self, pool: TieredPool, tenant: Tenant) -> int | None:
        """A block that the step being made can write to, if there is one to be had."""
        device = pool.device
        if not device.can_take(tenant, 1):
            return None
        if device.ready or not pool.host.size:
            return device.take(tenant)
        victim = device.victim(tenant)
        return device.take(tenant, victim) if _may_drop(pool, victim, tenant) else None

    def load(self, pool: TieredPool, hashes: list[BlockHash], tenant: Tenant) -> None:
        """Brings these from the host into new device blocks, which the caller then holds.

        Where the host is full too, the two tiers swap blocks, half a runway at a time.
        """
        device, host = pool.device, pool.host
        sources = [host.index[block_hash] for block_hash in hashes]
        for source in sources:
            host.hold(source)  # or a victim might replace it
        kept = 0 if len(hashes) <= SHORT_BLOCKS else pool.runway // 2
        for block_hash, source in zip(hashes, sources, strict=True):
            target = self._take(pool, tenant, kept if host.ready or pool.can_swap else 0)
            device.publish(target, block_hash)
            pool.arriving[target] = self._copy(pool, target, source, to_host=False)
            host.rank(block_hash, None)
            host.release(source)
            pool.vacated[source] = None

    def store_all(self) -> None:
        """Stores every idle block that the host has room for, and drops it from the device."""
        self._grow_host()
        for pool in self.pools:
            device = pool.device
            for block_hash, block in list(device.index.items()):
                if device.is_idle(block):
                    if device.standings[block]:
                        self._save(pool, block)
                    if block_hash in pool.host.index:
                        device.release(device.take(device.owner(block), block))
        self._copies.send()

    def end_start(self) -> None:
        """A sequence has all its blocks."""
        self._copies.close()

    def send(self) -> None:
        """Fills the runways, and starts what has gathered."""
        if self._is_host_growing:
            self._grow_host()
        for pool in self.pools:
            if (missing := pool.runway - len(pool.leaving) - pool.device.ready) > 0:
                self._write_behind(pool, missing)
        self._copies.send()

    def poll(self) -> list[int]:
        """Sends what has gathered, and returns the ids of the transfers that have finished."""
        self._copies.send()
        finished = []
        for transfer in self._copies.finished():
            self._finish(transfer)
            finished.append(transfer.id)
        return finished

    def _grow_host(self) -> None:
        """Only memory that is pinned is used, so the tier stays smaller if the rest cannot be."""
        usable, self._is_host_growing = self._runner.host_blocks()
        for pool, blocks in zip(self.pools, usable, strict=True):
            if blocks > pool.host.size:
                pool.grow_host(blocks)
        if not self._is_host_growing:
            sizes = [PoolSize(pool.kind, pool.device.size, pool.host.size) for pool in self.pools]
            self.host_tokens = tokens_held(sizes)[1]

    def _take(self, pool: TieredPool, tenant: Tenant, kept: int, *, saves: bool = True) -> int:
        device = pool.device
        ready = device.ready
        if ready > kept or not pool.host.size or (ready and not device.can_take(tenant, ready + 1)):
            return device.take(tenant)
        return self._evict(pool, tenant, saves=saves)

    def _evict(self, pool: TieredPool, tenant: Tenant, *, saves: bool) -> int:
        device = pool.device
        victim = device.victim(tenant)
        is_clean = device.hashes[victim] in pool.host.index
        if saves or is_clean or not _may_drop(pool, victim, tenant):
            self._save(pool, victim)
        return device.take(tenant, victim)

    def _write_behind(self, pool: TieredPool, count: int) -> None:
        self._copies.close()  # these must not hold up a sequence that waits for its own
        for block in pool.device.next_victims(count, pool.device.size - pool.runway):
            if self._save(pool, block):
                pool.leaving.add(block)
            pool.device.rank(pool.device.hashes[block] or b"", None)

    def _save(self, pool: TieredPool, block: int) -> bool:
        """Gives a ranked block's place to the host, if it earns one. Whether that takes a copy."""
        device, host = pool.device, pool.host
        block_hash, standing = device.hashes[block], device.standings[block]
        assert block_hash is not None
        assert standing is not None
        if is_tail(block_hash) or host.rank(block_hash, standing):
            return False
        target = self._host_block(pool, device.owner(block), standing)
        if target is None:
            return False
        host.publish(target, block_hash)
        self._copy(pool, block, target, to_host=True)
        host.release(target)
        host.rank(block_hash, standing)
        return True

    def _host_block(self, pool: TieredPool, owner: Tenant, standing: Standing) -> int | None:
        host = pool.host
        if host.ready:
            return host.take(owner)
        if pool.can_swap or (pool.vacated and not host.held):  # no more loads will follow it
            return host.take(owner, pool.vacated.popitem(last=False)[0])
        if not host.can_take(owner, 1):
            return self._displace_a_store(pool, owner)
        victim, now = host.victim(owner), self._tenants.now
        if host.owner(victim) is owner:
            if (displaced := self._displace_a_store(pool, owner)) is not None:
                return displaced
            if (weakest := host.standings[victim]) and weakest.worth(now) > standing.worth(now):
                return None
        return host.take(owner, victim)

    def _displace_a_store(self, pool: TieredPool, owner: Tenant) -> int | None:
        """A key within its share gets a block even while another's stores pin all the others."""
        host = pool.host
        for block in () if host.has_its_share(owner) else pool.host_transfers:
            if host.has_its_share(host.owner(block)) and not host.is_held(block):
                pool.vacated.pop(block, None)
                return host.take(owner, block)
        return None

    def _copy(self, pool: TieredPool, on_device: int, on_host: int, *, to_host: bool) -> int:
        earlier = pool.device_transfers.get(on_device), pool.host_transfers.get(on_host)
        follows = {transfer for transfer in earlier if transfer is not None}
        transfer = self._copies.add((pool.number, on_device, on_host), follows, to_host=to_host)
        pool.device_transfers[on_device] = pool.host_transfers[on_host] = transfer
        if to_host and on_device in pool.device.drafted:
            pool.host.drafted.add(on_host)
        elif not to_host and on_host in pool.host.drafted:
            pool.device.drafted.add(on_device)
        pool.device.pin(on_device)
        pool.host.pin(on_host)
        return transfer

    def _finish(self, transfer: Transfer) -> None:
        # Blocks become idle in the order of eviction: a store has the tail first, and a load last.
        for kind, on_device, on_host in transfer.blocks[:: 1 if transfer.to_host else -1]:
            pool = self.pools[kind]
            pool.device.unpin(on_device)
            pool.host.unpin(on_host)
            if pool.device_transfers.get(on_device) == transfer.id:
                del pool.device_transfers[on_device]
            if pool.host_transfers.get(on_host) == transfer.id:
                del pool.host_transfers[on_host]
            if transfer.to_host:
                self.stored_bytes += pool.kind.block_bytes
                pool.leaving.discard(on_device)
            else:
                self.loaded_bytes += pool.kind.block_bytes
                pool.arriving.pop(on_device, None)
                pool.vacated.pop(on_host, None)


def _may_drop(pool: TieredPool, block: int, tenant: Tenant) -> bool:
    """Not another key's block, nor a preempted sequence's or a shared prefix's."""
    standing = pool.device.standings[block]
    return pool.device.owner(block) is tenant and not (standing and standing.habit is IN_USE)
