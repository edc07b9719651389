"""Allocates host memory on huge pages, which saves the kernels a TLB miss for every 4 KiB."""

import contextlib
import mmap

import torch
from torch import Tensor

from appliance.system import libc

HUGE_PAGE_BYTES = 2 << 20
CHUNK_BYTES = 256 << 20
ALIGNMENT_BYTES = 64
_POPULATE_WRITE = 23  # madvise, from Linux 5.14


def huge_pages(size_bytes: int) -> Tensor:
    """Returns flat uint8 zeros, which take no memory until they are touched."""
    pages = mmap.mmap(-1, size_bytes + HUGE_PAGE_BYTES, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # a kernel without huge pages refuses this advice
        pages.madvise(mmap.MADV_HUGEPAGE)
    memory = torch.frombuffer(pages, dtype=torch.uint8)
    start = -memory.data_ptr() % HUGE_PAGE_BYTES
    return memory[start : start + size_bytes]


def populate(memory: Tensor) -> None:
    """Faults in the memory of `huge_pages`. Other threads may use that memory meanwhile."""
    with contextlib.suppress(OSError):  # an older kernel faults pages in as they are written
        for offset in range(0, len(memory), HUGE_PAGE_BYTES):
            size_bytes = min(HUGE_PAGE_BYTES, len(memory) - offset)
            libc.call("madvise", memory.data_ptr() + offset, size_bytes, _POPULATE_WRITE)


class Arena:
    """Hands out weights back to back, so that small matrices share huge pages."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, size_bytes: int) -> Tensor:
        if size_bytes > len(self._free):
            self._free = huge_pages(max(size_bytes, CHUNK_BYTES))
        taken = self._free[:size_bytes]
        self._free = self._free[size_bytes + -size_bytes % ALIGNMENT_BYTES :]
        return taken
