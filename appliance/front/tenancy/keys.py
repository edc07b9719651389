"""Reads the key file, and finds the key that a presented secret belongs to."""

import contextlib
import hashlib
import hmac
import os
import re
import secrets
import stat
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Set
from pathlib import Path
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from appliance.errors import ConfigError
from appliance.system.textfile import MAX_BYTES, ODD_SPACES, read_lines

MIN_SECRET_CHARACTERS = 16
MAX_SECRET_CHARACTERS = 1024
KEY_NAME = re.compile(r"\w[\w.@+-]{0,63}")
KEY_NAME_RULE = "a key's name is 1 to 64 letters, digits and _ . @ + -"
_DIGEST = re.compile(r"[0-9a-fA-F]{64}")
_COMMENT = re.compile(r"(^|\s)#.*", re.DOTALL)
_ID_COMMENT = re.compile(r"\s#\s*id=([0-9A-Za-z][0-9A-Za-z_-]{0,31})(?!\S)")


class Key(Struct, frozen=True):
    name: str  # the tenant, which has two secrets during a rotation
    digest: bytes
    is_plain: bool  # the file holds the secret itself
    id: str = ""  # tells the secrets of one name apart in the log
    lines: tuple[int, ...] = ()  # the numbers of the lines that list it


class KeyRing:
    """The keys that are in force. A reload reads `path` again and replaces `keys`."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.keys = load_keys(path) if path else ()

    @classmethod
    def temporary(cls, name: str) -> tuple[Self, str]:
        """Returns a ring with one new key that no file holds, and that key's secret."""
        ring, secret = cls(None), new_secret()
        ring.keys = parse_keys([f"{name}:{secret}"])
        return ring, secret

    def is_exposed(self) -> bool:
        """Returns whether anyone can read a secret in the file."""
        with contextlib.suppress(OSError):
            if self.path and any(key.is_plain for key in self.keys):
                return bool(self.path.stat().st_mode & stat.S_IROTH)
        return False

    def keep_only(self, digests: Set[bytes]) -> list[str]:
        """Revokes every other secret, and returns the names that those had."""
        revoked = sorted({key.name for key in self.keys if key.digest not in digests})
        self.keys = tuple(key for key in self.keys if key.digest in digests)
        return revoked

    def identify(self, secret: bytes) -> Key | None:
        """Returns the secret's key. It compares with every digest, in constant time."""
        digest = hashlib.sha256(secret).digest()
        matches = [key for key in self.keys if hmac.compare_digest(key.digest, digest)]
        return matches[0] if matches else None


def new_secret() -> str:
    return f"sk-{secrets.token_urlsafe(32)}"


def load_keys(path: Path) -> tuple[Key, ...]:
    """Raises ConfigError if the file is missing or broken, holds no key, or is open to anyone."""
    advice = f"add one with `appliance keygen NAME --keys-file {path}`"
    if not os.path.lexists(path):
        raise ConfigError(f"the key file {path} is missing or out of reach; {advice}")
    keys = read_keys(path)
    if not keys:
        raise ConfigError(f"the key file {path} holds no key; {advice}")
    return keys


def listed_digests(path: Path) -> set[bytes]:
    """Returns the digests on the valid lines of a file, whatever else is wrong with it.

    A broken line lists nothing, since it may be an attempt to comment a key out. Raises OSError if
    the file cannot be read.
    """
    try:
        lines = read_lines(path, "the key file")
    except ConfigError:  # one byte that is not UTF-8 must not keep a deleted key alive
        with path.open(encoding="utf-8", errors="replace") as file:
            lines = [line.strip(" \t" + ODD_SPACES) for line in file.read(MAX_BYTES).split("\n")]
    digests = set()
    for _, entry, _ in _entries(lines):
        with contextlib.suppress(ConfigError):
            digests.add(_parse(entry).digest)
    return digests


def parse_keys(lines: Iterable[str]) -> tuple[Key, ...]:
    """Raises ConfigError, which names a line and never quotes it."""
    keys: dict[bytes, Key] = {}
    for number, entry, written_id in _entries(lines):
        try:
            key = _parse(entry)
            first = keys.get(key.digest, key)
            if first.name != key.name:
                raise ConfigError("this secret already has another name")
        except ConfigError as error:
            raise ConfigError(f"line {number}: {error}") from None
        keys[key.digest] = replace(first, id=first.id or written_id, lines=(*first.lines, number))
    return tuple(_with_ids(keys.values()))


def _with_ids(keys: Collection[Key]) -> Iterator[Key]:
    """Gives an id to each key whose line has none, or has one that is ambiguous.

    An id must not be derived from the secret, or a reader of the log could test guesses against it.
    So it is the key's place among such keys of its name. It includes their number, so that revoking
    an id twice cannot remove the key that has moved up into that place.
    """
    uses = Counter(key.id for key in keys) + Counter(key.name for key in keys)
    lacking = {key.digest: key.name for key in keys if not key.id or uses[key.id] > 1}
    totals, places = Counter(lacking.values()), Counter[str]()
    for key in keys:
        if key.digest in lacking:
            places[key.name] += 1
            yield replace(key, id=f"{key.name}/{places[key.name]}of{totals[key.name]}")
        else:
            yield key


def _entries(lines: Iterable[str]) -> Iterator[tuple[int, str, str]]:
    """Yields the number, the entry and any `# id=` of each line that is more than a comment."""
    for number, line in enumerate(lines, 1):
        if entry := _COMMENT.sub("", line).strip():
            written_id = _ID_COMMENT.search(line)
            yield number, entry, written_id[1] if written_id else ""


def _refuse_if_anyone_can_write(path: Path) -> None:
    """Whoever can write the file, or replace it in its folder, can give themselves a key."""
    if not path.is_file():
        return
    if path.stat().st_mode & stat.S_IWOTH:
        raise ConfigError(f"anyone can write to the key file {path}; run `chmod o-w` on it")
    for folder in (path.absolute().parent, path.resolve().parent):
        mode = folder.stat().st_mode
        if mode & stat.S_IWOTH and not mode & stat.S_ISVTX:
            raise ConfigError(
                f"anyone can replace the key file {path}; run `chmod o-w` on its folder {folder}"
            )


def read_keys(path: Path) -> tuple[Key, ...]:
    """Unlike `load_keys`, this accepts a file that holds no key."""
    lines = read_lines(path, "the key file")
    _refuse_if_anyone_can_write(path)
    try:
        return parse_keys(lines)
    except ConfigError as error:
        raise ConfigError(f"the key file {path}, {error}") from None


def _parse(entry: str) -> Key:
    *labels, value = (part.strip() for part in entry.split(":"))
    is_plain = not labels or labels[-1].lower() != "sha256"
    names = labels if is_plain else labels[:-1]
    if len(names) > 1:
        raise ConfigError("expected NAME:SECRET, NAME:sha256:HEX or a secret with no colon")
    if names and not KEY_NAME.fullmatch(names[0]):
        raise ConfigError(KEY_NAME_RULE)
    digest = _digest_of(value) if is_plain else _parse_digest(value)
    # The tenant of a nameless key must not depend on its place in the file.
    name = names[0] if names else f"key-{hashlib.sha256(digest).hexdigest()[:12]}"
    return Key(name, digest, is_plain)


def _digest_of(secret: str) -> bytes:
    if not re.fullmatch(r"[!-~]*", secret):
        raise ConfigError("a secret is ASCII with no spaces; write NAME:SECRET, one key a line")
    if secret[:1] in ("'", '"') or secret[-1:] in ("'", '"', ",", ";"):
        raise ConfigError("write the secret without quotes or a separator after it")
    if not MIN_SECRET_CHARACTERS <= len(secret) <= MAX_SECRET_CHARACTERS:
        problem = "short" if len(secret) < MIN_SECRET_CHARACTERS else "long"
        raise ConfigError(
            f"the secret is too {problem} ({MIN_SECRET_CHARACTERS} to {MAX_SECRET_CHARACTERS} "
            "characters); make one with `appliance keygen`"
        )
    return hashlib.sha256(secret.encode()).digest()


def _parse_digest(text: str) -> bytes:
    if not _DIGEST.fullmatch(text):
        raise ConfigError("a sha256 digest is 64 hexadecimal digits")
    digest = bytes.fromhex(text)
    # `printf "$UNSET" | sha256sum` gives one of these.
    if digest in (hashlib.sha256(b"").digest(), hashlib.sha256(b"\n").digest()):
        raise ConfigError("this is the digest of an empty secret")
    return digest
