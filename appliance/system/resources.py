"""Finds the RAM and the cores that this process may use, given the machine and its cgroups."""

import ctypes
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

MIB = 1 << 20
# Above `memory.high` the kernel kills nothing, but it slows the group almost to a stop.
_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")


def release_freed_ram() -> None:
    """Makes glibc return freed memory to the system. With another libc it does nothing."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def free_ram_bytes(root: Path = Path("/")) -> int:
    """Returns the available RAM, or what is left under a cgroup's limit if that is less."""
    free = int(psutil.virtual_memory().available)
    for group in _cgroups("memory", root):
        settings = [word for name in _MEMORY_LIMITS for word in _words(group / name)]
        if limits := [int(word) for word in settings if word.isdigit()]:
            words = _words(group / "memory.stat")
            stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            # The page cache is charged to the group too, but the kernel can reclaim it.
            used = sum(stat.get(key, 0) for key in ("anon", "shmem", "total_rss", "total_shmem"))
            free = min(free, min(limits) - used)
    return max(free, 0)


def usable_cores(root: Path = Path("/")) -> int:
    """Returns the physical cores in the affinity mask, or the cgroup's quota if that is less."""
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({_words(root / topology.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})
    for group in _cgroups("cpu", root):
        quota = _words(group / "cpu.max") or (
            _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        )
        if len(quota) == 2 and quota[0].isdigit():
            # This rounds down, because the kernel throttles all threads once the quota is used up.
            cores = min(cores, max(math.floor(int(quota[0]) / int(quota[1])), 1))
    return cores


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """Yields this process's cgroups and their ancestors, for both cgroup v2 and v1."""
    for line in _words(root / "proc/self/cgroup", separator="\n"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            mount = root / "sys/fs/cgroup" / controllers
            yield from (mount / folder for folder in (group, *group.parents))


def _words(file: Path, separator: str | None = None) -> tuple[str, ...]:
    """Returns a file's words, or none if this kernel or controller does not have the file."""
    try:
        return tuple(filter(None, file.read_text().split(separator)))
    except FileNotFoundError:
        return ()
