"""Gives the memory of large requests back to the system, which glibc would otherwise keep."""

import asyncio
import ctypes
from collections.abc import Callable

from appliance.system.resources import release_freed_ram

TRIM_SECONDS = 5
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # from malloc.h


def tune_allocator() -> None:
    """Call it before any thread starts. It does nothing unless the libc is glibc."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_ARENA_MAX, 1)  # an arena for each thread would never shrink
        mallopt(_MMAP_THRESHOLD, 1 << 20)  # otherwise it grows to the size of the largest body
        mallopt(_TRIM_THRESHOLD, 4 << 20)


async def trim_when_idle(is_idle: Callable[[], bool]) -> None:
    while True:
        await asyncio.sleep(TRIM_SECONDS)
        if is_idle():
            release_freed_ram()
