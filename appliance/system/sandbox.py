"""Confines the engine process with Landlock and seccomp: no network, no exec, no secrets.

Both bind only the calling thread and its later descendants, so this runs before any thread starts.
"""

import contextlib
import ctypes
import logging
import os
import socket
import stat
import struct
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import appliance
from appliance.errors import ConfigError
from appliance.system import seccomp
from appliance.system.libc import call

_log = logging.getLogger(__name__)

# From linux/landlock.h. These calls have the same numbers on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _REMOVE_DIR, _REMOVE_FILE = (1 << n for n in range(6))
_MAKE_DIR, _MAKE_FILE, _MAKE_SOCKET = 1 << 7, 1 << 8, 1 << 9
_TRUNCATE, _DEVICE_IOCTL, _CONNECT_UNIX = 1 << 14, 1 << 15, 1 << 16
_RIGHTS_SINCE_ABI = {1: (1 << 13) - 1, 2: 1 << 13, 3: _TRUNCATE, 5: _DEVICE_IOCTL, 9: _CONNECT_UNIX}
_FILE_RIGHTS = _WRITE_FILE | _READ_FILE | _TRUNCATE | _DEVICE_IOCTL | _CONNECT_UNIX
_READ = _READ_FILE | _READ_DIR
_WRITE = _READ | _WRITE_FILE | _TRUNCATE
_OWN = _WRITE | _REMOVE_DIR | _REMOVE_FILE | _MAKE_DIR | _MAKE_FILE | _MAKE_SOCKET | _CONNECT_UNIX
_TCP, _SCOPES = 0b11, 0b11  # These bar TCP bind and connect, and abstract sockets and signals.

# Landlock also bars every other process's memory, environment and descriptors under /proc.
_SYSTEM_READS = (
    "/lib /lib64 /usr /nix/store /proc /sys /etc/ld.so.cache /etc/localtime /etc/nvidia "
    "/etc/alternatives /run/nvidia/driver/usr /run/opengl-driver /dev/random /dev/urandom"
)
_DEVICES = ("null", "zero", "nvidia*", "dxg")  # dxg is the GPU under WSL.
_DRIVER_SOCKETS = ("/run/nvidia-persistenced", "/tmp/nvidia-mps")

# The numbers of system calls are those of x86-64 and of AArch64.
_SOCKET, _CLONE, _CLONE3 = (41, 198), (56, 220), (435, 435)
_CLONE_THREAD = 0x10000
# This is a deny list and not an allow list, because a GPU driver's calls change with its version.
DENIED_CALLS: dict[str, seccomp.Numbers] = {
    "execve": (59, 221),
    "execveat": (322, 281),
    "fork": (57, None),
    "vfork": (58, None),
    # These reach into other processes.
    "ptrace": (101, 117),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "pidfd_getfd": (438, 438),
    # These would bypass the filter on `socket`, or Landlock.
    "io_uring_setup": (425, 425),
    "open_by_handle_at": (304, 265),
    # These change files in ways that Landlock does not cover, or covers only in later versions.
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "chown": (92, None),
    "fchown": (93, 55),
    "lchown": (94, None),
    "fchownat": (260, 54),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "setxattrat": (463, 463),
    "truncate": (76, 45),
    # The engine has no use for these parts of the kernel.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "unshare": (272, 97),
    "setns": (308, 268),
    "mount": (165, 40),
    "open_tree": (428, 428),
    "fsopen": (430, 430),
    "chroot": (161, 51),
    "init_module": (175, 105),
    "finit_module": (313, 273),
    "delete_module": (176, 106),
    "kexec_load": (246, 104),
    "kexec_file_load": (320, 294),
    "reboot": (169, 142),
}

# From linux/capability.h. Root keeps only what lets it read a model that another user owns, pin
# memory and set priorities; with more, it could read other processes' environments.
_CAPABILITY_VERSION = 0x20080522
_KEPT_CAPABILITIES = sum(1 << bit for bit in (1, 2, 14, 23))


def confine(
    model_folders: list[Path], runtime_folder: Path, secret_files: Iterable[str], required: bool
) -> None:
    """Confines this process, so that it can read only its code and the model.

    Raises ConfigError if a secret stays readable, or if `required` is set and the kernel lacks one
    of the mechanisms.
    """
    if len(list(Path("/proc/self/task").iterdir())) > 1:
        raise ConfigError(
            "engine.sandbox: a preloaded library started a thread that would stay unconfined; "
            "remove it from LD_PRELOAD, or set engine.sandbox = false"
        )
    secrets = [Path(path).resolve() for path in secret_files]
    # A rule is tied to an inode, and procfs and 9p make a new inode for a folder that the kernel
    # has evicted from its cache. These descriptors stay open to prevent that.
    for folder in (Path("/proc/self/task"), *model_folders):
        with contextlib.suppress(OSError):
            os.open(folder, os.O_PATH)
    rules = list(_rules(model_folders, runtime_folder))

    def attempt(name: str, error: OSError) -> None:
        if required:
            raise ConfigError(
                f"engine.sandbox: this system offers no {name} ({error.strerror}); enable it, or "
                'set engine.sandbox = "auto" to run with less confinement'
            )
        _log.warning("sandbox_incomplete", extra={"missing": name, "error": error.strerror})

    try:
        _drop_capabilities()
    except OSError as error:
        attempt("capset", error)
    try:
        _restrict_files(rules, secrets)
    except OSError as error:
        attempt("Landlock", error)
    else:
        _prove_hidden(secrets)
    try:
        _restrict_calls()
    except OSError as error:
        attempt("seccomp", error)


def _drop_capabilities() -> None:
    header = struct.pack("Ii", _CAPABILITY_VERSION, 0)
    # This holds the effective, permitted and inheritable sets, with the low words first.
    sets = ctypes.create_string_buffer(24)
    call("capget", header, ctypes.addressof(sets))
    if any(sets.raw):  # The systemd unit grants no capability, and forbids this call.
        kept = struct.unpack_from("I", sets)[0] & _KEPT_CAPABILITIES
        call("capset", header, struct.pack("6I", kept, kept, 0, 0, 0, 0))


def _rules(model_folders: list[Path], runtime_folder: Path) -> Iterator[tuple[Path, int]]:
    code = [*sys.path, sys.prefix, sys.base_prefix, *appliance.__path__]
    libraries = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    for path in (*_SYSTEM_READS.split(), *code, *libraries):
        if path:
            yield Path(path), _READ
    for folder in model_folders:
        yield folder, _READ
        # In the hub's cache a model's files are links to a folder of blobs.
        yield from ((path, _READ_FILE) for path in folder.iterdir() if path.is_symlink())
    yield runtime_folder, _OWN
    yield Path("/proc/self/task"), _WRITE  # CUDA writes its threads' names there.
    yield Path("/dev"), _READ_DIR  # The engine lists it to find a GPU.
    for pattern in _DEVICES:
        yield from ((path, _WRITE | _DEVICE_IOCTL) for path in Path("/dev").glob(pattern))
    yield from ((Path(path), _CONNECT_UNIX) for path in _DRIVER_SOCKETS)


def _around(path: Path, rights: int, secrets: list[Path]) -> Iterator[tuple[Path, int]]:
    """Yields rules for everything in `path` but the secrets, since Landlock has no deny rule."""
    if not any(secret.is_relative_to(path) for secret in secrets):
        yield path, rights
    elif path not in secrets:
        yield path, rights & _READ_DIR
        with contextlib.suppress(OSError):
            for child in sorted(path.iterdir()):
                if not child.is_symlink():
                    yield from _around(child, rights, secrets)


def _restrict_files(rules: list[tuple[Path, int]], secrets: list[Path]) -> None:
    abi = call("syscall", _CREATE_RULESET, None, 0, 1)
    handled = sum(rights for since, rights in _RIGHTS_SINCE_ABI.items() if abi >= since)
    attributes = struct.pack("QQQ", handled, _TCP * (abi >= 4), _SCOPES * (abi >= 6))
    ruleset = call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)
    try:
        for root, root_rights in rules:
            for path, rights in _around(Path(os.path.realpath(root)), root_rights, secrets):
                _allow(ruleset, path, rights & handled)
        seccomp.forbid_new_privileges()
        call("syscall", _RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def _allow(ruleset: int, path: Path, rights: int) -> None:
    try:
        descriptor = os.open(path, os.O_PATH)
    except OSError:
        return  # This system has no such path.
    try:
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            rights &= _FILE_RIGHTS
        if rights:
            call("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, descriptor), 0)
    finally:
        os.close(descriptor)


def _prove_hidden(secrets: list[Path]) -> None:
    """Checks that no secret opens, since a hard link or a bind mount could still expose one."""
    for secret in secrets:
        try:
            secret.open("rb").close()
        except OSError:
            continue
        raise ConfigError(
            f"engine.sandbox cannot hide {secret} from the engine; "
            "move it out of the model's and Python's folders"
        )


def _restrict_calls() -> None:
    rules = [
        # clone3 hides its flags behind a pointer. Told that it is missing, libc uses clone.
        *seccomp.on_call(_CLONE3, seccomp.ABSENT),
        *seccomp.allow_if_flag(_CLONE, _CLONE_THREAD),
        *seccomp.allow_if_first_argument(_SOCKET, socket.AF_UNIX),
    ]
    for numbers in DENIED_CALLS.values():
        rules += seccomp.on_call(numbers, seccomp.DENY)
    seccomp.install([*rules, seccomp.ALLOW])
