"""Sets up the current process: its standard streams, its title and its core dumps."""

import contextlib
import ctypes
import os
import resource
import signal
import sys
from pathlib import Path

from appliance.system.libc import call

_SET_PARENT_DEATH_SIGNAL = 1
# This is the index of `arg_start` in /proc/PID/stat, counted from the field after the name.
_ARGUMENTS_FIELD = 45


def reset_inherited_state() -> None:
    """Resets inherited state that would break this process. Call it before anything else."""
    for name in ("stdin", "stdout", "stderr"):
        # The stream is closed, so a socket could get its descriptor.
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), "r+", closefd=False))
    os.umask(os.umask(0) & 0o077)  # The umask may deny access to others, but not to the owner.
    # If SIGCHLD stayed ignored, the exit statuses of children would be lost.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def set_title(title: str) -> None:
    """Names this process in `ps` and `top`, as far as the original command line has room."""
    # Not every kernel has these files, and the title is cosmetic.
    with contextlib.suppress(OSError):
        Path("/proc/self/comm").write_text(title.split()[0])
        fields = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
        bounds = [int(field) for field in fields[_ARGUMENTS_FIELD : _ARGUMENTS_FIELD + 2]]
        if len(bounds) == 2 and 0 < bounds[0] < bounds[1]:
            start, size = bounds[0], bounds[1] - bounds[0]
            # Python has long since copied its arguments out of this memory.
            ctypes.memmove(start, os.fsencode(title)[: size - 1].ljust(size, b"\0"), size)


def forbid_core_dumps() -> None:
    """Disables core dumps, which would hold prompts and keys. Child processes inherit this."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # The kernel ignores the limit when it pipes dumps to a collector: leave the memory out too.
    with contextlib.suppress(OSError):
        Path("/proc/self/coredump_filter").write_text("0")


def die_with_parent(parent_pid: int) -> None:
    """Has the kernel kill this process when its parent ends, and exits if that has happened."""
    # SIGKILL works even on a stopped process.
    call("prctl", _SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if os.getppid() != parent_pid:
        sys.exit(1)


def is_utf8(path: str) -> bool:
    """Says whether the path can be both opened here and sent to the other process as UTF-8."""
    try:
        os.fsencode(path)
        path.encode()
    except UnicodeEncodeError:
        return False
    return True


def ipc_address(folder_descriptor: int, name: str) -> str:
    """Returns a ZeroMQ address in an open folder, short enough for a socket at any depth."""
    return f"ipc:///proc/self/fd/{folder_descriptor}/{name}"
