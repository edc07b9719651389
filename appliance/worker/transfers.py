"""The blocks of both tiers, and the copies between them."""

from collections import deque
from collections.abc import Iterator, Sequence

from torch import Tensor

from appliance.engine.step import Pool, Transfer
from appliance.worker.device import Device, Event


class Tiers:
    def __init__(self, device: Device, pools: Sequence[Pool]) -> None:
        self._device = device
        # By kind: [blocks, block_bytes].
        self.on_device: list[Tensor] = []
        self._on_host: list[Tensor] = []
        for pool in pools:
            size = pool.kind.block_bytes
            memory = device.device_buffer(pool.device_blocks * size)
            self.on_device.append(memory.view(pool.device_blocks, size))
            self._on_host.append(device.host_buffer(pool.host_blocks * size).view(-1, size))
        # By direction. A stream finishes its copies in order.
        self._in_flight: tuple[deque[tuple[int, Event]], ...] = (deque(), deque())

    def duplicate(self, copies: list[tuple[int, int, int]]) -> None:
        """Copies within the device, in order with the steps."""
        for kind, source, target in copies:
            self._device.compute.copy(self.on_device[kind][target], self.on_device[kind][source])

    def start(self, transfer: Transfer) -> None:
        stream = self._device.to_host if transfer.to_host else self._device.from_host
        # A store must not read a block before its step has written it. A load must not write one
        # while a step of its last owner, who may have been aborted since, is still to run.
        stream.wait(self._device.compute.record())
        for kind, device_block, host_block, count in _runs(transfer.blocks):
            on_device = self.on_device[kind][device_block : device_block + count]
            on_host = self._on_host[kind][host_block : host_block + count]
            if transfer.to_host:
                stream.copy(on_host, on_device)
            else:
                stream.copy(on_device, on_host)
        self._in_flight[transfer.to_host].append((transfer.id, stream.record()))

    def finished(self) -> list[int]:
        ids = []
        for queue in self._in_flight:
            while queue and queue[0][1].done():
                ids.append(queue.popleft()[0])
        return ids


def _runs(blocks: list[tuple[int, int, int]]) -> Iterator[tuple[int, int, int, int]]:
    """Joins blocks that are neighbours in both tiers: (kind, device block, host block, count)."""
    blocks = sorted(blocks)
    first = 0
    for end, (kind, device_block, host_block) in enumerate(blocks, 1):
        if end == len(blocks) or blocks[end] != (kind, device_block + 1, host_block + 1):
            yield *blocks[first], end - first
            first = end
