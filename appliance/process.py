"""What both processes do to themselves: a title, no core dumps, and short socket addresses."""

import contextlib
import ctypes
import os
import resource
from pathlib import Path

_ARGUMENTS_FIELD = 45  # `arg_start` in /proc/PID/stat, counted from the field after the name


def set_title(title: str) -> None:
    """Names this process in `ps` and `top`, as far as the original command line has room."""
    with contextlib.suppress(OSError):  # not every kernel's /proc has these, and it is cosmetic
        Path("/proc/self/comm").write_text(title.split()[0])
        fields = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
        bounds = [int(field) for field in fields[_ARGUMENTS_FIELD : _ARGUMENTS_FIELD + 2]]
        if len(bounds) == 2 and 0 < bounds[0] < bounds[1]:
            start, size = bounds[0], bounds[1] - bounds[0]
            # Python has long since copied its arguments out of this memory.
            ctypes.memmove(start, os.fsencode(title)[: size - 1].ljust(size, b"\0"), size)


def forbid_core_dumps() -> None:
    """A dump would hold prompts and keys. Children inherit both settings."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # The kernel ignores the limit when it pipes dumps to a collector: leave the memory out too.
    with contextlib.suppress(OSError):
        Path("/proc/self/coredump_filter").write_text("0")


def ipc_address(folder_descriptor: int, name: str) -> str:
    """A ZeroMQ address in an open folder, within the 107 bytes of a socket's path at any depth."""
    return f"ipc:///proc/self/fd/{folder_descriptor}/{name}"
