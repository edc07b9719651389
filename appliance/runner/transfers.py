"""The memory of the device and host tiers, and the copies of pages between and within them."""

from collections import deque
from collections.abc import Iterator
from itertools import islice

from torch import Tensor

from appliance.capacity.pools import Capacity
from appliance.engine.step import Transfer
from appliance.runner.devices.interface import Device, Event, Stream

# A GPU's stream takes about a thousand operations, and then blocks the thread that enqueues them.
MOST_ENQUEUED = 640
BATCH_COPIES = 128

Copy = tuple[Tensor, Tensor]  # target, source


class _CopyFeeder:
    """Feeds the copies of one direction to their stream in batches, which finish in order."""

    def __init__(self, stream: Stream) -> None:
        self.finished: list[int] = []
        self._stream = stream
        self._waiting: deque[tuple[int, Event, Iterator[Copy]]] = deque()
        # Each has its size, and the id of the transfer that it completes.
        self._batches: deque[tuple[Event, int, int | None]] = deque()
        self._enqueued = 0

    def add(self, transfer_id: int, after: Event, copies: Iterator[Copy]) -> None:
        self._waiting.append((transfer_id, after, copies))
        self.advance()

    def advance(self) -> None:
        while True:
            if self._batches and self._batches[0][0].done():
                _, size, ended = self._batches.popleft()
                self._enqueued -= size
                self.finished += [] if ended is None else [ended]
            elif self._waiting and self._enqueued < MOST_ENQUEUED:
                self._enqueue_batch()
            else:
                return

    def _enqueue_batch(self) -> None:
        transfer_id, after, copies = self._waiting[0]
        self._stream.wait(after)
        batch = list(islice(copies, BATCH_COPIES))
        for target, source in batch:
            self._stream.copy(target, source)
        ended = len(batch) < BATCH_COPIES
        if ended:
            self._waiting.popleft()
        size = len(batch) + 2  # The wait and the event count too.
        self._batches.append((self._stream.record(), size, transfer_id if ended else None))
        self._enqueued += size


class KVStorage:
    """Every kind of layer state sees the device's memory as an array of its own blocks."""

    def __init__(self, device: Device, capacity: Capacity) -> None:
        self._device = device
        page_bytes = capacity.layout.page_bytes
        self._device_pages, self._host_pages = (
            allocate(pages * page_bytes).view(pages, page_bytes)
            for allocate, pages in (
                (device.device_buffer, capacity.device_pages),
                (device.host_tier, capacity.host_pages),
            )
        )
        # By kind: [blocks, bytes of a block and its padding].
        self.on_device = [
            self._device_pages[: capacity.device_pages // pages * pages].view(
                -1, pages * page_bytes
            )
            for pages in capacity.layout.block_pages
        ]
        self._loads, self._stores = _CopyFeeder(device.from_host), _CopyFeeder(device.to_host)

    def host_pages(self) -> tuple[int, bool]:
        size_bytes, is_growing = self._device.usable_bytes(self._host_pages)
        return size_bytes // self._host_pages.shape[1], is_growing

    def move(self, pages: list[tuple[int, int]]) -> None:
        for source, target in _runs(pages):
            self._device.compute.copy(self._device_pages[target], self._device_pages[source])

    def duplicate(self, copies: list[tuple[int, int, int]]) -> None:
        """Copies blocks within the device, in order with the steps."""
        for kind, source, target in copies:
            self._device.compute.copy(self.on_device[kind][target], self.on_device[kind][source])

    def start(self, transfer: Transfer) -> None:
        # A store must not read a block before its step has written it. A load must not write one
        # while a step that used it for another sequence has yet to run.
        feeder = self._stores if transfer.to_host else self._loads
        feeder.add(transfer.id, self._device.compute.record(), self._copies(transfer))

    def finished(self) -> list[int]:
        """Returns the finished transfers.

        It also enqueues further copies, so call it for as long as any transfer is under way.
        """
        ids = []
        for feeder in (self._loads, self._stores):
            feeder.advance()
            ids += feeder.finished
            feeder.finished.clear()
        return ids

    def _copies(self, transfer: Transfer) -> Iterator[Copy]:
        for device_run, host_run in _runs(transfer.pages):
            on_device, on_host = self._device_pages[device_run], self._host_pages[host_run]
            yield (on_host, on_device) if transfer.to_host else (on_device, on_host)


def _runs(pages: list[tuple[int, int]]) -> Iterator[tuple[slice, slice]]:
    """Joins pairs of pages that are adjacent on both sides, so that they take one copy."""
    pages = sorted(pages)
    first = 0
    for end, (left, right) in enumerate(pages, 1):
        if end == len(pages) or pages[end] != (left + 1, right + 1):
            yield slice(pages[first][0], left + 1), slice(pages[first][1], right + 1)
            first = end
