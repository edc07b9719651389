"""Builds and installs seccomp filters, which decide on each system call of a process."""

import ctypes
import errno
import platform
import struct

from appliance.system.libc import call

# An instruction is (operation, skip if true, skip if false, operand).
Instruction = tuple[int, int, int, int]
# These are a call's numbers on x86-64 and on AArch64, which lacks some calls.
Numbers = tuple[int, int | None]

# From linux/seccomp.h, linux/filter.h, linux/audit.h and linux/prctl.h.
_LOAD, _JUMP_EQUAL, _JUMP_AT_LEAST, _JUMP_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_ALLOW, _FAIL, _KILL = 0x7FFF0000, 0x00050000, 0x80000000
_NUMBER_AT, _ARCHITECTURE_AT, _FIRST_ARGUMENT_AT = 0, 4, 16
# Each architecture has its index in `Numbers` and its audit number.
_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
_X32_CALLS = 0x40000000
_SET_NO_NEW_PRIVILEGES, _SET_SECCOMP, _FILTER_MODE = 38, 22, 2
_MACHINE = platform.machine()

ALLOW: Instruction = (_RETURN, 0, 0, _ALLOW)
DENY: Instruction = (_RETURN, 0, 0, _FAIL | errno.EPERM)
ABSENT: Instruction = (_RETURN, 0, 0, _FAIL | errno.ENOSYS)


def on_call(numbers: Numbers, *decision: Instruction) -> list[Instruction]:
    """Returns the rule for one system call. Every path through `decision` must return."""
    number = numbers[_architecture()[0]]
    return [] if number is None else [(_JUMP_EQUAL, 0, len(decision), number), *decision]


def allow_if_first_argument(numbers: Numbers, value: int) -> list[Instruction]:
    load = (_LOAD, 0, 0, _FIRST_ARGUMENT_AT)
    return on_call(numbers, load, (_JUMP_EQUAL, 0, 1, value), ALLOW, DENY)


def allow_if_flag(numbers: Numbers, flag: int) -> list[Instruction]:
    """Allows the call only if its first argument has this bit set."""
    load = (_LOAD, 0, 0, _FIRST_ARGUMENT_AT)
    return on_call(numbers, load, (_JUMP_ANY_BIT, 0, 1, flag), ALLOW, DENY)


def install(rules: list[Instruction]) -> None:
    """Applies the filter to this thread and its later descendants.

    The last rule must be ALLOW or DENY, which decides all other calls.
    """
    program = [
        (_LOAD, 0, 0, _ARCHITECTURE_AT),
        (_JUMP_EQUAL, 1, 0, _architecture()[1]),
        (_RETURN, 0, 0, _KILL),
        (_LOAD, 0, 0, _NUMBER_AT),
        (_JUMP_AT_LEAST, 0, 1, _X32_CALLS),
        DENY,
        *rules,
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    forbid_new_privileges()
    call("prctl", _SET_SECCOMP, _FILTER_MODE, header, 0, 0)


def forbid_new_privileges() -> None:
    """Sets no_new_privs, which an unprivileged process needs before it confines itself."""
    call("prctl", _SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)


def _architecture() -> tuple[int, int]:
    if _MACHINE not in _ARCHITECTURES:
        raise OSError(errno.ENOSYS, f"no filter for {_MACHINE}")
    return _ARCHITECTURES[_MACHINE]
