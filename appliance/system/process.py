"""What a process does to itself: a clean start, a title, no core dumps, short socket addresses."""

import contextlib
import ctypes
import os
import resource
import signal
import sys
from pathlib import Path

from appliance.system.libc import call

_SET_PARENT_DEATH_SIGNAL = 1
_ARGUMENTS_FIELD = 45  # `arg_start` in /proc/PID/stat, counted from the field after the name


def mend_inheritance() -> None:
    """Undoes what a parent may pass on that would break this process. Call it first of all."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # closed, so a socket would be given its descriptor
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), "r+", closefd=False))
    os.umask(os.umask(0) & 0o077)  # it may shut others out of a new folder, but not its owner
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # while it is ignored, exit statuses are lost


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


def die_with_parent(parent_pid: int) -> None:
    """Has the kernel kill this process when its parent ends, and exits if that has happened."""
    call("prctl", _SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)  # a stopped process runs no handler
    if os.getppid() != parent_pid:
        sys.exit(1)


def is_utf8(path: str) -> bool:
    """Whether this process can both open the path and name it to the other one."""
    try:
        os.fsencode(path)
        path.encode()
    except UnicodeEncodeError:
        return False
    return True


def ipc_address(folder_descriptor: int, name: str) -> str:
    """A ZeroMQ address in an open folder, within the 107 bytes of a socket's path at any depth."""
    return f"ipc:///proc/self/fd/{folder_descriptor}/{name}"
