"""Measures the memory that native code takes, which Python's own counters do not see."""

import ctypes
import resource
from pathlib import Path

PAGE_BYTES = resource.getpagesize()


class _MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo`. Its counts are right up to 2 GiB."""

    _fields_ = (
        ("_before", ctypes.c_int * 4),
        ("mapped", ctypes.c_int),
        ("_between", ctypes.c_int * 2),
        ("in_use", ctypes.c_int),
        ("_after", ctypes.c_int * 2),
    )


_mallinfo = ctypes.CDLL(None).mallinfo
_mallinfo.restype = _MallocInfo


def allocated_bytes() -> int:
    """Returns the bytes that all threads have taken from malloc and not freed."""
    info = _mallinfo()
    return int(info.mapped + info.in_use)


def touched_bytes() -> int:
    """Returns the bytes of all the pages that this thread has faulted in."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt * PAGE_BYTES


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * PAGE_BYTES
