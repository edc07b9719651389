"""Host memory on huge pages, which spare the kernels a TLB miss for every 4 KiB that they read."""

import contextlib
import ctypes
import mmap

import torch
from torch import Tensor

HUGE_PAGE_BYTES = 2 << 20
CHUNK_BYTES = 256 << 20
ALIGNMENT_BYTES = 64
_POPULATE_WRITE = 23  # madvise, from Linux 5.14


def huge_pages(size_bytes: int) -> Tensor:
    """Flat uint8 zeros, which take no memory until they are touched."""
    pages = mmap.mmap(-1, size_bytes + HUGE_PAGE_BYTES, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # advice that a kernel without huge pages refuses
        pages.madvise(mmap.MADV_HUGEPAGE)
    memory = torch.frombuffer(pages, dtype=torch.uint8)
    start = -memory.data_ptr() % HUGE_PAGE_BYTES
    return memory[start : start + size_bytes]


def populate(memory: Tensor) -> None:
    """Takes the page faults of `huge_pages` memory now. Others may use it meanwhile."""
    madvise = ctypes.CDLL(None).madvise  # the one of `mmap` would hold the GIL
    madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    for offset in range(0, len(memory), HUGE_PAGE_BYTES):
        size_bytes = min(HUGE_PAGE_BYTES, len(memory) - offset)
        if madvise(memory.data_ptr() + offset, size_bytes, _POPULATE_WRITE):
            return  # an older kernel: each page comes when it is first written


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
