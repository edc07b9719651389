"""Gives the memory of large requests back to the system, which glibc would otherwise keep."""

import asyncio
import ctypes
from collections.abc import Callable

from appliance.system.resources import release_freed_ram

TRIM_SECONDS = 5
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # from malloc.h


def tune_allocator() -> None:
    """Call it before any thread starts. Another libc has no such settings, nor the need."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_ARENA_MAX, 1)  # a thread's own arena keeps its high-water mark
        mallopt(_MMAP_THRESHOLD, 1 << 20)  # it would grow to the size of the largest body
        mallopt(_TRIM_THRESHOLD, 4 << 20)


async def trim_when_idle(is_idle: Callable[[], bool]) -> None:
    while True:
        await asyncio.sleep(TRIM_SECONDS)
        if is_idle():
            release_freed_ram()
