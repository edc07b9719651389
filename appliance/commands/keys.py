"""`appliance keys list` and `appliance keys revoke`, and the edits that they and `keygen` make."""

import codecs
import contextlib
import fcntl
import hashlib
import os
import secrets
import stat
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from appliance.errors import ConfigError
from appliance.front.tenancy.keys import KEY_NAME, KEY_NAME_RULE, new_secret, read_keys

_RELOAD = "`systemctl reload appliance` or SIGHUP"


def list_keys(keys_file: Path) -> int:
    rows = [
        (
            key.name,
            key.id,
            ",".join(map(str, key.lines)),
            "plain text" if key.is_plain else "digest",
        )
        for key in read_keys(keys_file)
    ]
    if not rows:
        print(f"{keys_file} holds no key. Add one with `appliance keygen`.", file=sys.stderr)
        return 0
    rows.insert(0, ("NAME", "ID", "LINE", "STORED AS"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    return 0


def revoke(name_or_id: str, keys_file: Path) -> int:
    """No message repeats `name_or_id` unless the file has it, since it may be a pasted secret."""
    with _editing(keys_file, create=False) as file:
        keys = read_keys(keys_file)
        matches = [key for key in keys if name_or_id in (key.name, key.id)]
        if len(matches) != 1:
            ids = ", ".join(key.id for key in matches)
            problem = (
                f"{name_or_id} has {len(matches)} secrets; revoke each by its id: {ids}"
                if matches
                else f"no key in {keys_file} has that name or id; see `appliance keys list`"
            )
            print(f"appliance: nothing was revoked, because {problem}", file=sys.stderr)
            return 1
        (key,) = matches
        data = file.read()
        mark = codecs.BOM_UTF8 if data.startswith(codecs.BOM_UTF8) else b""
        lines = enumerate(data.removeprefix(mark).splitlines(keepends=True), 1)
        kept = [line for number, line in lines if number not in key.lines]
        _replace(keys_file.resolve(), file.fileno(), mark + b"".join(kept))
    print(f"Removed {key.name} (id {key.id}). A running server refuses it after {_RELOAD}.")
    if len(keys) == 1:
        print(
            "That was the last key. Until `appliance keygen` adds one, the server will not start, "
            "and a reload will revoke this key but report that the file is empty.",
            file=sys.stderr,
        )
    return 0


def add_key(path: Path, name: str) -> str:
    """Appends the digest of a new secret to the file, with a random id, and returns the secret."""
    if not KEY_NAME.fullmatch(name):
        raise ConfigError(f"{name!r} will not do: {KEY_NAME_RULE}")
    secret = new_secret()
    digest = hashlib.sha256(secret.encode()).hexdigest()
    line = f"{name}:sha256:{digest}  # id={secrets.token_hex(4)}\n".encode()
    with _editing(path, create=True) as file:
        read_keys(path)  # a key that joined a broken file would never be loaded
        is_at_line_start = file.read()[-1:] in (b"", b"\n")
        # Appending in place keeps an existing file's owner and mode.
        file.write(line if is_at_line_start else b"\n" + line)
        file.flush()
        os.fsync(file.fileno())
    return secret


@contextlib.contextmanager
def _editing(path: Path, *, create: bool) -> Iterator[BinaryIO]:
    """Opens the key file, and locks it against every other command that edits it."""

    def opener(name: str, flags: int) -> int:
        return os.open(name, flags | os.O_APPEND | (os.O_CREAT if create else 0), 0o600)

    try:
        if create:
            path.parent.mkdir(0o755, parents=True, exist_ok=True)
        while True:
            with open(path, "r+b", opener=opener) as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                # A revocation that held the lock may have replaced the file that was opened.
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    yield file
                    return
    except OSError as error:
        raise ConfigError(f"cannot write the key file {path}: {error.strerror or error}") from None


def _replace(path: Path, old_descriptor: int, data: bytes) -> None:
    """Replaces a file atomically, and keeps its owner, mode, ACL and security label."""
    old = os.fstat(old_descriptor)
    if not stat.S_ISREG(old.st_mode):
        raise OSError("it is not a regular file")
    if old.st_nlink > 1:
        raise OSError("it has another hard link, which would keep the key; delete the line by hand")
    descriptor, temporary = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fchown(descriptor, old.st_uid, old.st_gid)
            _copy_attributes(old_descriptor, descriptor)
            os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
            os.fsync(descriptor)
        Path(temporary).replace(path)
    except BaseException:
        Path(temporary).unlink()
        raise
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)  # otherwise a power cut could bring the key back
    finally:
        os.close(folder)


def _copy_attributes(source: int, target: int) -> None:
    """The target may have inherited an ACL from its folder that the source does not have."""
    try:
        wanted, inherited = os.listxattr(source), os.listxattr(target)
    except OSError:  # the file system has no extended attributes
        return
    for name in set(inherited) - set(wanted):
        os.removexattr(target, name)
    for name in wanted:
        value = os.getxattr(source, name)
        if name not in inherited or os.getxattr(target, name) != value:
            os.setxattr(target, name, value)
