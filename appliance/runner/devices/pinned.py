"""Host memory that the GPU can copy to and from while it computes.

torch's pinned allocator rounds sizes up to a power of two, and pinning tens of gigabytes at once
takes many seconds. So a buffer is mapped at its exact size and pinned piece by piece. The host
tier is pinned on a background thread.
"""

import contextlib
import logging
import mmap
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from appliance.ops import _cuda

PIECE_BYTES = 64 << 20
_ADVICE = "the host tier keeps to what is pinned: lower cache.host_mib, or free some RAM"

log = logging.getLogger(__name__)


class _Buffer:
    def __init__(self, size_bytes: int, piece_bytes: int) -> None:
        pages = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # Not every kernel has huge pages.
            pages.madvise(mmap.MADV_HUGEPAGE)
        self.memory = torch.frombuffer(pages, dtype=torch.uint8)
        self.start = self.memory.data_ptr()
        self.end = self.start + size_bytes
        self.pieces = range(self.start, self.end, piece_bytes)
        self.pinned: dict[int, int] = {}  # the address that kernels know each piece by
        self.is_pinning = True

    def pin(self, piece: int) -> None:
        self.pinned[piece] = _cuda.pin(piece, min(self.pieces.step, self.end - piece))

    @property
    def pinned_bytes(self) -> int:
        return min(len(self.pinned) * self.pieces.step, self.end - self.start)


class PinnedMemory:
    """Allocates pinned host buffers, which last as long as this object does."""

    def __init__(self, device_index: int) -> None:
        self._device_index = device_index
        self._buffers: list[_Buffer] = []
        self._pinners: list[threading.Thread] = []
        self._closing = threading.Event()
        # This runs at exit too, since Python would end a thread inside native code, which aborts.
        stop = weakref.finalize(self, _stop, self._pinners, self._closing)
        weakref.finalize(self, _release, self._buffers, stop, torch.cuda.synchronize).atexit = False

    def allocate(self, size_bytes: int) -> Tensor:
        if size_bytes == 0:
            return torch.empty(0, dtype=torch.uint8)
        return self._allocate(size_bytes, PIECE_BYTES).memory

    def allocate_mapped(self, size_bytes: int) -> tuple[Tensor, int]:
        """Returns memory that a kernel can read as one array, and its address for kernels."""
        buffer = self._allocate(size_bytes, piece_bytes=size_bytes)
        return buffer.memory, buffer.pinned[buffer.start]

    def allocate_in_background(self, size_bytes: int) -> Tensor:
        if size_bytes == 0:
            return torch.empty(0, dtype=torch.uint8)
        buffer = _Buffer(size_bytes, PIECE_BYTES)
        self._buffers.append(buffer)
        pin_all = partial(_pin_all, buffer, self._device_index, self._closing)
        if len(buffer.pieces) == 1:
            pin_all()
        else:
            self._pinners.append(threading.Thread(target=pin_all, name="pinner", daemon=True))
            self._pinners[-1].start()
        return buffer.memory

    def progress(self, memory: Tensor) -> tuple[int, bool]:
        """Returns how many of its first bytes are pinned, and whether more may follow."""
        for buffer in self._buffers:
            if buffer.start == memory.data_ptr():
                is_pinning = buffer.is_pinning  # Read this first, or a piece could be missed.
                return buffer.pinned_bytes, is_pinning
        return 0, False

    def runs(self, address: int, size_bytes: int) -> Iterator[tuple[int, int, int]]:
        """Yields (offset, size, address for kernels), since no copy may span two pieces."""
        end = address + size_bytes
        for buffer in self._buffers:
            if buffer.start <= address and end <= buffer.start + buffer.pinned_bytes:
                step = buffer.pieces.step
                for piece in range(address - (address - buffer.start) % step, end, step):
                    start = max(piece, address)
                    size = min(piece + step, end) - start
                    yield start - address, size, buffer.pinned[piece] + start - piece
                return
        raise ValueError("the host side of a copy is not in pinned memory")

    def _allocate(self, size_bytes: int, piece_bytes: int) -> _Buffer:
        buffer = _Buffer(size_bytes, piece_bytes)
        self._buffers.append(buffer)
        for piece in buffer.pieces:
            buffer.pin(piece)
        return buffer


def _pin_all(buffer: _Buffer, device_index: int, closing: threading.Event) -> None:
    try:
        _cuda.use_device(device_index)
        for piece in buffer.pieces:
            if closing.is_set():
                return
            buffer.pin(piece)
    except RuntimeError as error:
        fields = {"error": str(error), "pinned_mib": buffer.pinned_bytes >> 20, "hint": _ADVICE}
        log.warning("host_pinning_failed", extra=fields)
    finally:
        buffer.is_pinning = False


def _stop(pinners: list[threading.Thread], closing: threading.Event) -> None:
    closing.set()
    for pinner in pinners:
        if pinner is not threading.current_thread():
            pinner.join()


def _release(
    buffers: list[_Buffer], stop: Callable[[], None], wait_for_copies: Callable[[], None]
) -> None:
    stop()
    wait_for_copies()
    for buffer in buffers:
        for piece in buffer.pinned:
            _cuda.unpin(piece)
