"""The system calls that a helper may make. It can open nothing, and reach no other process."""

import os

from appliance.system import seccomp

# Each call has its number on x86-64 and its number on AArch64.
HELPER_CALLS = {
    # It reads its task and writes its result on its only descriptor.
    "read": (0, 63),
    "write": (1, 64),
    "close": (3, 57),
    # It manages its memory.
    "brk": (12, 214),
    "mmap": (9, 222),
    "munmap": (11, 215),
    "mremap": (25, 216),
    "mprotect": (10, 226),
    "madvise": (28, 233),
    # The runtimes of C, Python and Rust need these.
    "futex": (202, 98),
    "sched_yield": (24, 124),
    "getrandom": (318, 278),
    "clock_gettime": (228, 113),
    "getitimer": (36, 102),
    "setitimer": (38, 103),
    "getpid": (39, 172),
    "gettid": (186, 178),
    "rt_sigaction": (13, 134),
    "rt_sigprocmask": (14, 135),
    "rt_sigreturn": (15, 139),
    "restart_syscall": (219, 128),
    "exit": (60, 93),
    "exit_group": (231, 94),
}
FORK_SERVER_CALLS = {
    "recvmsg": (47, 212),
    "sendto": (44, 206),
    "clone": (56, 220),
    "set_robust_list": (273, 99),
    "kill": (62, 129),
    "tgkill": (234, 131),
    "wait4": (61, 260),
    # A new helper limits and confines itself with these.
    "getppid": (110, 173),
    "prctl": (157, 167),
    "prlimit64": (302, 261),
}


def confine_fork_server() -> None:
    """Raises OSError where the kernel offers no seccomp."""
    seccomp.install(_allowing(HELPER_CALLS | FORK_SERVER_CALLS))


def confine_helper() -> None:
    # `abort` signals the process itself, and native code calls it when memory runs out.
    own_signals = seccomp.allow_if_first_argument(FORK_SERVER_CALLS["tgkill"], os.getpid())
    seccomp.install(own_signals + _allowing(HELPER_CALLS))


def _allowing(calls: dict[str, tuple[int, int]]) -> list[seccomp.Instruction]:
    allowed = (seccomp.on_call(numbers, seccomp.ALLOW) for numbers in calls.values())
    return [*(instruction for rule in allowed for instruction in rule), seccomp.DENY]
